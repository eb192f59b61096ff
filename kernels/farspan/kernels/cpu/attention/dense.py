"""Dense attention on the CPU.

A span is `SPAN_PAGES` pages. Pages are accumulated in order into their span's softmax state, and spans are merged in
order. A long run of few queries gives each span its own task (split-KV), which does not change the result. With a
sliding window, each query skips the pages and spans that lie wholly before its own. Under context
parallelism, spans count only the pages in this rank's table.
"""

from typing import NamedTuple

from torch import Tensor

from farspan.kernels.cpu.attention.batch import (
    BAD_BATCH,
    RUN_BYTES,
    Batch,
    Run,
    describe_batch,
    first_block,
    is_valid,
    queries_reaching,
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
from farspan.kernels.cpu.gemm.matmul import Operand
from farspan.kernels.cpu.runtime.intrinsics import cdiv, native
from farspan.kernels.cpu.runtime.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.runtime.thread_pool import out_of_workspace, parallel, reserve, thread_count
from farspan.kernels.specs import AttentionBatch, AttentionSpec, LayerCache

SPAN_PAGES = 16
_RUN_ROWS = 96
_SPANS_AT_ONCE = 64  # of a split run: bounds the partial states that are held


class _Attention(NamedTuple):
    layer: Layer
    batch: Batch


def attention(
    pool: ThreadPool,
    form: PageFormat,
    queries: Tensor,
    spec: AttentionSpec,
    batch: AttentionBatch,
    cache: LayerCache,
    sinks: Tensor | None,
    partial: bool = False,
) -> Tensor:
    batch.check_window(spec.window)
    layer, out = describe_layer(form, queries, spec, cache, sinks, partial)
    if _attention(pool, _Attention(layer, describe_batch(batch, queries, cache.keys, layer.window))):
        raise IndexError(BAD_BATCH)
    return out


@Kernel
def _attention(context: int, a: _Attention) -> int:
    if not is_valid(a.batch):
        return 1
    layer, threads = a.layer, thread_count(context)
    max_queries = max(1, min(a.batch.tokens, _RUN_ROWS // layer.group))
    state_bytes = max_queries * layer.group * state_stride(layer)
    scratch_bytes = rows_bytes(layer, max_queries) + state_bytes
    scratch = Operand(reserve(context, threads * scratch_bytes), scratch_bytes)
    runs = reserve(context, a.batch.tokens * RUN_BYTES)
    if out_of_workspace(context):
        return 0
    count, pages = split_runs(a.batch, max_queries, runs, True), 0
    for index in range(count):
        pages += _page_count(layer, read_run(runs, index))

    # A run is split if one of its heads would be too large a fraction of one thread's work.
    split_above = max(SPAN_PAGES, pages * layer.kv_heads // (4 * threads)) if threads > 1 else pages
    split_rows = 0
    for index in range(count):
        if _page_count(layer, read_run(runs, index)) > split_above:
            split_rows = max(split_rows, read_run(runs, index).queries * layer.group)
    head_bytes = (_SPANS_AT_ONCE + 1) * split_rows * state_stride(layer)
    partials = Operand(reserve(context, layer.kv_heads * head_bytes), head_bytes)
    if out_of_workspace(context):
        return 0

    parallel(context, _whole_task, count * layer.kv_heads, (layer, runs, split_above, scratch, state_bytes))
    for index in range(count):
        run = read_run(runs, index)
        if _page_count(layer, run) <= split_above:
            continue
        for first in range(_first_span(layer, run), _span_count(run), _SPANS_AT_ONCE):
            spans = min(_SPANS_AT_ONCE, _span_count(run) - first)
            parallel(context, _span_task, spans * layer.kv_heads, (layer, run, first, partials, scratch))
            parallel(context, _merge_task, layer.kv_heads, (layer, run, first, spans, partials))
    return 0


@native
def _page_count(layer: Layer, run: Run) -> int:
    return run.entries - first_block(run.position, layer.window)


@native
def _first_span(layer: Layer, run: Run) -> int:
    return first_block(run.position, layer.window) // SPAN_PAGES


@native
def _rows_in_span(layer: Layer, run: Run, span: int) -> int:
    """The rows that see some of the span. They are the run's first."""
    return queries_reaching(run, layer.window, (span + 1) * SPAN_PAGES - 1) * layer.group


@native
def _span_count(run: Run) -> int:
    return cdiv(run.entries, SPAN_PAGES)


@native
def _attend_span(layer: Layer, run: Run, head: int, rows: Rows, span: int, states: int) -> None:
    """Write the span's partial states to `states`."""
    clear_states(layer, states, run.queries * layer.group)
    rows, pages = Rows(rows.buffer, rows.queries, Operand(states, rows.states.stride)), run.entries
    first = max(span * SPAN_PAGES, first_block(run.position, layer.window))
    for entry in range(first, min(pages, (span + 1) * SPAN_PAGES)):
        page, count = open_page(layer, run, head, rows, entry), queries_reaching(run, layer.window, entry)
        attend_page(layer, run, head, rows, 0, count, page, min(entry + 1, pages - 1))


@native
def _whole_task(
    task: int, thread: int, layer: Layer, runs: int, split_above: int, scratch: Operand, state_bytes: int
) -> None:
    run, head = read_run(runs, task // layer.kv_heads), task % layer.kv_heads
    if _page_count(layer, run) > split_above:
        return
    partial = scratch.start + thread * scratch.stride
    rows = pack_queries(layer, run, head, partial + state_bytes)
    for span in range(_first_span(layer, run), _span_count(run)):
        _attend_span(layer, run, head, rows, span, partial)
        merge_states(layer, rows.states.start, partial, _rows_in_span(layer, run, span))
    write_output(layer, run, head, rows.states.start)


@native
def _states_of(layer: Layer, run: Run, partials: Operand, head: int, place: int) -> int:
    """The address of a split run's states: the merged ones at place 0, and each span's after them."""
    return partials.start + head * partials.stride + place * run.queries * layer.group * state_stride(layer)


@native
def _span_task(task: int, thread: int, layer: Layer, run: Run, first: int, partials: Operand, scratch: Operand) -> None:
    span, head = task // layer.kv_heads, task % layer.kv_heads
    rows = pack_queries(layer, run, head, scratch.start + thread * scratch.stride)
    _attend_span(layer, run, head, rows, first + span, _states_of(layer, run, partials, head, span + 1))


@native
def _merge_task(head: int, _: int, layer: Layer, run: Run, first: int, spans: int, partials: Operand) -> None:
    states = _states_of(layer, run, partials, head, 0)
    if first == _first_span(layer, run):
        clear_states(layer, states, run.queries * layer.group)
    for span in range(spans):
        count = _rows_in_span(layer, run, first + span)
        merge_states(layer, states, _states_of(layer, run, partials, head, span + 1), count)
    if first + spans == _span_count(run):
        write_output(layer, run, head, states)
