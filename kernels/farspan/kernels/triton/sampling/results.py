"""The kernels that use a row's cut or its candidates, and the penalties."""

import triton
import triton.language as tl

from farspan.kernels.interface import sampling_settings as settings
from farspan.kernels.triton.sampling.rows import (
    COUNT_INSIDE,
    CUT,
    FLOAT_MAX,
    FREQUENCY,
    HISTORY_SLOT,
    INF,
    KEY,
    LAST_TIE,
    NUM_COLUMNS,
    NUM_LOGPROBS,
    NUM_MARKS,
    NUM_TALLIES,
    PEAK,
    PRESENCE,
    REPETITION,
    TEMPERATURE,
    TOTAL_MASS,
    exponent_scale,
    is_kept,
    load_logits,
    relative_probability,
)

_LOWEST_LOGPROB = tl.constexpr(settings.LOWEST_LOGPROB)
_MIX_FIRST = tl.constexpr(settings.MIX_FIRST)
_MIX_SECOND = tl.constexpr(settings.MIX_SECOND)


@triton.jit
def mask_kernel(
    logits: tl.tensor, marks: tl.tensor, tallies: tl.tensor, mask: tl.tensor, vocab_size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token_ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    valid = token_ids < vocab_size
    x = tl.load(logits + row * vocab_size + token_ids, valid).to(tl.float32)
    cut, last_tie = tl.load(marks + row * NUM_MARKS + CUT), tl.load(tallies + row * NUM_TALLIES + LAST_TIE)
    tl.store(mask + row * vocab_size + token_ids, is_kept(x, token_ids, cut, last_tie.to(tl.int32)), valid)


@triton.jit(do_not_specialize=["blocks_per_split"])
def gumbel_max_kernel(
    logits: tl.tensor,
    table: tl.tensor,
    marks: tl.tensor,
    tallies: tl.tensor,
    scores: tl.tensor,
    winners: tl.tensor,
    vocab_size: tl.tensor,
    blocks_per_split: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The best score in one split of a row, and its token. It is +inf or -inf in a failed row."""
    row = tl.program_id(0).to(tl.int64)
    row_logits, entry = logits + row * vocab_size, table + row * NUM_COLUMNS
    temperature = tl.load(entry + TEMPERATURE)
    begin = tl.program_id(1) * blocks_per_split * BLOCK
    end = tl.minimum(begin + blocks_per_split * BLOCK, vocab_size)
    best, best_ids = tl.full((BLOCK,), -INF, tl.float32), tl.zeros((BLOCK,), tl.int32)
    if temperature > 0:
        scale = exponent_scale(temperature)
        peak, cut = tl.load(marks + row * NUM_MARKS + PEAK), tl.load(marks + row * NUM_MARKS + CUT)
        last_tie = tl.load(tallies + row * NUM_TALLIES + LAST_TIE).to(tl.int32)
        first_key = tl.load(entry + KEY).to(tl.int64).to(tl.uint32)
        second_key = tl.load(entry + KEY + 1).to(tl.int64).to(tl.uint32)
        for start in range(begin, end, BLOCK):
            token_ids = start + tl.arange(0, BLOCK)
            x = load_logits(row_logits, token_ids, token_ids < vocab_size)
            kept = is_kept(x, token_ids, cut, last_tie)
            if tl.max(kept.to(tl.int32)) > 0:
                score = relative_probability(x, peak, scale) / _exponential(token_ids, first_key, second_key)
                better = kept & (score > best)
                best, best_ids = tl.where(better, score, best), tl.where(better, token_ids, best_ids)
    else:
        for start in range(begin, end, BLOCK):
            token_ids = start + tl.arange(0, BLOCK)
            x = tl.load(row_logits + token_ids, token_ids < vocab_size, -INF).to(tl.float32)
            score = tl.where(x == x, x, INF)
            better = score > best
            best, best_ids = tl.where(better, score, best), tl.where(better, token_ids, best_ids)
    score, winner = _first_best(best, best_ids, vocab_size)
    tl.store(scores + row * tl.num_programs(1) + tl.program_id(1), score)
    tl.store(winners + row * tl.num_programs(1) + tl.program_id(1), winner)


@triton.jit(do_not_specialize=["splits"])
def argmax_kernel(
    scores: tl.tensor,
    winners: tl.tensor,
    token_ids: tl.tensor,
    failed: tl.tensor,
    vocab_size: tl.tensor,
    splits: tl.tensor,
    MAX_SPLITS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    split = tl.arange(0, MAX_SPLITS)
    best = tl.load(scores + row * splits + split, split < splits, -INF)
    score, winner = _first_best(best, tl.load(winners + row * splits + split, split < splits, 0), vocab_size)
    fails = tl.abs(score) == INF
    tl.store(token_ids + row, tl.where(fails, 0, winner))
    tl.store(failed + row, fails)


@triton.jit(do_not_specialize=["width"])
def logprobs_kernel(
    logits: tl.tensor,
    table: tl.tensor,
    marks: tl.tensor,
    tallies: tl.tensor,
    candidates: tl.tensor,
    token_ids: tl.tensor,
    sampled: tl.tensor,
    top_ids: tl.tensor,
    top: tl.tensor,
    vocab_size: tl.tensor,
    width: tl.tensor,
    MASS_BITS: tl.constexpr,
    CAPACITY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Pick one row's likeliest candidates one by one, or tokens of the whole row if the list overflowed."""
    row = tl.program_id(0).to(tl.int64)
    row_logits, row_tallies = logits + row * vocab_size, tallies + row * NUM_TALLIES
    wanted = tl.load(table + row * NUM_COLUMNS + NUM_LOGPROBS).to(tl.int32)
    floor, peak = tl.load(marks + row * NUM_MARKS + CUT), tl.load(marks + row * NUM_MARKS + PEAK)
    filled, logprob = tl.zeros((), tl.int32), tl.zeros((), tl.float32)
    if (wanted >= 0) & (floor == floor):
        log_total = tl.log(tl.load(row_tallies + TOTAL_MASS).to(tl.float64) * (0.5**MASS_BITS)).to(tl.float32)
        logprob = tl.maximum(tl.load(row_logits + tl.load(token_ids + row)) - peak - log_total, _LOWEST_LOGPROB)
        count = tl.load(row_tallies + COUNT_INSIDE).to(tl.int32)
        listed = (count >= wanted) & (count <= CAPACITY)
        count = tl.where(listed, count, vocab_size)
        previous, previous_id = tl.full((), INF, tl.float32), tl.zeros((), tl.int32)
        for rank in range(wanted):
            best, best_ids = tl.full((BLOCK,), -INF, tl.float32), tl.zeros((BLOCK,), tl.int32) + vocab_size
            for start in range(0, count, BLOCK):
                slots = start + tl.arange(0, BLOCK)
                ids = tl.load(candidates + row * CAPACITY + slots, slots < count, 0) if listed else slots
                x = load_logits(row_logits, ids, slots < count)
                better = is_kept(x, ids, best, best_ids) & ~is_kept(x, ids, previous, previous_id)
                best, best_ids = tl.where(better, x, best), tl.where(better, ids, best_ids)
            previous, previous_id = _first_best(best, best_ids, vocab_size)
            tl.store(top_ids + row * width + rank, previous_id)
            tl.store(top + row * width + rank, tl.maximum(previous - peak - log_total, _LOWEST_LOGPROB))
        filled = wanted
    tl.store(sampled + row, logprob)
    for rank in range(filled, width):
        tl.store(top_ids + row * width + rank, 0)
        tl.store(top + row * width + rank, 0.0)


@triton.jit
def penalize_kernel(
    logits: tl.tensor, table: tl.tensor, counts: tl.tensor, out: tl.tensor, vocab_size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token_ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    valid = token_ids < vocab_size
    entry = table + row * NUM_COLUMNS
    slot = tl.load(entry + HISTORY_SLOT).to(tl.int64)
    x = tl.load(logits + row * vocab_size + token_ids, valid)
    if slot > 0:
        seen = tl.load(counts + slot * vocab_size + token_ids, valid, 0)
        repetition = tl.load(entry + REPETITION).to(tl.float32)
        lowered = tl.where(x > 0, x * (1 / tl.load(entry + REPETITION)).to(tl.float32), x * repetition)
        lowered -= tl.load(entry + FREQUENCY).to(tl.float32) * (seen >> 1).to(tl.float32)
        lowered -= tl.where(seen > 1, tl.load(entry + PRESENCE).to(tl.float32), 0.0)
        x = tl.where((seen > 0) & (tl.abs(x) < INF), tl.minimum(tl.maximum(lowered, -FLOAT_MAX), FLOAT_MAX), x)
    tl.store(out + row * vocab_size + token_ids, x, valid)


@triton.jit
def _first_best(scores: tl.tensor, token_ids: tl.tensor, vocab_size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    score = tl.max(scores)
    return score, tl.min(tl.where(scores == score, token_ids, vocab_size))


@triton.jit
def _exponential(token_ids: tl.tensor, first_key: tl.tensor, second_key: tl.tensor) -> tl.tensor:
    """-log(1 - u). Small values decide the sample, and 1 - u would round them away, so they come from a series."""
    bits = _mix(_mix(token_ids.to(tl.uint32) ^ first_key) ^ second_key)
    u = (bits.to(tl.float32) + 0.5) * (0.5**32)
    rest = ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * (0.5**32)
    return tl.where(u < 1 / 32, u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4)))), -tl.log(rest))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _MIX_FIRST
    x = (x ^ (x >> 15)) * _MIX_SECOND
    return x ^ (x >> 16)
