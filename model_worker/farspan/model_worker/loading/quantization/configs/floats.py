"""The configs that models' makers write: `fp8`, `mxfp8` and `mxfp4`. Routed experts may have a format of their own."""

from farspan.kernels.formats.matrix import MXFP4, MXFP8, NVFP4
from farspan.model_worker.loading.quantization.schemes import (
    HEAD,
    ROUTED_EXPERTS,
    Modules,
    QuantizationConfig,
    Rule,
    Scheme,
    block_size,
    is_linear,
    names_in,
)
from farspan.model_worker.models.hf_config import ConfigFile


def read_fp8(settings: ConfigFile, top: ConfigFile) -> QuantizationConfig:
    settings.require("fmt", "e4m3", "float8_e4m3fn")
    if "weight_block_size" not in settings:
        return QuantizationConfig("fp8", _rules(settings, Scheme.in_blocks("e4m3", (1, 0))))
    scheme = Scheme.in_blocks("e4m3", block_size(settings, "weight_block_size"))
    return QuantizationConfig("fp8", _rules(settings, scheme), "weight_scale_inv")


def read_mxfp8(settings: ConfigFile, top: ConfigFile) -> QuantizationConfig:
    settings.require("weight_block_size", [1, MXFP8.group])
    return QuantizationConfig("mxfp8", _rules(settings, Scheme.of(MXFP8)), "weight_scale_inv")


def read_mxfp4(settings: ConfigFile, top: ConfigFile) -> QuantizationConfig:
    return QuantizationConfig("mxfp4", _rules(settings, Scheme.of(MXFP4)))


def _rules(settings: ConfigFile, scheme: Scheme) -> list[Rule]:
    settings.require("moe_quant_algo", "NVFP4")
    settings.require("moe_quant_format", "nvfp4-pack-quantized")
    settings.require("expert_dtype", "fp4", "fp8")
    experts = Scheme.of(MXFP4) if settings.get("expert_dtype", "fp8") == "fp4" else scheme
    if "moe_quant_algo" in settings or "moe_quant_format" in settings:
        settings.require("group_size", NVFP4.group)
        experts = Scheme.of(NVFP4)
    ignored = Modules(names_in(settings, "ignored_layers", "modules_to_not_convert"))
    return [(ignored, None), (HEAD, None), (ROUTED_EXPERTS, experts), (is_linear, scheme)]
