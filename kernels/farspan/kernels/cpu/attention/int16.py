"""Vector routines for attention in 16-bit block fixed point, on a copy of the page that is quantized on demand.

Keys are quantized by column, like weights. Values have a scale per token, which is multiplied into that token's softmax
weight, so that no slot affects another. Their column norms are then unknown, so the sum of a row's weights bounds the
products.
"""

import functools
import operator

from llvmlite import ir

from farspan.kernels.cpu.attention.softmax import SCORE_ROWS, SCORE_STRIDE, find_factors, find_largest
from farspan.kernels.cpu.gemm.description import PACK_B_PARAMETERS
from farspan.kernels.cpu.gemm.fixed_point import (
    LARGEST_LEVEL,
    ROW_HEADER_BYTES,
    SMALLEST_SCALE,
    STEP_BYTES,
    magnitudes,
    pair_levels,
    power_scales,
)
from farspan.kernels.cpu.runtime.emitter import EXP2_FLOOR, F32, I16, I64, POINTER, Emitter, Value, Variable
from farspan.kernels.specs import PAGE_SIZE

_VALUE_BITS = 13
_WEIGHT_SUM = (1 << 31 - _VALUE_BITS) - PAGE_SIZE  # leaves room for rounding
_PANEL_BYTES = PAGE_SIZE // 2 * STEP_BYTES  # in the cache


def quantize_values_int16(e: Emitter) -> None:
    """Quantize a head's BF16 values into panels with column scales of 1, and write each token's scale to `scales`."""
    target, _, source, _, panels, _, scales, _ = e.parameters(*PACK_B_PARAMETERS)
    offsets, steps = range(0, STEP_BYTES, e.vector_bytes), panels.like(PAGE_SIZE // 2)
    factors = e.stack(4 * PAGE_SIZE)
    for step in e.loop(steps):
        peak = Variable(magnitudes(e, e.constant(0, e.words)))
        for panel in e.loop(panels):
            place = source + panel * _PANEL_BYTES + step * STEP_BYTES
            sizes = (magnitudes(e, e.load(place + offset, e.words)) for offset in offsets)
            peak.value = peak.value.at_least(functools.reduce(Value.at_least, sizes))
        peaks = e.across_lanes(
            peak.value.bits_as(e.words), lambda a, b: magnitudes(e, a).at_least(magnitudes(e, b)).bits_as(e.words)
        )
        e.store(scales + step * 4, e.first_lane(peaks))
    for token in reversed(range(0, PAGE_SIZE, e.isa.lanes)):  # in place: float32 scales overwrite int16 maxima
        peaks = e.load(scales + 2 * token, ir.VectorType(I16, e.isa.lanes))
        exponents = peaks.widened(e.words) >> 7
        for place, vector in zip((factors, scales), power_scales(e, exponents, _VALUE_BITS, exponents), strict=True):
            e.store(place + 4 * token, vector)
    for panel in e.loop(panels):
        start = target + panel * (_PANEL_BYTES + STEP_BYTES)
        for offset in offsets:
            e.store(start + offset, e.constant(1.0))
        for step in e.loop(steps):
            low, high = (e.broadcast(e.load(factors + step * 8 + offset, F32)) for offset in (0, 4))
            for offset in offsets:
                pairs = e.load(source + panel * _PANEL_BYTES + step * STEP_BYTES + offset, e.words)
                e.store(start + (step + 1) * STEP_BYTES + offset, pair_levels(e, pairs, low, high))


def softmax_update_int16(e: Emitter) -> None:
    """`softmax_update` with int16 weights, for values with the per-token `scales`."""
    scores, rows, totals, totals_stride, factors, scales = e.parameters(POINTER, I64, POINTER, I64, POINTER, POINTER)
    find_largest(e, scores, rows, factors)
    units = e.stack(SCORE_ROWS * 4)
    for row in e.loop(rows):
        start, largest = scores + row * SCORE_STRIDE, e.broadcast(e.load(factors + row * 8, F32))
        total, scaled_total, peak = (Variable(e.constant(0.0)) for _ in range(3))
        for turn in e.loop(rows.like(PAGE_SIZE // e.isa.lanes // 4)):
            for offset in ((turn * 4 + part) * e.vector_bytes for part in range(4)):
                below = e.load(start + offset) - largest
                weights = e.exp2(below, coarse=True)
                scaled = (weights * e.load(scales + offset)).masked_fill(below.compare("<", EXP2_FLOOR), 0.0)
                e.store(start + offset, scaled)
                total.value += weights
                scaled_total.value += scaled
                peak.value = peak.value.at_least(scaled)
        e.store(factors + row * 8 + 4, e.first_lane(e.across_lanes(total.value, operator.add)))
        unit = e.across_lanes(scaled_total.value, operator.add) * (1 / _WEIGHT_SUM)
        unit = unit.at_least(e.across_lanes(peak.value, Value.at_least) * (1 / LARGEST_LEVEL))
        e.store(units + row * 4, e.first_lane(unit.at_least(SMALLEST_SCALE)))
    find_factors(e, rows, totals, totals_stride, factors)
    for row in e.loop(rows):
        start, unit = scores + row * SCORE_STRIDE, e.broadcast(e.load(units + row * 4, F32))
        factor = unit.like(1.0) / unit
        for token in range(0, PAGE_SIZE, 2 * e.isa.lanes):
            halves = [e.load(start + 4 * token + half) * factor for half in (0, e.vector_bytes)]
            e.store(start + ROW_HEADER_BYTES + 2 * token, _nearest_shorts(e, *halves))
        e.store(start, e.first_lane(unit))


def _nearest_shorts(e: Emitter, first: Value, second: Value) -> Value:
    lanes = e.isa.lanes
    words = (e.call(f"llvm.lrint.v{lanes}i32.v{lanes}f32", e.words, vector) for vector in (first, second))
    pack = "llvm.x86.avx2.packssdw" if lanes == 8 else "llvm.x86.avx512.packssdw.512"
    packed = e.call(pack, ir.VectorType(I16, 2 * lanes), *words).bits_as(e.words)
    order = [word + 2 * source + part for source in range(2) for word in range(0, lanes, 4) for part in range(2)]
    return e.shuffle(packed, order)  # the instruction packs each 128-bit lane separately
