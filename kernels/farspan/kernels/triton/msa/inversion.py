"""Turning each query's list of blocks into each block's list of queries, on a GPU.

A cached block is one KV head of one page, numbered `page * kv_heads + head`, so sequences that share a prefix also
share its loads. Lists are filled through integer atomics in no set order, which no result depends on.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from farspan.kernels.specs import PAGE_SIZE, AttentionBatch, cdiv
from farspan.kernels.triton.attention.strides import entry_of
from farspan.kernels.triton.runtime.work import place_tokens, sequence_capacity

MAX_PICKS = 2**31 // PAGE_SIZE  # a pick shares an int32 with an offset in its block

_PICKS_PER_JOB = 64  # longer lists are split, so that a block that all queries pick is not left to one program
_LANES = 128
_PAGE = tl.constexpr(PAGE_SIZE)
_JOB = tl.constexpr(_PICKS_PER_JOB)


@dataclass(frozen=True, slots=True)
class InvertedSelection:
    num_jobs: Tensor  # [1] int32
    jobs: Tensor  # [at least num_jobs, 4] int32: cached block, keys to load, first member, number of members
    members: Tensor  # [picks] int32, grouped by block: pick * PAGE_SIZE + the offset of the last key that it sees


@triton.jit
def resolve_picks(
    pick: tl.tensor,
    blocks: tl.tensor,
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    num_seqs: tl.tensor,
    offset: tl.tensor,
    KV_HEADS: tl.constexpr,
    TOP_K: tl.constexpr,
    STRIDE: tl.constexpr,
    SEQS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each pick's cached block, negative if unused or another rank's, and the place of the last key that it sees."""
    block = tl.load(blocks + pick)
    seq, position = place_tokens(pick // (KV_HEADS * TOP_K), query_starts, seq_lens, num_seqs, SEQS)
    entry = entry_of(block, offset, STRIDE)
    page = tl.load(tables + seq * table_stride + entry, entry >= 0, -1)
    return page * KV_HEADS + pick // TOP_K % KV_HEADS, tl.minimum(position - block * _PAGE, _PAGE - 1)


@triton.jit(
    do_not_specialize=["num_picks", "num_seqs", "table_stride", "offset"],
    do_not_specialize_on_alignment=["query_starts", "seq_lens", "tables", "fills"],
)
def _count_kernel(
    blocks: tl.tensor,
    counts: tl.tensor,
    fills: tl.tensor,
    entries: tl.tensor,
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    num_seqs: tl.tensor,
    offset: tl.tensor,
    num_picks: tl.tensor,
    KV_HEADS: tl.constexpr,
    TOP_K: tl.constexpr,
    STRIDE: tl.constexpr,
    SEQS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Write each pick's entry: its cached block, its place in that block's list, and its value there."""
    pick = tl.program_id(0) * LANES + tl.arange(0, LANES)
    real = pick < num_picks
    block, last_seen = resolve_picks(
        tl.minimum(pick, num_picks - 1), blocks, query_starts, seq_lens, tables, table_stride, num_seqs, offset,
        KV_HEADS, TOP_K, STRIDE, SEQS,
    )  # fmt: skip
    used = real & (block >= 0)
    tl.atomic_max(fills + block, last_seen + 1, used, sem="relaxed")
    tl.store(entries + 3 * pick, block, real)
    tl.store(entries + 3 * pick + 1, tl.atomic_add(counts + block, 1, used, sem="relaxed"), real)
    tl.store(entries + 3 * pick + 2, pick * _PAGE + last_seen, real)


@triton.jit(do_not_specialize=["num_picks"], do_not_specialize_on_alignment=["fills"])
def _fill_kernel(
    entries: tl.tensor,
    counts: tl.tensor,
    ends: tl.tensor,
    fills: tl.tensor,
    num_jobs: tl.tensor,
    jobs: tl.tensor,
    members: tl.tensor,
    num_picks: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    pick = tl.program_id(0) * LANES + tl.arange(0, LANES)
    block = tl.load(entries + 3 * pick, pick < num_picks, -1)
    used = block >= 0
    place = tl.load(entries + 3 * pick + 1, used, 0)
    remaining = tl.load(counts + block, used, 0) - place
    member = tl.load(ends + block, used, 0) - remaining
    tl.store(members + member, tl.load(entries + 3 * pick + 2, used, 0), used)

    leads = used & (place % _JOB == 0)
    num_leads = tl.sum(leads.to(tl.int32), 0)
    job = jobs + 4 * (tl.atomic_add(num_jobs, num_leads, sem="relaxed") + tl.cumsum(leads.to(tl.int32), 0) - 1)
    tl.store(job, block, leads)
    tl.store(job + 1, tl.load(fills + block, leads, 0), leads)
    tl.store(job + 2, member, leads)
    tl.store(job + 3, tl.minimum(remaining, _JOB), leads)


def invert(blocks: Tensor, batch: AttentionBatch, num_pages: int) -> InvertedSelection:
    """Group the picks in `blocks` [tokens, kv_heads, top_k] into jobs that each read one cached block."""
    _, kv_heads, top_k = blocks.shape
    num_picks, num_cached = blocks.numel(), num_pages * kv_heads
    counts, fills = blocks.new_zeros(2, num_cached)
    entries = blocks.new_empty(num_picks, 3)
    grid = (cdiv(num_picks, _LANES),)
    _count_kernel[grid](
        blocks, counts, fills, entries,
        batch.query_starts, batch.seq_lens, batch.block_tables, batch.block_tables.stride(0), len(batch.seq_lens),
        batch.offset, num_picks, KV_HEADS=kv_heads, TOP_K=top_k, STRIDE=batch.stride, SEQS=sequence_capacity(batch),
        LANES=_LANES, enable_fp_fusion=False,
    )  # fmt: skip
    reachable = len(batch.seq_lens) * cdiv(batch.max_seq_len, PAGE_SIZE) * kv_heads
    max_jobs = min(num_picks, num_picks // _PICKS_PER_JOB + min(num_cached, reachable))
    result = InvertedSelection(blocks.new_zeros(1), blocks.new_empty(max_jobs, 4), blocks.new_empty(num_picks))
    ends = counts.cumsum(0, dtype=torch.int32)
    _fill_kernel[grid](
        entries,
        counts,
        ends,
        fills,
        result.num_jobs,
        result.jobs,
        result.members,
        num_picks,
        LANES=_LANES,
        enable_fp_fusion=False,
    )
    return result
