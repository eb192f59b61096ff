"""Copies of a BF16 checkpoint whose projections and experts are stored as NVFP4 or MXFP4, as released ones are."""

import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from farspan.kernels.cpu.backend import CpuOps
from farspan.kernels.formats.matrix import E2M1_VALUES, MXFP8, NVFP4
from farspan.kernels.specs import FP8

_QUANTIZED = re.compile(r"(.*layers\.\d+\..*(?:_proj|_linear))\.weight")
_MXFP8_BINADES = 6  # by which E4M3 reaches further than E2M1


def _nvfp4(ops: CpuOps, weight: Tensor) -> dict[str, Tensor]:
    *stack, rows, inputs = weight.shape
    matrix = ops.quantize(weight.view(-1, rows * inputs), NVFP4)  # as one row, so that a matrix has one scale
    assert matrix.scales is not None and matrix.row_scales is not None
    return {
        "weight": matrix.codes.view(*stack, rows, -1),
        "weight_scale": matrix.scales.view(FP8).view(*stack, rows, -1),
        "weight_scale_2": matrix.row_scales.view(stack),
    }


def _mxfp4(ops: CpuOps, weight: Tensor) -> dict[str, Tensor]:
    """By way of MXFP8, which has the same blocks and a fast quantizer."""
    matrix, values = ops.quantize(weight.flatten(0, -2), MXFP8), torch.arange(256).byte().view(FP8).float()
    assert matrix.scales is not None
    distances = (values.abs()[:, None] / 2**_MXFP8_BINADES - torch.tensor(E2M1_VALUES)).abs()
    nearest = (distances.argmin(dim=1) + 8 * (values < 0)).byte()
    pairs = (nearest[:, None] << 4 | nearest).flatten().numpy()
    return {
        "weight_packed": torch.from_numpy(pairs[matrix.codes.numpy().view(np.uint16)]).view(*weight.shape[:-1], -1),
        "weight_scale": (matrix.scales + _MXFP8_BINADES).view(*weight.shape[:-1], -1),
    }


_MXFP4_GROUP = {
    "targets": ["Linear"],
    "weights": {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True},
}
_MXFP4_CONFIG = {"format": "mxfp4-pack-quantized", "config_groups": {"group_0": _MXFP4_GROUP}}
FORMATS: dict[str, tuple[Callable[[CpuOps, Tensor], dict[str, Tensor]], dict[str, object]]] = {
    "NVFP4": (_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "MXFP4": (_mxfp4, {"quant_method": "compressed-tensors", **_MXFP4_CONFIG}),
}


def save_copy(original: Path, folder: Path, name: str) -> Path:
    (write, quantization), ops, tensors = FORMATS[name], CpuOps(torch.bfloat16), {}
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    for file in original.glob("*.safetensors"):
        for key, weight in load_file(file).items():
            if module := _QUANTIZED.fullmatch(key):
                tensors.update({f"{module[1]}.{suffix}": part for suffix, part in write(ops, weight).items()})
            else:
                tensors[key] = weight
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = quantization | {"ignore": ["lm_head", "re:.*router.*"]}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
