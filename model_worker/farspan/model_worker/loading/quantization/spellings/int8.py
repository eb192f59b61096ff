"""compressed-tensors' `int-quantized`: signed bytes in `weight`, and perhaps in `weight_zero_point`."""

from dataclasses import replace

from torch import Tensor

from farspan.model_worker.loading.quantization.spellings.scales import find_grid, needs_zeros
from farspan.model_worker.loading.quantization.stored import Module, Part, StoredMatrix, as_bytes


def recognize(module: Module) -> StoredMatrix | None:
    header = module.header("weight")
    if header is None or header.dtype != "I8" or header.shape != module.shape:
        return None
    has_zeros = needs_zeros(module, "weight_zero_point")
    grid, zeros = find_grid(module, "weight_scale", "int8", has_zeros), None
    if has_zeros:
        zeros = Part(module.expect("weight_zero_point", ["I8"], module.headers[grid.name].shape), _unsigned)
    matrix = grid.matrix(Part(module.tensor("weight")), zeros)
    return replace(matrix, checks=grid.in_order("weight_g_idx"), unpack=_unsigned)


def _unsigned(signed: Tensor) -> Tensor:
    return as_bytes(signed) ^ 0x80
