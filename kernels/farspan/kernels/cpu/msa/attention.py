"""Attention over selected blocks on the CPU. Each query accumulates its blocks in ascending order.

With many queries, a task iterates over the blocks that a run of them selected and reads each block once. With few,
every selected block is its own task, and the partial states are merged afterwards. Under context parallelism, the
selection is first cut down to this rank's blocks, which then go by their entries in its tables.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from farspan.kernels.cpu.attention.batch import (
    BAD_BATCH,
    RUN_BYTES,
    Batch,
    Run,
    describe_batch,
    is_valid,
    read_run,
    split_runs,
)
from farspan.kernels.cpu.attention.page import (
    Layer,
    Rows,
    attend_page,
    clear_states,
    describe_layer,
    merge_states,
    open_page,
    pack_queries,
    rows_bytes,
    state_stride,
    write_output,
)
from farspan.kernels.cpu.attention.routines import PageFormat
from farspan.kernels.cpu.gemm.description import CACHE_LINE
from farspan.kernels.cpu.gemm.matmul import Operand
from farspan.kernels.cpu.runtime.intrinsics import int32s, native
from farspan.kernels.cpu.runtime.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.runtime.memory import address, new_result
from farspan.kernels.cpu.runtime.thread_pool import out_of_workspace, parallel, reserve, thread_count
from farspan.kernels.specs import PAGE_SIZE, AttentionBatch, AttentionSpec, LayerCache

_TASKS_PER_THREAD = 16
_SPLIT_BELOW_TASKS_PER_THREAD = 2
_RUN_ROWS = 1024  # at most, so that their states stay in cache
_NO_BLOCK = 1 << 31
_CLEAR, _FOLD, _WRITE = range(3)


class _Sparse(NamedTuple):
    layer: Layer
    batch: Batch
    blocks: int
    top_k: int
    states: int = 0  # the address of the states [kv_heads, tokens, group] that waves carry, or 0 without waves
    phase: int = _FOLD  # in waves only


class _Selection(NamedTuple):
    blocks: int
    out: int
    rows: int
    top_k: int
    stride: int
    offset: int


def sparse_attention(
    pool: ThreadPool,
    form: PageFormat,
    queries: Tensor,
    blocks: Tensor,
    spec: AttentionSpec,
    batch: AttentionBatch,
    cache: LayerCache,
    partial: bool = False,
) -> Tensor:
    tokens, top_k = queries.shape[0], blocks.shape[-1]
    layer, out = describe_layer(form, queries, spec, cache, partial=partial)
    chosen = address(blocks, (tokens, spec.num_kv_heads, top_k), torch.int32)
    if batch.stride > 1:
        own, rows = new_result(*blocks.shape, dtype=torch.int32), tokens * spec.num_kv_heads
        _own_entries(pool, _Selection(chosen, own.data_ptr(), rows, top_k, batch.stride, batch.offset))
        chosen = own.data_ptr()
    if _sparse_attention(pool, _Sparse(layer, describe_batch(batch, queries, cache.keys), chosen, top_k)):
        raise IndexError(BAD_BATCH)
    return out


def sparse_attention_in_waves(
    pool: ThreadPool,
    form: PageFormat,
    queries: Tensor,
    waves: Iterable[Tensor],
    spec: AttentionSpec,
    batch: AttentionBatch,
    cache: LayerCache,
) -> Tensor:
    """Sparse attention with the softmax states carried between waves, so the blocks accumulate in the same order."""
    tokens = queries.shape[0]
    layer, out = describe_layer(form, queries, spec, cache)
    described = describe_batch(batch, queries, cache.keys)
    states = new_result(spec.num_kv_heads, tokens, spec.group_size, spec.value_dim + CACHE_LINE // 4)

    def run(phase: int, chosen: int = 0, top_k: int = 0) -> None:
        if _sparse_attention(pool, _Sparse(layer, described, chosen, top_k, states.data_ptr(), phase)):
            raise IndexError(BAD_BATCH)

    run(_CLEAR)
    for blocks in waves:
        run(_FOLD, address(blocks, (tokens, spec.num_kv_heads, blocks.shape[-1]), torch.int32), blocks.shape[-1])
    run(_WRITE)
    return out


@Kernel
def _own_entries(context: int, a: _Selection) -> int:
    """Write the table entries of each row's blocks that this rank has, then -1."""
    for row in range(a.rows):
        blocks, out, count = int32s(a.blocks + 4 * row * a.top_k), int32s(a.out + 4 * row * a.top_k), 0
        for place in range(a.top_k):
            out[place] = -1
            if blocks[place] >= 0 and blocks[place] % a.stride == a.offset:
                out[count] = blocks[place] // a.stride
                count += 1
    return 0


@Kernel
def _sparse_attention(context: int, a: _Sparse) -> int:
    if not is_valid(a.batch):
        return 1
    layer, threads = a.layer, thread_count(context)
    pairs = a.batch.tokens * layer.kv_heads
    split = not a.states and threads > 1 and pairs < _SPLIT_BELOW_TASKS_PER_THREAD * threads
    max_queries = max(1, min(pairs // (_TASKS_PER_THREAD * threads), _RUN_ROWS // layer.group, PAGE_SIZE))
    scratch_bytes = 4 * PAGE_SIZE + rows_bytes(layer, max_queries)
    scratch = Operand(reserve(context, threads * scratch_bytes), scratch_bytes)
    state_bytes = layer.group * state_stride(layer)
    partials = Operand(reserve(context, pairs * a.top_k * state_bytes if split else 0), state_bytes)
    runs = reserve(context, a.batch.tokens * RUN_BYTES)
    if out_of_workspace(context):
        return 0
    count = split_runs(a.batch, max_queries, runs, True)
    if split:
        parallel(context, _block_task, pairs * a.top_k, (a, runs, partials, scratch))
        parallel(context, _merge_task, pairs, (a, runs, partials, scratch))
    elif a.states:
        parallel(context, _wave_task, count * layer.kv_heads, (a, runs, count, scratch))
    else:
        parallel(context, _run_task, count * layer.kv_heads, (a, runs, count, scratch))
    return 0


@native
def _chosen(a: _Sparse, run: Run, query: int, head: int, rank: int) -> int:
    """The query's block of that rank, or `_NO_BLOCK` past its last."""
    if rank >= a.top_k:
        return _NO_BLOCK
    block: int = int32s(a.blocks)[((run.token + query) * a.layer.kv_heads + head) * a.top_k + rank]
    return block if 0 <= block < run.entries else _NO_BLOCK


@native
def _run_task(task: int, thread: int, a: _Sparse, runs: int, count: int, scratch: Operand) -> None:
    run, head, memory = read_run(runs, task % count), task // count, scratch.start + thread * scratch.stride
    rows = pack_queries(a.layer, run, head, memory + 4 * PAGE_SIZE)
    _fold_blocks(a, run, head, rows, memory)
    write_output(a.layer, run, head, rows.states.start)


@native
def _wave_task(task: int, thread: int, a: _Sparse, runs: int, count: int, scratch: Operand) -> None:
    run, head = read_run(runs, task % count), task // count
    stride, memory = state_stride(a.layer), scratch.start + thread * scratch.stride
    states = a.states + (head * a.batch.tokens + run.token) * a.layer.group * stride
    if a.phase == _CLEAR:
        clear_states(a.layer, states, run.queries * a.layer.group)
    elif a.phase == _FOLD:
        rows = pack_queries(a.layer, run, head, memory + 4 * PAGE_SIZE)
        _fold_blocks(a, run, head, Rows(rows.buffer, rows.queries, Operand(states, stride)), memory)
    else:
        write_output(a.layer, run, head, states)


@native
def _fold_blocks(a: _Sparse, run: Run, head: int, rows: Rows, memory: int) -> None:
    """Attend to each block once, by merging the queries' sorted block lists. `memory` holds an int32 per query."""
    ranks, block = int32s(memory), _NO_BLOCK
    for query in range(run.queries):
        ranks[query] = 0
        block = min(block, _chosen(a, run, query, head, 0))
    while block != _NO_BLOCK:
        next_block = _NO_BLOCK
        for query in range(run.queries):
            rank = ranks[query] + (_chosen(a, run, query, head, ranks[query]) == block)
            next_block = min(next_block, _chosen(a, run, query, head, rank))
        prefetch = block if next_block == _NO_BLOCK else next_block
        page = open_page(a.layer, run, head, rows, block)
        first = 0  # of the neighbours that chose this block, which share tiles
        for query in range(run.queries + 1):
            if query < run.queries and _chosen(a, run, query, head, ranks[query]) == block:
                ranks[query] += 1
                continue
            if first < query:
                attend_page(a.layer, run, head, rows, first, query - first, page, prefetch)
                prefetch = block
            first = query + 1
        block = next_block


@native
def _block_task(task: int, thread: int, a: _Sparse, runs: int, partials: Operand, scratch: Operand) -> None:
    layer, pair = a.layer, task // a.top_k
    run, head = read_run(runs, pair // layer.kv_heads), pair % layer.kv_heads
    block = _chosen(a, run, 0, head, task % a.top_k)
    if block != _NO_BLOCK:
        rows = pack_queries(layer, run, head, scratch.start + thread * scratch.stride)
        states = Operand(partials.start + task * partials.stride, rows.states.stride)
        clear_states(layer, states.start, layer.group)
        page = open_page(layer, run, head, rows, block)
        attend_page(layer, run, head, Rows(rows.buffer, rows.queries, states), 0, 1, page, block)


@native
def _merge_task(pair: int, thread: int, a: _Sparse, runs: int, partials: Operand, scratch: Operand) -> None:
    layer, states = a.layer, scratch.start + thread * scratch.stride
    run, head = read_run(runs, pair // layer.kv_heads), pair % layer.kv_heads
    clear_states(layer, states, layer.group)
    for rank in range(a.top_k):
        if _chosen(a, run, 0, head, rank) == _NO_BLOCK:
            break
        merge_states(layer, states, partials.start + (pair * a.top_k + rank) * partials.stride, layer.group)
    write_output(layer, run, head, states)
