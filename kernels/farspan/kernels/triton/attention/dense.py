"""Dense paged attention on a GPU.

Each span of keys is reduced from scratch and spans are merged in ascending order: by one program in prefill, and across
programs in decode (split-KV). A tile or a span that a query cannot see leaves its bits as they are, so they do not
depend on the other queries of its tile.

A program takes PART_DIM of a head's VALUE_DIM value channels: all of them, unless its accumulator would not fit.

Under context parallelism, positions, lengths and spans count only this rank's tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from farspan.kernels.specs import PAGE_SIZE, AttentionBatch, AttentionSpec, LayerCache, cdiv
from farspan.kernels.triton.attention.softmax import (
    base2_scale,
    empty_partial,
    load_heads,
    merge,
    new_results,
    softmax_update,
    store_heads,
    store_results,
    with_sinks,
)
from farspan.kernels.triton.attention.spans import most_spans, seen_spans, span_start, span_tokens
from farspan.kernels.triton.attention.strides import own_length, own_position
from farspan.kernels.triton.runtime import tiles
from farspan.kernels.triton.runtime.chip import Chip
from farspan.kernels.triton.runtime.fp8 import widened
from farspan.kernels.triton.runtime.work import load_lengths, locate, padded, sequence_capacity

_PAGE = tl.constexpr(PAGE_SIZE)
_MAX_PART_DIM = 256  # 64 rows of it take half of a Hopper warp group's registers


@triton.jit
def _cached_row(table: tl.tensor, position: tl.tensor, KV_HEADS: tl.constexpr) -> tl.tensor:
    """Where the first KV head keeps `position`, counted in head vectors."""
    block = position // _PAGE
    return tl.load(table + block).to(tl.int64) * (KV_HEADS * _PAGE) + (position - block * _PAGE)


@triton.jit
def _reduce_span(
    q: tl.tensor,
    position: tl.tensor,
    first_position: tl.tensor,
    length: tl.tensor,
    span: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PART_DIM: tl.constexpr,
    PART_CHANNELS: tl.constexpr,
    WINDOW: tl.constexpr,
    SPAN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """One span's partial for queries at `position`, all in [first_position, length), against one KV head."""
    CHANNELS: tl.constexpr = q.shape[1]
    start, end = span_start(span, SPAN), tl.minimum(span_start(span + 1, SPAN), length)
    column = tl.arange(0, COLUMNS)
    row_max, row_sum, acc = empty_partial(q.shape[0], PART_CHANNELS)
    if WINDOW:
        masked_start = tl.maximum(start, tl.maximum(first_position + 1 - WINDOW, 0) // COLUMNS * COLUMNS)
    else:
        masked_start = tl.maximum(start, tl.minimum(end, (first_position + 1) // COLUMNS * COLUMNS))
        for first in range(start, masked_start, COLUMNS):
            row = _cached_row(table, first, KV_HEADS)
            k = widened(load_heads(keys + row * DIM + column * DIM, None, DIM, CHANNELS), q.dtype)
            v = load_heads(values + row * VALUE_DIM + column * VALUE_DIM, None, PART_DIM, PART_CHANNELS)
            v, scores = widened(v, q.dtype), tl.dot(q, k.T, input_precision="ieee")
            row_max, row_sum, acc = softmax_update(row_max, row_sum, acc, scores, v, scale)
    for first in tl.range(masked_start, end, COLUMNS, num_stages=None if WINDOW else 1):
        row, wanted = _cached_row(table, first, KV_HEADS), first + column < length
        visible = (first + column)[None, :] <= position[:, None]
        if WINDOW:
            wanted &= first + column > first_position - WINDOW
            visible &= (first + column)[None, :] > position[:, None] - WINDOW
        k = widened(load_heads(keys + row * DIM + column * DIM, wanted, DIM, CHANNELS), q.dtype)
        v = load_heads(values + row * VALUE_DIM + column * VALUE_DIM, wanted, PART_DIM, PART_CHANNELS)
        v, scores = widened(v, q.dtype), tl.dot(q, k.T, input_precision="ieee")
        scores = tl.where(visible, scores, -float("inf"))
        row_max, row_sum, acc = softmax_update(row_max, row_sum, acc, scores, v, scale)
    return row_max, row_sum, acc


@triton.jit(
    do_not_specialize=["num_seqs", "table_stride", "offset"],
    do_not_specialize_on_alignment=["query_starts", "seq_lens", "tables"],
)
def _prefill_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor | None,
    out: tl.tensor,
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    num_seqs: tl.tensor,
    offset: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PART_DIM: tl.constexpr,
    PART_CHANNELS: tl.constexpr,
    WINDOW: tl.constexpr,
    SPAN: tl.constexpr,
    STRIDE: tl.constexpr,
    SEQS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PARTIAL: tl.constexpr,
) -> None:
    """One tile of (token, head) pairs of a sequence with several queries. The longest tiles start first."""
    kv_head, first_channel = tl.program_id(1), tl.program_id(2) * PART_DIM
    query_lens, _ = load_lengths(query_starts, seq_lens, num_seqs, SEQS)
    work = tl.where(query_lens > 1, tl.cdiv(query_lens * GROUP, ROWS), 0)
    seq, tile = locate(work, tl.cumsum(work, 0), tl.num_programs(0) - 1 - tl.program_id(0))
    if seq >= num_seqs:
        return
    first_token = tl.load(query_starts + seq)
    query_len = tl.load(query_starts + seq + 1) - first_token
    context = tl.load(seq_lens + seq) - query_len
    pair = tile * ROWS + tl.arange(0, ROWS)
    real = pair < query_len * GROUP
    token, head = (first_token + pair // GROUP).to(tl.int64), kv_head * GROUP + pair % GROUP
    row = token * (KV_HEADS * GROUP) + head
    q = load_heads(queries + row * DIM, real, DIM, CHANNELS)
    position = own_position(context + pair // GROUP, offset, STRIDE)
    first_position = own_position(context + tile * ROWS // GROUP, offset, STRIDE)
    length = own_length(context + tl.minimum(query_len, tl.cdiv((tile + 1) * ROWS, GROUP)), offset, STRIDE)
    keys += kv_head * (_PAGE * DIM)
    values += kv_head * (_PAGE * VALUE_DIM) + first_channel
    first_span, num_spans = seen_spans(first_position, length, WINDOW, SPAN)
    row_max, row_sum, acc = empty_partial(ROWS, PART_CHANNELS)
    for span in range(first_span, first_span + num_spans):
        span_max, span_sum, span_acc = _reduce_span(
            q, position, first_position, length, span, keys, values, tables + seq * table_stride, scale,
            KV_HEADS, DIM, VALUE_DIM, PART_DIM, PART_CHANNELS, WINDOW, SPAN, COLUMNS,
        )  # fmt: skip
        row_max, row_sum, acc = merge(row_max, row_sum, acc, span_max, span_sum, span_acc)
    if sinks is not None:
        row_sum = with_sinks(row_max, row_sum, tl.load(sinks + head))
    store_results(out, row, first_channel, real, row_max, row_sum, acc, VALUE_DIM, PART_DIM, PARTIAL)


@triton.jit(
    do_not_specialize=["num_seqs", "table_stride", "offset", "max_spans"],
    do_not_specialize_on_alignment=["query_starts", "seq_lens", "tables"],
)
def _decode_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    statistics: tl.tensor,
    accs: tl.tensor,
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    num_seqs: tl.tensor,
    offset: tl.tensor,
    max_spans: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PART_DIM: tl.constexpr,
    PART_CHANNELS: tl.constexpr,
    WINDOW: tl.constexpr,
    SPAN: tl.constexpr,
    STRIDE: tl.constexpr,
    SEQS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The partials of sequences with one query. Programs divide all (sequence, span, KV head), longest first."""
    query_lens, lengths = load_lengths(query_starts, seq_lens, num_seqs, SEQS)
    lengths = own_length(lengths, offset, STRIDE)
    _, num_spans = seen_spans(lengths - 1, lengths, WINDOW, SPAN)
    work = tl.where(query_lens == 1, num_spans * KV_HEADS, 0)
    ends, count = tl.cumsum(work, 0), tl.sum(work, 0)
    member, first_channel = tl.arange(0, ROWS), tl.program_id(1) * PART_DIM
    real = member < GROUP
    for item in range(tl.program_id(0), count, tl.num_programs(0)):
        seq, index = locate(work, ends, count - 1 - item)
        nth_span, kv_head = index // KV_HEADS, index % KV_HEADS
        head = kv_head * GROUP + member
        token, length = tl.load(query_starts + seq).to(tl.int64), own_length(tl.load(seq_lens + seq), offset, STRIDE)
        q = load_heads(queries + (token * (KV_HEADS * GROUP) + head) * DIM, real, DIM, CHANNELS)
        span = seen_spans(length - 1, length, WINDOW, SPAN)[0] + nth_span
        row_max, row_sum, acc = _reduce_span(
            q, tl.full((ROWS,), -1, tl.int32) + length, length - 1, length, span,
            keys + kv_head * (_PAGE * DIM), values + kv_head * (_PAGE * VALUE_DIM) + first_channel,
            tables + seq * table_stride, scale,
            KV_HEADS, DIM, VALUE_DIM, PART_DIM, PART_CHANNELS, WINDOW, SPAN, COLUMNS,
        )  # fmt: skip
        row = (seq.to(tl.int64) * max_spans + nth_span) * (KV_HEADS * GROUP) + head
        if first_channel == 0:
            tl.store(statistics + 2 * row, row_max, real)
            tl.store(statistics + 2 * row + 1, row_sum, real)
        store_heads(accs + row * VALUE_DIM + first_channel, acc, real, PART_DIM)


@triton.jit(do_not_specialize=["offset", "max_spans"], do_not_specialize_on_alignment=["query_starts", "seq_lens"])
def _merge_spans_kernel(
    statistics: tl.tensor,
    accs: tl.tensor,
    sinks: tl.tensor | None,
    out: tl.tensor,
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    offset: tl.tensor,
    max_spans: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    WINDOW: tl.constexpr,
    SPAN: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    PARTIAL: tl.constexpr,
) -> None:
    seq = tl.program_id(0)
    token = tl.load(query_starts + seq)
    if tl.load(query_starts + seq + 1) - token != 1:
        return
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    length = own_length(tl.load(seq_lens + seq), offset, STRIDE)
    _, num_spans = seen_spans(length - 1, length, WINDOW, SPAN)
    row_max, row_sum, acc = empty_partial(ROWS, CHANNELS)
    for first in range(0, num_spans, 8):
        for step in tl.static_range(8):  # unrolled to keep loads in flight; a span past the end is empty
            real = head < tl.where(first + step < num_spans, HEADS, 0)
            row = (seq.to(tl.int64) * max_spans + first + step) * HEADS + head
            span_max = tl.load(statistics + 2 * row, real, -float("inf"))
            span_sum = tl.load(statistics + 2 * row + 1, real, 0.0)
            span_acc = load_heads(accs + row * DIM, real, DIM, CHANNELS)
            row_max, row_sum, acc = merge(row_max, row_sum, acc, span_max, span_sum, span_acc)
    if sinks is not None:
        row_sum = with_sinks(row_max, row_sum, tl.load(sinks + head, head < HEADS, 0.0))
    store_results(out, token.to(tl.int64) * HEADS + head, 0, head < HEADS, row_max, row_sum, acc, DIM, DIM, PARTIAL)


def attention(
    chip: Chip,
    queries: Tensor,
    spec: AttentionSpec,
    batch: AttentionBatch,
    cache: LayerCache,
    sinks: Tensor | None,
    partial: bool = False,
) -> Tensor:
    batch.check_window(spec.window)
    num_tokens, num_seqs = len(queries), len(batch.seq_lens)
    out = new_results(queries, spec, partial)
    if not num_tokens:
        return out
    parts, scale = cdiv(spec.value_dim, _MAX_PART_DIM), base2_scale(spec)
    tables = batch.block_tables
    sequences = (batch.query_starts, batch.seq_lens, tables, tables.stride(0), num_seqs, batch.offset)
    spans = {"WINDOW": spec.window or 0, "SPAN": span_tokens(spec.window), "STRIDE": batch.stride}
    geometry = {
        "KV_HEADS": spec.num_kv_heads,
        "GROUP": spec.group_size,
        "DIM": spec.head_dim,
        "CHANNELS": padded(spec.head_dim),
        "VALUE_DIM": spec.value_dim,
        "PART_DIM": spec.value_dim // parts,
        "PART_CHANNELS": padded(spec.value_dim // parts),
        "SEQS": sequence_capacity(batch),
        **spans,
    }
    if batch.max_query_len > 1:
        tile = tiles.attention_tile(chip, queries.dtype, spec.group_size, decode=False, head_dim=spec.head_dim)
        _prefill_kernel[num_tokens * spec.group_size // tile.rows + num_seqs, spec.num_kv_heads, parts](
            queries, cache.keys, cache.values, sinks, out, *sequences, scale,
            **geometry, ROWS=tile.rows, COLUMNS=tile.columns, PARTIAL=partial, **tile.options(chip),
        )  # fmt: skip
        if num_seqs == 1 and num_tokens > 1:
            return out

    max_spans = most_spans(spec.window, max(1, min(batch.max_seq_len, batch.own_blocks(batch.max_seq_len) * PAGE_SIZE)))
    statistics = queries.new_empty(num_seqs, max_spans, spec.num_heads, 2, dtype=torch.float32)
    accs = queries.new_empty(num_seqs, max_spans, spec.num_heads, spec.value_dim, dtype=torch.float32)
    tile = tiles.attention_tile(chip, queries.dtype, spec.group_size, decode=True, head_dim=spec.head_dim)
    _decode_kernel[min(num_seqs * max_spans * spec.num_kv_heads, 16 * chip.num_sms), parts](
        queries, cache.keys, cache.values, statistics, accs, *sequences, max_spans, scale,
        **geometry, ROWS=tile.rows, COLUMNS=tile.columns, **tile.options(chip),
    )  # fmt: skip
    rows = tiles.rows_per_program(queries, 1)
    _merge_spans_kernel[num_seqs, cdiv(spec.num_heads, rows)](
        statistics, accs, sinks, out, batch.query_starts, batch.seq_lens, batch.offset, max_spans,
        HEADS=spec.num_heads, DIM=spec.value_dim, CHANNELS=padded(spec.value_dim), **spans, ROWS=rows, PARTIAL=partial,
        num_warps=1, enable_fp_fusion=False,
    )  # fmt: skip
    return out
