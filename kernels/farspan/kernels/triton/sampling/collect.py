"""The second pass over the logits: exact tallies, and a list of the tokens inside the bracket."""

import triton
import triton.language as tl

from farspan.kernels.triton.sampling.rows import (
    COUNT_ABOVE,
    COUNT_INSIDE,
    CUT,
    FLOAT_MAX,
    HIGH,
    INF,
    LOW,
    MASS_ABOVE,
    NUM_MARKS,
    NUM_TALLIES,
    PEAK,
    TOTAL_MASS,
    exponent_scale,
    mass_of,
    read_filters,
)

DEPTH = tl.constexpr(4)
"""A block is DEPTH lines of LANES tokens."""

_LINES = tl.constexpr(32)  # bits in a lane's mask of its hits


@triton.jit(do_not_specialize=["blocks_per_split"])
def collect_kernel(
    logits: tl.tensor,
    table: tl.tensor,
    marks: tl.tensor,
    tallies: tl.tensor,
    candidates: tl.tensor,
    vocab_size: tl.tensor,
    blocks_per_split: tl.tensor,
    LOGPROBS: tl.constexpr,
    MASS_BITS: tl.constexpr,
    CAPACITY: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Tally one split of a row. Splits are combined only by integer atomics, so their order changes no result."""
    row = tl.program_id(0).to(tl.int64)
    temperature, top_k, top_p = read_filters(table, row, vocab_size, LOGPROBS)
    row_marks, row_tallies = marks + row * NUM_MARKS, tallies + row * NUM_TALLIES
    floor, peak = tl.load(row_marks + CUT), tl.load(row_marks + PEAK)
    low, high = tl.load(row_marks + LOW), tl.load(row_marks + HIGH)
    if (temperature > 0) & ((top_k > 0) | (top_p < 1)) & (floor == floor):
        scale = exponent_scale(temperature)
        row_logits = logits + row * vocab_size
        low = tl.maximum(low, -FLOAT_MAX)  # masked tokens are never listed, and so neither is padding
        lines = tl.arange(0, DEPTH)[:, None]
        offsets = lines * LANES + tl.arange(0, LANES)[None, :]
        total_mass, mass_above = tl.zeros((LANES,), tl.int64), tl.zeros((LANES,), tl.int64)
        count_above = tl.zeros((), tl.int32)
        begin = tl.program_id(1) * blocks_per_split * (DEPTH * LANES)
        end = tl.minimum(begin + blocks_per_split * (DEPTH * LANES), vocab_size)
        for start in range(begin, end, _LINES * LANES):
            # One bit a token keeps stores and prefix sums out of the loop over the logits.
            from_low, over_high = tl.zeros((LANES,), tl.uint32), tl.zeros((LANES,), tl.uint32)
            for line in range(0, tl.minimum(tl.cdiv(end - start, LANES), _LINES), DEPTH):
                first = start + line * LANES
                x = tl.load(row_logits + first + offsets, offsets < vocab_size - first, -INF).to(tl.float32)
                masses = mass_of(x, peak, scale, MASS_BITS)
                total_mass += tl.sum(masses, 0)
                mass_above += tl.sum(tl.where(x > high, masses, 0), 0)
                bits = (1 << (line + lines)).to(tl.uint32)
                from_low += tl.sum(tl.where(x >= low, bits, 0), 0)
                over_high += tl.sum(tl.where(x > high, bits, 0), 0)
            count_above += tl.sum(_count_bits(over_high))
            hits = from_low ^ (from_low & over_high)
            _append(hits, start, candidates + row * CAPACITY, row_tallies + COUNT_INSIDE, CAPACITY, LANES)
        tl.atomic_add(row_tallies + TOTAL_MASS, tl.sum(total_mass), sem="relaxed")
        tl.atomic_add(row_tallies + MASS_ABOVE, tl.sum(mass_above), sem="relaxed")
        tl.atomic_add(row_tallies + COUNT_ABOVE, count_above.to(tl.int64), sem="relaxed")


@triton.jit
def _append(
    hits: tl.tensor,
    start: tl.tensor,
    row_candidates: tl.tensor,
    length: tl.tensor,
    CAPACITY: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """List the tokens whose bits are set. If they do not fit, `length` still counts them."""
    counts = _count_bits(hits)
    count = tl.sum(counts)
    if count > 0:
        first = tl.atomic_add(length, count.to(tl.int64), sem="relaxed").to(tl.int32)
        if first + count <= CAPACITY:
            slots = first + tl.cumsum(counts, 0) - counts
            for index in range(tl.max(counts)):
                rest = hits & (hits - 1)
                line = ((hits ^ rest).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127  # the lowest bit's
                tl.store(row_candidates + slots + index, start + line * LANES + tl.arange(0, LANES), hits != 0)
                hits = rest


@triton.jit
def _count_bits(x: tl.tensor) -> tl.tensor:
    x -= (x >> 1) & 0x55555555
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    return ((((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)
