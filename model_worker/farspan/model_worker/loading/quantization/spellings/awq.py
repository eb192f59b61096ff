"""AWQ's GEMM layout: transposed, with eight outputs in each int32 word of `qweight` and `qzeros`."""

from dataclasses import replace

import torch
from torch import Tensor

from farspan.kernels.specs import cdiv
from farspan.model_worker.loading.quantization.spellings.scales import find_grid, unpacked
from farspan.model_worker.loading.quantization.stored import Module, Part, StoredMatrix, as_bytes

_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in its word each output is, counting from the lowest bits


def recognize(module: Module) -> StoredMatrix | None:
    if module.header("qweight") is None or module.config.method != "awq" or len(module.shape) != 2:
        return None
    outputs, inputs = module.shape
    codes = Part(module.expect("qweight", ["I32"], (inputs, cdiv(outputs, 8))), Tensor.t)
    grid = find_grid(module, "scales", "int4", has_zeros=True, transposed=True)

    def zeros(words: Tensor) -> Tensor:
        return unpacked(words, 4).view(len(words), -1, 8)[..., _PLACES].flatten(1).T[:outputs]

    matrix = grid.matrix(codes, Part(module.expect("qzeros", ["I32"], (grid.shape[1], cdiv(outputs, 8))), zeros))
    return replace(matrix, checks=grid.in_order("g_idx"), word=(8, 1), unpack=_codes)


def _codes(words: Tensor) -> Tensor:
    """From int32 [outputs / 8, inputs] to bytes [outputs, inputs / 2]."""
    even, odd = words[:, ::2], words[:, 1::2]
    low, high = 0x0F0F0F0F, ~0x0F0F0F0F
    halves = [as_bytes(it).unflatten(1, (-1, 4)) for it in (even & low | odd << 4 & high, even >> 4 & low | odd & high)]
    return torch.stack([halves[place % 2][..., place // 2] for place in _PLACES], dim=1).flatten(0, 1)
