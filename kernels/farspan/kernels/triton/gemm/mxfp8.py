"""Products with MXFP8 weights on a GPU.

Most chips expand each tile of weights to the activations' type, and multiply as usual. Those with block-scaled matrix
instructions multiply the codes themselves, and for that the activations are quantized too, a row at a time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from farspan.kernels.formats.mxfp8 import scales_shape
from farspan.kernels.specs import FP8, cdiv
from farspan.kernels.triton.gemm.tile import activate, load_tile
from farspan.kernels.triton.runtime import tiles
from farspan.kernels.triton.runtime.chip import Chip
from farspan.kernels.triton.runtime.fp8 import BLOCK, NAN_SCALE, expand, stored_as


@triton.jit
def _accumulate(
    codes: tl.tensor, scales: tl.tensor, x: tl.tensor, x_scales: tl.tensor | None, total: tl.tensor
) -> tl.tensor:
    if x_scales is None:
        total = tl.dot(expand(codes, scales, x.dtype), x, total, input_precision="ieee")
    else:
        total = tl.dot_scaled(codes, scales, "e4m3", x, x_scales, "e4m3", total)
    return total


@triton.jit
def scaled_product_tile(
    x: tl.tensor,
    x_scales: tl.tensor | None,
    row: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    column: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    DEPTH: tl.constexpr,
    GATE: tl.constexpr,
) -> tl.tensor:
    """Like `product_tile`, for rows `row` (int64) of `x`, which holds codes if it comes with `x_scales`."""
    EVEN: tl.constexpr = K % DEPTH == 0
    BLOCKS: tl.constexpr = K // BLOCK
    channel, block = tl.arange(0, DEPTH), tl.arange(0, DEPTH // BLOCK)[None, :]
    if N // column.shape[0] * column.shape[0] != N:
        column = tl.minimum(column, N - 1)
    x_pointers = x + row[None, :] * K + channel[:, None]
    code_pointers = codes + column.to(tl.int64)[:, None] * K + channel[None, :]
    scale_pointers = scales + column.to(tl.int64)[:, None] * BLOCKS + block
    total = tl.zeros((column.shape[0], row.shape[0]), tl.float32)
    up = tl.zeros_like(total)
    for step in range((K + DEPTH - 1) // DEPTH):
        inside, blocks_inside = channel < K - step * DEPTH, block < BLOCKS - step * (DEPTH // BLOCK)
        inputs = load_tile(x_pointers, inside[:, None], EVEN)
        input_scales = None
        if x_scales is not None:
            place = row[:, None] * BLOCKS + step * (DEPTH // BLOCK) + block
            input_scales = load_tile(x_scales + place, blocks_inside, EVEN)
        weights = load_tile(code_pointers, inside[None, :], EVEN)
        total = _accumulate(weights, load_tile(scale_pointers, blocks_inside, EVEN), inputs, input_scales, total)
        if GATE is not None:
            weights = load_tile(code_pointers + N * K, inside[None, :], EVEN)
            up_scales = load_tile(scale_pointers + N * BLOCKS, blocks_inside, EVEN)
            if x_scales is not None:
                # Triton 3.6 cannot give one tile of scales to two Blackwell products. The hint keeps the loads apart.
                input_scales = tl.load(x_scales + place, blocks_inside, 0, eviction_policy="evict_last")
            up = _accumulate(weights, up_scales, inputs, input_scales, up)
        x_pointers += DEPTH
        code_pointers += DEPTH
        scale_pointers += DEPTH // BLOCK
    if GATE is not None:
        total = activate(total, up, GATE)
    return total


@triton.jit(do_not_specialize=["num_blocks"])
def _quantize_kernel(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, num_blocks: tl.tensor, BLOCKS: tl.constexpr
) -> None:
    """The arithmetic of `mxfp8.quantize`."""
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    place, real = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], block < num_blocks
    values = tl.load(x + place, real[:, None], 0.0).to(tl.float32)
    largest = tl.minimum(tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1), 0x7F800000)
    exponent = tl.maximum(((largest + 0x1FFFFF) >> 23) - 8, 0)
    values *= ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
    tl.store(codes + place, stored_as(values, codes.dtype.element_ty), real[:, None])
    tl.store(scales + block, tl.where(largest == 0x7F800000, NAN_SCALE, exponent).to(tl.uint8), real)


def operands(chip: Chip, x: Tensor, weight_scales: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """`x` as a product with those weights reads it: as it is, or as codes and scales."""
    if weight_scales is None or not tiles.multiplies_codes(chip, x.dtype):
        return x, None
    codes, scales = torch.empty_like(x, dtype=FP8), x.new_empty(scales_shape(x.shape), dtype=torch.uint8)
    blocks = tiles.rows_per_program(x, 64)
    _quantize_kernel[(cdiv(scales.numel(), blocks),)](
        x, codes, scales, scales.numel(), BLOCKS=blocks, enable_fp_fusion=False
    )
    return codes, scales
