"""Products with quantized weights on a GPU, in one of three ways. `runtime/methods.py` chooses.

Where the activations' type holds a code times its scale, each tile of weights is expanded and multiplied as usual.
Otherwise the codes alone are, and each group's partial sum is scaled in float32. Block-scaled matrix instructions take
the codes and scales themselves, and for that the activations are quantized to MXFP8, a row at a time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from farspan.kernels.formats import matrix
from farspan.kernels.specs import FP8, cdiv
from farspan.kernels.triton.gemm.dequantize import code_values, load_by_group, load_codes, load_weights, scale_values
from farspan.kernels.triton.gemm.tile import load_tile
from farspan.kernels.triton.runtime import tiles
from farspan.kernels.triton.runtime.fp8 import stored_as

_BLOCK = tl.constexpr(matrix.MXFP8.group)
_NAN_SCALE = tl.constexpr(matrix.NAN_SCALE)


@triton.jit
def _load_inputs(
    x_rows: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, K: tl.constexpr, EVEN: tl.constexpr
) -> tl.tensor:
    channel = first + tl.arange(0, COUNT)[:, None]
    return load_tile(x_rows[None, :] + channel, channel < K, EVEN)


@triton.jit
def _piece(values: tl.tensor, INDEX: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """One of COUNT equal runs of columns. Triton cannot slice a tile, but it can halve one."""
    if COUNT > 1:
        low, high = values.reshape(values.shape[0], 2, values.shape[1] // 2).permute(0, 2, 1).split()
        values = _piece(low if INDEX < COUNT // 2 else high, INDEX % (COUNT // 2), COUNT // 2)
    return values


@triton.jit
def _add_step(
    total: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor | None,
    row: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    weight_row: tl.tensor,
    step: tl.tensor,
    K: tl.constexpr,
    DEPTH: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tensor:
    """`total` plus the products of DEPTH more inputs. Gate and up load the same inputs, which Triton does once."""
    EVEN: tl.constexpr = K % DEPTH == 0
    x_rows = x + row * K
    if x_scales is not None:
        block = step * (DEPTH // _BLOCK) + tl.arange(0, DEPTH // _BLOCK)[None, :]
        place = row[:, None] * (K // _BLOCK) + block
        inputs = _load_inputs(x_rows, step * DEPTH, DEPTH, K, EVEN)
        input_scales = tl.load(x_scales + place, block < K // _BLOCK, 0, eviction_policy=EVICTION)
        packed = load_codes(codes, weight_row, step, K, DEPTH, CODE)
        factors = load_by_group(scales, weight_row, step, K, DEPTH, GROUP, GROUP)
        # The interpreter of Triton 3.7 takes no plain string as a format.
        total = tl.dot_scaled(packed, factors, tl.constexpr(CODE), inputs, input_scales, tl.constexpr("e4m3"), total)
    elif SPAN == 0:
        inputs = _load_inputs(x_rows, step * DEPTH, DEPTH, K, EVEN)
        weights = load_weights(codes, scales, zeros, weight_row, step, K, DEPTH, CODE, GROUP, inputs.dtype)
        total = tl.dot(weights, inputs, total, input_precision="ieee")
    else:
        # Several groups are loaded together, since one may be only 8 bytes of a row.
        COUNT: tl.constexpr = DEPTH // SPAN
        packed = load_codes(codes, weight_row, step, K, DEPTH, CODE)
        factors = scale_values(load_by_group(scales, weight_row, step, K, DEPTH, GROUP, SPAN))
        if zeros is not None:
            zeros = load_by_group(zeros, weight_row, step, K, DEPTH, GROUP, SPAN)
        weights = code_values(packed, zeros, CODE, x.dtype.element_ty)
        for index in tl.static_range(COUNT):
            inputs = _load_inputs(x_rows, step * DEPTH + index * SPAN, SPAN, K, EVEN)
            total = tl.fma(tl.dot(_piece(weights, index, COUNT), inputs), _piece(factors, index, COUNT), total)
    return total


@triton.jit
def quantized_product_tile(
    x: tl.tensor,
    x_scales: tl.tensor | None,
    row: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    row_scales: tl.tensor | None,
    weight_row: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    DEPTH: tl.constexpr,
    GATE: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Like `product_tile`, for rows `row` of `x` and `weight_row` of a stack, both int64.

    `x` holds codes if it comes with `x_scales`. Unless SPAN is 0, the sum of every SPAN inputs is scaled by itself.
    """
    total = tl.zeros((weight_row.shape[0], row.shape[0]), tl.float32)
    up = tl.zeros_like(total)
    for step in range((K + DEPTH - 1) // DEPTH):
        total = _add_step(
            total, x, x_scales, row, codes, scales, zeros, weight_row, step, K, DEPTH, CODE, GROUP, SPAN, ""
        )
        if GATE is not None:
            # Triton 3.6 cannot give one tile of scales to two Blackwell products. The hint keeps the loads apart.
            up = _add_step(
                up,
                x,
                x_scales,
                row,
                codes,
                scales,
                zeros,
                weight_row + N,
                step,
                K,
                DEPTH,
                CODE,
                GROUP,
                SPAN,
                "evict_last",
            )
    if row_scales is not None:
        total *= tl.load(row_scales + weight_row)[:, None]
        if GATE is not None:
            up *= tl.load(row_scales + weight_row + N)[:, None]
    return total, up


@triton.jit(do_not_specialize=["num_blocks"])
def _quantize_kernel(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, num_blocks: tl.tensor, BLOCKS: tl.constexpr
) -> None:
    """The arithmetic of `formats.quantize` for MXFP8."""
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    place, real = block[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :], block < num_blocks
    values = tl.load(x + place, real[:, None], 0.0).to(tl.float32)
    largest = tl.minimum(tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1), 0x7F800000)
    exponent = tl.maximum(((largest + 0x1FFFFF) >> 23) - 8, 0)
    values *= ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
    tl.store(codes + place, stored_as(values, codes.dtype.element_ty), real[:, None])
    tl.store(scales + block, tl.where(largest == 0x7F800000, _NAN_SCALE, exponent).to(tl.uint8), real)


def quantize_activations(x: Tensor) -> tuple[Tensor, Tensor]:
    """MXFP8 codes and scales."""
    codes = torch.empty_like(x, dtype=FP8)
    scales = x.new_empty(len(x), matrix.MXFP8.num_groups(x.shape[1]), dtype=torch.uint8)
    blocks = tiles.rows_per_program(x, 64)
    _quantize_kernel[(cdiv(scales.numel(), blocks),)](
        x, codes, scales, scales.numel(), BLOCKS=blocks, enable_fp_fusion=False
    )
    return codes, scales
