"""Dense paged attention on a GPU.

Span j covers pages j^2 up to (j + 1)^2. Each span is reduced from scratch and spans are merged in ascending order: by
one program in prefill, and across programs in decode (split-KV). Growing spans keep short sequences parallel while a
million tokens need only 91 partials.
"""

import math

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
    normalized,
    softmax_update,
    store_heads,
)
from farspan.kernels.triton.runtime import tiles
from farspan.kernels.triton.runtime.chip import Chip
from farspan.kernels.triton.runtime.fp8 import widened
from farspan.kernels.triton.runtime.work import load_lengths, locate, padded, sequence_capacity

_PAGE = tl.constexpr(PAGE_SIZE)


@triton.jit
def _count_spans(length: tl.tensor) -> tl.tensor:
    # Adding 0.5 keeps an approximate square root from falling just below an integer.
    return tl.sqrt(((length - 1) // _PAGE).to(tl.float32) + 0.5).to(tl.int32) + 1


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
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """One span's partial for queries at `position`, all in [first_position, length), against one KV head."""
    CHANNELS: tl.constexpr = q.shape[1]
    start = span * span * _PAGE
    end = tl.minimum((span + 1) * (span + 1) * _PAGE, length)
    unmasked_end = tl.maximum(start, tl.minimum(end, (first_position + 1) // COLUMNS * COLUMNS))
    column = tl.arange(0, COLUMNS)
    row_max, row_sum, acc = empty_partial(q.shape[0], CHANNELS)
    for first in range(start, unmasked_end, COLUMNS):
        place = _cached_row(table, first, KV_HEADS) * DIM
        k = widened(load_heads(keys + place + column * DIM, None, DIM, CHANNELS), q.dtype)
        v = widened(load_heads(values + place + column * DIM, None, DIM, CHANNELS), q.dtype)
        row_max, row_sum, acc = softmax_update(row_max, row_sum, acc, tl.dot(q, k.T, input_precision="ieee"), v, scale)
    for first in tl.range(unmasked_end, end, COLUMNS, num_stages=1):
        place = _cached_row(table, first, KV_HEADS) * DIM
        k = widened(load_heads(keys + place + column * DIM, first + column < length, DIM, CHANNELS), q.dtype)
        v = widened(load_heads(values + place + column * DIM, first + column < length, DIM, CHANNELS), q.dtype)
        scores = tl.dot(q, k.T, input_precision="ieee")
        scores = tl.where((first + column)[None, :] <= position[:, None], scores, -float("inf"))
        row_max, row_sum, acc = softmax_update(row_max, row_sum, acc, scores, v, scale)
    return row_max, row_sum, acc


@triton.jit(
    do_not_specialize=["num_seqs", "table_stride"],
    do_not_specialize_on_alignment=["query_starts", "seq_lens", "tables"],
)
def _prefill_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    num_seqs: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    SEQS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One tile of (token, head) pairs of a sequence with several queries. The longest tiles start first."""
    kv_head = tl.program_id(1)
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
    place = (((first_token + pair // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + pair % GROUP) * DIM
    q = load_heads(queries + place, real, DIM, CHANNELS)
    length = context + tl.minimum(query_len, tl.cdiv((tile + 1) * ROWS, GROUP))
    head_offset = kv_head * (_PAGE * DIM)
    row_max, row_sum, acc = empty_partial(ROWS, CHANNELS)
    for span in range(_count_spans(length)):
        span_max, span_sum, span_acc = _reduce_span(
            q, context + pair // GROUP, context + tile * ROWS // GROUP, length, span,
            keys + head_offset, values + head_offset, tables + seq * table_stride, scale, KV_HEADS, DIM, COLUMNS,
        )  # fmt: skip
        row_max, row_sum, acc = merge(row_max, row_sum, acc, span_max, span_sum, span_acc)
    store_heads(out + place, normalized(row_sum, acc), real, DIM)


@triton.jit(
    do_not_specialize=["num_seqs", "table_stride", "max_spans"],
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
    max_spans: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    SEQS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The partials of sequences with one query. Programs divide all (sequence, span, KV head), longest first."""
    query_lens, lengths = load_lengths(query_starts, seq_lens, num_seqs, SEQS)
    work = tl.where(query_lens == 1, _count_spans(lengths) * KV_HEADS, 0)
    ends, count = tl.cumsum(work, 0), tl.sum(work, 0)
    member = tl.arange(0, ROWS)
    real = member < GROUP
    for item in range(tl.program_id(0), count, tl.num_programs(0)):
        seq, index = locate(work, ends, count - 1 - item)
        span, kv_head = index // KV_HEADS, index % KV_HEADS
        head = kv_head * GROUP + member
        token, length = tl.load(query_starts + seq).to(tl.int64), tl.load(seq_lens + seq)
        q = load_heads(queries + (token * (KV_HEADS * GROUP) + head) * DIM, real, DIM, CHANNELS)
        head_offset = kv_head * (_PAGE * DIM)
        row_max, row_sum, acc = _reduce_span(
            q, tl.full((ROWS,), -1, tl.int32) + length, length - 1, length, span,
            keys + head_offset, values + head_offset, tables + seq * table_stride, scale, KV_HEADS, DIM, COLUMNS,
        )  # fmt: skip
        row = (seq.to(tl.int64) * max_spans + span) * (KV_HEADS * GROUP) + head
        tl.store(statistics + 2 * row, row_max, real)
        tl.store(statistics + 2 * row + 1, row_sum, real)
        store_heads(accs + row * DIM, acc, real, DIM)


@triton.jit(do_not_specialize=["max_spans"], do_not_specialize_on_alignment=["query_starts", "seq_lens"])
def _merge_spans_kernel(
    statistics: tl.tensor,
    accs: tl.tensor,
    out: tl.tensor,
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    max_spans: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    seq = tl.program_id(0)
    token = tl.load(query_starts + seq)
    if tl.load(query_starts + seq + 1) - token != 1:
        return
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    num_spans = _count_spans(tl.load(seq_lens + seq))
    row_max, row_sum, acc = empty_partial(ROWS, CHANNELS)
    for first in range(0, num_spans, 8):
        for step in tl.static_range(8):  # unrolled to keep loads in flight; a span past the end is empty
            real = head < tl.where(first + step < num_spans, HEADS, 0)
            row = (seq.to(tl.int64) * max_spans + first + step) * HEADS + head
            span_max = tl.load(statistics + 2 * row, real, -float("inf"))
            span_sum = tl.load(statistics + 2 * row + 1, real, 0.0)
            span_acc = load_heads(accs + row * DIM, real, DIM, CHANNELS)
            row_max, row_sum, acc = merge(row_max, row_sum, acc, span_max, span_sum, span_acc)
    store_heads(out + (token.to(tl.int64) * HEADS + head) * DIM, normalized(row_sum, acc), head < HEADS, DIM)


def attention(chip: Chip, queries: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache) -> Tensor:
    num_tokens, num_seqs = len(queries), len(batch.seq_lens)
    out = queries.new_empty(num_tokens, spec.num_heads * spec.head_dim)
    if not num_tokens:
        return out
    channels, scale = padded(spec.head_dim), base2_scale(spec)
    sequences = (batch.query_starts, batch.seq_lens, batch.block_tables, batch.block_tables.stride(0), num_seqs)
    geometry = {
        "KV_HEADS": spec.num_kv_heads,
        "GROUP": spec.group_size,
        "DIM": spec.head_dim,
        "CHANNELS": channels,
        "SEQS": sequence_capacity(batch),
    }
    if batch.max_query_len > 1:
        tile = tiles.attention_tile(chip, queries.dtype, spec.group_size, decode=False)
        _prefill_kernel[num_tokens * spec.group_size // tile.rows + num_seqs, spec.num_kv_heads](
            queries, cache.keys, cache.values, out, *sequences, scale,
            **geometry, ROWS=tile.rows, COLUMNS=tile.columns, **tile.options(chip),
        )  # fmt: skip
        if num_seqs == 1 and num_tokens > 1:
            return out

    max_spans = math.isqrt((batch.max_seq_len - 1) // PAGE_SIZE) + 1
    statistics = queries.new_empty(num_seqs, max_spans, spec.num_heads, 2, dtype=torch.float32)
    accs = queries.new_empty(num_seqs, max_spans, spec.num_heads, spec.head_dim, dtype=torch.float32)
    tile = tiles.attention_tile(chip, queries.dtype, spec.group_size, decode=True)
    _decode_kernel[(min(num_seqs * max_spans * spec.num_kv_heads, 16 * chip.num_sms),)](
        queries, cache.keys, cache.values, statistics, accs, *sequences, max_spans, scale,
        **geometry, ROWS=tile.rows, COLUMNS=tile.columns, **tile.options(chip),
    )  # fmt: skip
    rows = tiles.rows_per_program(queries, 1)
    _merge_spans_kernel[num_seqs, cdiv(spec.num_heads, rows)](
        statistics, accs, out, batch.query_starts, batch.seq_lens, max_spans,
        HEADS=spec.num_heads, DIM=spec.head_dim, CHANNELS=channels, ROWS=rows, num_warps=1, enable_fp_fusion=False,
    )  # fmt: skip
    return out
