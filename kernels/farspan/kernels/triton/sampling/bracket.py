"""The first pass over the logits, and a guess from it of a narrow range of logits that holds the cut.

Token i belongs to group i % GROUPS. The sketch of a row holds each group's largest logit, its sum of probabilities,
and one other logit that stands for all the rest. The guess only decides how fast the exact search is.
"""

import triton
import triton.language as tl

from farspan.kernels.triton.sampling.rows import (
    CUT,
    FLOAT_MAX,
    HIGH,
    INF,
    LAST_TIE,
    LOG_MIN_P,
    LOW,
    NUM_COLUMNS,
    NUM_MARKS,
    NUM_TALLIES,
    PEAK,
    exponent_scale,
    not_a_number,
    read_filters,
    relative_probability,
)

_STEPS = tl.constexpr(11)
_SIGMAS = tl.constexpr(3.2)  # of an upper bound on the sampling error, so misses are rarer than this suggests
_UNSEEN = tl.constexpr(3.0)  # samples' worth of margin for tokens too rare to have been sampled


@triton.jit
def sketch_kernel(
    logits: tl.tensor,
    table: tl.tensor,
    sketches: tl.tensor,
    vocab_size: tl.tensor,
    LOGPROBS: tl.constexpr,
    GROUPS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program sketches WIDTH groups of a row."""
    row = tl.program_id(0).to(tl.int64)
    temperature, _, _ = read_filters(table, row, vocab_size, LOGPROBS)
    if temperature > 0:
        scale = exponent_scale(temperature)
        row_logits = logits + row * vocab_size
        groups = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
        peaks = tl.full((WIDTH,), -FLOAT_MAX, tl.float32)
        sums = tl.zeros((WIDTH,), tl.float32)
        for start in range(0, vocab_size, DEPTH * GROUPS):
            token_ids = start + tl.arange(0, DEPTH)[:, None] * GROUPS + groups[None, :]
            x = tl.load(row_logits + token_ids, token_ids < vocab_size, -INF).to(tl.float32)
            raised = tl.maximum(peaks, tl.max(x, 0))
            sums *= relative_probability(peaks, raised, scale)
            sums += tl.sum(relative_probability(x, raised[None, :], scale), 0)
            peaks = raised

        sizes = _group_sizes(groups, vocab_size, GROUPS)
        depth = (groups // 32 * 13) % tl.maximum(sizes, 1)  # runs of neighbours, so that the loads coalesce
        first = tl.load(row_logits + depth * GROUPS + groups, sizes > 1, -INF).to(tl.float32)
        depth = tl.where(depth + 1 < sizes, depth + 1, 0)
        second = tl.load(row_logits + depth * GROUPS + groups, sizes > 1, -INF).to(tl.float32)
        sketch = sketches + row * (3 * GROUPS) + groups
        tl.store(sketch, peaks)
        tl.store(sketch + GROUPS, sums)
        tl.store(sketch + 2 * GROUPS, tl.where(first == peaks, second, first))


@triton.jit
def bracket_kernel(
    table: tl.tensor,
    sketches: tl.tensor,
    marks: tl.tensor,
    tallies: tl.tensor,
    vocab_size: tl.tensor,
    LOGPROBS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """One program per row: its peak, the cut of min-p alone, the bracket, and tallies ready for the second pass."""
    row = tl.program_id(0).to(tl.int64)
    temperature, top_k, top_p = read_filters(table, row, vocab_size, LOGPROBS)
    if temperature > 0:
        scale = exponent_scale(temperature)
        groups = tl.arange(0, GROUPS)
        sketch = sketches + row * (3 * GROUPS) + groups
        peaks, sums, samples = tl.load(sketch), tl.load(sketch + GROUPS), tl.load(sketch + 2 * GROUPS)
        peak = tl.max(peaks)
        total = tl.sum(sums * relative_probability(peaks, peak, scale))  # NaN or 0 if the row has no distribution

        floor = _round_up(peak + tl.load(table + row * NUM_COLUMNS + LOG_MIN_P) * temperature)
        row_marks = marks + row * NUM_MARKS
        tl.store(row_marks + PEAK, peak)
        tl.store(row_marks + CUT, tl.where(total > 0, floor, not_a_number()))
        columns = tl.arange(0, NUM_TALLIES)
        tl.store(tallies + row * NUM_TALLIES + columns, tl.where(columns == LAST_TIE, vocab_size, 0))

        if (total > 0) & ((top_k > 0) | (top_p < 1)):
            low, high = _estimate(peaks, samples, peak, total, scale, top_k, top_p, vocab_size, GROUPS)
            tl.store(row_marks + LOW, low)
            tl.store(row_marks + HIGH, high)


@triton.jit
def _estimate(
    peaks: tl.tensor,
    samples: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    scale: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    vocab_size: tl.tensor,
    GROUPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Bisect for two logits with surely less, and surely more, weight under them than the filter drops.

    Weight is a count under top-k and a probability under top-p alone. It is the weight *under* a logit that is
    estimated, because no single token there weighs much, which bounds the error.
    """
    sizes = _group_sizes(tl.arange(0, GROUPS), vocab_size, GROUPS)
    counting = top_k > 0
    sampled = (top_k == 0) | (top_k > GROUPS // 2)  # else k groups' peaks are k tokens, which bounds the cut exactly
    tokens_per_sample = tl.where(sampled, vocab_size / GROUPS, 0.0)
    peak_weights = tl.where(counting, 1.0, relative_probability(peaks, peak, scale))
    peak_weights = tl.where(sizes > 0, peak_weights, 0.0)
    sample_weights = tl.where(counting, 1.0, relative_probability(samples, peak, scale))
    sample_weights *= tl.where(sampled, tl.maximum(sizes - 1, 0), 0)
    population = tl.where(sampled, vocab_size, tl.minimum(vocab_size, GROUPS))
    dropped = tl.where(counting, (population - top_k).to(tl.float32), (1 - top_p).to(tl.float32) * total)
    uncertain = tl.where(counting, tl.minimum(dropped, top_k.to(tl.float32)), dropped)

    least = tl.min(tl.where(samples > -INF, samples, tl.where(peaks > -FLOAT_MAX, peaks, peak)))
    bottom = tl.maximum(least, peak - tl.where(counting, 128.0, 48.0 / scale))
    step = peak - bottom
    low_base, high_base = bottom, bottom
    low, high = tl.full((), -INF, tl.float32), tl.full((), INF, tl.float32)
    for _ in range(_STEPS):
        step *= 0.5
        pivot = low_base + step
        under = _weight_under(pivot, peaks, peak_weights, samples, sample_weights)
        grain = tokens_per_sample * tl.where(counting, 1.0, relative_probability(pivot, peak, scale))
        sure = under + _error_bound(grain, uncertain) <= dropped
        low, low_base = tl.where(sure, pivot, low), tl.where(sure, pivot, low_base)

        pivot = high_base + step
        under = _weight_under(pivot, peaks, peak_weights, samples, sample_weights)
        grain = tokens_per_sample * tl.where(counting, 1.0, relative_probability(pivot, peak, scale))
        sure = under - _error_bound(grain, uncertain) > dropped
        too_coarse = (under > dropped) & (grain > dropped)  # the bound only grows from here up
        high, high_base = tl.where(sure, pivot, high), tl.where(sure | too_coarse, high_base, pivot)
    # Top-p after top-k needs every one of the k tokens.
    return low, tl.where(sampled & ((top_k == 0) | (top_p == 1)), high, INF)


@triton.jit
def _weight_under(
    pivot: tl.tensor, peaks: tl.tensor, peak_weights: tl.tensor, samples: tl.tensor, sample_weights: tl.tensor
) -> tl.tensor:
    return tl.sum(tl.where(peaks < pivot, peak_weights, 0.0) + tl.where(samples < pivot, sample_weights, 0.0))


@triton.jit
def _error_bound(grain: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """How far off an estimate of `weight` may be, when no sample adds more than `grain` to it."""
    return _SIGMAS * tl.sqrt(grain * weight) + _UNSEEN * grain


@triton.jit
def _group_sizes(groups: tl.tensor, vocab_size: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    return (vocab_size - groups + GROUPS - 1) // GROUPS


@triton.jit
def _round_up(x: tl.tensor) -> tl.tensor:
    """The least float32 that is no less than the float64 `x`."""
    rounded = x.to(tl.float32)
    bits = rounded.to(tl.int32, bitcast=True)
    next_up = tl.where(bits < 0, bits - 1, bits + 1).to(tl.float32, bitcast=True)
    return tl.where(rounded.to(tl.float64) < x, next_up, rounded)
