"""Copies a `QuantizedMatrix` into panels, and reads its rows back out of them."""

from functools import partial
from typing import NamedTuple

from numpy import float32, nan
from torch import Tensor

from farspan.kernels.cpu.gemm.quantized.coding import (
    STEP_BYTES,
    WIDTH,
    Coding,
    read_operand,
    read_scales,
    read_zeros,
    write_step,
)
from farspan.kernels.cpu.gemm.quantized.select import QuantizedGemm
from farspan.kernels.cpu.gemm.transpose import transpose_panel, transpose_squares
from farspan.kernels.cpu.runtime.emitter import F32, I64, POINTER, Emitter, Variable, routine_address
from farspan.kernels.cpu.runtime.intrinsics import cdiv, float32s, int32s, invoke, native, uint8s, uint16s
from farspan.kernels.cpu.runtime.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.runtime.memory import optional_address
from farspan.kernels.cpu.runtime.thread_pool import out_of_workspace, parallel, reserve, thread_count
from farspan.kernels.formats.matrix import QuantizedMatrix

# A scale with all of these bits set is NaN or infinite.
_NOT_FINITE = {None: 0, "e8m0": 0xFF, "e4m3": 0x7F, "float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F800000}


class _Pack(NamedTuple):
    codes: int
    scales: int  # or 0, like the next two
    zeros: int
    row_scales: int
    columns: int
    k: int
    steps: int
    source_groups: int
    repeats: int  # groups in a panel for each of the source's
    group_bytes: int
    scale_bytes: int
    not_finite: int
    unit: float
    panels: int
    panel_stride: int
    column_scales: int
    column_scales_stride: int
    transpose: int
    write_codes: int


def pack_quantized(
    pool: ThreadPool, gemm: QuantizedGemm, panels: Tensor, column_scales: Tensor, matrix: QuantizedMatrix
) -> None:
    """Copy `matrix` into `panels`, which may have gaps between them."""
    coding, (columns, k) = gemm.coding, matrix.shape
    assert panels.shape == (gemm.panel_count(columns), k // coding.group * coding.group_bytes)
    source = matrix.map(lambda part: part.cpu().contiguous())
    codes, scales, zeros, row_scales = map(optional_address, source.parts)
    arguments = _Pack(
        codes,
        scales,
        zeros,
        row_scales,
        columns,
        k,
        steps=k * coding.bits // 32,
        source_groups=matrix.format.num_groups(k),
        repeats=matrix.format.group // coding.group,
        group_bytes=coding.group_bytes,
        scale_bytes=coding.scale_bytes,
        not_finite=_NOT_FINITE[coding.scale],
        unit=coding.unit,
        panels=panels.data_ptr(),
        panel_stride=panels.stride(0),
        column_scales=column_scales.data_ptr(),
        column_scales_stride=4 * column_scales.stride(0),
        transpose=routine_address(gemm.isa, transpose_squares),
        write_codes=routine_address(gemm.isa, partial(_write_codes, coding=coding)),
    )
    _pack(pool, arguments)


@Kernel
def _pack(context: int, a: _Pack) -> int:
    scratch = reserve(context, thread_count(context) * a.steps * STEP_BYTES)
    if not out_of_workspace(context):
        parallel(context, _pack_panel, cdiv(a.columns, WIDTH), (a, scratch))
    return 0


@native
def _pack_panel(panel: int, thread: int, a: _Pack, scratch: int) -> None:
    target, column_scales = a.panels + panel * a.panel_stride, a.column_scales + panel * a.column_scales_stride
    first, words = panel * WIDTH, scratch + thread * a.steps * STEP_BYTES
    columns = min(WIDTH, a.columns - first)
    for column in range(columns):
        is_finite = _write_headers(a, target, first + column, column)
        row_scale = float32s(a.row_scales)[first + column] if a.row_scales else float32(1)
        float32s(column_scales)[column] = row_scale * a.unit if is_finite else nan
    transpose_panel(a.transpose, words, a.codes + first * a.steps * 4, a.steps, WIDTH, columns)
    invoke(a.write_codes, (target, words, a.k, column_scales))


@native
def _write_headers(a: _Pack, group: int, row: int, column: int) -> bool:
    """Write a column's scales and zeros. Returns whether they are all finite."""
    is_finite = True
    for index in range(row * a.source_groups, (row + 1) * a.source_groups):
        for _ in range(a.repeats):
            if a.scale_bytes == 1:
                bits = uint8s(group)[column] = uint8s(a.scales)[index]
            elif a.scale_bytes == 2:
                bits = uint16s(group)[column] = uint16s(a.scales)[index]
            else:
                bits = int32s(group)[column] = int32s(a.scales)[index]
            if a.zeros:
                uint8s(group)[WIDTH * a.scale_bytes + column] = uint8s(a.zeros)[index]
            is_finite &= bits & a.not_finite != a.not_finite
            group += a.group_bytes
    return is_finite


def _write_codes(e: Emitter, coding: Coding) -> None:
    """Write a panel's codes from their transposed words, and make the scale of a column that holds NaN NaN."""
    panel, source, k, column_scales = e.parameters(POINTER, POINTER, I64, POINTER)
    steps, columns = coding.group * coding.bits // 32, range(0, WIDTH, e.isa.lanes)
    carries = [Variable(e.constant(0, e.words)) for _ in columns]
    for group in e.loop(k / coding.group):
        for step in e.loop(k.like(steps)):
            target = panel + group * coding.group_bytes + coding.header_bytes + step * STEP_BYTES
            for column, carry in zip(columns, carries, strict=True):
                words = e.load(source + (group * steps + step) * STEP_BYTES + 4 * column, e.words)
                write_step(e, coding, target, column, words)
                if coding.code == "e4m3":  # only NaN's code carries into the top bit of its byte
                    carry.value |= ((words & 0x7F7F7F7F) + 0x01010101) & ~0x7F7F7F7F
    for column, carry in zip(columns, carries, strict=True):
        place = column_scales + 4 * column
        e.store(place, e.load(place).masked_fill(carry.value.compare("!=", 0), nan))


def read_column(e: Emitter, coding: Coding) -> None:
    """Write the weights of one of a panel's columns as float32."""
    out, panel, column, k, column_scales = e.parameters(POINTER, POINTER, I64, I64, POINTER)
    first, lane, step_k = column & -e.isa.lanes, column & e.isa.lanes - 1, 32 // coding.bits
    column_scale, bits = e.load(column_scales + column * 4, F32), 32 // coding.operand_k
    for group in e.loop(k / coding.group):
        start = panel + group * coding.group_bytes
        scales, zeros = read_scales(e, coding, start, first), read_zeros(e, coding, start, first)
        for step in e.loop(k.like(coding.group // step_k)):
            steps = start + coding.header_bytes + step * STEP_BYTES
            for index in range(step_k):
                values = read_operand(e, coding, steps, first, index // coding.operand_k, zeros)
                if coding.operand_k > 1:
                    top = values << 32 - bits * (index % coding.operand_k + 1)
                    values = (top >> 24) - coding.zero if coding.operand == "int8" else top.signed_shift(16)
                    values = values.converted(e.floats)
                value = e.lane(values * scales, lane)
                e.store(out + (group * coding.group + step * step_k + index) * 4, value * column_scale)
