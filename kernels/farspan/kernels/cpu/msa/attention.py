"""Attention over selected blocks on the CPU. Each query folds in its blocks in ascending order.

With many queries, a task walks the blocks that a run of them chose and reads each once, for all that chose it. With
few, every selected block is a task of its own, and the partial states are merged afterwards.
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
    block_count,
    cut_runs,
    describe_batch,
    is_sound,
    read_run,
)
from farspan.kernels.cpu.attention.page import (
    Layer,
    Rows,
    attend_page,
    clear_states,
    describe_layer,
    merge_states,
    open_page,
    rows_bytes,
    stage_queries,
    state_stride,
    write_output,
)
from farspan.kernels.cpu.gemm.description import CACHE_LINE
from farspan.kernels.cpu.gemm.matmul import Operand
from farspan.kernels.cpu.runtime.intrinsics import int32s, native
from farspan.kernels.cpu.runtime.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.runtime.memory import address, new_result
from farspan.kernels.cpu.runtime.thread_pool import out_of_room, parallel, reserve, thread_count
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


class _Wave(NamedTuple):
    layer: Layer
    batch: Batch
    blocks: int
    top_k: int
    states: int  # [kv_heads, tokens, group]
    stage: int


def sparse_attention(
    threads: ThreadPool,
    routines: int,
    dtype: torch.dtype,
    queries: Tensor,
    blocks: Tensor,
    spec: AttentionSpec,
    batch: AttentionBatch,
    cache: LayerCache,
) -> Tensor:
    tokens, top_k = queries.shape[0], blocks.shape[-1]
    out = new_result(tokens, spec.num_heads * spec.head_dim)
    layer = describe_layer(routines, queries, out, spec, cache, dtype)
    chosen = address(blocks, (tokens, spec.num_kv_heads, top_k), torch.int32)
    if _sparse_attention(threads, _Sparse(layer, describe_batch(batch, tokens, cache.keys.shape[0]), chosen, top_k)):
        raise IndexError(BAD_BATCH)
    return out


def sparse_attention_in_waves(
    threads: ThreadPool,
    routines: int,
    dtype: torch.dtype,
    queries: Tensor,
    waves: Iterable[Tensor],
    spec: AttentionSpec,
    batch: AttentionBatch,
    cache: LayerCache,
) -> Tensor:
    """The states are carried from one wave to the next, so a query folds in the same blocks in the same order."""
    tokens = queries.shape[0]
    out = new_result(tokens, spec.num_heads * spec.head_dim)
    layer = describe_layer(routines, queries, out, spec, cache, dtype)
    described = describe_batch(batch, tokens, len(cache.keys))
    states = new_result(spec.num_kv_heads, tokens, spec.group_size, spec.head_dim + CACHE_LINE // 4)

    def run(stage: int, chosen: int = 0, top_k: int = 0) -> None:
        if _wave(threads, _Wave(layer, described, chosen, top_k, states.data_ptr(), stage)):
            raise IndexError(BAD_BATCH)

    run(_CLEAR)
    for blocks in waves:
        run(_FOLD, address(blocks, (tokens, spec.num_kv_heads, blocks.shape[-1]), torch.int32), blocks.shape[-1])
    run(_WRITE)
    return out


@Kernel
def _wave(context: int, wave: _Wave) -> int:
    a, threads = _Sparse(wave.layer, wave.batch, wave.blocks, wave.top_k), thread_count(context)
    if not is_sound(a.batch):
        return 1
    most_queries = _most_queries(a, threads)
    scratch_bytes = 4 * PAGE_SIZE + rows_bytes(a.layer, most_queries)
    scratch = Operand(reserve(context, threads * scratch_bytes), scratch_bytes)
    runs = reserve(context, a.batch.tokens * RUN_BYTES)
    if out_of_room(context):
        return 0
    count = cut_runs(a.batch, most_queries, runs, True)
    parallel(context, _wave_task, count * a.layer.kv_heads, (wave, runs, count, scratch))
    return 0


@native
def _wave_task(task: int, thread: int, wave: _Wave, runs: int, count: int, scratch: Operand) -> None:
    a = _Sparse(wave.layer, wave.batch, wave.blocks, wave.top_k)
    run, head = read_run(runs, task % count), task // count
    stride, memory = state_stride(a.layer), scratch.start + thread * scratch.stride
    states = wave.states + (head * a.batch.tokens + run.token) * a.layer.group * stride
    if wave.stage == _CLEAR:
        clear_states(a.layer, states, run.queries * a.layer.group)
    elif wave.stage == _FOLD:
        rows = stage_queries(a.layer, run, head, memory + 4 * PAGE_SIZE)
        _fold_blocks(a, run, head, Rows(rows.buffer, rows.queries, Operand(states, stride)), memory)
    else:
        write_output(a.layer, run, head, states)


@native
def _most_queries(a: _Sparse, threads: int) -> int:
    """In one run."""
    pairs = a.batch.tokens * a.layer.kv_heads
    return max(1, min(pairs // (_TASKS_PER_THREAD * threads), _RUN_ROWS // a.layer.group, PAGE_SIZE))


@Kernel
def _sparse_attention(context: int, a: _Sparse) -> int:
    if not is_sound(a.batch):
        return 1
    layer, threads = a.layer, thread_count(context)
    pairs = a.batch.tokens * layer.kv_heads
    split = threads > 1 and pairs < _SPLIT_BELOW_TASKS_PER_THREAD * threads
    most_queries = _most_queries(a, threads)
    scratch_bytes = 4 * PAGE_SIZE + rows_bytes(layer, most_queries)
    scratch = Operand(reserve(context, threads * scratch_bytes), scratch_bytes)
    state_bytes = layer.group * state_stride(layer)
    partials = Operand(reserve(context, pairs * a.top_k * state_bytes if split else 0), state_bytes)
    runs = reserve(context, a.batch.tokens * RUN_BYTES)
    if out_of_room(context):
        return 0
    count = cut_runs(a.batch, most_queries, runs, True)
    if split:
        parallel(context, _block_task, pairs * a.top_k, (a, runs, partials, scratch))
        parallel(context, _merge_task, pairs, (a, runs, partials, scratch))
    else:
        parallel(context, _run_task, count * layer.kv_heads, (a, runs, count, scratch))
    return 0


@native
def _chosen(a: _Sparse, run: Run, query: int, head: int, rank: int) -> int:
    """The query's block of that rank, or `_NO_BLOCK` past its last."""
    if rank >= a.top_k:
        return _NO_BLOCK
    block: int = int32s(a.blocks)[((run.token + query) * a.layer.kv_heads + head) * a.top_k + rank]
    return block if 0 <= block < block_count(run) else _NO_BLOCK


@native
def _run_task(task: int, thread: int, a: _Sparse, runs: int, count: int, scratch: Operand) -> None:
    run, head, memory = read_run(runs, task % count), task // count, scratch.start + thread * scratch.stride
    rows = stage_queries(a.layer, run, head, memory + 4 * PAGE_SIZE)
    _fold_blocks(a, run, head, rows, memory)
    write_output(a.layer, run, head, rows.states.start)


@native
def _fold_blocks(a: _Sparse, run: Run, head: int, rows: Rows, memory: int) -> None:
    """Invert the selection by merging the queries' sorted lists. `memory` has room for a number a query."""
    ranks, block = int32s(memory), _NO_BLOCK
    for query in range(run.queries):
        ranks[query] = 0
        block = min(block, _chosen(a, run, query, head, 0))
    while block != _NO_BLOCK:
        following = _NO_BLOCK
        for query in range(run.queries):
            rank = ranks[query] + (_chosen(a, run, query, head, ranks[query]) == block)
            following = min(following, _chosen(a, run, query, head, rank))
        then = block if following == _NO_BLOCK else following
        page = open_page(a.layer, run, head, rows, block)
        first = 0  # of the neighbours that chose this block, which share tiles
        for query in range(run.queries + 1):
            if query < run.queries and _chosen(a, run, query, head, ranks[query]) == block:
                ranks[query] += 1
                continue
            if first < query:
                attend_page(a.layer, run, head, rows, first, query - first, page, then)
                then = block
            first = query + 1
        block = following


@native
def _block_task(task: int, thread: int, a: _Sparse, runs: int, partials: Operand, scratch: Operand) -> None:
    layer, pair = a.layer, task // a.top_k
    run, head = read_run(runs, pair // layer.kv_heads), pair % layer.kv_heads
    block = _chosen(a, run, 0, head, task % a.top_k)
    if block != _NO_BLOCK:
        rows = stage_queries(layer, run, head, scratch.start + thread * scratch.stride)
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
