"""16-bit block fixed point, which AVX2 multiplies half as fast again as float32.

A block is up to `FIXED_BLOCK` consecutive depths of a row or a column: a float32 scale, and an int16 level for each
value. The scales bound the L2 norms of the two sides' levels, so by Cauchy-Schwarz a block's sum of products fits in 32
bits. Partial sums may wrap around, which leaves the total right. A block with NaN or an infinity has a scale of NaN.

A column's scale is a power of two, so all but the smallest of its BF16 values keep their bits.
"""

import math

from llvmlite import ir
from numpy import float32, int32

from farspan.kernels.cpu.runtime.emitter import I16, I64, POINTER, ROUNDER, Emitter, Value, Variable
from farspan.kernels.cpu.runtime.intrinsics import ceil_div, float32s, int32s, native, native_sum, uint16s

FIXED_BLOCK = 256
FIXED_WIDTH = 16  # columns in a panel
STEP_BYTES = 4 * FIXED_WIDTH  # two levels of each column; or their scales, with which a panel's block starts
BLOCK_STEPS = FIXED_BLOCK // 2
ROW_HEADER_BYTES = 32  # a row's block starts with its scale, padded to a vector
LARGEST_LEVEL = 32767
SMALLEST_SCALE = 2.0**-126

_COLUMN_NORM_BITS = 15
_ROW_NORM = 65_500  # rounding adds up to 8 to either norm, and their product stays below 2 ** 31
_SAFE_BINADES = 50  # within so many of 1, a block's squares neither overflow nor vanish
_INFINITY_BITS = 0x7F800000


@native
def fixed_row_bytes(depth: int) -> int:
    return ceil_div(depth, FIXED_BLOCK) * ROW_HEADER_BYTES + ceil_div(depth, 4) * 8


@native
def fixed_panel_bytes(depth: int) -> int:
    """Tiles take four depths at a time, so a panel is padded with zeros."""
    return (ceil_div(depth, FIXED_BLOCK) + ceil_div(depth, 4) * 2) * STEP_BYTES


@native
def fix_row(target: int, source: int, depth: int, scale: float) -> None:
    """Write float32 values times `scale` as a row of blocks."""
    for first in range(0, depth, FIXED_BLOCK):
        count, values = min(FIXED_BLOCK, depth - first), float32s(source + 4 * first)
        header = target + fixed_row_bytes(first)
        peak_bits, squares = _measure(source + 4 * first, count)
        peak = float(int32(peak_bits).view(float32))
        unit = max(SMALLEST_SCALE, max(peak / LARGEST_LEVEL, math.sqrt(squares) / _ROW_NORM))
        float32s(header)[0] = unit * scale if peak_bits < _INFINITY_BITS else math.nan
        factor, levels = float32(1.0 / unit), uint16s(header + ROW_HEADER_BYTES)
        for i in range(count):
            levels[i] = float32(values[i] * factor + float32(ROUNDER)).view(int32)


@native_sum
def _measure(source: int, count: int) -> tuple[int32, float]:
    """The bits of the largest magnitude, among which NaN is the highest, and the sum of squares."""
    peak, squares = int32(0), 0.0
    for i in range(count):
        peak = max(peak, int32(int32s(source)[i] & 0x7FFFFFFF))
        value = float32s(source)[i] * 1.0
        squares += value * value
    return peak, squares


def magnitudes(e: Emitter, pairs: Value) -> Value:
    """Of BF16 pairs, as 16-bit integers, which have the same order."""
    return (pairs & 0x7FFF7FFF).bits_as(ir.VectorType(I16, 2 * e.isa.lanes))


def power_scales(e: Emitter, exponent: Value, bits: int, peak_exponent: Value) -> tuple[Value, Value]:
    """The factor that brings numbers with up to this biased exponent below `2 ** bits`, and its inverse, the scale."""
    biased = (exponent - (bits - 1)).at_least(1)
    factor, scale = ((power << 23).bits_as(e.floats) for power in (biased.like(254) - biased, biased))
    return factor, scale.unless(peak_exponent.compare("==", 255), math.nan)


def pair_levels(e: Emitter, pairs: Value, low_factor: Value, high_factor: Value) -> Value:
    """Each lane's two BF16 values times their factors, as the nearest int16 values."""
    low = e.fma(e.low_halves(pairs), low_factor, ROUNDER).bits_as(e.words)
    high = e.fma(e.high_halves(pairs), high_factor, ROUNDER).bits_as(e.words)
    return (low & 0xFFFF) | (high << 16)


def fix_columns(e: Emitter) -> None:
    """Turn `steps` steps of a BF16 panel into one block at `target`, which may lie a step before `source`.

    It prefetches as many bytes after those of `source`, and at `following`.
    """
    source, target, steps, following = e.parameters(POINTER, POINTER, I64, POINTER)
    offsets = range(0, STEP_BYTES, e.vector_bytes)
    peaks = [Variable(magnitudes(e, e.constant(0, e.words))) for _ in offsets]
    squares = [[Variable(e.constant(0.0)) for _ in range(2)] for _ in offsets]
    for step in e.loop(steps):
        e.prefetch(source + (steps + step) * STEP_BYTES)
        for offset, peak, totals in zip(offsets, peaks, squares, strict=True):
            pairs = e.load(source + step * STEP_BYTES + offset, e.words)
            peak.value = peak.value.at_least(magnitudes(e, pairs))
            for total, half in zip(totals, (e.low_halves(pairs), e.high_halves(pairs)), strict=True):
                total.value = e.fma(half, half, total.value)

    factors = []
    for offset, peak, (low, high) in zip(offsets, peaks, squares, strict=True):
        both = peak.value.bits_as(e.words)
        peak_exponent = (both & 0xFFFF).at_least(both >> 16) >> 7
        norm = e.call(f"llvm.sqrt.v{e.isa.lanes}f32", e.floats, low.value + high.value) * (1 + 2.0**-10)
        unsafe = peak_exponent.compare("<", 127 - _SAFE_BINADES) | peak_exponent.compare(">", 127 + _SAFE_BINADES)
        most = peak_exponent + math.ceil(math.log2(FIXED_BLOCK) / 2)
        factor, scale = power_scales(
            e, (norm.bits_as(e.words) >> 23).unless(unsafe, most), _COLUMN_NORM_BITS, peak_exponent
        )
        e.store(target + offset, scale)
        factors.append(factor)
    for step in e.loop(steps):
        e.prefetch(following + step * STEP_BYTES)
        for offset, factor in zip(offsets, factors, strict=True):
            pairs = e.load(source + step * STEP_BYTES + offset, e.words)
            e.store(target + (step + 1) * STEP_BYTES + offset, pair_levels(e, pairs, factor, factor))
