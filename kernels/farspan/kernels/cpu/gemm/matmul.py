"""The table of vector routines for one instruction set and weight type, and how drivers call them."""

import functools
import math
from typing import NamedTuple

from numpy import float32

from farspan.kernels.cpu.gemm.fixed_point import FIXED_WIDTH, fix_row, fixed_panel_bytes, fixed_row_bytes
from farspan.kernels.cpu.gemm.tiles.fma import CACHE_LINE, TILE_ROWS, TileFormat, tile_routines
from farspan.kernels.cpu.gemm.tiles.int16 import fixed_tile_routines
from farspan.kernels.cpu.runtime.emitter import F32, I64, POINTER, Emitter, load_routines
from farspan.kernels.cpu.runtime.intrinsics import (
    ceil_div,
    float32s,
    int64s,
    invoke,
    native,
    read_record,
    to_bfloat16,
    uint16s,
)
from farspan.kernels.cpu.runtime.isa import InstructionSet
from farspan.kernels.cpu.runtime.memory import permanent_words

LOG2_E = math.log2(math.e)


class Matmul(NamedTuple):
    """A `TileFormat` as drivers see it."""

    width: int  # columns in a panel
    weight_bytes: int  # of one value in a panel
    row_bytes: int  # of one value in a staged row
    row_scale: int  # by which the rows of a linear layer are multiplied as they are staged
    tiles: int  # the address of the tiles' addresses, by row count minus one
    activate: int
    fixed: int = 0  # whether rows and panels are in block fixed point


class Operand(NamedTuple):
    """Rows or panels in memory."""

    start: int
    stride: int  # bytes


@functools.cache
def matmul_address(form: TileFormat) -> int:
    """Where the `Matmul` record for `form` lies, for `read_matmul`."""
    *tiles, gate = load_routines(__name__, form, form.isa, {**tile_routines(form), "activate": activate})
    matmul = Matmul(form.width, form.value_bytes, 4 >> form.bfloat16_rows, 1, permanent_words(tiles), gate)
    return permanent_words(matmul)


@functools.cache
def fixed_matmul_address(isa: InstructionSet) -> int:
    *tiles, gate = load_routines(__name__, "fixed", isa, {**fixed_tile_routines(), "activate": activate})
    return permanent_words(Matmul(FIXED_WIDTH, 2, 2, 1, permanent_words(tiles), gate, fixed=1))


@native
def read_matmul(address: int) -> Matmul:
    record: Matmul = read_record(Matmul, address)
    return record


@native
def panel_bytes(matmul: Matmul, depth: int) -> int:
    return fixed_panel_bytes(depth) if matmul.fixed else ceil_div(depth * matmul.weight_bytes, 4) * 4 * matmul.width


@native
def staged_bytes(matmul: Matmul, depth: int) -> int:
    return fixed_row_bytes(depth) if matmul.fixed else depth * matmul.row_bytes


@native
def staged_stride(matmul: Matmul, depth: int) -> int:
    """An odd number of cache lines, so that a tile's rows fall into different cache sets."""
    return (ceil_div(staged_bytes(matmul, depth), CACHE_LINE) | 1) * CACHE_LINE


@native
def stage(matmul: Matmul, target: int, source: int, count: int, scale: float) -> None:
    """Copy float32 values times `scale` into the form in which tiles read their rows."""
    values, factor = float32s(source), float32(scale)
    if matmul.fixed:
        fix_row(target, source, count, scale)
    elif matmul.row_bytes == 4:
        for i in range(count):
            float32s(target)[i] = values[i] * factor
    else:
        for i in range(count):
            uint16s(target)[i] = to_bfloat16(values[i] * factor)


@native
def tile_routine(matmul: Matmul, rows: int) -> int:
    routine: int = int64s(matmul.tiles)[rows - 1]
    return routine


@native
def tile_span(rows: int, tile: int) -> tuple[int, int]:
    """The first row and row count of a tile. Rows are shared out evenly, since short tiles are slow."""
    tiles = ceil_div(rows, TILE_ROWS)
    first = rows * tile // tiles
    return first, rows * (tile + 1) // tiles - first


@native
def prefetch_share(start: int, size: int, tile: int, tiles: int) -> tuple[int, int]:
    """A tile's `following` and `pace`, such that tiles which each read `size` bytes prefetch as many at `start`."""
    return start + size * tile // tiles, ceil_div(CACHE_LINE, tiles)


@native
def multiply(
    matmul: Matmul,
    a: Operand,
    rows: int,
    b: Operand,
    scales: int,
    panels: int,
    depth: int,
    out: Operand,
    mode: int,
    following: int,
) -> None:
    """`out = a @ b`. Several tiles prefetch the panels at `following` between them, unless that is 0.

    `scales` are those of `b`, if it is MXFP8.
    """
    tiles = ceil_div(rows, TILE_ROWS)
    for tile in range(tiles):
        first, count = tile_span(rows, tile)
        prefetch = prefetch_share(following, panels * b.stride, tile, tiles) if following and tiles > 1 else (0, 0)
        a_rows, out_rows = a.start + first * a.stride, out.start + first * out.stride
        arguments = (a_rows, a.stride, b.start, b.stride, panels, depth, out_rows, out.stride, mode, scales)
        invoke(tile_routine(matmul, count), arguments + prefetch)


def activate(e: Emitter) -> None:
    """Gate `pairs` pairs of a gate panel's and an up panel's outputs, each `width` wide, into the front of `row`."""
    row, pairs, width, alpha, limit, up_offset = e.parameters(POINTER, I64, I64, F32, F32, F32)
    slope, limit, up_offset = e.spread(alpha * -LOG2_E), e.spread(limit), e.spread(up_offset)
    for pair in e.loop(pairs):
        for vector in e.loop(width / e.isa.lanes):
            offset = vector * e.vector_bytes
            gate = e.load(row + pair * width * 8 + offset).at_most(limit)
            up = e.load(row + pair * width * 8 + width * 4 + offset).at_most(limit).at_least(limit * -1.0)
            gated = gate / (e.exp2(gate * slope, may_be_positive=True) + 1.0) * (up + up_offset)
            e.store(row + pair * width * 4 + offset, gated)
