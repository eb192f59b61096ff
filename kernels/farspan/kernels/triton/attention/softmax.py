"""The softmax arithmetic that prefill and decode share, so that they round alike.

A partial result is (peak, mass, total): the largest scaled score, in base 2; the sum of 2^(score - peak); and the
values summed with those weights.
"""

import math

import triton
import triton.language as tl

from farspan.kernels.specs import AttentionSpec

NO_PEAK = tl.constexpr(-1e30)
"""Finite, so that a row which has seen no key yet stays empty instead of turning NaN."""


def base2_scale(spec: AttentionSpec) -> float:
    return spec.scale * math.log2(math.e)


@triton.jit
def load_heads(rows: tl.tensor, wanted: tl.tensor | None, DIM: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tensor:
    """The head vectors at the pointers `rows`, zero past DIM and in rows that are not `wanted`."""
    channel = tl.arange(0, CHANNELS)[None, :]
    if wanted is not None:
        heads = tl.load(rows[:, None] + channel, wanted[:, None] & (channel < DIM), 0.0)
    elif DIM < CHANNELS:
        heads = tl.load(rows[:, None] + channel, channel < DIM, 0.0)
    else:
        heads = tl.load(rows[:, None] + channel)
    return heads


@triton.jit
def store_heads(rows: tl.tensor, heads: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr) -> None:
    channel = tl.arange(0, heads.shape[1])[None, :]
    tl.store(rows[:, None] + channel, heads.to(rows.dtype.element_ty), wanted[:, None] & (channel < DIM))


@triton.jit
def empty_partial(ROWS: tl.constexpr, CHANNELS: tl.constexpr) -> tuple[tl.tensor, ...]:
    return tl.full((ROWS,), NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)


@triton.jit
def absorb(
    peak: tl.tensor, mass: tl.tensor, total: tl.tensor, scores: tl.tensor, values: tl.tensor, scale: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Extend a partial by one tile of keys. A row whose scores are all -inf keeps its bits."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
    fade = tl.exp2(peak - new_peak)
    total = tl.dot(weights.to(values.dtype), values, total * fade[:, None], input_precision="ieee")
    return new_peak, mass * fade + tl.sum(weights, 1), total


@triton.jit
def merge(
    peak: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
    next_peak: tl.tensor,
    next_mass: tl.tensor,
    next_total: tl.tensor,
) -> tuple[tl.tensor, ...]:
    new_peak = tl.maximum(peak, next_peak)
    fade, next_fade = tl.exp2(peak - new_peak), tl.exp2(next_peak - new_peak)
    return new_peak, mass * fade + next_mass * next_fade, total * fade[:, None] + next_total * next_fade[:, None]


@triton.jit
def normalized(mass: tl.tensor, total: tl.tensor) -> tl.tensor:
    return total * (1.0 / mass)[:, None]
