"""compressed-tensors' config, which llm-compressor writes."""

from collections.abc import Callable

from farspan.kernels.formats.matrix import MXFP4, MXFP8, NVFP4, Code, Scale
from farspan.model_worker.loading.quantization.schemes import (
    EMBEDDING,
    Modules,
    QuantizationConfig,
    Rule,
    Scheme,
    block_size,
    group_size,
    is_linear,
    names_in,
)
from farspan.model_worker.models.hf_config import ConfigFile

_BYTES = ("float-quantized", "int-quantized", "naive-quantized")  # a byte for each weight, whatever `num_bits` says
_FORMATS = (*_BYTES, "pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized")
_CLASSES: dict[str, Callable[[str], bool]] = {"Linear": is_linear, "Embedding": EMBEDDING}
_SCALES: dict[str, Scale] = {"float16": "float16", "float32": "float32"}


def read(settings: ConfigFile, top: ConfigFile) -> QuantizationConfig:
    if settings.get("transform_config", {}):
        settings.refuse("transform_config", "transforms of the activations are not supported")
    if (sparsity := settings.section("sparsity_config")).get("format", "dense") != "dense":
        sparsity.refuse("format", "sparse weights are not supported")
    scale = _SCALES.get(str(top.get("dtype", top.get("torch_dtype", ""))), "bfloat16")
    by_name: list[Rule] = [(Modules(names_in(settings, "ignore")), None)]
    by_class: list[Rule] = []
    groups = settings.section("config_groups")
    for group in map(groups.section, groups):
        if "weights" in group:
            holder, targets = group if "format" in group else settings, names_in(group, "targets")
            holder.require("format", *_FORMATS, "mixed-precision")
            scheme = _scheme(group.section("weights"), holder.get("format", ""), scale)
            by_name.append((Modules(targets), scheme))
            by_class += [(_CLASSES[target], scheme) for target in targets if target in _CLASSES]
    return QuantizationConfig("compressed-tensors", by_name + by_class)


def _scheme(weights: ConfigFile, layout: str, scale: Scale) -> Scheme:
    weights.require("type", "int", "float")
    weights.require("num_bits", 4, 8)
    weights.require("strategy", "tensor", "channel", "group", "block", "tensor_group")
    if weights.get("actorder", False) not in (False, "weight", "static"):
        weights.refuse("actorder", "groups in the activations' order are not supported")
    is_float, bits = weights.get("type", "int") == "float", weights.integer("num_bits", 8)
    unit, strategy = 32 if is_float and bits == 8 else 16, weights.get("strategy", "")
    if strategy == "block":
        block = block_size(weights, "block_structure", unit)
    else:
        block = int(strategy != "tensor"), group_size(weights, "group_size", -1, unit)
    if not is_float:
        code: Code = "int8" if bits == 8 or layout in _BYTES else "int4"
        return Scheme.in_blocks(code, block, scale, not weights.flag("symmetric", True))
    weights.require("symmetric", True)
    if bits == 4:
        if block not in ((1, NVFP4.group), (1, MXFP4.group)):
            weights.refuse("group_size", "4-bit floats are supported as NVFP4 and MXFP4, in groups of 16 and 32")
        return Scheme.of(NVFP4 if block[1] == NVFP4.group else MXFP4)
    is_mxfp8 = layout == "mxfp8-quantized" or weights.get("scale_dtype", "") == "torch.uint8"
    return Scheme.of(MXFP8) if is_mxfp8 else Scheme.in_blocks("e4m3", block, scale)
