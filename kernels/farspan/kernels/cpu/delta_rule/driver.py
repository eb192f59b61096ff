"""The gated delta rule on the CPU: one recurrence, a token at a time, for prefill and decode.

In the first job, a task takes some value heads of one sequence through all of its tokens, a chunk at a time. Several
tasks may read the same inputs of the convolution, so a second job stores those, and the drafts' rows.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from farspan.kernels.cpu.attention.batch import Batch, describe_batch
from farspan.kernels.cpu.delta_rule.routines import Routines, load_routines
from farspan.kernels.cpu.delta_rule.sequences import Sequence, is_valid, next_stop, page_of, read_sequence
from farspan.kernels.cpu.gemm.matmul import Operand
from farspan.kernels.cpu.runtime.intrinsics import cdiv, float32s, int64s, invoke, native
from farspan.kernels.cpu.runtime.isa import InstructionSet
from farspan.kernels.cpu.runtime.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.runtime.memory import address, new_result
from farspan.kernels.cpu.runtime.thread_pool import out_of_workspace, parallel, reserve, thread_count
from farspan.kernels.recurrent import DeltaRuleSpec, DeltaRuleWeights, StateCache
from farspan.kernels.specs import NO_PAGE, AttentionBatch

_CHUNK_TOKENS = 64  # their queries, keys and values stay in L2; a multiple of every vector's lanes
_COLUMNS_PER_TASK = 4096  # of the second job
_SHARED_KEYS_FROM = 4  # key heads for each thread, from which a task takes all the value heads of one


class _DeltaRule(NamedTuple):
    routines: Routines
    batch: Batch
    num_drafts: int
    projected: int
    columns: int
    out: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    channels: int  # of the convolution
    memory: int  # the earlier tokens that it reads
    conv_weights: int
    decay_rate: int
    dt_bias: int
    norm: int
    eps: float
    states: int
    conv_inputs: int
    drafts: int
    max_drafts: int


def gated_delta_rule(
    pool: ThreadPool,
    isa: InstructionSet,
    projected: Tensor,
    spec: DeltaRuleSpec,
    weights: DeltaRuleWeights,
    batch: AttentionBatch,
    num_drafts: Tensor,
    cache: StateCache,
) -> Tensor:
    tokens, columns, heads = projected.shape[0], sum(spec.projection_widths), spec.num_value_heads
    (pages, max_drafts, _), described = cache.drafts.shape, describe_batch(batch, projected, cache.states)
    out = new_result(tokens, heads * spec.value_dim)
    arguments = _DeltaRule(
        routines=load_routines(isa, spec),
        batch=described,
        num_drafts=address(num_drafts, (described.sequences,), torch.int32),
        projected=address(projected, (tokens, columns)),
        columns=columns,
        out=out.data_ptr(),
        key_heads=spec.num_key_heads,
        value_heads=heads,
        key_dim=spec.key_dim,
        value_dim=spec.value_dim,
        channels=spec.conv_channels,
        memory=spec.conv_width - 1,
        conv_weights=address(weights.conv, (spec.conv_width, spec.conv_channels)),
        decay_rate=address(weights.decay_rate, (heads,)),
        dt_bias=address(weights.dt_bias, (heads,)),
        norm=address(weights.norm, (spec.value_dim,)),
        eps=weights.eps,
        states=address(cache.states, (pages, heads, spec.key_dim, spec.value_dim)),
        conv_inputs=address(cache.conv, (pages, spec.conv_width - 1, spec.conv_channels)),
        drafts=address(cache.drafts, (pages, max_drafts, columns)),
        max_drafts=max_drafts,
    )
    if _delta_rule(pool, arguments):
        raise IndexError("the batch's query starts, sequence lengths, draft counts or state pages are out of range")
    return out


@Kernel
def _delta_rule(context: int, a: _DeltaRule) -> int:
    if not is_valid(a.batch, a.num_drafts, a.max_drafts):
        return 1
    threads = thread_count(context)
    heads = a.value_heads // a.key_heads if a.key_heads >= _SHARED_KEYS_FROM * threads else 1  # of a task
    floats = heads * a.key_dim * a.value_dim + _CHUNK_TOKENS * (2 * a.key_dim + a.value_dim + 2)
    stride = cdiv(4 * floats + 8 * (_CHUNK_TOKENS + a.memory), 64) * 64
    scratch, zeros = Operand(reserve(context, threads * stride), stride), reserve(context, 4 * a.channels)
    if out_of_workspace(context):
        return 0
    _clear(zeros, a.channels)
    parallel(context, _heads_task, a.batch.sequences * (a.value_heads // heads), (a, heads, scratch, zeros))
    parallel(context, _store_task, a.batch.sequences * cdiv(a.columns, _COLUMNS_PER_TASK), (a, zeros))
    return 0


@native
def _heads_task(task: int, thread: int, a: _DeltaRule, heads: int, scratch: Operand, zeros: int) -> None:
    sequence = read_sequence(a.batch, a.num_drafts, task * heads // a.value_heads)
    if sequence.start == sequence.end:
        return
    first_head, head_bytes = task * heads % a.value_heads, 4 * a.key_dim * a.value_dim
    spare_states = scratch.start + thread * scratch.stride  # for blocks that have no page, and for drafts
    queries = spare_states + heads * head_bytes
    keys = queries + 4 * _CHUNK_TOKENS * a.key_dim
    values = keys + 4 * _CHUNK_TOKENS * a.key_dim
    decays = values + 4 * _CHUNK_TOKENS * a.value_dim
    betas, rows = decays + 4 * _CHUNK_TOKENS, decays + 8 * _CHUNK_TOKENS

    position, first_page = sequence.start, page_of(sequence, sequence.start - 1)
    source = a.states + (first_page * a.value_heads + first_head) * head_bytes
    if first_page == NO_PAGE:
        source = spare_states
        _clear(source, heads * head_bytes // 4)
    while position < sequence.end:
        tokens, page = min(_CHUNK_TOKENS, next_stop(sequence, position) - position), page_of(sequence, position)
        target = a.states + (page * a.value_heads + first_head) * head_bytes
        if page == NO_PAGE or position >= sequence.drafts_from:
            target = spare_states
        for index in range(a.memory + tokens):
            int64s(rows)[index] = _inputs(a, sequence, position - a.memory + index, first_page, sequence.start, zeros)
        column = first_head // (a.value_heads // a.key_heads) * a.key_dim
        _convolve(a, queries, rows, column, a.key_dim, tokens, 1.0 / math.sqrt(a.key_dim))
        _convolve(a, keys, rows, column + a.key_heads * a.key_dim, a.key_dim, tokens, 1.0)
        row = sequence.first_row + position - sequence.start
        for head in range(first_head, first_head + heads):
            _convolve(a, values, rows, 2 * a.key_heads * a.key_dim + head * a.value_dim, a.value_dim, tokens, 0.0)
            _find_gates(a, decays, betas, row, head, tokens)
            old, new = source + (head - first_head) * head_bytes, target + (head - first_head) * head_bytes
            invoke(a.routines.advance, (old, new, queries, keys, values, decays, betas, tokens, a.key_dim, a.value_dim))
            _finish(a, values, row, head, tokens)
        source, position = target, position + tokens


@native
def _inputs(a: _DeltaRule, sequence: Sequence, position: int, page: int, page_end: int, zeros: int) -> int:
    """The address of a token's inputs to the convolution. `page` has those of the tokens just before `page_end`."""
    if position >= page_end:
        return a.projected + (sequence.first_row + position - sequence.start) * a.columns * 4
    if page == NO_PAGE:
        return zeros
    return a.conv_inputs + ((page + 1) * a.memory + position - page_end) * a.channels * 4


@native
def _convolve(a: _DeltaRule, out: int, rows: int, column: int, channels: int, tokens: int, length: float) -> None:
    arguments = out, rows, 4 * a.columns, column, channels, tokens, a.conv_weights, 4 * a.channels, length
    invoke(a.routines.convolve, arguments)


@native
def _find_gates(a: _DeltaRule, decays: int, betas: int, row: int, head: int, tokens: int) -> None:
    for token in range(tokens):
        gates = float32s(a.projected + 4 * ((row + token + 1) * a.columns - 2 * a.value_heads))
        float32s(betas)[token], float32s(decays)[token] = gates[head], gates[a.value_heads + head]
    invoke(a.routines.gates, (decays, betas, tokens, float32s(a.decay_rate)[head], float32s(a.dt_bias)[head]))


@native
def _finish(a: _DeltaRule, results: int, row: int, head: int, tokens: int) -> None:
    width, column = a.value_heads * a.value_dim, head * a.value_dim
    out, gates = a.out + 4 * (row * width + column), a.projected + 4 * (row * a.columns + a.channels + column)
    invoke(a.routines.finish, (out, 4 * width, results, gates, 4 * a.columns, a.norm, a.value_dim, tokens, a.eps))


@native
def _store_task(task: int, _: int, a: _DeltaRule, zeros: int) -> None:
    """Store a run of columns of the convolution's last inputs at each stop that has a page, and of the drafts."""
    parts = cdiv(a.columns, _COLUMNS_PER_TASK)
    sequence, first = read_sequence(a.batch, a.num_drafts, task // parts), task % parts * _COLUMNS_PER_TASK
    if sequence.start == sequence.end:
        return
    # A stop reads older inputs from the page that was written last, since that may have overwritten the first.
    position, last_page, last_stop = sequence.start, page_of(sequence, sequence.start - 1), sequence.start
    while position < sequence.drafts_from:
        page, position = page_of(sequence, position), next_stop(sequence, position)
        if page != NO_PAGE:
            for index in range(a.memory):
                source = _inputs(a, sequence, position - a.memory + index, last_page, last_stop, zeros)
                _copy(a.conv_inputs + (page * a.memory + index) * a.channels * 4, source, first, a.channels)
            last_page, last_stop = page, position
    for draft in range(sequence.drafts_from, sequence.end):
        target = a.drafts + (page_of(sequence, draft) * a.max_drafts + draft % a.max_drafts) * a.columns * 4
        _copy(target, _inputs(a, sequence, draft, last_page, last_stop, zeros), first, a.columns)


@native
def _copy(target: int, source: int, first: int, columns: int) -> None:
    for i in range(min(_COLUMNS_PER_TASK, columns - first)):
        float32s(target + 4 * first)[i] = float32s(source + 4 * first)[i]


@native
def _clear(target: int, count: int) -> None:
    for i in range(count):
        float32s(target)[i] = 0.0
