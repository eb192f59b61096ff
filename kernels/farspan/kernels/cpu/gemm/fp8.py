"""E4M3 codes on the CPU: vectors of them for routines, and single ones for drivers."""

import math

from llvmlite import ir
from numpy import float32, int32

from farspan.kernels.cpu.runtime.emitter import I16, Emitter, Value
from farspan.kernels.cpu.runtime.intrinsics import native
from farspan.kernels.formats.matrix import MXFP8, NAN_SCALE

BLOCK = MXFP8.group

WIDENED_SHIFT = 8
"""`widen` gives values divided by 2 to this power."""

SHIFTED_SHIFT = 120
"""Likewise for `shift_into_place`."""


def _code_on_top(e: Emitter, place: Value, columns: int, second: bool) -> Value:
    pairs = e.load(place, ir.VectorType(I16, columns))
    return pairs if second else pairs << 8


def widen(e: Emitter, place: Value, columns: int, second: bool, with_nan: bool = True) -> list[Value]:
    """Float vectors of the first or second codes in `columns` pairs.

    A code's bits make a float16, which the processor widens at full speed even if it is subnormal. Without
    `with_nan`, NaN's code is taken for 480.
    """
    halves = _code_on_top(e, place, columns, second).signed_shift(1) & ~0x407F
    if with_nan:
        halves |= (halves + 0x80) & 0x4000  # only NaN's code carries into the top bit of the exponent
    parts = [e.shuffle(halves, range(first, first + e.isa.lanes)) for first in range(0, columns, e.isa.lanes)]
    if e.isa.half_floats:
        kind = ir.VectorType(ir.HalfType(), e.isa.lanes)
        return [part.bits_as(kind).converted(e.floats) for part in parts]
    words = [Value(e.builder, e.builder.sext(part.raw, e.words)) for part in parts]
    return [
        (((word << 13) & ~0x78000000).bits_as(e.floats) * 2.0**112).masked_fill(
            (word & 0x4000).compare("!=", 0), math.nan
        )
        for word in words
    ]


def shift_into_place(e: Emitter, place: Value, second: bool) -> list[Value]:
    """Like `widen` for two vectors of columns, in half the instructions. Returns the even columns, then the odd.

    A code's bits make a float32 directly. So subnormal codes stay subnormal, and NaN's code is taken for 480.
    """
    pairs = _code_on_top(e, place, 2 * e.isa.lanes, second).signed_shift(4).bits_as(e.words)
    return [(word & ~0x780FFFFF).bits_as(e.floats) for word in (pairs << 16, pairs)]


def scale_factors(e: Emitter, scales: Value) -> list[Value]:
    """Two powers of two that turn widened codes into weights. Their product may overflow float32."""
    half = (scales >> 1) + 64
    first, second = ((exponent << 23).bits_as(e.floats) for exponent in (half, scales - half + (127 + WIDENED_SHIFT)))
    return [first, second.masked_fill(scales.compare("==", NAN_SCALE), math.nan)]


@native
def to_code(value: float) -> int:
    """The nearest E4M3 code, ties to even, saturating at 448."""
    size = abs(float32(value))
    bits = int(float32(min(size, float32(448.0))).view(int32))
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    subnormal = int(float32(size + float32(2.0**14)).view(int32)) & 0xF  # the sum is rounded to a multiple of 2 ** -9
    code = 0x7F if math.isnan(size) else subnormal if size < 2.0**-6 else normal
    return code | (int(float32(value).view(int32)) >> 24 & 0x80)
