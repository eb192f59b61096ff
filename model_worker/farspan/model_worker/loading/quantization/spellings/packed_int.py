"""compressed-tensors' `pack-quantized`: unsigned 4- or 8-bit codes in int32 words, from the lowest bits up."""

from dataclasses import replace

from torch import Tensor

from farspan.kernels.specs import cdiv
from farspan.model_worker.loading.quantization.spellings.scales import find_grid, needs_zeros, unpacked
from farspan.model_worker.loading.quantization.stored import Module, Part, StoredMatrix


def recognize(module: Module) -> StoredMatrix | None:
    if module.header("weight_packed") is None:
        return None
    *rows, inputs = module.shape
    widths = {(*rows, cdiv(inputs * bits, 32)): bits for bits in (8, 4)}
    codes = module.expect("weight_packed", ["I32"], *widths)
    bits, has_zeros = widths[module.headers[codes].shape], needs_zeros(module, "weight_zero_point")
    grid, zeros = find_grid(module, "weight_scale", "int4" if bits == 4 else "int8", has_zeros), None
    *stack, blocks, groups = grid.shape

    def along_outputs(words: Tensor) -> Tensor:
        return unpacked(words.mT, bits).mT[..., :blocks, :]

    if has_zeros:
        packed = (*stack, cdiv(blocks * bits, 32), groups)
        zeros = Part(module.expect("weight_zero_point", ["I32"], packed), along_outputs)
    shape = module.optional(
        "weight_shape",
        ("I32", "I64"),
        (len(module.shape),),
        lambda stored: tuple(stored.tolist()) == module.shape,
        f"is not {list(module.shape)}, which config.json implies",
    )
    return replace(grid.matrix(Part(codes), zeros), checks=shape + grid.in_order("weight_g_idx"))
