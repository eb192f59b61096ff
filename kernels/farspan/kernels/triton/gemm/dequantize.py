"""Loads tiles of a `QuantizedMatrix` and decodes them, inside GPU kernels.

A tile is DEPTH inputs of the rows `row` (int64), which are numbered through the whole stack of matrices.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from farspan.kernels.formats.matrix import NAN_SCALE, Weight
from farspan.kernels.specs import FP8
from farspan.kernels.triton.gemm.tile import load_tile
from farspan.kernels.triton.runtime.fp8 import widened

_NAN_SCALE_BITS = tl.constexpr(NAN_SCALE << 23)


def weight_arguments(weight: Weight) -> dict[str, Any]:
    """A matrix as kernels take it. E4M3 is typed as OCP's, which Triton converts in software on MI300."""
    if isinstance(weight, Tensor):
        return {"weights": weight, "scales": None, "zeros": None, "row_scales": None, "CODE": None, "GROUP": 0}
    form, (codes, scales, zeros, row_scales) = weight.format, weight.parts
    return {
        "weights": codes.view(FP8) if form.code == "e4m3" else codes,
        "scales": scales.view(FP8) if scales is not None and form.scale == "e4m3" else scales,
        "zeros": zeros,
        "row_scales": row_scales,
        "CODE": form.code,
        "GROUP": form.group,
    }


@triton.jit
def load_codes(
    codes: tl.tensor, row: tl.tensor, step: tl.tensor, K: tl.constexpr, DEPTH: tl.constexpr, CODE: tl.constexpr
) -> tl.tensor:
    """[rows, bytes], still packed."""
    IN_BYTE: tl.constexpr = 2 if CODE == "e2m1" or CODE == "int4" else 1
    byte = step * (DEPTH // IN_BYTE) + tl.arange(0, DEPTH // IN_BYTE)[None, :]
    return load_tile(codes + row[:, None] * (K // IN_BYTE) + byte, byte < K // IN_BYTE, K % DEPTH == 0)


@triton.jit
def load_by_group(
    values: tl.tensor,
    row: tl.tensor,
    step: tl.tensor,
    K: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """[rows, DEPTH / SPAN] scales or zeros: one for every SPAN inputs, which divides GROUP."""
    group = step * (DEPTH // SPAN) + tl.arange(0, DEPTH // SPAN)[None, :]
    if SPAN != GROUP:
        group //= GROUP // SPAN
    return load_tile(values + row[:, None] * (K // GROUP) + group, group < K // GROUP, K % DEPTH == 0)


@triton.jit
def scale_values(scales: tl.tensor) -> tl.tensor:
    """What the scales stand for, in float32. Bytes are E8M0, whose smallest value is subnormal."""
    if scales.dtype == tl.uint8:
        bits = tl.maximum(scales.to(tl.int32) << 23, 1 << 22)
        scales = tl.where(bits == _NAN_SCALE_BITS, 0x7FC00000, bits).to(tl.float32, bitcast=True)
    return scales.to(tl.float32)


@triton.jit
def _spread(pairs: tl.tensor) -> tl.tensor:
    """A byte's two codes in the two halves of a 32-bit word, so that one instruction works on both."""
    return (pairs.to(tl.uint32) * 0x1001) & 0x000F000F


@triton.jit
def _halves(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.interleave(words.to(tl.uint16), (words >> 16).to(tl.uint16)).to(dtype, bitcast=True)


@triton.jit
def _e2m1_values(pairs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A code's exponent becomes the lowest bits of a 16-bit float's, and a product corrects the bias."""
    words = _spread(pairs)
    if dtype == tl.bfloat16:
        values = _halves((words * 0x1040) & 0x81C081C0, tl.bfloat16) * tl.full((1, 1), 2.0**126, tl.float32).to(dtype)
    else:
        values = _halves((words << 12 | words << 9) & 0x8E008E00, tl.float16) * 2.0**14
    return values


@triton.jit
def _offset(integers: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`integers` plus 128 in BF16, or 1,024 in float16: their bits end the mantissa, which avoids a slow conversion."""
    return (integers.to(tl.uint16) | (0x4300 if dtype == tl.bfloat16 else 0x6400)).to(dtype, bitcast=True)


@triton.jit
def code_values(codes: tl.tensor, zeros: tl.tensor | None, CODE: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """[rows, inputs] of code - zero, which every `dtype` holds exactly. `zeros` divide a row evenly."""
    if CODE == "e4m3":
        values = widened(codes, dtype)
    elif CODE == "e2m1":
        values = _e2m1_values(codes, dtype)
    else:
        if CODE == "int4":
            codes = _halves(_spread(codes), tl.uint16)
        wide: tl.constexpr = dtype if CODE == "int4" and dtype == tl.bfloat16 else tl.float16
        if zeros is None:
            values = _offset(codes, wide) - _offset(tl.full((1, 1), 8 if CODE == "int4" else 128, tl.uint8), wide)
        else:
            values = tl.reshape(_by_group(_offset(codes, wide), zeros) - _offset(zeros, wide)[:, :, None], codes.shape)
    return values if values.dtype == dtype else values.to(tl.float32).to(dtype)


@triton.jit
def _by_group(values: tl.tensor, groups: tl.tensor) -> tl.tensor:
    return tl.reshape(values, (groups.shape[0], groups.shape[1], values.shape[1] // groups.shape[1]))


@triton.jit
def load_weights(
    codes: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    row: tl.tensor,
    step: tl.tensor,
    K: tl.constexpr,
    DEPTH: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """[rows, DEPTH] weights without their rows' scales: exact wherever `dtype` can hold them."""
    packed = load_codes(codes, row, step, K, DEPTH, CODE)
    if scales is None:
        values = code_values(packed, None, CODE, dtype)
    else:
        SPAN: tl.constexpr = GROUP & (0 - GROUP) if GROUP % DEPTH else DEPTH  # their greatest common divisor
        wide: tl.constexpr = tl.float32 if dtype == tl.float16 else dtype  # float16 cannot hold the scales
        factors = scale_values(load_by_group(scales, row, step, K, DEPTH, GROUP, SPAN)).to(wide)
        if zeros is not None:
            zeros = load_by_group(zeros, row, step, K, DEPTH, GROUP, SPAN)
        values = code_values(packed, zeros, CODE, wide)
        values = tl.reshape(_by_group(values, factors) * factors[:, :, None], values.shape).to(dtype)
    return values
