"""AutoAWQ's config."""

from farspan.model_worker.loading.quantization.schemes import (
    HEAD,
    Modules,
    QuantizationConfig,
    Scheme,
    group_size,
    is_linear,
    names_in,
)
from farspan.model_worker.models.hf_config import ConfigFile


def read(settings: ConfigFile, top: ConfigFile) -> QuantizationConfig:
    for key in ("bits", "w_bit"):
        settings.require(key, 4)
    for key in ("version", "format", "checkpoint_format"):
        settings.require(key, "gemm", "GEMM")
    settings.require("zero_point", True)
    group = group_size(settings, "q_group_size" if "q_group_size" in settings else "group_size", 128)
    scheme = Scheme.in_blocks("int4", (1, group), "float16", has_zeros=True)
    ignored = Modules(names_in(settings, "modules_to_not_convert"))
    return QuantizationConfig("awq", [(ignored, None), (HEAD, None), (is_linear, scheme)])
