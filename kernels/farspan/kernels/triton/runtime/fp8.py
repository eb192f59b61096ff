"""E4M3 numbers inside GPU kernels."""

import triton
import triton.language as tl

from farspan.kernels import specs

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
