"""Vector routines for the softmax over one page.

A row's state is `head_dim` weighted sums of values, then the largest score so far, then the sum of the weights. Scores
are in units of log 2.
"""

import operator
from collections.abc import Callable

from farspan.kernels.cpu.gemm.description import CACHE_LINE
from farspan.kernels.cpu.runtime.emitter import F32, I64, POINTER, Emitter, Value
from farspan.kernels.specs import PAGE_SIZE

SCORE_STRIDE = 4 * PAGE_SIZE + CACHE_LINE  # bytes between rows of scores
SCORE_ROWS = 32  # at most at once: they all meet the keys, and then the values, while those are in the level 1 cache


def _page_vectors(e: Emitter, scores: Value) -> list[Value]:
    return [e.load(scores + offset) for offset in range(0, 4 * PAGE_SIZE, e.vector_bytes)]


def _reduce(e: Emitter, vectors: list[Value], combine: Callable[[Value, Value], Value]) -> Value:
    while len(vectors) > 1:
        vectors = [combine(a, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return e.across_lanes(vectors[0], combine)


def _absorb(e: Emitter, totals: Value, largest: Value, weight: Value) -> tuple[Value, Value]:
    """Fold a partial result's largest score and weight into `totals`. Returns the factors for the old and new sums."""
    old_largest, old_weight = (e.spread(e.load(totals + offset, F32)) for offset in (0, 4))
    new_largest = old_largest.at_least(largest)
    old, new = e.exp2(old_largest - new_largest), e.exp2(largest - new_largest)
    e.store(totals, e.first_lane(new_largest))
    e.store(totals + 4, e.first_lane(e.fma(weight, new, old_weight * old)))
    return old, new


def find_largest(e: Emitter, scores: Value, rows: Value, factors: Value) -> None:
    """Put each row's largest score in the place of its first factor."""
    for row in e.loop(rows):
        largest = _reduce(e, _page_vectors(e, scores + row * SCORE_STRIDE), Value.at_least)
        e.store(factors + row * 8, e.first_lane(largest))


def find_factors(e: Emitter, rows: Value, totals: Value, totals_stride: Value, factors: Value) -> None:
    """Fold each row's largest score and weight, at `factors`, into its totals, and put the factors in their place."""
    for row in e.loop(rows):
        largest, weight = (e.spread(e.load(factors + row * 8 + offset, F32)) for offset in (0, 4))
        for offset, factor in zip((0, 4), _absorb(e, totals + row * totals_stride, largest, weight), strict=True):
            e.store(factors + row * 8 + offset, e.first_lane(factor))


def weigh(e: Emitter, bfloat16: bool) -> None:
    """Turn rows of scores into staged weights in place, and leave the `factors` with which a tile blends them in.

    Each stage passes over all rows before the next begins, so that one row's latency hides behind another's.
    """
    scores, rows, totals, totals_stride, factors, _ = e.parameters(POINTER, I64, POINTER, I64, POINTER, POINTER)
    find_largest(e, scores, rows, factors)
    for row in e.loop(rows):
        start, largest, total = scores + row * SCORE_STRIDE, e.spread(e.load(factors + row * 8, F32)), e.constant(0.0)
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
    """Fold one row's `partial` state into `state`, with the very arithmetic of `weigh` and a blending tile."""
    state, partial, head_dim = e.parameters(POINTER, POINTER, I64)
    largest, weight = (e.spread(e.load(partial + head_dim * 4 + offset, F32)) for offset in (0, 4))
    old, new = _absorb(e, state + head_dim * 4, largest, weight)
    for vector in e.loop(head_dim / e.isa.lanes):
        offset = vector * e.vector_bytes
        e.store(state + offset, e.fma(e.load(partial + offset), new, e.load(state + offset) * old))


def maximum(e: Emitter) -> None:
    """The largest of each of `rows` rows of scores."""
    scores, rows, out = e.parameters(POINTER, I64, POINTER)
    for row in e.loop(rows):
        e.store(out + row * 4, e.first_lane(_reduce(e, _page_vectors(e, scores + row * SCORE_STRIDE), Value.at_least)))
