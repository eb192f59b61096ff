"""Attention over MSA's selected blocks on a GPU.

A pick is one (token, KV head, slot) of the selection, numbered in that order. Every pick gets a partial result from
its block alone, and a query's partials are merged in block order. Decode gives each pick a program. Prefill inverts
the selection, so that a block is loaded once for many picks; the arithmetic, and so the bits, are the same.
Under context parallelism, a pick of another rank's block counts as unused.
"""

from collections.abc import Iterable

import torch
import triton
import triton.language as tl
from torch import Tensor

from farspan.kernels.specs import PAGE_SIZE, AttentionBatch, AttentionSpec, LayerCache, cdiv
from farspan.kernels.triton.attention.softmax import (
    base2_scale,
    load_heads,
    new_results,
    normalized,
    store_heads,
    store_results,
)
from farspan.kernels.triton.attention.strides import entry_of
from farspan.kernels.triton.msa.inversion import MAX_PICKS, invert, resolve_picks
from farspan.kernels.triton.runtime import tiles
from farspan.kernels.triton.runtime.chip import Chip
from farspan.kernels.triton.runtime.fp8 import widened
from farspan.kernels.triton.runtime.work import padded, sequence_capacity, slices

WORKSPACE_BYTES = 2**31 + 2**26  # the partials of 8,192 M3 queries

_PAGE = tl.constexpr(PAGE_SIZE)


@triton.jit
def _load_block(
    keys: tl.tensor,
    values: tl.tensor,
    block: tl.tensor,
    filled: tl.tensor,
    dtype: tl.constexpr,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    column = tl.arange(0, _PAGE)
    place = block.to(tl.int64) * (_PAGE * DIM) + column * DIM
    return (
        widened(load_heads(keys + place, column < filled, DIM, CHANNELS), dtype),
        widened(load_heads(values + place, column < filled, DIM, CHANNELS), dtype),
    )


@triton.jit
def _attend(
    queries: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    pick: tl.tensor,
    member: tl.tensor,
    last_seen: tl.tensor,
    real: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    TOP_K: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Store the partials of a tile whose rows are head `member` of `pick`, seeing keys up to `last_seen`."""
    q = load_heads(queries + ((pick // TOP_K).to(tl.int64) * GROUP + member) * DIM, real, DIM, k.shape[1])
    scores = tl.dot(q, k.T, input_precision="ieee")
    scores = tl.where(tl.arange(0, _PAGE)[None, :] <= last_seen[:, None], scores, -float("inf"))
    row_max = tl.max(scores, 1) * scale
    weights = tl.exp2(tl.fma(scores, scale, -row_max[:, None]))
    row_sum = tl.sum(weights, 1)
    acc = tl.dot(weights.to(v.dtype), v, input_precision="ieee")
    row = pick.to(tl.int64) * GROUP + member
    store_heads(partials + row * DIM, normalized(row_sum, acc), real, DIM)
    tl.store(lse + row, row_max + tl.log2(row_sum), real)


@triton.jit
def _block_major_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    num_jobs: tl.tensor,
    jobs: tl.tensor,
    members: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    TOP_K: tl.constexpr,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    for index in range(tl.program_id(0), tl.load(num_jobs), tl.num_programs(0)):
        job = jobs + 4 * index
        k, v = _load_block(keys, values, tl.load(job), tl.load(job + 1), queries.dtype.element_ty, DIM, CHANNELS)
        first_member, num_pairs = members + tl.load(job + 2), tl.load(job + 3) * GROUP
        for first in range(0, num_pairs, ROWS):
            pair = first + tl.arange(0, ROWS)
            real = pair < num_pairs
            entry = tl.load(first_member + pair // GROUP, real, 0)
            _attend(
                queries, k, v, partials, lse, entry // _PAGE, pair % GROUP, entry % _PAGE, real, scale,
                GROUP, TOP_K, DIM,
            )  # fmt: skip


@triton.jit(
    do_not_specialize=["num_seqs", "table_stride", "offset"],
    do_not_specialize_on_alignment=["query_starts", "seq_lens", "tables"],
)
def _pick_major_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    blocks: tl.tensor,
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    num_seqs: tl.tensor,
    offset: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    TOP_K: tl.constexpr,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    SEQS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    pick = tl.program_id(0)
    block, last_seen = resolve_picks(
        pick + tl.zeros((1,), tl.int32), blocks, query_starts, seq_lens, tables, table_stride, num_seqs, offset,
        KV_HEADS, TOP_K, STRIDE, SEQS,
    )  # fmt: skip
    block, last_seen = tl.max(block, 0), tl.max(last_seen, 0)
    if block >= 0:
        k, v = _load_block(keys, values, block, last_seen + 1, queries.dtype.element_ty, DIM, CHANNELS)
        member, zeros = tl.arange(0, ROWS), tl.zeros((ROWS,), tl.int32)
        _attend(
            queries, k, v, partials, lse, pick + zeros, member, last_seen + zeros, member < GROUP, scale,
            GROUP, TOP_K, DIM,
        )  # fmt: skip


@triton.jit(do_not_specialize=["num_rows", "offset"])
def _merge_blocks_kernel(
    partials: tl.tensor,
    lse: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    offset: tl.tensor,
    GROUP: tl.constexpr,
    TOP_K: tl.constexpr,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    PARTIAL: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    first_pick = row // GROUP * TOP_K
    first_partial = first_pick * GROUP + row % GROUP
    slots = tl.arange(0, SLOTS)[None, :]
    picked = tl.load(blocks + first_pick[:, None] + slots, (row < num_rows)[:, None] & (slots < TOP_K), -1)
    used = entry_of(picked, offset, STRIDE) >= 0
    row_max = tl.max(tl.load(lse + first_partial[:, None] + slots * GROUP, used, -1e30), 1)
    used_bits = tl.sum(used.to(tl.int64) << slots.to(tl.int64), 1)
    row_sum, acc = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    for slot in tl.static_range(TOP_K):
        partial, is_used = first_partial + slot * GROUP, ((used_bits >> slot) & 1) == 1
        weight = tl.exp2(tl.load(lse + partial, is_used, -float("inf")) - row_max)
        row_sum += weight
        acc += weight[:, None] * load_heads(partials + partial * DIM, is_used, DIM, CHANNELS).to(tl.float32)
    store_results(out, row, 0, row < num_rows, row_max, row_sum, acc, DIM, DIM, PARTIAL)


class _Partials:
    """Each pick's attention to its block, for up to `num_tokens` queries."""

    def __init__(self, chip: Chip, like: Tensor, spec: AttentionSpec, num_tokens: int, top_k: int) -> None:
        self._chip, self._spec = chip, spec
        accs = like.new_empty(num_tokens * top_k * spec.num_heads, spec.head_dim)
        self._tensors = accs, like.new_empty(len(accs), dtype=torch.float32)
        channels = padded(spec.head_dim)
        self._geometry = {"GROUP": spec.group_size, "TOP_K": top_k, "DIM": spec.head_dim, "CHANNELS": channels}

    def fill(self, queries: Tensor, picks: Tensor, batch: AttentionBatch, cache: LayerCache) -> None:
        """Compute the partials of `picks`. Those of unused picks are left as they are."""
        chip, spec, tables = self._chip, self._spec, batch.block_tables
        tile, scale = tiles.block_tile(chip, queries.dtype, spec.group_size), base2_scale(spec)
        tensors = (queries, cache.keys, cache.values, *self._tensors)
        options = {**self._geometry, "ROWS": tile.rows, **tile.options(chip)}
        if batch.max_query_len == 1:
            _pick_major_kernel[(picks.numel(),)](
                *tensors, picks, batch.query_starts, batch.seq_lens, tables, tables.stride(0), len(batch.seq_lens),
                batch.offset, scale, KV_HEADS=spec.num_kv_heads, STRIDE=batch.stride, SEQS=sequence_capacity(batch),
                **options,
            )  # fmt: skip
        else:
            inverted = invert(picks, batch, len(cache.keys))
            _block_major_kernel[(min(len(inverted.jobs), 64 * chip.num_sms),)](
                *tensors, inverted.num_jobs, inverted.jobs, inverted.members, scale, **options
            )

    def merge(self, picks: Tensor, batch: AttentionBatch, out: Tensor, partial: bool = False) -> None:
        num_rows, rows = len(picks) * self._spec.num_heads, tiles.rows_per_program(out, 2)
        _merge_blocks_kernel[(cdiv(num_rows, rows),)](
            *self._tensors, picks, out, num_rows, batch.offset,
            **self._geometry, STRIDE=batch.stride, SLOTS=padded(picks.shape[2]), ROWS=rows, PARTIAL=partial,
            num_warps=1, enable_fp_fusion=False,
        )  # fmt: skip


def sparse_attention(
    chip: Chip,
    queries: Tensor,
    blocks: Tensor,
    spec: AttentionSpec,
    batch: AttentionBatch,
    cache: LayerCache,
    partial: bool = False,
) -> Tensor:
    num_tokens, kv_heads, top_k = blocks.shape
    out = new_results(queries, spec, partial)
    if not num_tokens:
        return out
    bytes_per_token = top_k * spec.num_heads * (spec.head_dim * queries.element_size() + 4)
    limit = min(num_tokens, max(1, WORKSPACE_BYTES // bytes_per_token), MAX_PICKS // (kv_heads * top_k))
    partials = _Partials(chip, queries, spec, limit, top_k)
    for tokens, part in slices(batch, num_tokens, limit):
        partials.fill(queries[tokens], blocks[tokens], part, cache)
        partials.merge(blocks[tokens], part, out[tokens], partial)
    return out


def sparse_attention_in_waves(
    chip: Chip, queries: Tensor, waves: Iterable[Tensor], spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
) -> Tensor:
    """`sparse_attention` over a selection in ascending parts. Every query keeps its partials, so pass few enough."""
    assert spec.indexer is not None
    partials = _Partials(chip, queries, spec, len(queries), spec.indexer.top_k)
    slots = torch.arange(spec.indexer.top_k, device=queries.device)
    num_taken = slots.new_zeros(len(queries), spec.num_kv_heads, 1)
    for wave in waves:
        blocks, places = wave.to(queries.device), slots - num_taken
        inside = places.clamp(0, blocks.shape[2] - 1)
        partials.fill(queries, torch.where(places == inside, blocks.gather(2, inside), -1), batch, cache)
        num_taken += (blocks >= 0).sum(2, keepdim=True)
    out = queries.new_empty(len(queries), spec.num_heads * spec.head_dim)
    partials.merge(torch.where(slots < num_taken, 0, -1).int(), batch, out)
    return out
