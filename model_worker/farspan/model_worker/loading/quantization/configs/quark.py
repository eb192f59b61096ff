"""AMD Quark's config, for MXFP4 and FP8."""

from farspan.kernels.formats.matrix import MXFP4
from farspan.model_worker.loading.quantization.schemes import (
    Modules,
    QuantizationConfig,
    Scheme,
    block_size,
    is_linear,
    names_in,
    rules_by_name,
)
from farspan.model_worker.models.hf_config import ConfigFile


def read(settings: ConfigFile, top: ConfigFile) -> QuantizationConfig:
    if any(name in str(settings.get("algo_config", "")) for name in ("rotation", "quarot")):
        settings.refuse("algo_config", "transforms of the activations are not supported")
    settings.section("export").require("weight_format", "real_quantized")
    layers = settings.section("layer_quant_config")
    own = rules_by_name({name: _scheme(layers.section(name)) for name in layers})
    usual = _scheme(settings.section("global_quant_config"))
    return QuantizationConfig("quark", [(Modules(names_in(settings, "exclude")), None), *own, (is_linear, usual)])


def _scheme(settings: ConfigFile) -> Scheme | None:
    if "weight" not in settings:
        return None
    weight = settings.section("weight")
    weight.require("dtype", "fp4", "fp8_e4m3")
    if weight.get("dtype") == "fp4":
        weight.require("group_size", MXFP4.group)
        weight.require("scale_format", "e8m0")
        return Scheme.of(MXFP4)
    weight.require("qscheme", "per_tensor", "per_channel", "per_block")
    is_in_blocks = weight.get("qscheme") == "per_block"
    return Scheme.in_blocks("e4m3", block_size(weight, "block_size") if is_in_blocks else (1, 0))
