"""NVIDIA ModelOpt's config, in config.json or in hf_quant_config.json."""

from farspan.kernels.formats.matrix import MXFP4, MXFP8, NVFP4
from farspan.model_worker.loading.quantization.schemes import (
    Modules,
    QuantizationConfig,
    Rule,
    Scheme,
    is_linear,
    names_in,
    rules_by_name,
)
from farspan.model_worker.models.hf_config import ConfigFile

_ALGORITHMS = {
    "NVFP4": Scheme.of(NVFP4),
    "W4A16_NVFP4": Scheme.of(NVFP4),
    "FP8": Scheme.in_blocks("e4m3", (0, 0)),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme.in_blocks("e4m3", (1, 0)),
    "MXFP8": Scheme.of(MXFP8),
    "MXFP4": Scheme.of(MXFP4),
}


def read(settings: ConfigFile, top: ConfigFile) -> QuantizationConfig:
    settings = settings.section("quantization") if "quantization" in settings else settings
    rules: list[Rule] = [(Modules(names_in(settings, "exclude_modules", "ignore")), None)]
    if settings.get("quant_algo", "") == "MIXED_PRECISION":
        layers = settings.section("quantized_layers")
        rules += rules_by_name({name: _scheme(layers.section(name)) for name in layers})
    elif "quant_algo" in settings:  # or else only the KV cache was calibrated
        rules.append((is_linear, _scheme(settings)))
    return QuantizationConfig("modelopt", rules)


def _scheme(settings: ConfigFile) -> Scheme:
    settings.require("quant_algo", *_ALGORITHMS)
    settings.require("pre_quant_scale", False)
    scheme = _ALGORITHMS[settings.get("quant_algo")]
    if scheme.format.group:
        settings.require("group_size", scheme.format.group)
    return scheme
