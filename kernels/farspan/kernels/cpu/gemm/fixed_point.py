"""16-bit block fixed point, which AVX2 multiplies about 1.5 times as fast as float32, and AVX-512 VNNI twice.

A block is up to `FIXED_BLOCK` consecutive values of a row or a column: a float32 scale, and an int16 level for each
value. The scales bound the L2 norms of the two sides' levels, so by Cauchy-Schwarz a block's sum of products fits in 32
bits. Partial sums may wrap around, which leaves the total right. A block with NaN or an infinity has a scale of NaN.

A column's scale is a power of two, so all but the smallest of its BF16 values keep their bits.
"""

import math
import operator

from llvmlite import ir

from farspan.kernels.cpu.gemm.description import PACK_A_PARAMETERS, PACK_B_PARAMETERS, Layout
from farspan.kernels.cpu.runtime.emitter import F32, F64, I16, ROUNDER, Emitter, Value, Variable

FIXED_BLOCK = 256
FIXED_WIDTH = 16  # columns in a panel
STEP_BYTES = 4 * FIXED_WIDTH  # two levels of each column; or their scales, with which a panel's block starts
BLOCK_STEPS = FIXED_BLOCK // 2
ROW_HEADER_BYTES = 32  # a row's block starts with its scale, padded to a vector
LARGEST_LEVEL = 32767
SMALLEST_SCALE = 2.0**-126

# Tiles take four values along K at a time, so a panel is padded with zeros.
FIXED_ROWS, FIXED_PANELS = Layout(2, 4, FIXED_BLOCK, ROW_HEADER_BYTES), Layout(2, 4, FIXED_BLOCK, 4)

_COLUMN_NORM_BITS = 15
_ROW_NORM = 65_500  # rounding adds up to 8 to either norm, and their product stays below 2 ** 31
_SAFE_BINADES = 50  # within 2 ** +-50, a block's squares neither overflow nor underflow
_INFINITY_BITS = 0x7F800000


def quantize_row(e: Emitter) -> None:
    """Pack a row as fixed-point blocks."""
    target, source, k, scale = e.parameters(*PACK_A_PARAMETERS)
    doubles = ir.VectorType(F64, e.isa.lanes)
    for block in e.loop((k + (FIXED_BLOCK - 1)) / FIXED_BLOCK):
        start, count = source + block * (4 * FIXED_BLOCK), (k - block * FIXED_BLOCK).at_most(FIXED_BLOCK)
        header = target + block * (ROW_HEADER_BYTES + 2 * FIXED_BLOCK)
        peaks, squares = Variable(e.constant(0, e.words)), Variable(e.constant(0.0, doubles))
        for _, values in e.vectors(start, count):
            peaks.value = peaks.value.at_least(values.bits_as(e.words) & 0x7FFFFFFF)  # NaN's bits are the highest
            wide = values.converted(doubles)
            squares.value = e.fma(wide, wide, squares.value)
        peak_bits = e.first_lane(e.across_lanes(peaks.value, Value.at_least))
        norm = e.call("llvm.sqrt.f64", F64, e.first_lane(e.across_lanes(squares.value, operator.add)))
        unit = (peak_bits.bits_as(F32).converted(F64) / LARGEST_LEVEL).at_least(norm / _ROW_NORM)
        unit = unit.at_least(SMALLEST_SCALE)
        e.store(header, (unit * scale).converted(F32).masked_fill(peak_bits.compare(">=", _INFINITY_BITS), math.nan))
        factor = e.broadcast((unit.like(1.0) / unit).converted(F32))
        for index, values in e.vectors(start, count):
            levels = (values * factor + ROUNDER).bits_as(e.words).converted(ir.VectorType(I16, e.isa.lanes))
            e.store(header + ROW_HEADER_BYTES + index * 2, levels)


def magnitudes(e: Emitter, pairs: Value) -> Value:
    """The absolute values of BF16 pairs as 16-bit integers, which sort in the same order."""
    return (pairs & 0x7FFF7FFF).bits_as(ir.VectorType(I16, 2 * e.isa.lanes))


def power_scales(e: Emitter, exponent: Value, bits: int, peak_exponent: Value) -> tuple[Value, Value]:
    """The factor that brings numbers with up to this biased exponent below `2 ** bits`, and its inverse, the scale."""
    biased = (exponent - (bits - 1)).at_least(1)
    factor, scale = ((power << 23).bits_as(e.floats) for power in (biased.like(254) - biased, biased))
    return factor, scale.masked_fill(peak_exponent.compare("==", 255), math.nan)


def pair_levels(e: Emitter, pairs: Value, low_factor: Value, high_factor: Value) -> Value:
    """Each lane's two BF16 values times their factors, as the nearest int16 values."""
    low = e.fma(e.low_halves(pairs), low_factor, ROUNDER).bits_as(e.words)
    high = e.fma(e.high_halves(pairs), high_factor, ROUNDER).bits_as(e.words)
    return (low & 0xFFFF) | (high << 16)


def quantize_panels(e: Emitter) -> None:
    """Pack BF16 panels as fixed-point blocks, with a scale for each column of a block."""
    target, target_stride, source, source_stride, panels, k, _, prefetch_ptr = e.parameters(*PACK_B_PARAMETERS)
    steps = (k + 1) >> 1
    for panel in e.loop(panels):
        for block in e.loop((steps + (BLOCK_STEPS - 1)) / BLOCK_STEPS):
            offset = panel * source_stride + block * (BLOCK_STEPS * STEP_BYTES)
            start = target + panel * target_stride + block * ((BLOCK_STEPS + 1) * STEP_BYTES)
            count = (steps - block * BLOCK_STEPS).at_most(BLOCK_STEPS)
            _quantize_block(e, start, source + offset, count, prefetch_ptr + offset)


def _quantize_block(e: Emitter, target: Value, source: Value, steps: Value, prefetch_ptr: Value) -> None:
    """Quantize one block in two passes, which prefetch the block after `source` and the one at `prefetch_ptr`."""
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
            e, (norm.bits_as(e.words) >> 23).masked_fill(unsafe, most), _COLUMN_NORM_BITS, peak_exponent
        )
        e.store(target + offset, scale)
        factors.append(factor)
    for step in e.loop(steps):
        e.prefetch(prefetch_ptr + step * STEP_BYTES)
        for offset, factor in zip(offsets, factors, strict=True):
            pairs = e.load(source + step * STEP_BYTES + offset, e.words)
            e.store(target + (step + 1) * STEP_BYTES + offset, pair_levels(e, pairs, factor, factor))
