"""AutoGPTQ's and GPTQModel's config, in config.json or in quantize_config.json."""

from farspan.model_worker.loading.quantization.schemes import (
    HEAD,
    Modules,
    QuantizationConfig,
    Rule,
    Scheme,
    group_size,
    is_linear,
)
from farspan.model_worker.models.hf_config import ConfigFile


def read(settings: ConfigFile, top: ConfigFile) -> QuantizationConfig:
    for key in ("checkpoint_format", "format"):
        settings.require(key, "gptq", "gptq_v2")
    settings.require("is_marlin_format", False)
    settings.require("pack_dtype", "int32")
    settings.require("rotation")
    rules: list[Rule] = [] if settings.flag("lm_head", False) else [(HEAD, None)]
    dynamic = settings.section("dynamic")
    for pattern in dynamic:
        scheme = None if pattern.startswith("-:") else _scheme(dynamic.section(pattern), settings)
        rules.append((Modules(["re:" + pattern.removeprefix("-:").removeprefix("+:")]), scheme))
    rules.append((is_linear, _scheme(settings, settings)))
    layout = settings.get("checkpoint_format", settings.get("format", "gptq"))
    return QuantizationConfig("gptq", rules, zero_offset=int(layout == "gptq"))


def _scheme(own: ConfigFile, defaults: ConfigFile) -> Scheme:
    def holder(key: str) -> ConfigFile:
        return own if key in own else defaults

    holder("bits").require("bits", 4, 8)
    group = group_size(holder("group_size"), "group_size", 128)
    if group and holder("desc_act").flag("desc_act", False) and not defaults.flag("static_groups", False):
        holder("desc_act").refuse("desc_act", "groups in the activations' order are not supported")
    is_narrow, is_symmetric = holder("bits").integer("bits") == 4, holder("sym").flag("sym", True)
    return Scheme.in_blocks("int4" if is_narrow else "int8", (1, group), "float16", not is_symmetric)
