"""FlashAttention's online softmax, shared by prefill and decode so that they round alike.

A partial result is (row_max, row_sum, acc): the largest scaled score, in base 2; the sum of 2^(score - row_max); and
the values summed with those weights.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from farspan.kernels.specs import AttentionSpec

_LOG2_E = tl.constexpr(math.log2(math.e))
_LN_2 = tl.constexpr(math.log(2))

NO_MAX = tl.constexpr(-1e30)
"""Finite, so that a row which has seen no key yet stays empty instead of turning NaN."""


def base2_scale(spec: AttentionSpec) -> float:
    return spec.scale * math.log2(math.e)


def new_results(queries: Tensor, spec: AttentionSpec, partial: bool) -> Tensor:
    """The tensor that `store_results` fills."""
    if partial:
        return queries.new_empty(len(queries), spec.num_heads, spec.value_dim + 1, dtype=torch.float32)
    return queries.new_empty(len(queries), spec.num_heads * spec.value_dim)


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
    return (tl.full((ROWS,), NO_MAX, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32))


@triton.jit
def softmax_update(
    row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor, scores: tl.tensor, values: tl.tensor, scale: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Extend a partial by one tile of keys. A row whose scores are all -inf keeps its bits."""
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    weights = tl.exp2(tl.fma(scores, scale, -new_max[:, None]))
    rescale = tl.exp2(row_max - new_max)
    acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")
    return new_max, row_sum * rescale + tl.sum(weights, 1), acc


@triton.jit
def merge(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    next_max: tl.tensor,
    next_sum: tl.tensor,
    next_acc: tl.tensor,
) -> tuple[tl.tensor, ...]:
    new_max = tl.maximum(row_max, next_max)
    rescale, next_rescale = tl.exp2(row_max - new_max), tl.exp2(next_max - new_max)
    return (
        new_max,
        row_sum * rescale + next_sum * next_rescale,
        acc * rescale[:, None] + next_acc * next_rescale[:, None],
    )


@triton.jit
def with_sinks(row_max: tl.tensor, row_sum: tl.tensor, sinks: tl.tensor) -> tl.tensor:
    """The final `row_sum` with one more logit in each row. If that overflows, the row's result is rightly 0."""
    return row_sum + tl.exp2(sinks * _LOG2_E - row_max)


@triton.jit
def normalized(row_sum: tl.tensor, acc: tl.tensor) -> tl.tensor:
    return acc * (1.0 / row_sum)[:, None]


@triton.jit
def store_results(
    out: tl.tensor,
    row: tl.tensor,
    first_channel: tl.tensor,
    wanted: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    DIM: tl.constexpr,
    PART_DIM: tl.constexpr,
    PARTIAL: tl.constexpr,
) -> None:
    """Store PART_DIM of each head's DIM channels. With PARTIAL, heads are as `Ops.partial_attention` gives them."""
    if PARTIAL:
        heads, divisor = out + row * (DIM + 1), tl.where(row_sum == 0, 1.0, row_sum)
        store_heads(heads + first_channel, normalized(divisor, acc), wanted, PART_DIM)
        if first_channel == 0:
            tl.store(heads + DIM, tl.where(row_sum == 0, -float("inf"), (row_max + tl.log2(divisor)) * _LN_2), wanted)
    else:
        store_heads(out + row * DIM + first_channel, normalized(row_sum, acc), wanted, PART_DIM)
