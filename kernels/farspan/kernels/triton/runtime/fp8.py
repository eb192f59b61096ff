"""E4M3 codes and E8M0 scales inside GPU kernels."""

import triton
import triton.language as tl

from farspan.kernels import specs
from farspan.kernels.formats import mxfp8

BLOCK = tl.constexpr(mxfp8.BLOCK)
NAN_SCALE = tl.constexpr(mxfp8.NAN_SCALE)
_MAX = tl.constexpr(specs.FP8_MAX)


@triton.jit
def stored_as(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Float32 `x` rounded to `dtype`. If that is fp8 it saturates, and NaN stays NaN."""
    if dtype.is_fp8():
        x = tl.where(x > _MAX, _MAX, tl.where(x < -_MAX, -_MAX, x))
    return x.to(dtype)


@triton.jit
def widened(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Stored values as `dtype`. Hopper turns fp8 into bfloat16 faster by way of float32 than directly."""
    if x.dtype.is_fp8() and dtype == tl.bfloat16:
        x = x.to(tl.float16).to(tl.float32)
    return x.to(dtype)


@triton.jit
def scale_factors(scales: tl.tensor) -> tl.tensor:
    """What the scales stand for, in float32. The smallest is subnormal."""
    bits = tl.maximum(scales.to(tl.int32) << 23, 1 << 22)
    return tl.where(bits == NAN_SCALE << 23, 0x7FC00000, bits).to(tl.float32, bitcast=True)


@triton.jit
def expand(codes: tl.tensor, scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The weights of `codes` [rows, inputs] and `scales` [rows, inputs / 32]: exact wherever `dtype` can hold them."""
    wide: tl.constexpr = tl.float32 if dtype == tl.float16 else dtype  # float16 cannot hold the factors
    blocks = tl.reshape(widened(codes, wide), (scales.shape[0], scales.shape[1], BLOCK))
    return tl.reshape(blocks * scale_factors(scales).to(wide)[:, :, None], codes.shape).to(dtype)
