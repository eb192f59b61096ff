"""Block selection on the CPU. Only each block's maximum score is kept, never the score matrix.

A task scores a run of queries against a range of blocks and keeps each row's top-k. Score and block number order all
blocks strictly, so merging the ranges gives the same result however they are split.
"""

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
from farspan.kernels.cpu.attention.cache import pages_address
from farspan.kernels.cpu.attention.routines import PageFormat, page_routines_address
from farspan.kernels.cpu.gemm.description import CACHE_LINE
from farspan.kernels.cpu.gemm.matmul import Operand
from farspan.kernels.cpu.msa.prefilter import prefilter_address
from farspan.kernels.cpu.msa.scoring import Indexer, rank_blocks, scoring_bytes
from farspan.kernels.cpu.msa.topk import clear_ranking, merge_ranking, ranking_bytes, write_blocks, write_candidates
from farspan.kernels.cpu.runtime.intrinsics import cdiv, int64s, native
from farspan.kernels.cpu.runtime.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.runtime.memory import address, new_result
from farspan.kernels.cpu.runtime.thread_pool import out_of_workspace, parallel, reserve, thread_count
from farspan.kernels.specs import AttentionBatch, AttentionSpec, LayerCache

_RUN_ROWS = 512  # they share the work of rounding each block for the prefilter
_ROWS_PER_READ = 6  # scoring so many takes about as long as reading their block
_TASKS_PER_THREAD = 16
_MIN_BLOCKS = 8  # in a range


class _Select(NamedTuple):
    indexer: Indexer
    batch: Batch
    out: int
    as_candidates: int


class _Plan(NamedTuple):
    """The assignment of tasks to runs. A run has a set of rankings per task or per thread, whichever are fewer."""

    runs: int
    first_tasks: int  # the address of each run's first task number, and then of the task count
    first_sets: int  # likewise
    task_runs: int  # the address of each task's run number
    sets: Operand
    scratch: Operand


def select_blocks(
    pool: ThreadPool,
    form: PageFormat,
    index_queries: Tensor,
    spec: AttentionSpec,
    batch: AttentionBatch,
    cache: LayerCache,
    as_candidates: bool = False,
) -> Tensor:
    """`Ops.select_blocks`, or with `as_candidates`, `Ops.block_candidates`."""
    assert spec.indexer is not None and cache.index_keys is not None
    tokens, heads, head_dim = index_queries.shape[0], spec.index_heads, spec.indexer.head_dim
    out = new_result(tokens, heads, spec.indexer.top_k, dtype=torch.int64 if as_candidates else torch.int32)
    indexer = Indexer(
        routines=page_routines_address(form),
        prefilter=prefilter_address(form.keys),
        queries=address(index_queries, (tokens, heads, head_dim)),
        keys=pages_address(cache.index_keys, 1, head_dim, form.keys.dtype),
        heads=heads,
        head_dim=head_dim,
        top_k=spec.indexer.top_k,
        local_blocks=spec.indexer.local_blocks,
        initial_blocks=spec.indexer.initial_blocks,
    )
    described = describe_batch(batch, index_queries, cache.index_keys)
    if _select_blocks(pool, _Select(indexer, described, out.data_ptr(), as_candidates)):
        raise IndexError(BAD_BATCH)
    return out


@Kernel
def _select_blocks(context: int, a: _Select) -> int:
    if not is_valid(a.batch):
        return 1
    indexer, threads = a.indexer, thread_count(context)
    max_queries = max(1, min(a.batch.tokens, _RUN_ROWS // indexer.heads))
    scratch_bytes = scoring_bytes(indexer, max_queries * indexer.heads)
    scratch = Operand(reserve(context, threads * scratch_bytes), scratch_bytes)
    runs = reserve(context, a.batch.tokens * RUN_BYTES)
    first_tasks, first_sets = reserve(context, 8 * a.batch.tokens + 8), reserve(context, 8 * a.batch.tokens + 8)
    if out_of_workspace(context):
        return 0
    count, work = split_runs(a.batch, max_queries, runs, False), 0
    for index in range(count):
        work += _work(indexer, read_run(runs, index))
    tasks = sets = 0
    for index in range(count):
        run = read_run(runs, index)
        int64s(first_tasks)[index], int64s(first_sets)[index] = tasks, sets
        share = cdiv(_work(indexer, run) * _TASKS_PER_THREAD * threads, max(1, work))
        parts = max(1, min(share, cdiv(run.entries, _MIN_BLOCKS)))
        tasks, sets = tasks + parts, sets + min(parts, threads)
    int64s(first_tasks)[count], int64s(first_sets)[count] = tasks, sets

    set_bytes = cdiv(max_queries * indexer.heads * ranking_bytes(indexer.top_k), CACHE_LINE) * CACHE_LINE
    task_runs, rankings = reserve(context, 8 * tasks), reserve(context, sets * set_bytes)
    if out_of_workspace(context):
        return 0
    plan = _Plan(runs, first_tasks, first_sets, task_runs, Operand(rankings, set_bytes), scratch)
    parallel(context, _start_task, count, (indexer, plan))
    parallel(context, _rank_task, tasks, (indexer, plan))
    parallel(context, _finish_task, count, (indexer, plan, a.out, a.as_candidates))
    return 0


@native
def _work(indexer: Indexer, run: Run) -> int:
    return run.entries * cdiv(run.queries * indexer.heads, _ROWS_PER_READ)


@native
def _range_of(firsts: int, index: int) -> tuple[int, int]:
    """Run `index`'s first task or set, and how many it has."""
    return int64s(firsts)[index], int64s(firsts)[index + 1] - int64s(firsts)[index]


@native
def _ranking(indexer: Indexer, plan: _Plan, set_number: int, row: int) -> int:
    return plan.sets.start + set_number * plan.sets.stride + row * ranking_bytes(indexer.top_k)


@native
def _start_task(index: int, _: int, indexer: Indexer, plan: _Plan) -> None:
    (first_task, tasks), (first_set, sets) = _range_of(plan.first_tasks, index), _range_of(plan.first_sets, index)
    for task in range(first_task, first_task + tasks):
        int64s(plan.task_runs)[task] = index
    for set_number in range(first_set, first_set + sets):
        for row in range(read_run(plan.runs, index).queries * indexer.heads):
            clear_ranking(_ranking(indexer, plan, set_number, row), indexer.top_k)


@native
def _rank_task(task: int, thread: int, indexer: Indexer, plan: _Plan) -> None:
    index = int64s(plan.task_runs)[task]
    (first_task, parts), (first_set, sets) = _range_of(plan.first_tasks, index), _range_of(plan.first_sets, index)
    run, part = read_run(plan.runs, index), task - first_task
    rankings = _ranking(indexer, plan, first_set + (part if sets == parts else thread), 0)
    first, end = run.entries * part // parts, run.entries * (part + 1) // parts
    rank_blocks(indexer, run, first, end, rankings, plan.scratch.start + thread * plan.scratch.stride)


@native
def _finish_task(index: int, _: int, indexer: Indexer, plan: _Plan, out: int, as_candidates: int) -> None:
    run, top_k = read_run(plan.runs, index), indexer.top_k
    first_set, sets = _range_of(plan.first_sets, index)
    for row in range(run.queries * indexer.heads):
        ranking = _ranking(indexer, plan, first_set, row)
        for other in range(first_set + 1, first_set + sets):
            merge_ranking(ranking, _ranking(indexer, plan, other, row), top_k)
        place = (run.token * indexer.heads + row) * top_k
        if as_candidates:
            write_candidates(ranking, top_k, out + 8 * place)
        else:
            write_blocks(ranking, top_k, out + 4 * place)
