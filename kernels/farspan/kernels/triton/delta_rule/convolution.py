"""The causal convolution before the delta rule, and the inputs that its pages keep.

One launch reads the pages' history and a later one replaces it, so no program reads what another writes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from farspan.kernels.recurrent import DeltaRuleSpec, DeltaRuleWeights, StateCache
from farspan.kernels.specs import PAGE_SIZE, AttentionBatch, cdiv
from farspan.kernels.triton.runtime import tiles
from farspan.kernels.triton.runtime.work import padded

_PAGE = tl.constexpr(PAGE_SIZE)
_UNIT_LENGTH_EPS = tl.constexpr(1e-6)


@triton.jit
def _sequences_of(token: tl.tensor, query_starts: tl.tensor, num_seqs: tl.tensor) -> tl.tensor:
    """By binary search, so that one compiled kernel, with one order of summing, serves any number of sequences."""
    seq, count = tl.zeros(token.shape, tl.int32), num_seqs
    while count > 1:
        middle = seq + count // 2
        seq = tl.where(tl.load(query_starts + middle) <= token, middle, seq)
        count -= count // 2
    return seq


@triton.jit
def _load_inputs(
    first_row: tl.tensor,
    history: tl.tensor,
    start: tl.tensor,
    index: tl.tensor,
    wanted: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """The inputs of a sequence's query `index`. Its queries begin at position `start`, and `history` precedes them."""
    recent = tl.load(first_row + index.to(tl.int64) * WIDTH, wanted & (index >= 0), 0.0)
    kept = tl.load(history + (index + (TAPS - 1)) * CHANNELS, wanted & (index < 0) & (start + index >= 0), 0.0)
    return tl.where(index >= 0, recent.to(tl.float32), kept)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    rounded = 1.0 + small  # the quotient below undoes this rounding
    return tl.where(x > 0, x, 0.0) + tl.where(rounded == 1.0, small, tl.log(rounded) * small / (rounded - 1.0))


@triton.jit(
    do_not_specialize=["num_seqs", "table_stride"],
    do_not_specialize_on_alignment=["query_starts", "seq_lens", "tables"],
)
def _convolve_kernel(
    projected: tl.tensor,
    histories: tl.tensor,
    filters: tl.tensor,
    decay_rate: tl.tensor,
    dt_bias: tl.tensor,
    mixed: tl.tensor,
    gates: tl.tensor,
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    num_seqs: tl.tensor,
    query_scale: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One head of q, k or v for several tokens. A head of v brings its decay and its beta."""
    token = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    real = token < tl.load(query_starts + num_seqs)
    seq = _sequences_of(token, query_starts, num_seqs)
    first = tl.load(query_starts + seq)
    start = tl.load(seq_lens + seq) - (tl.load(query_starts + seq + 1) - first)
    page = tl.load(tables + seq * table_stride + (start - 1) // _PAGE, real & (start > 0), 0).to(tl.int64)

    head, lane = tl.program_id(1), tl.arange(0, COLUMNS)[None, :]
    value_head = head - 2 * KEY_HEADS
    channel = tl.minimum(head, 2 * KEY_HEADS) * KEY_DIM + tl.maximum(value_head, 0) * VALUE_DIM + lane
    in_head = lane < tl.where(value_head < 0, KEY_DIM, VALUE_DIM)
    first_row = projected + first.to(tl.int64) * WIDTH + channel
    history = histories + page * ((TAPS - 1) * CHANNELS) + channel
    x = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tap in tl.static_range(TAPS):
        index = token - first + tap - (TAPS - 1)
        inputs = _load_inputs(first_row, history, start, index, real & in_head, WIDTH, CHANNELS, TAPS)
        x = tl.fma(inputs, tl.load(filters + tap * CHANNELS + channel, in_head, 0.0), x)
    x *= tl.sigmoid(x)
    if value_head < 0:
        x *= tl.rsqrt(tl.sum(x * x, 1) + _UNIT_LENGTH_EPS)[:, None] * tl.where(head < KEY_HEADS, query_scale, 1.0)
    else:
        b = projected + token * WIDTH + (WIDTH - 2 * HEADS) + value_head
        step = _softplus(tl.load(b + HEADS, real, 0.0).to(tl.float32) + tl.load(dt_bias + value_head))
        pair = gates + (token * HEADS + value_head) * 2
        tl.store(pair, tl.exp(-tl.load(decay_rate + value_head) * step), real)
        tl.store(pair + 1, tl.sigmoid(tl.load(b, real, 0.0).to(tl.float32)), real)
    tl.store(mixed + token * CHANNELS + channel, x, real & in_head)


@triton.jit(
    do_not_specialize=["table_stride"],
    do_not_specialize_on_alignment=["query_starts", "seq_lens", "tables", "num_drafts"],
)
def _keep_inputs_kernel(
    projected: tl.tensor,
    histories: tl.tensor,
    drafts: tl.tensor | None,
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    num_drafts: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    MAX_DRAFTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Some columns of one sequence: the history of each page that gets a state, and the rows of its drafts."""
    seq = tl.program_id(0)
    first, length = tl.load(query_starts + seq), tl.load(seq_lens + seq)
    start = length - (tl.load(query_starts + seq + 1) - first)
    if start == length:
        return
    end, table = length - tl.load(num_drafts + seq), tables + seq * table_stride
    row, column = tl.arange(0, ROWS)[:, None], (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    first_row, inside = projected + first.to(tl.int64) * WIDTH + column, (row < TAPS - 1) & (column < CHANNELS)
    old_page = tl.load(table + (start - 1) // _PAGE, start > 0, 0).to(tl.int64)
    history = histories + old_page * ((TAPS - 1) * CHANNELS) + column
    last_block = (end - 1) // _PAGE
    # Last block first: the first one's page may be `old_page`, which the second can still need.
    for back in range(tl.where(end > start, last_block + 1 - start // _PAGE, 0)):
        page = tl.load(table + (last_block - back)).to(tl.int64)
        if page >= 0:
            index = tl.minimum((last_block - back + 1) * _PAGE, end) - start - (TAPS - 1) + row
            inputs = _load_inputs(first_row, history, start, index, inside, WIDTH, CHANNELS, TAPS)
            tl.debug_barrier()  # rows move up within a page, and other threads may hold them
            tl.store(histories + (page * (TAPS - 1) + row) * CHANNELS + column, inputs, inside)
    if drafts is not None:
        for draft in range(length - end):
            position = end + draft
            place = tl.load(table + position // _PAGE).to(tl.int64) * MAX_DRAFTS + position % MAX_DRAFTS
            values = tl.load(first_row + (position - start).to(tl.int64) * WIDTH, column < WIDTH)
            tl.store(drafts + place * WIDTH + column, values, column < WIDTH)


def convolve(
    projected: Tensor,
    spec: DeltaRuleSpec,
    weights: DeltaRuleWeights,
    batch: AttentionBatch,
    num_drafts: Tensor,
    cache: StateCache,
) -> tuple[Tensor, Tensor]:
    """Float32 q, k and v side by side, and [tokens, value heads, 2] of decay and beta. It updates the history."""
    (num_tokens, width), num_seqs, max_drafts = projected.shape, len(batch.seq_lens), cache.drafts.shape[1]
    mixed = projected.new_empty(num_tokens, spec.conv_channels, dtype=torch.float32)
    gates = projected.new_empty(num_tokens, spec.num_value_heads, 2, dtype=torch.float32)
    sequences = batch.query_starts, batch.seq_lens, batch.block_tables, batch.block_tables.stride(0)
    sizes = {"WIDTH": width, "CHANNELS": spec.conv_channels, "TAPS": spec.conv_width}
    rows = tiles.rows_per_program(projected, 8)
    _convolve_kernel[cdiv(num_tokens, rows), 2 * spec.num_key_heads + spec.num_value_heads](
        projected, cache.conv, weights.conv, weights.decay_rate, weights.dt_bias, mixed, gates,
        *sequences, num_seqs, spec.key_dim**-0.5,
        KEY_HEADS=spec.num_key_heads, HEADS=spec.num_value_heads, KEY_DIM=spec.key_dim, VALUE_DIM=spec.value_dim,
        **sizes, ROWS=rows, COLUMNS=padded(max(spec.key_dim, spec.value_dim)), enable_fp_fusion=False,
    )  # fmt: skip
    columns = 512
    _keep_inputs_kernel[num_seqs, cdiv(width if max_drafts else spec.conv_channels, columns)](
        projected, cache.conv, cache.drafts if max_drafts else None, *sequences, num_drafts,
        **sizes, MAX_DRAFTS=max_drafts, ROWS=padded(spec.conv_width - 1), COLUMNS=columns, enable_fp_fusion=False,
    )  # fmt: skip
    return mixed, gates
