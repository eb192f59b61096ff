"""Packs weights into panels at load time."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from farspan.kernels.cpu.gemm.description import Gemm, layout_bytes
from farspan.kernels.cpu.gemm.fp8 import BLOCK
from farspan.kernels.cpu.gemm.quantized.packing import pack_quantized
from farspan.kernels.cpu.gemm.quantized.select import QuantizedGemm
from farspan.kernels.cpu.gemm.select import mxfp8_weight_gemm
from farspan.kernels.cpu.gemm.tiles.mxfp8 import MAX_FAST_PATH_SCALE
from farspan.kernels.cpu.gemm.transpose import transpose_panel, transpose_squares
from farspan.kernels.cpu.gemm.weights import Panels
from farspan.kernels.cpu.runtime.emitter import routine_address
from farspan.kernels.cpu.runtime.intrinsics import cdiv, invoke, native, uint8s, uint16s
from farspan.kernels.cpu.runtime.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.runtime.memory import address, allocate
from farspan.kernels.cpu.runtime.thread_pool import out_of_workspace, parallel, reserve, thread_count
from farspan.kernels.formats.matrix import ALIGNMENT, QuantizedMatrix, Weight

_BLOCKS_AT_ONCE = 8  # keeps the part of a panel being written in L1


def new_panels(gemm: Gemm, stack: tuple[int, ...], columns: int, k: int) -> Panels:
    """Zeroed panels for a stack of [columns, k] matrices."""
    count, per_word = gemm.panel_count(columns), min(2, 4 // gemm.dtype.itemsize)
    if gemm.dtype.itemsize == 1 and k % (unit := max(ALIGNMENT, gemm.stored.k_multiple)):
        raise ValueError(f"a quantized matrix's inputs must be a multiple of {unit}, not {k}")
    if gemm.has_column_scales:
        data = allocate((*stack, count, layout_bytes(gemm.stored, k) * gemm.width), torch.uint8)
        return Panels(gemm, data, allocate((*stack, count, gemm.width), torch.float32))
    steps = layout_bytes(gemm.stored, k) // (per_word * gemm.dtype.itemsize)
    scales = None
    if gemm.weights_per_scale:
        scales = allocate((*stack, count, k // BLOCK, gemm.width), torch.uint8)
    return Panels(gemm, allocate((*stack, count, steps, gemm.width, per_word), gemm.dtype), scales)


def pack(pool: ThreadPool, panels: Panels, place: int | slice | tuple[int, slice], weight: Weight) -> None:
    """Copy `weight` [columns, k] into the panels at `place`."""
    if isinstance(weight, Tensor):
        _pack_tensor(pool, panels.gemm, panels.data[place], weight)
        return
    assert panels.scales is not None
    if isinstance(panels.gemm, QuantizedGemm):
        pack_quantized(pool, panels.gemm, panels.data[place], panels.scales[place], weight)
    elif pack_mxfp8(pool, panels.data[place], panels.scales[place], weight):
        panels.gemm = mxfp8_weight_gemm(panels.gemm.isa, "safe")


class _Pack(NamedTuple):
    source: int
    columns: int
    steps: int
    panels: int
    panel_stride: int
    width: int
    transpose: int
    convert: int  # `Gemm.prepack_b`, or 0


def _pack_tensor(pool: ThreadPool, gemm: Gemm, panels: Tensor, weight: Tensor) -> None:
    """Copy `weight` [columns, k] into `panels`, which may have gaps between them."""
    count, _, width, per_word = panels.shape
    assert count == gemm.panel_count(len(weight)) and panels[0].nbytes == gemm.matrix_bytes(width, weight.shape[1])
    source = weight.to("cpu", torch.bfloat16 if gemm.prepack_b else panels.dtype)
    if missing := -source.shape[1] % per_word:
        source = pad(source, (0, missing))
    source, stride = source.contiguous(), panels.stride(0) * panels.itemsize
    steps = source.shape[1] // per_word
    routines = (routine_address(gemm.isa, it) for it in (transpose_squares, gemm.prepack_b))
    _pack(pool, _Pack(source.data_ptr(), len(source), steps, panels.data_ptr(), stride, width, *routines))


@Kernel
def _pack(context: int, a: _Pack) -> int:
    scratch = reserve(context, thread_count(context) * 4 * a.steps * a.width if a.convert else 0)
    if not out_of_workspace(context):
        parallel(context, _pack_panel, cdiv(a.columns, a.width), (a, scratch))
    return 0


@native
def _pack_panel(panel: int, thread: int, a: _Pack, scratch: int) -> None:
    target, columns = a.panels + panel * a.panel_stride, min(a.width, a.columns - panel * a.width)
    plain = scratch + thread * 4 * a.steps * a.width if a.convert else target
    transpose_panel(a.transpose, plain, a.source + panel * a.width * a.steps * 4, a.steps, a.width, columns)
    if a.convert:
        invoke(a.convert, (target, 0, plain, 0, 1, 2 * a.steps, 0, target))


class _PackMxfp8(NamedTuple):
    source_codes: int
    source_scales: int
    columns: int
    blocks: int
    codes: int
    scales: int
    panel_stride: int  # of the codes
    width: int
    needs_safe_path: int  # the address of a byte to set


def pack_mxfp8(pool: ThreadPool, codes: Tensor, scales: Tensor, matrix: QuantizedMatrix) -> bool:
    """Copy `matrix` into panels, which may have gaps between them. Returns whether it needs the safe path."""
    (count, blocks, width), columns = scales.shape, matrix.shape[0]
    assert cdiv(columns, width) == count and matrix.scales is not None
    source_codes, source_scales = matrix.codes.cpu().contiguous(), matrix.scales.cpu().contiguous()
    needs_safe_path = torch.zeros((), dtype=torch.bool)
    arguments = _PackMxfp8(
        source_codes=address(source_codes, (columns, blocks * BLOCK), torch.uint8),
        source_scales=address(source_scales, (columns, blocks), torch.uint8),
        columns=columns,
        blocks=blocks,
        codes=codes.data_ptr(),
        scales=scales.data_ptr(),
        panel_stride=codes.stride(0),
        width=width,
        needs_safe_path=needs_safe_path.data_ptr(),
    )
    _pack_mxfp8(pool, arguments)
    return bool(needs_safe_path)


@Kernel
def _pack_mxfp8(context: int, a: _PackMxfp8) -> int:
    parallel(context, _pack_mxfp8_panel, cdiv(a.columns, a.width), (a,))
    return 0


@native
def _pack_mxfp8_panel(panel: int, _: int, a: _PackMxfp8) -> None:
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
    if carries & 0x8080 or largest_scale > MAX_FAST_PATH_SCALE:
        uint8s(a.needs_safe_path)[0] = 1
