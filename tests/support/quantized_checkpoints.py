"""Quantized copies of a checkpoint. compressed-tensors makes the codes and says what their values are.

A writer takes a matrix, and returns its module's tensors by suffix and its values in float32. None uses Farspan's code.
"""

import json
import re
from functools import partial

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationScheme,
    dequantize,
    preset_name_to_scheme,
    quantize,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import MXFP8_CONFIG, write_config

PROJECTIONS = r".*layers\.\d+\..*(_proj|\.w[123]|_linear)"
M3_EXPERTS = r".*\.experts\.\d+\.w[123]"
M3_REST = r"language_model.*_proj"
# Fused projections of three kinds, a down unlike its gate and up, and a shared expert unlike the routed ones.
M3_MIXTURE = {
    r"language_model.*\.q_proj|.*\.w2": "int4-zeros",
    r"language_model.*\.[kvo]_proj": "fp8-block",
    r".*\.w[13]": "nvfp4",
    r"language_model.*(gate|up|down)_proj|.*embed_tokens": "mxfp8",
}
M31_CONFIG = MXFP8_CONFIG | {"group_size": 16, "moe_quant_algo": "NVFP4", "moe_quant_format": "nvfp4-pack-quantized"}


def _calibrate(weight, args, scale_dtype):
    rows, inputs = weight.shape
    height, width = args.block_structure or (rows if args.strategy == "tensor" else 1, args.group_size or inputs)
    blocks = torch.nn.functional.pad(weight, (0, -inputs % width, 0, -rows % height))
    blocks = blocks.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    low, high = (low[0], high[0]) if args.strategy == "tensor" else (low, high)
    whole = {"weight_global_scale": generate_gparam(low.min(), high.max())} if args.strategy == "tensor_group" else {}
    scale, zero = calculate_qparams(low, high, args, *whole.values())
    return {"weight_scale": scale.to(scale_dtype).float(), "weight_zero_point": zero, **whole}


def compressed(layout, args, weight, scale_dtype=torch.float32):
    scheme, compressor = (
        QuantizationScheme(targets=["Linear"], weights=args),
        BaseCompressor.get_value_from_registry(layout),
    )
    stored = compressor.compress({"weight": weight, **_calibrate(weight, args, scale_dtype)}, scheme)
    if layout == "nvfp4-pack-quantized":  # whose own `decompress` rounds to BF16
        codes = unpack_fp4_from_uint8(stored["weight_packed"], *weight.shape, torch.float32)
        return stored, dequantize(
            codes, stored["weight_scale"].float(), args=args, global_scale=stored["weight_global_scale"]
        )
    values = compressor.decompress(stored, scheme)["weight"].float()
    if stored["weight_scale"].dtype == torch.float32:
        stored["weight_scale"] = stored["weight_scale"].to(scale_dtype)
    return stored, values


def compressed_config(layout, args, **settings):
    group = {"targets": ["Linear"], "weights": json.loads(args.model_dump_json())}
    usual = {"quant_method": "compressed-tensors", "ignore": ["lm_head"], "transform_config": {}, "sparsity_config": {}}
    return usual | {"format": layout, "config_groups": {"group_0": group}} | settings


def _library(layout, preset=None, scale_dtype=torch.bfloat16, **args):
    args = preset_name_to_scheme(preset, ["Linear"]).weights if preset else QuantizationArgs(**args)
    scale_dtype = torch.float32 if "fp4" in layout or "mx" in layout else scale_dtype
    return partial(compressed, layout, args, scale_dtype=scale_dtype), compressed_config(layout, args)


def _respelled(name, respell, config):
    def write(weight):
        stored, values = SPELLINGS[name][0](weight)
        return respell(**stored), values

    return write, config


def _words(numbers, bits, order=None):
    """Packed along the last axis, from the lowest bits up."""
    grouped = numbers.long().unflatten(-1, (-1, 32 // bits))
    return sum(grouped[..., index] << bits * place for place, index in enumerate(order or range(32 // bits))).int()


def _integers(weight, bits, group, symmetric):
    """Unsigned codes and zeros, scales, and values."""
    grouping = {"strategy": "group", "group_size": group} if group > 0 else {"strategy": "channel"}
    args = QuantizationArgs(num_bits=bits, symmetric=symmetric, **grouping)
    scales, zeros = _calibrate(weight, args, torch.float16).values()
    codes, middle = quantize(weight, scales, zeros, args, torch.int8), 1 << bits - 1
    return codes.int() + middle, zeros.int() + middle, scales.half(), dequantize(codes, scales, zeros, args)


def _awq(group):
    def write(weight):
        codes, zeros, scales, values = _integers(weight, 4, group, False)
        qweight, qzeros = (_words(it.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for it in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values

    return write, {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}


def _gptq(bits, group, sym, layout="gptq"):
    def write(weight):
        codes, zeros, scales, values = _integers(weight, bits, group, sym)
        qzeros = _words(zeros.T, bits) - _words(torch.ones_like(zeros.T), bits) * (layout == "gptq")
        order = torch.arange(weight.shape[1], dtype=torch.int32) // (group if group > 0 else weight.shape[1])
        stored = {"qweight": _words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": order}
        return stored | {"bias": torch.zeros(len(weight), dtype=torch.float16)}, values

    settings = {"bits": bits, "group_size": group, "sym": sym, "desc_act": False, "checkpoint_format": layout}
    return write, {"quant_method": "gptq", **settings}


def _modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}


_ONE = torch.ones(())
_QUARK_MXFP4 = {"weight": {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}}
_FP8_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}

SPELLINGS = {
    "nvfp4": _library("nvfp4-pack-quantized", "NVFP4A16"),
    "mxfp4": _library("mxfp4-pack-quantized", "MXFP4A16"),
    "mxfp8": _library("mxfp8-quantized", "MXFP8A16"),
    "fp8-tensor": _library("float-quantized", "FP8"),
    "fp8-channel": _library("float-quantized", "FP8_DYNAMIC", torch.float16),
    "fp8-block": _library("float-quantized", "FP8_BLOCK"),
    "int8-channel": _library("int-quantized", "W8A8"),
    "int8-zeros": _library("int-quantized", num_bits=8, strategy="channel", symmetric=False),
    "int8-packed": _library("pack-quantized", num_bits=8, strategy="group", group_size=64, symmetric=False),
    "int4": _library("pack-quantized", num_bits=4, strategy="group", group_size=32),
    "int4-zeros": _library("pack-quantized", num_bits=4, strategy="group", group_size=64, symmetric=False),
    "int4-16": _library("pack-quantized", num_bits=4, strategy="group", group_size=16),
    "int4-channel": _library("pack-quantized", num_bits=4, strategy="channel"),
    "awq": _awq(64),
    "gptq": _gptq(4, 64, sym=True),
    "gptq-zeros": _gptq(4, 32, sym=False),
    "gptq-v2-8-bit": _gptq(8, -1, sym=False, layout="gptq_v2"),
    "minimax-mxfp8": _respelled(
        "mxfp8", lambda weight, weight_scale: {"weight": weight, "weight_scale_inv": weight_scale}, MXFP8_CONFIG
    ),
    "makers-fp8": _respelled(
        "fp8-block",
        lambda weight, weight_scale: {"weight": weight, "weight_scale_inv": weight_scale.float()},
        _FP8_BLOCKS,
    ),
    "modelopt-fp8": _respelled(
        "fp8-tensor",
        lambda weight, weight_scale: {"weight": weight, "weight_scale": weight_scale.float()[0], "input_scale": _ONE},
        _modelopt("FP8"),
    ),
    "modelopt-nvfp4": _respelled(
        "nvfp4",
        lambda weight_packed, weight_scale, weight_global_scale: {
            "weight": weight_packed,
            "weight_scale": weight_scale,
            "weight_scale_2": 1 / weight_global_scale[0],
            "input_scale": _ONE,
        },
        _modelopt("NVFP4"),
    ),
    "m3.1-nvfp4": _respelled("nvfp4", lambda **stored: stored | {"input_global_scale": _ONE[None]}, M31_CONFIG),
    "quark-mxfp4": _respelled(
        "mxfp4",
        lambda weight_packed, weight_scale: {"weight": weight_packed, "weight_scale": weight_scale},
        {"quant_method": "quark", "global_quant_config": _QUARK_MXFP4, "exclude": ["lm_head"]},
    ),
    "deepseek-mxfp4": _respelled(
        "mxfp4",
        lambda weight_packed, weight_scale: {
            "weight": weight_packed.view(torch.int8),
            "scale": weight_scale.view(torch.float8_e8m0fnu),
        },
        _FP8_BLOCKS | {"expert_dtype": "fp4"},
    ),
    "gpt-oss-mxfp4": _respelled(
        "mxfp4",
        lambda weight_packed, weight_scale: {"_blocks": weight_packed.unflatten(1, (-1, 16)), "_scales": weight_scale},
        {"quant_method": "mxfp4"},
    ),
}
"""Each spelling's writer, and a `quantization_config` that goes with it."""


def mixed_config(spellings):
    """compressed-tensors' config for a mapping of patterns to its own spellings."""
    configs = {pattern: SPELLINGS[name][1] for pattern, name in spellings.items()}
    groups = {
        pattern: config["config_groups"]["group_0"] | {"targets": [f"re:{pattern}$"], "format": config["format"]}
        for pattern, config in configs.items()
    }
    return {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}


def save_quantized(original, folder, spellings, quantization_config=None):
    """Copy a one-file checkpoint, and return a folder with the same values in float32.

    `spellings` maps patterns of modules to keys of `SPELLINGS`. The first that matches counts.
    """
    config, stored, plain = json.loads((original / "config.json").read_text()), {}, {}
    for name, weight in load_file(original / "model.safetensors").items():
        module = name.removesuffix(".weight")
        spelling = next((it for pattern, it in spellings.items() if re.fullmatch(pattern, module)), None)
        if spelling is None:
            stored[name] = plain[name] = weight
            continue
        write = SPELLINGS[spelling][0]
        if weight.ndim == 2:
            tensors, plain[name] = write(weight.float())
        else:
            each, values = zip(*map(write, weight.float()), strict=True)
            tensors, plain[name] = {key: torch.stack([it[key] for it in each]) for key in each[0]}, torch.stack(values)
        for suffix, tensor in tensors.items():
            stored[module + "." * (suffix[0] != "_") + suffix] = tensor.clone(memory_format=torch.contiguous_format)
    quantization = {"quantization_config": quantization_config or mixed_config(spellings)}
    save_file(stored, write_config(folder, config | quantization) / "model.safetensors")
    dequantized = write_config(folder / "dequantized", config)
    save_file(
        {name: it.contiguous() for name, it in plain.items()}, dequantized / "model.safetensors", {"format": "pt"}
    )
    return dequantized


def save_spelled(original, folder, name, pattern=PROJECTIONS):
    return save_quantized(original, folder, {pattern: name}, SPELLINGS[name][1])


def save_as_m31(original, folder):
    return save_quantized(original, folder, {M3_EXPERTS: "m3.1-nvfp4", M3_REST: "minimax-mxfp8"}, M31_CONFIG)


def edit_tensors(source, folder, edit):
    """A copy of a one-file checkpoint, whose tensors `edit` has changed in place."""
    tensors = {name: it.clone() for name, it in load_file(source / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, write_config(folder, json.loads((source / "config.json").read_text())) / "model.safetensors")
    return folder
