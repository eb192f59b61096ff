"""Bidirectional attention on the CPU, in float32. Each query accumulates blocks of keys in ascending order."""

import math
from functools import partial
from typing import NamedTuple

from numpy import float32
from torch import Tensor

from farspan.kernels.cpu.runtime.emitter import routine_address
from farspan.kernels.cpu.runtime.intrinsics import cdiv, float32s, invoke, native
from farspan.kernels.cpu.runtime.isa import InstructionSet
from farspan.kernels.cpu.runtime.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.runtime.memory import address, new_result, optional_address
from farspan.kernels.cpu.runtime.thread_pool import out_of_workspace, parallel, reserve, thread_count
from farspan.kernels.cpu.vision.attention_routine import TILE_ROWS, attend

BLOCK_KEYS = 10 * TILE_ROWS
TASK_QUERIES = 128  # they share each block of keys while it is in the cache; a multiple of every panel's width
GATHERED_BYTES = 16 << 20  # more heads than fit are done in rounds
_GATHER_ROWS = 64


class _Attention(NamedTuple):
    routine: int
    width: int  # of a panel
    projected: int
    rows: int
    heads: int
    head_dim: int
    cos_sin: int
    pairs: int
    out: int


def attention(
    pool: ThreadPool, isa: InstructionSet, projected: Tensor, num_heads: int, cos_sin: Tensor | None
) -> Tensor:
    rows, head_dim = len(projected), projected.shape[1] // (3 * num_heads)
    pairs = 0 if cos_sin is None else min(cos_sin.shape[1], head_dim) // 2
    out = new_result(rows, num_heads * head_dim)
    arguments = _Attention(
        routine=routine_address(isa, partial(attend, head_dim=head_dim)),
        width=isa.panel_width,
        projected=address(projected, (rows, 3 * num_heads * head_dim)),
        rows=rows,
        heads=num_heads,
        head_dim=head_dim,
        cos_sin=optional_address(cos_sin, (rows, 2 * pairs)),
        pairs=pairs,
        out=out.data_ptr(),
    )
    _attention(pool, arguments)
    return out


@Kernel
def _attention(context: int, a: _Attention) -> int:
    at_once = min(a.heads, max(1, GATHERED_BYTES // _head_bytes(a)))
    gathered = reserve(context, at_once * _head_bytes(a))
    scratch = reserve(context, thread_count(context) * _scratch_bytes(a))
    if out_of_workspace(context):
        return 0
    for first in range(0, a.heads, at_once):
        heads = min(at_once, a.heads - first)
        parallel(context, _gather_task, cdiv(_padded_rows(a), _GATHER_ROWS), (a, first, heads, gathered))
        parallel(context, _attend_task, heads * cdiv(a.rows, TASK_QUERIES), (a, first, gathered, scratch))
    return 0


@native
def _padded_rows(a: _Attention) -> int:
    return cdiv(a.rows, TILE_ROWS) * TILE_ROWS


@native
def _head_bytes(a: _Attention) -> int:
    """The size of one head's keys and values."""
    return 2 * _padded_rows(a) * a.head_dim * 4


@native
def _scratch_bytes(a: _Attention) -> int:
    """The size of a thread's scratch memory: a block's scores, then a task's panels."""
    return 4 * (BLOCK_KEYS * a.width + TASK_QUERIES * (2 * a.head_dim + 2))


@native
def _source(a: _Attention, row: int, part: int, head: int) -> int:
    return a.projected + ((row * 3 + part) * a.heads + head) * a.head_dim * 4


@native
def _copy_head(a: _Attention, target: int, source: int) -> None:
    for i in range(a.head_dim):
        float32s(target)[i] = float32s(source)[i]


@native
def _rotate(a: _Attention, row: int, source: int) -> None:
    channels, cos_sin = float32s(source), float32s(a.cos_sin + row * a.pairs * 8)
    for i in range(a.pairs):
        first, second, cos, sin = channels[i], channels[i + a.pairs], cos_sin[i], cos_sin[i + a.pairs]
        channels[i], channels[i + a.pairs] = first * cos - second * sin, second * cos + first * sin


@native
def _gather_task(task: int, _: int, a: _Attention, first_head: int, heads: int, gathered: int) -> None:
    """Copy each head's keys and values together. Padding repeats the last key, so it cannot raise a row maximum."""
    for row in range(task * _GATHER_ROWS, min(_padded_rows(a), (task + 1) * _GATHER_ROWS)):
        real = min(row, a.rows - 1)
        for head in range(heads):
            key = gathered + head * _head_bytes(a) + row * a.head_dim * 4
            _copy_head(a, key, _source(a, real, 1, first_head + head))
            _copy_head(a, key + _head_bytes(a) // 2, _source(a, real, 2, first_head + head))
            _rotate(a, real, key)


@native
def _attend_task(task: int, thread: int, a: _Attention, first_head: int, gathered: int, scratch: int) -> None:
    runs = cdiv(a.rows, TASK_QUERIES)
    head, first = first_head + task // runs, task % runs * TASK_QUERIES
    keys, scores = gathered + task // runs * _head_bytes(a), scratch + thread * _scratch_bytes(a)
    panels, panel_bytes = scores + 4 * BLOCK_KEYS * a.width, 4 * a.width * (2 * a.head_dim + 2)
    count = cdiv(min(TASK_QUERIES, a.rows - first), a.width)
    for index in range(count):
        _start_panel(a, panels + index * panel_bytes, first + index * a.width, head)
    for start in range(0, a.rows, BLOCK_KEYS):
        block, size = keys + start * a.head_dim * 4, min(BLOCK_KEYS, a.rows - start)
        for index in range(count):
            invoke(a.routine, (panels + index * panel_bytes, block, block + _head_bytes(a) // 2, size, scores))
    for index in range(count):
        _write_panel(a, panels + index * panel_bytes, first + index * a.width, head)


# These two copy rows and transpose them in separate loops, since a copy of whole vectors overlaps its cache misses.
@native
def _start_panel(a: _Attention, panel: int, first: int, head: int) -> None:
    values, head_dim, width = float32s(panel), a.head_dim, a.width
    plain, scale = panel + 4 * head_dim * width, float32(1.0 / (math.log(2.0) * math.sqrt(head_dim)))
    for lane in range(width):
        _copy_head(a, plain + 4 * lane * head_dim, _source(a, min(first + lane, a.rows - 1), 0, head))
    for lane in range(width):
        _rotate(a, min(first + lane, a.rows - 1), plain + 4 * lane * head_dim)
        for i in range(head_dim):
            values[i * width + lane] = float32s(plain)[lane * head_dim + i] * scale
    for i in range((head_dim + 2) * width):
        float32s(plain)[i] = 0.0
    for lane in range(width):
        values[2 * head_dim * width + lane] = -math.inf


@native
def _write_panel(a: _Attention, panel: int, first: int, head: int) -> None:
    values, head_dim, width = float32s(panel), a.head_dim, a.width
    for lane in range(width):
        factor = float32(1.0) / values[(2 * head_dim + 1) * width + lane]
        for i in range(head_dim):
            values[lane * head_dim + i] = values[(head_dim + i) * width + lane] * factor
    for lane in range(min(width, a.rows - first)):
        _copy_head(a, a.out + ((first + lane) * a.heads + head) * head_dim * 4, panel + 4 * lane * head_dim)
