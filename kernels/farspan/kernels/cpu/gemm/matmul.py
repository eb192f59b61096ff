"""A compiled `Gemm` as a record of addresses, and the functions through which drivers call its routines."""

import functools
import math
from typing import NamedTuple

from farspan.kernels.cpu.gemm.description import BLEND, CACHE_LINE, CHUNK_K, JUST_AHEAD, Gemm, Layout, layout_bytes
from farspan.kernels.cpu.runtime.emitter import F32, I64, POINTER, Emitter, Value, routine_address
from farspan.kernels.cpu.runtime.intrinsics import cdiv, int64s, invoke, native, read_record
from farspan.kernels.cpu.runtime.memory import permanent_words

LOG2_E = math.log2(math.e)
_NEGLIGIBLE_EXPONENT = 64.0  # GELU's tail soon reaches subnormal values, which are slow to multiply


class Matmul(NamedTuple):
    """The fields of `Gemm`, with an address for each routine, or 0 where there is none."""

    width: int
    tile_rows: int
    row_granule: int
    weights_per_scale: int
    has_column_scales: int
    many_rows: int
    rows: Layout
    panels: Layout
    stored: Layout
    tiles: int  # the address of the tiles' addresses
    pack_a: int
    pack_b: int
    activate: int
    for_many_rows: int  # the address of another record


class Operand(NamedTuple):
    """Rows or panels in memory."""

    start: int
    stride: int  # bytes


@functools.cache
def matmul_address(gemm: Gemm) -> int:
    """The address of the `Matmul` record, for `read_matmul`. The first call compiles or loads the routines."""
    load = functools.partial(routine_address, gemm.isa)
    sizes = gemm.width, gemm.tile_rows, gemm.row_granule, gemm.weights_per_scale, gemm.has_column_scales, gemm.many_rows
    tiles, pack_b = permanent_words(list(map(load, gemm.tiles))), load(gemm.pack_b)
    routines = (
        tiles,
        load(gemm.pack_a),
        pack_b,
        load(activate),
        matmul_address(gemm.for_many_rows) if gemm.for_many_rows else 0,
    )
    return permanent_words([*sizes, *gemm.rows, *gemm.panels, *gemm.stored, *routines])


@native
def read_matmul(address: int) -> Matmul:
    record: Matmul = read_record(Matmul, address)
    return record


@native
def row_stride(layout: Layout, k: int) -> int:
    """The bytes between packed rows: an odd number of cache lines, so that rows fall into different cache sets."""
    return (cdiv(layout_bytes(layout, k), CACHE_LINE) | 1) * CACHE_LINE


@native
def pack_a(matmul: Matmul, target: int, source: int, k: int, scale: float) -> None:
    """Pack one row of float32 values, times `scale`, into the layout that tiles read."""
    invoke(matmul.pack_a, (target, source, k, scale))


@native
def packed_panel_bytes(matmul: Matmul, k: int) -> int:
    """The bytes of buffer that `open_panels` needs for each panel."""
    return layout_bytes(matmul.panels, k) * matmul.width if matmul.pack_b else 0


@native
def open_panels(
    matmul: Matmul, stored: Operand, panels: int, k: int, scales: int, buffer: int, prefetch_ptr: int
) -> Operand:
    """The panels in the layout that tiles read: in place, or packed into `buffer`."""
    if not matmul.pack_b:
        return stored
    stride = packed_panel_bytes(matmul, k)
    invoke(matmul.pack_b, (buffer, stride, stored.start, stored.stride, panels, k, scales, prefetch_ptr))
    return Operand(buffer, stride)


@native
def multiply(
    matmul: Matmul,
    a: Operand,
    rows: int,
    b: Operand,
    panels: int,
    k: int,
    out: Operand,
    mode: int,
    factors: int,
    prefetch_ptr: int,
    is_cold: bool,
) -> None:
    """`out = a @ b`. Rows are divided evenly among the tiles, since short tiles are slow.

    If `b` `is_cold`, the first tile prefetches it just ahead. The other tiles share the prefetching of as many panels
    at `prefetch_ptr`, unless that is 0. `mode` and `factors` are as in `TILE_PARAMETERS`.
    """
    tiles, granules, first = cdiv(rows, matmul.tile_rows), cdiv(rows, matmul.row_granule), 0
    sharing = tiles - is_cold
    prefetch_stride = cdiv(CACHE_LINE, max(1, sharing))
    stream_bytes = b.stride if matmul.pack_b else min(b.stride, layout_bytes(matmul.stored, CHUNK_K) * matmul.width)
    if matmul.has_column_scales and matmul.pack_b:
        stream_bytes = panels * layout_bytes(matmul.stored, k) * matmul.width
    for tile in range(tiles):
        count, share = min(rows, granules * (tile + 1) // tiles * matmul.row_granule) - first, tile - is_cold
        prefetch = JUST_AHEAD
        if prefetch_ptr and share >= 0:
            prefetch = (prefetch_ptr - b.start + stream_bytes * share // sharing, prefetch_stride)
        a_rows, out_rows = from_row(a, first).start, from_row(out, first).start
        own_factors = factors + 8 * first if mode == BLEND else factors
        operands = (a_rows, a.stride, count, b.start, b.stride, panels, k, out_rows, out.stride, mode, own_factors)
        invoke(int64s(matmul.tiles)[count - 1], operands + prefetch)
        first += count


@native
def from_row(rows: Operand, first: int) -> Operand:
    return Operand(rows.start + first * rows.stride, rows.stride)


def activate(e: Emitter) -> None:
    """Apply the gated activation to `pairs` pairs of gate and up outputs, each `width` wide, compacting `row`."""
    row, pairs, width, alpha, cubic, limit, up_offset = e.parameters(POINTER, I64, I64, F32, F32, F32, F32)
    slope, limit, up_offset = e.broadcast(alpha * -LOG2_E), e.broadcast(limit), e.broadcast(up_offset)

    def silu(gate: Value) -> Value:
        return gate / (e.exp2(gate * slope, may_be_positive=True) + 1.0)

    def gelu(gate: Value) -> Value:
        exponent = gate * e.fma(gate * gate, e.broadcast(cubic * -LOG2_E), slope)
        gated = gate / (e.exp2(exponent, may_be_positive=True) + 1.0)
        return gated.masked_fill(exponent.compare(">", _NEGLIGIBLE_EXPONENT), 0.0)

    with e.builder.if_else(cubic.compare("==", 0.0).raw) as branches:
        for branch, function in zip(branches, (silu, gelu), strict=True):
            with branch:
                for pair in e.loop(pairs):
                    for vector in e.loop(width / e.isa.lanes):
                        offset = vector * e.vector_bytes
                        gate = e.load(row + pair * width * 8 + offset).at_most(limit)
                        up = e.load(row + pair * width * 8 + width * 4 + offset).at_most(limit).at_least(limit * -1.0)
                        e.store(row + pair * width * 4 + offset, function(gate) * (up + up_offset))
