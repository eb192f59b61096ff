"""The exact search for a row's cut: among its candidates in registers or, after a wrong guess, over the whole row."""

import triton
import triton.language as tl

from farspan.kernels.triton.sampling.rows import (
    COUNT_ABOVE,
    COUNT_INSIDE,
    CUT,
    INF,
    LAST_TIE,
    MASS_ABOVE,
    NUM_MARKS,
    NUM_TALLIES,
    PEAK,
    TOTAL_MASS,
    exponent_scale,
    load_logits,
    mass_of,
    not_a_number,
    read_filters,
)


@triton.jit
def search_kernel(
    logits: tl.tensor,
    table: tl.tensor,
    marks: tl.tensor,
    tallies: tl.tensor,
    candidates: tl.tensor,
    vocab_size: tl.tensor,
    MASS_BITS: tl.constexpr,
    CAPACITY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Find one row's exact cut."""
    row = tl.program_id(0).to(tl.int64)
    temperature, top_k, top_p = read_filters(table, row, vocab_size, False)
    row_marks, row_tallies = marks + row * NUM_MARKS, tallies + row * NUM_TALLIES
    floor, peak = tl.load(row_marks + CUT), tl.load(row_marks + PEAK)
    count, total_mass = tl.load(row_tallies + COUNT_INSIDE).to(tl.int32), tl.load(row_tallies + TOTAL_MASS)
    if (temperature > 0) & ((top_k > 0) | (top_p < 1)) & (floor == floor):
        scale = exponent_scale(temperature)
        row_logits, listed = logits + row * vocab_size, candidates + row * CAPACITY
        # What the candidates must add to the tokens above the bracket.
        needed = tl.where(
            top_k > 0,
            top_k - tl.load(row_tallies + COUNT_ABOVE),
            _top_p_mass(total_mass, top_p) - tl.load(row_tallies + MASS_ABOVE),
        )
        cut, last_tie = not_a_number(), tl.zeros((), tl.int32)
        if (needed > 0) & (count <= CAPACITY):
            if count <= CAPACITY // 16:
                cut, last_tie = _search_list(
                    row_logits, listed, count, needed, top_k, top_p, peak, scale, MASS_BITS, CAPACITY // 16
                )
            elif count <= CAPACITY // 2:
                cut, last_tie = _search_list(
                    row_logits, listed, count, needed, top_k, top_p, peak, scale, MASS_BITS, CAPACITY // 2
                )
            else:
                cut, last_tie = _search_list(
                    row_logits, listed, count, needed, top_k, top_p, peak, scale, MASS_BITS, CAPACITY
                )
        if cut != cut:
            cut, last_tie = _search_row(row_logits, vocab_size, total_mass, top_k, top_p, peak, scale, MASS_BITS, BLOCK)
        if cut >= floor:  # or else min-p cuts higher
            tl.debug_barrier()  # every thread has read the old cut
            tl.store(row_marks + CUT, cut)
            tl.store(row_tallies + LAST_TIE, last_tie)


@triton.jit
def _search_list(
    row_logits: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    needed: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    MASS_BITS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The cut and the last tie; NaN if the cut is under the bracket."""
    slots = tl.arange(0, SIZE)
    valid = slots < count
    x = load_logits(row_logits, tl.load(listed + slots, valid, 0), valid)
    cut, ties = not_a_number(), tl.zeros((), tl.int32)
    if (top_k > 0) & (needed <= count):
        cut, count_above = _narrow(x, 1, needed.to(tl.int32))
        ties = needed.to(tl.int32) - count_above
    if (top_p < 1) & ((top_k == 0) | (needed <= count)):
        masses = mass_of(tl.where(valid, x, -INF), peak, scale, MASS_BITS)
        if top_k > 0:
            available = tl.sum(tl.where(x > cut, masses, 0)) + ties * mass_of(cut, peak, scale, MASS_BITS)
            needed = _top_p_mass(available, top_p)
        else:
            available = tl.sum(masses)
        if needed <= available:
            cut, mass_above = _narrow(x, masses, needed)
            ties = _ties_to_reach(needed - mass_above, mass_of(cut, peak, scale, MASS_BITS))

    # Splits append in any order, so the ties of all of them are ranked by id: the same search, over negated ids.
    last_tie = tl.zeros((), tl.int32)
    if cut == cut:
        negated = tl.where(x == cut, -tl.load(listed + slots, valid, 0).to(tl.float32), not_a_number())
        last, _ = _narrow(negated, 1, ties)
        last_tie = (-last).to(tl.int32)
    return cut, last_tie


@triton.jit
def _narrow(x: tl.tensor, weights: tl.tensor, target: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The highest of `x` with at least `target` weight at or above it, and the weight strictly above it."""
    low, high = tl.min(tl.where(x == x, x, INF)), tl.max(tl.where(x == x, x, -INF))
    weight_above = target * 0
    while low < high:  # both ends are entries of x, so every step drops at least one value
        pivot = _between(low, high)
        weight = tl.sum(tl.where(x > pivot, weights, 0))
        if weight >= target:
            low = tl.min(tl.where(x > pivot, x, INF))
        else:
            high = tl.max(tl.where(x <= pivot, x, -INF))
            weight_above = weight
    return low, weight_above


@triton.jit
def _search_row(
    row_logits: tl.tensor,
    vocab_size: tl.tensor,
    total_mass: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    MASS_BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    cut, ties = not_a_number(), tl.zeros((), tl.int32)
    if top_k > 0:
        cut, count_above = _narrow_row(row_logits, vocab_size, top_k.to(tl.int64), -INF, peak, scale, 0, BLOCK)
        ties = top_k - count_above.to(tl.int32)
        mass_above, _, _ = _probe_row(row_logits, vocab_size, cut, peak, scale, MASS_BITS, BLOCK)
        total_mass = mass_above + ties * mass_of(cut, peak, scale, MASS_BITS)
    if top_p < 1:
        target = _top_p_mass(total_mass, top_p)
        floor = tl.where(top_k > 0, cut, -INF)
        cut, mass_above = _narrow_row(row_logits, vocab_size, target, floor, peak, scale, MASS_BITS, BLOCK)
        ties = _ties_to_reach(target - mass_above, mass_of(cut, peak, scale, MASS_BITS))

    start, ties_seen, last_tie = tl.zeros((), tl.int32), tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    while (ties_seen < ties) & (start < vocab_size):
        token_ids = start + tl.arange(0, BLOCK)
        tied = (load_logits(row_logits, token_ids, token_ids < vocab_size) == cut).to(tl.int32)
        in_block = tl.sum(tied)
        if ties_seen + in_block >= ties:
            last_tie = tl.min(tl.where(ties_seen + tl.cumsum(tied, 0) >= ties, token_ids, vocab_size))
        ties_seen += in_block
        start += BLOCK
    return cut, last_tie


@triton.jit
def _narrow_row(
    row_logits: tl.tensor,
    vocab_size: tl.tensor,
    target: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    MASS_BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`_narrow`, reading the row at every step. With MASS_BITS 0 every token weighs 1."""
    low, high = tl.zeros((), tl.float32) + floor, peak
    weight_above = target * 0
    while low < high:
        pivot = _between(low, high)
        weight, next_up, next_down = _probe_row(row_logits, vocab_size, pivot, peak, scale, MASS_BITS, BLOCK)
        reached = weight >= target
        low, high = tl.where(reached, next_up, low), tl.where(reached, high, next_down)
        weight_above = tl.where(reached, weight_above, weight)
    return low, weight_above


@triton.jit
def _probe_row(
    row_logits: tl.tensor,
    vocab_size: tl.tensor,
    pivot: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    MASS_BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weight above `pivot`, the lowest logit above it, and the highest that is not."""
    weights = tl.zeros((BLOCK,), tl.int64)
    next_up, next_down = tl.full((BLOCK,), INF, tl.float32), tl.full((BLOCK,), -INF, tl.float32)
    for start in range(0, vocab_size, BLOCK):
        token_ids = start + tl.arange(0, BLOCK)
        x = tl.load(row_logits + token_ids, token_ids < vocab_size, -INF).to(tl.float32)
        above = x > pivot
        if MASS_BITS:
            weights += tl.where(above, mass_of(x, peak, scale, MASS_BITS), 0)
        else:
            weights += above.to(tl.int64)
        next_up = tl.minimum(next_up, tl.where(above, x, INF))
        next_down = tl.maximum(next_down, tl.where(above, -INF, x))
    return tl.sum(weights), tl.min(next_up), tl.max(next_down)


@triton.jit
def _between(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    middle = low * 0.5 + high * 0.5
    return tl.where((middle > low) & (middle < high), middle, low)


@triton.jit
def _top_p_mass(mass: tl.tensor, fraction: tl.tensor) -> tl.tensor:
    """The least mass that reaches `fraction` of `mass`, and at least 1."""
    return tl.maximum(tl.minimum(tl.ceil(fraction * mass.to(tl.float64)).to(tl.int64), mass), 1)


@triton.jit
def _ties_to_reach(needed: tl.tensor, tie_mass: tl.tensor) -> tl.tensor:
    return tl.cdiv(needed, tl.maximum(tie_mass, 1)).to(tl.int32)
