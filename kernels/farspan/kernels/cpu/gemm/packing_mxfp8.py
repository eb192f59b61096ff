"""MXFP8 matrices on the CPU: packing them into panels, and reading embedding rows back."""

import functools
from typing import NamedTuple

import torch
from numpy import float32
from torch import Tensor

from farspan.kernels.cpu.gemm.matmul import Matmul, activate
from farspan.kernels.cpu.gemm.packing import BAD_TOKEN, in_vocabulary
from farspan.kernels.cpu.gemm.tiles.mxfp8 import LARGEST_USUAL_SCALE, Mxfp8Format, mxfp8_tile_routines
from farspan.kernels.cpu.runtime.emitter import load_routines
from farspan.kernels.cpu.runtime.intrinsics import ceil_div, float32s, int64s, native, uint8s, uint16s
from farspan.kernels.cpu.runtime.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.runtime.memory import address, allocate, new_result, permanent_words
from farspan.kernels.cpu.runtime.thread_pool import parallel
from farspan.kernels.formats.mxfp8 import BLOCK, Mxfp8Matrix, dequantize, scales_shape
from farspan.kernels.interface import PackedLinear
from farspan.kernels.specs import FP8

_TOKENS_PER_TASK = 8
_BLOCKS_AT_ONCE = 8  # keeps the part of a panel being written in the level 1 cache


@functools.cache
def mxfp8_matmul_address(form: Mxfp8Format) -> int:
    """Where the `Matmul` record for `form` lies."""
    *tiles, gate = load_routines(__name__, form, form.isa, {**mxfp8_tile_routines(form), "activate": activate})
    return permanent_words(Matmul(form.isa.panel_width, 1, 4, form.row_scale, permanent_words(tiles), gate))


def new_mxfp8_panels(stack: tuple[int, ...], columns: int, depth: int, width: int) -> tuple[Tensor, Tensor]:
    """Zero codes [*stack, panels, steps, width, 2] and their scales [*stack, panels, blocks, width]."""
    panels, (_, blocks) = -(-columns // width), scales_shape((columns, depth))
    codes = allocate((*stack, panels, depth // 2, width, 2), torch.uint8)
    return codes.view(FP8), allocate((*stack, panels, blocks, width), torch.uint8)


class _Pack(NamedTuple):
    source_codes: int
    source_scales: int
    columns: int
    blocks: int
    codes: int
    scales: int
    panel_stride: int  # of the codes
    width: int
    extreme: int  # the address of a byte to set


def pack_mxfp8(threads: ThreadPool, codes: Tensor, scales: Tensor, matrix: Mxfp8Matrix) -> bool:
    """Copy `matrix` into panels, which may have gaps between them. Returns whether it needs the extreme tiles."""
    (count, blocks, width), columns = scales.shape, matrix.shape[0]
    assert -(-columns // width) == count
    source_codes, source_scales = matrix.codes.view(torch.uint8).cpu().contiguous(), matrix.scales.cpu().contiguous()
    extreme = torch.zeros((), dtype=torch.bool)
    arguments = _Pack(
        source_codes=address(source_codes, (columns, blocks * BLOCK), torch.uint8),
        source_scales=address(source_scales, (columns, blocks), torch.uint8),
        columns=columns,
        blocks=blocks,
        codes=codes.data_ptr(),
        scales=scales.data_ptr(),
        panel_stride=codes.stride(0),
        width=width,
        extreme=extreme.data_ptr(),
    )
    _pack_mxfp8(threads, arguments)
    return bool(extreme)


@Kernel
def _pack_mxfp8(context: int, a: _Pack) -> int:
    parallel(context, _pack_panel, ceil_div(a.columns, a.width), (a,))
    return 0


@native
def _pack_panel(panel: int, _: int, a: _Pack) -> None:
    codes, scales = uint16s(a.codes + panel * a.panel_stride), uint8s(a.scales + panel * a.panel_stride // BLOCK)
    carries = largest_scale = 0
    for first in range(0, a.blocks, _BLOCKS_AT_ONCE):
        end = min(a.blocks, first + _BLOCKS_AT_ONCE)
        for column in range(min(a.width, a.columns - panel * a.width)):
            row = (panel * a.width + column) * a.blocks
            for block in range(first, end):
                scale = uint8s(a.source_scales)[row + block]
                scales[block * a.width + column], largest_scale = scale, max(largest_scale, scale)
            for step in range(first * BLOCK // 2, end * BLOCK // 2):
                pair = uint16s(a.source_codes + row * BLOCK)[step]
                codes[step * a.width + column] = pair
                carries |= (pair & 0x7F7F) + 0x0101  # only NaN's code carries into the top bit of its byte
    if carries & 0x8080 or largest_scale > LARGEST_USUAL_SCALE:
        uint8s(a.extreme)[0] = 1


class _Embed(NamedTuple):
    token_ids: int
    tokens: int
    codes: int
    scales: int
    values: int  # float32, by scale and code
    width: int
    vocabulary: int
    hidden: int
    scale: float
    out: int


@functools.cache
def _all_values() -> Tensor:
    byte = torch.arange(256, dtype=torch.uint8)
    return dequantize(Mxfp8Matrix(byte.expand(256, 256).view(FP8), byte[:, None].expand(256, 256 // BLOCK)))


def embed_mxfp8(threads: ThreadPool, token_ids: Tensor, table: PackedLinear, scale: float) -> Tensor:
    assert table.scales is not None
    out = new_result(len(token_ids), table.in_features)
    arguments = _Embed(
        token_ids=address(token_ids, (len(token_ids),), torch.int64),
        tokens=len(token_ids),
        codes=table.data.data_ptr(),
        scales=table.scales.data_ptr(),
        values=address(_all_values(), (256, 256)),
        width=table.scales.shape[-1],
        vocabulary=table.out_features,
        hidden=table.in_features,
        scale=scale,
        out=out.data_ptr(),
    )
    if _embed_mxfp8(threads, arguments):
        raise IndexError(BAD_TOKEN.format(table.out_features))
    return out


@Kernel
def _embed_mxfp8(context: int, a: _Embed) -> int:
    if not in_vocabulary(a.token_ids, a.tokens, a.vocabulary):
        return 1
    parallel(context, _embed_tokens, ceil_div(a.tokens, _TOKENS_PER_TASK), (a,))
    return 0


@native
def _embed_tokens(task: int, _: int, a: _Embed) -> None:
    for token in range(task * _TOKENS_PER_TASK, min(a.tokens, (task + 1) * _TOKENS_PER_TASK)):
        token_id, out = int64s(a.token_ids)[token], float32s(a.out + token * a.hidden * 4)
        panel, column = token_id // a.width * a.width * a.hidden, token_id % a.width
        codes, scales = uint8s(a.codes + panel + 2 * column), uint8s(a.scales + panel // BLOCK + column)
        for i in range(a.hidden):
            value = float32s(a.values)[256 * scales[i // BLOCK * a.width] + codes[(i >> 1) * 2 * a.width + (i & 1)]]
            out[i] = value * float32(a.scale)
