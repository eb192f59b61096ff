"""Vector routines for FlashAttention's online softmax over one page.

A row's state is its accumulator (`value_dim` weighted sums of values), then its *totals*: the running maximum score and
the running sum of weights. Scores are scaled for base-2 exponentials.
"""

import operator
from collections.abc import Callable

from farspan.kernels.cpu.gemm.description import CACHE_LINE
from farspan.kernels.cpu.runtime.emitter import F32, I64, POINTER, Emitter, Value
from farspan.kernels.specs import PAGE_SIZE

SCORE_STRIDE = 4 * PAGE_SIZE + CACHE_LINE  # bytes between rows of scores
SCORE_ROWS = 32  # the most rows at once: all are multiplied by the keys, then the values, while those are in L1


def _page_vectors(e: Emitter, scores: Value) -> list[Value]:
    return [e.load(scores + offset) for offset in range(0, 4 * PAGE_SIZE, e.vector_bytes)]


def _reduce(e: Emitter, vectors: list[Value], combine: Callable[[Value, Value], Value]) -> Value:
    while len(vectors) > 1:
        vectors = [combine(a, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return e.across_lanes(vectors[0], combine)


def _update_totals(e: Emitter, totals: Value, largest: Value, weight: Value) -> tuple[Value, Value]:
    """Merge a partial maximum and sum into `totals`. Returns the rescale factors of the old and new accumulators."""
    old_largest, old_weight = (e.broadcast(e.load(totals + offset, F32)) for offset in (0, 4))
    new_largest = old_largest.at_least(largest)
    old, new = e.exp2(old_largest - new_largest), e.exp2(largest - new_largest)
    e.store(totals, e.first_lane(new_largest))
    e.store(totals + 4, e.first_lane(e.fma(weight, new, old_weight * old)))
    return old, new


def find_largest(e: Emitter, scores: Value, rows: Value, factors: Value) -> None:
    """Write each row's maximum score to the first of its two `factors`."""
    for row in e.loop(rows):
        largest = _reduce(e, _page_vectors(e, scores + row * SCORE_STRIDE), Value.at_least)
        e.store(factors + row * 8, e.first_lane(largest))


def find_factors(e: Emitter, rows: Value, totals: Value, totals_stride: Value, factors: Value) -> None:
    """Merge each row's maximum and sum, at `factors`, into its totals, and replace them by the rescale factors."""
    for row in e.loop(rows):
        largest, weight = (e.broadcast(e.load(factors + row * 8 + offset, F32)) for offset in (0, 4))
        rescales = _update_totals(e, totals + row * totals_stride, largest, weight)
        for offset, factor in zip((0, 4), rescales, strict=True):
            e.store(factors + row * 8 + offset, e.first_lane(factor))


def softmax_update(e: Emitter, bfloat16: bool) -> None:
    """Turn rows of scores into packed softmax weights in place, and write the `factors` for a tile's `BLEND`.

    Each pass covers all rows before the next begins, so that one row's latency hides behind another's.
    """
    scores, rows, totals, totals_stride, factors, _ = e.parameters(POINTER, I64, POINTER, I64, POINTER, POINTER)
    find_largest(e, scores, rows, factors)
    for row in e.loop(rows):
        start = scores + row * SCORE_STRIDE
        largest = e.broadcast(e.load(factors + row * 8, F32))
        total = e.constant(0.0)
        for offset in range(0, 4 * PAGE_SIZE, e.vector_bytes):
            weights = e.exp2(e.load(start + offset) - largest)
            if bfloat16:
                weights = e.store_bfloat16(start + offset // 2, weights)
            else:
                e.store(start + offset, weights)
            total += weights
        e.store(factors + row * 8 + 4, e.first_lane(e.across_lanes(total, operator.add)))
    find_factors(e, rows, totals, totals_stride, factors)


def merge(e: Emitter) -> None:
    """Merge one row's `partial` state into `state`, with the same arithmetic as `softmax_update` and `BLEND`."""
    state, partial, value_dim = e.parameters(POINTER, POINTER, I64)
    largest, weight = (e.broadcast(e.load(partial + value_dim * 4 + offset, F32)) for offset in (0, 4))
    old, new = _update_totals(e, state + value_dim * 4, largest, weight)
    for vector in e.loop(value_dim / e.isa.lanes):
        offset = vector * e.vector_bytes
        e.store(state + offset, e.fma(e.load(partial + offset), new, e.load(state + offset) * old))


def maximum(e: Emitter) -> None:
    """Write each row's maximum score to `out`."""
    scores, rows, out = e.parameters(POINTER, I64, POINTER)
    for row in e.loop(rows):
        e.store(out + row * 4, e.first_lane(_reduce(e, _page_vectors(e, scores + row * SCORE_STRIDE), Value.at_least)))
