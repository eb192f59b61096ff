"""Arithmetic and single passes over a row for the CPU sampling kernels, in loops that LLVM turns into vector code.

`x` is a float32 view of a row. Numba widens integer results to 64 bits; the casts back keep the vectors narrow.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from farspan.kernels.cpu.runtime.intrinsics import native

_ROUNDER = np.float32(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
_LOWEST_EXPONENT = np.float32(-100)  # far under one unit of mass, and clear of slow subnormal values
# 2 ** x on [-0.5, 0.5], highest power first: Taylor's series, whose error at this degree is below one rounding.
_EXP2 = tuple(np.float32(math.log(2) ** n / math.factorial(n)) for n in range(7, -1, -1))
_INFINITY_KEY = 0x7F800000


@intrinsic
def _multiply_add(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = args[0].type
        function = builder.module.declare_intrinsic("llvm.fma", [kind], ir.FunctionType(kind, [kind] * 3))
        return builder.call(function, args)

    return types.float32(types.float32, types.float32, types.float32), emit


@native
def exponent_scale(temperature: float) -> Any:
    return np.float32(math.log2(math.e) / temperature)


@native
def relative_probability(logit: Any, peak: Any, scale: Any) -> Any:
    """exp((logit - peak) / temperature), but no less than 2 ** -100."""
    exponent = (logit - peak) * scale
    exponent = exponent if exponent > _LOWEST_EXPONENT else _LOWEST_EXPONENT
    rounded = np.float32(exponent + _ROUNDER)
    fraction = exponent - (rounded - _ROUNDER)
    power = _multiply_add(_multiply_add(_EXP2[0], fraction, _EXP2[1]), fraction, _EXP2[2])
    power = _multiply_add(_multiply_add(power, fraction, _EXP2[3]), fraction, _EXP2[4])
    power = _multiply_add(_multiply_add(power, fraction, _EXP2[5]), fraction, _EXP2[6])
    power = np.float32(_multiply_add(power, fraction, _EXP2[7]))
    return np.int32(power.view(np.int32) + (rounded.view(np.int32) << 23)).view(np.float32)


@native
def mass_of(logit: Any, peak: Any, scale: Any, unit: Any) -> Any:
    return np.int64(relative_probability(logit, peak, scale) * unit)


@native
def extremes(x: Any, size: int) -> tuple[Any, Any]:
    """The lowest and the highest logit. The highest is not finite if the row has no distribution."""
    low, high = np.int32(_INFINITY_KEY), np.int32(-_INFINITY_KEY - 1)
    for i in range(size):
        key = _flip(np.float32(x[i]).view(np.int32))
        low, high = min(low, key), max(high, key)
    if low < -_INFINITY_KEY - 1:  # NaN with its sign bit set
        high = low
    return np.int32(_flip(low)).view(np.float32), np.int32(_flip(high)).view(np.float32)


@native
def _flip(bits: Any) -> Any:
    """Between a float's bits and an integer that sorts as the float does."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@native
def count_between(x: Any, begin: int, end: int, low: Any, high: Any) -> Any:
    count = np.int32(0)
    for i in range(begin, end):
        count = np.int32(count + ((x[i] >= low) & (x[i] <= high)))
    return count


@native
def nth_tie(x: Any, size: int, cut: Any, ties: int, block: int) -> int:
    """The id of token number `ties`, counting from 1, among those whose logit is `cut`."""
    seen = 0
    for begin in range(0, size, block):
        end = min(begin + block, size)
        in_block = count_between(x, begin, end, cut, cut)
        if seen + in_block < ties:
            seen += in_block
            continue
        for i in range(begin, end):
            seen += x[i] == cut
            if seen == ties:
                return i
    return size
