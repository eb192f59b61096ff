"""The gated delta rule on a GPU: one recurrence, a token at a time, for prefill and decode.

The columns of a head's state do not affect one another, so a warp keeps a few of them in registers for a whole
sequence, and is the only one to read or write them in the pages. Pages hold the state unrounded, and every batch runs
the same compiled loop, so a sequence may be cut anywhere.
"""

import triton
import triton.language as tl
from torch import Tensor

from farspan.kernels.recurrent import DeltaRuleSpec, DeltaRuleWeights, StateCache
from farspan.kernels.specs import PAGE_SIZE, AttentionBatch, cdiv
from farspan.kernels.triton.delta_rule.convolution import convolve
from farspan.kernels.triton.runtime import tiles
from farspan.kernels.triton.runtime.work import padded

_PAGE = tl.constexpr(PAGE_SIZE)
_STATE_VALUES = 1024  # of one program, which is one warp. 32 heads of 128 x 128 make 4 warps for each SM of an H100


@triton.jit(
    do_not_specialize=["table_stride"],
    do_not_specialize_on_alignment=["query_starts", "seq_lens", "tables", "num_drafts"],
)
def _recurrence_kernel(
    mixed: tl.tensor,
    gates: tl.tensor,
    states: tl.tensor,
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    num_drafts: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HEAD_LANES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Replace v in `mixed` by S.T @ q. Tiles are [heads, key channels, value channels]."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUE_DIM
    PAGE_VALUES: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    seq = tl.program_id(2)
    first, length = tl.load(query_starts + seq), tl.load(seq_lens + seq)
    start = length - (tl.load(query_starts + seq + 1) - first)
    if start == length:
        return
    end, table = length - tl.load(num_drafts + seq), tables + seq * table_stride
    head = (tl.program_id(1) * HEAD_LANES + tl.arange(0, HEAD_LANES))[:, None, None]
    row = tl.arange(0, ROWS)[None, :, None]
    column = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, None, :]
    is_head = head < HEADS
    is_key, is_value = is_head & (row < KEY_DIM), is_head & (column < VALUE_DIM)
    cells, is_cell = states + (head * KEY_DIM + row) * VALUE_DIM + column, is_key & is_value
    state = tl.zeros((HEAD_LANES, ROWS, COLUMNS), tl.float32)
    if start > 0:
        state = tl.load(cells + tl.load(table + (start - 1) // _PAGE).to(tl.int64) * PAGE_VALUES, is_cell, 0.0)

    q_place, v_place = head // (HEADS // KEY_HEADS) * KEY_DIM + row, 2 * KEYS + head * VALUE_DIM + column
    token, pairs = mixed + first.to(tl.int64) * CHANNELS, gates + first.to(tl.int64) * (2 * HEADS)
    inputs = _load_token(token + q_place, token + v_place, pairs + 2 * head, is_key, is_value, is_head, KEYS)
    next_snapshot = tl.minimum((start // _PAGE + 1) * _PAGE, end)
    for done in range(start + 1, length + 1):
        q, k, v, decay, beta = inputs
        result = token + v_place
        # The next token is loaded first, so that this one's arithmetic hides the wait.
        step = (length > done).to(tl.int32)
        token += step * CHANNELS
        pairs += step * (2 * HEADS)
        inputs = _load_token(token + q_place, token + v_place, pairs + 2 * head, is_key, is_value, is_head, KEYS)
        state *= decay
        state = tl.fma(k, beta * (v - tl.sum(state * k, 1)[:, None, :]), state)
        tl.store(result, tl.sum(state * q, 1)[:, None, :], is_value)
        if next_snapshot == done:
            page = tl.load(table + (next_snapshot - 1) // _PAGE).to(tl.int64)
            if page >= 0:
                tl.store(cells + page * PAGE_VALUES, state, is_cell)
            next_snapshot = tl.minimum(next_snapshot + _PAGE, end)


@triton.jit
def _load_token(
    q: tl.tensor,
    v: tl.tensor,
    pair: tl.tensor,
    is_key: tl.tensor,
    is_value: tl.tensor,
    is_head: tl.tensor,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """q, k, v, the decay and beta."""
    return (
        tl.load(q, is_key, 0.0),
        tl.load(q + KEYS, is_key, 0.0),
        tl.load(v, is_value, 0.0),
        tl.load(pair, is_head, 0.0),
        tl.load(pair + 1, is_head, 0.0),
    )


@triton.jit(do_not_specialize=["num_rows"])
def _gated_norm_kernel(
    mixed: tl.tensor,
    projected: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    num_rows: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row is one head of one token. Its RMSNorm is multiplied by SiLU(z)."""
    row, lane = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, COLUMNS)[None, :]
    token, column, inside = row // HEADS, row % HEADS * DIM + lane, (row < num_rows) & (lane < DIM)
    x = tl.load(mixed + token * CHANNELS + (CHANNELS - HEADS * DIM) + column, inside, 0.0)
    z = tl.load(projected + token * WIDTH + CHANNELS + column, inside, 0.0).to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None] * tl.load(weight + lane, lane < DIM, 0.0)
    tl.store(out + row * DIM + lane, (normed * (z * tl.sigmoid(z))).to(out.dtype.element_ty), inside)


def gated_delta_rule(
    projected: Tensor,
    spec: DeltaRuleSpec,
    weights: DeltaRuleWeights,
    batch: AttentionBatch,
    num_drafts: Tensor,
    cache: StateCache,
) -> Tensor:
    (num_tokens, width), heads = projected.shape, spec.num_value_heads
    out = projected.new_empty(num_tokens, heads * spec.value_dim)
    if not num_tokens:
        return out
    mixed, gates = convolve(projected, spec, weights, batch, num_drafts, cache)
    rows, head_lanes = padded(spec.key_dim), min(padded(heads), tiles.rows_per_program(projected, 1), 16)
    columns = min(padded(spec.value_dim), tiles.rows_per_program(projected, _STATE_VALUES // rows))
    _recurrence_kernel[cdiv(spec.value_dim, columns), cdiv(heads, head_lanes), len(batch.seq_lens)](
        mixed, gates, cache.states,
        batch.query_starts, batch.seq_lens, batch.block_tables, batch.block_tables.stride(0), num_drafts,
        KEY_HEADS=spec.num_key_heads, HEADS=heads, KEY_DIM=spec.key_dim, VALUE_DIM=spec.value_dim,
        HEAD_LANES=head_lanes, ROWS=rows, COLUMNS=columns, num_warps=1, enable_fp_fusion=False,
    )  # fmt: skip
    rows = tiles.rows_per_program(projected, 8)
    _gated_norm_kernel[(cdiv(num_tokens * heads, rows),)](
        mixed, projected, weights.norm, out, float(weights.eps), num_tokens * heads,
        HEADS=heads, DIM=spec.value_dim, WIDTH=width, CHANNELS=spec.conv_channels,
        ROWS=rows, COLUMNS=padded(spec.value_dim), enable_fp_fusion=False,
    )  # fmt: skip
    return out
