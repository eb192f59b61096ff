"""Weights into panels, and embedding rows back out of them."""

import functools
from typing import NamedTuple

import torch
from numpy import float32
from torch import Tensor
from torch.nn.functional import pad

from farspan.kernels.cpu.gemm.fixed_point import BLOCK_STEPS, FIXED_BLOCK, STEP_BYTES, fix_columns
from farspan.kernels.cpu.runtime.emitter import load_routines
from farspan.kernels.cpu.runtime.intrinsics import (
    ceil_div,
    float32s,
    from_bfloat16,
    int32s,
    int64s,
    invoke,
    native,
    uint16s,
)
from farspan.kernels.cpu.runtime.isa import InstructionSet
from farspan.kernels.cpu.runtime.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.runtime.memory import address, allocate, new_result
from farspan.kernels.cpu.runtime.thread_pool import parallel
from farspan.kernels.interface import PackedLinear

BAD_TOKEN = "a token id lies outside the vocabulary of {}"
FIXED = torch.int16  # the type of panels that hold BF16 weights in block fixed point

_TOKENS_PER_TASK = 8
_STEPS_AT_ONCE = 64  # keeps the part of a panel being written in the level 1 cache


def new_panels(stack: tuple[int, ...], columns: int, depth: int, width: int, dtype: torch.dtype) -> Tensor:
    """Zeros of shape [*stack, panels, steps, width, values in a word]."""
    return allocate((*stack, -(-columns // width), _panel_steps(depth, dtype), width, 4 // dtype.itemsize), dtype)


def _panel_steps(depth: int, dtype: torch.dtype) -> int:
    return -(-depth // FIXED_BLOCK) + -(-depth // 4) * 2 if dtype is FIXED else -(-depth * dtype.itemsize // 4)


class _Pack(NamedTuple):
    source: int
    columns: int
    steps: int
    panels: int
    panel_stride: int
    width: int
    fix: int  # the routine that turns BF16 steps into fixed point, or 0


@functools.cache
def _fix_address(isa: InstructionSet) -> int:
    return load_routines(__name__, None, isa, {"fix_columns": fix_columns})[0]


def pack(threads: ThreadPool, isa: InstructionSet, panels: Tensor, weight: Tensor) -> None:
    """Copy `weight` [columns, depth] into `panels`, which may have gaps between them."""
    count, _, width, per_word = panels.shape
    dtype, fix = (torch.bfloat16, _fix_address(isa)) if panels.dtype is FIXED else (panels.dtype, 0)
    source = weight.to("cpu", dtype)
    if missing := -source.shape[1] % per_word:
        source = pad(source, (0, missing))
    source = source.contiguous()
    assert -(-len(source) // width) == count
    steps, stride = source.shape[1] // per_word, panels.stride(0) * panels.itemsize
    assert panels.shape[1] == _panel_steps(source.shape[1], panels.dtype)
    _pack(threads, _Pack(source.data_ptr(), len(source), steps, panels.data_ptr(), stride, width, fix))


@Kernel
def _pack(context: int, a: _Pack) -> int:
    parallel(context, _pack_panel, ceil_div(a.columns, a.width), (a,))
    return 0


@native
def _pack_panel(panel: int, _: int, a: _Pack) -> None:
    start = a.panels + panel * a.panel_stride
    for first in range(0, a.steps, _STEPS_AT_ONCE):
        target = int32s(start + (first // BLOCK_STEPS + 1) * STEP_BYTES if a.fix else start)  # past the scales
        for column in range(min(a.width, a.columns - panel * a.width)):
            source = int32s(a.source + (panel * a.width + column) * a.steps * 4)
            for step in range(first, min(a.steps, first + _STEPS_AT_ONCE)):
                target[step * a.width + column] = source[step]
    for first in range(0, a.steps if a.fix else 0, BLOCK_STEPS):
        block = start + (first + first // BLOCK_STEPS) * STEP_BYTES
        invoke(a.fix, (block + STEP_BYTES, block, min(BLOCK_STEPS, a.steps - first), block))


class _Embed(NamedTuple):
    token_ids: int
    tokens: int
    panels: int
    panel_stride: int
    width: int
    value_bytes: int
    vocabulary: int
    hidden: int
    scale: float
    out: int


def embed(threads: ThreadPool, token_ids: Tensor, table: PackedLinear, scale: float) -> Tensor:
    if table.data.dtype is FIXED:
        raise ValueError("an embedding table must be packed with an explicit dtype, which keeps its values exact")
    tokens, (_, steps, width, _) = len(token_ids), table.data.shape
    out = new_result(tokens, table.in_features)
    arguments = _Embed(
        token_ids=address(token_ids, (tokens,), torch.int64),
        tokens=tokens,
        panels=table.data.data_ptr(),
        panel_stride=4 * steps * width,
        width=width,
        value_bytes=table.data.itemsize,
        vocabulary=table.out_features,
        hidden=table.in_features,
        scale=scale,
        out=out.data_ptr(),
    )
    if _embed(threads, arguments):
        raise IndexError(BAD_TOKEN.format(table.out_features))
    return out


@native
def in_vocabulary(token_ids: int, tokens: int, vocabulary: int) -> bool:
    inside = True
    for token in range(tokens):
        inside &= 0 <= int64s(token_ids)[token] < vocabulary
    return inside


@Kernel
def _embed(context: int, a: _Embed) -> int:
    if not in_vocabulary(a.token_ids, a.tokens, a.vocabulary):
        return 1
    parallel(context, _embed_tokens, ceil_div(a.tokens, _TOKENS_PER_TASK), (a,))
    return 0


@native
def _embed_tokens(task: int, _: int, a: _Embed) -> None:
    for token in range(task * _TOKENS_PER_TASK, min(a.tokens, (task + 1) * _TOKENS_PER_TASK)):
        token_id, out = int64s(a.token_ids)[token], float32s(a.out + token * a.hidden * 4)
        column = a.panels + token_id // a.width * a.panel_stride + token_id % a.width * 4
        for i in range(a.hidden):
            if a.value_bytes == 4:
                out[i] = float32s(column)[i * a.width] * float32(a.scale)
            else:
                out[i] = from_bfloat16(uint16s(column)[(i >> 1) * 2 * a.width + (i & 1)]) * float32(a.scale)
