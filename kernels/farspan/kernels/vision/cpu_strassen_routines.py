"""Strassen's scheme as a table, and the vector routines that follow it.

Each matrix is cut into `PARTS` x `PARTS` blocks. One of the `PRODUCTS` multiplies a signed sum of blocks of the rows by
a signed sum of blocks of the weights, and adds the result, with signs, to blocks of the output. Each of those three
lists of terms is a count, then for each term its block's row, its column and its sign.

A staged tile is [depth / lanes][row][lane], so that it is read from one address that only rises.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from farspan.kernels.cpu.emitter import F32, I64, POINTER, Emitter, Routines, Value, Variable, load_routines
from farspan.kernels.cpu.isa import InstructionSet
from farspan.kernels.cpu.memory import permanent_words

_LEVELS = 2
PARTS: int = 2**_LEVELS
PRODUCTS: int = 7**_LEVELS
TILE_ROWS = 6
TERMS_BYTES = 8 * (1 + 3 * PARTS)
_CACHE_LINE = 64
_AHEAD = 1024  # bytes of staged rows

_Terms = list[tuple[int, int, int]]
_ONE_LEVEL: list[tuple[_Terms, _Terms, _Terms]] = [
    ([(0, 0, 1), (1, 1, 1)], [(0, 0, 1), (1, 1, 1)], [(0, 0, 1), (1, 1, 1)]),
    ([(1, 0, 1), (1, 1, 1)], [(0, 0, 1)], [(1, 0, 1), (1, 1, -1)]),
    ([(0, 0, 1)], [(0, 1, 1), (1, 1, -1)], [(0, 1, 1), (1, 1, 1)]),
    ([(1, 1, 1)], [(1, 0, 1), (0, 0, -1)], [(0, 0, 1), (1, 0, 1)]),
    ([(0, 0, 1), (0, 1, 1)], [(1, 1, 1)], [(0, 0, -1), (0, 1, 1)]),
    ([(1, 0, 1), (0, 0, -1)], [(0, 0, 1), (0, 1, 1)], [(1, 1, 1)]),
    ([(0, 1, 1), (1, 1, -1)], [(1, 0, 1), (1, 1, 1)], [(0, 0, 1)]),
]


class Scheme(NamedTuple):
    terms: int  # [product][rows, weights, output], each `TERMS_BYTES`
    sum_rows: int
    sum_weights: int
    multiply: int


@functools.cache
def load_scheme(isa: InstructionSet, bfloat16: bool) -> Scheme:
    """For panels of BF16 or float32 weights."""
    sum_weights = functools.partial(_sum_weights, bfloat16=bfloat16)
    routines: Routines = {"sum_rows": _sum_rows, "sum_weights": sum_weights, "multiply": multiply}
    return Scheme(permanent_words(list(_table())), *load_routines(__name__, bfloat16, isa, routines))


def _table() -> Iterator[int]:
    for products in itertools.product(_ONE_LEVEL, repeat=_LEVELS):
        for levels in zip(*products, strict=True):
            terms = [(0, 0, 1)]
            for level in levels:
                terms = [(2 * i + row, 2 * j + column, s * sign) for i, j, s in terms for row, column, sign in level]
            yield from (len(terms), *itertools.chain(*terms), *[0] * 3 * (PARTS - len(terms)))


def _resolve(e: Emitter, terms: Value, row_stride: Value, column_stride: Value) -> tuple[Value, Value]:
    """The count of `terms`, and a list of each one's offset in bytes and its sign as a float."""
    count, resolved = e.load(terms, I64), e.stack(16 * PARTS)
    for index in e.loop(count):
        row, column, sign = (e.load(terms + index * 24 + offset, I64) for offset in (8, 16, 24))
        e.store(resolved + index * 16, row * row_stride + column * column_stride)
        e.store(resolved + index * 16 + 8, e.constant(1.0, F32).unless(sign.compare("<", 0), -1.0))
    return count, resolved


def _blocks(e: Emitter, terms: tuple[Value, Value], corner: Value) -> Iterator[tuple[Value, Value]]:
    """A loop over resolved terms: where each one's block has `corner`, and its sign."""
    count, resolved = terms
    for index in e.loop(count):
        yield corner + e.load(resolved + index * 16, I64), e.spread(e.load(resolved + index * 16 + 8, F32))


def _sum_rows(e: Emitter) -> None:
    """Stage a tile of `depth` from `PARTS` tiles of rows, each `PARTS` times as deep. Prefetches `following`."""
    target, source, stride, depth, table, following = e.parameters(POINTER, POINTER, I64, I64, POINTER, POINTER)
    terms, step_bytes = _resolve(e, table, stride * TILE_ROWS, depth * 4), TILE_ROWS * e.vector_bytes
    for step in e.loop(depth / e.isa.lanes):
        for offset in range(0, step_bytes, _CACHE_LINE):
            e.prefetch(following + step * step_bytes + offset)
        sums = [Variable(e.constant(0.0)) for _ in range(TILE_ROWS)]
        for block, sign in _blocks(e, terms, source + step * e.vector_bytes):
            for row, total in enumerate(sums):
                total.value = e.fma(e.load(block + stride * row), sign, total.value)
        for row, total in enumerate(sums):
            e.store(target + (step * TILE_ROWS + row) * e.vector_bytes, total.value)


def _sum_weights(e: Emitter, bfloat16: bool) -> None:
    """Make one float32 panel of `depth` from `PARTS` packed panels, each `PARTS` times as deep."""
    target, source, stride, depth, table = e.parameters(POINTER, POINTER, I64, I64, POINTER)
    row_bytes, rows = 4 * e.isa.panel_width, 4
    offsets = range(0, rows * row_bytes, e.vector_bytes)
    terms = _resolve(e, table, depth * (row_bytes >> bfloat16), stride)
    for step in e.loop(depth / rows):
        sums = [Variable(e.constant(0.0)) for _ in offsets]
        for block, sign in _blocks(e, terms, source + step * (rows * row_bytes >> bfloat16)):
            for offset, total in zip(offsets, sums, strict=True):
                if bfloat16:
                    row, lane = divmod(offset, row_bytes)
                    words = e.load(block + (row // 2 * row_bytes + lane), e.words)
                    weights = e.high_halves(words) if row % 2 else e.low_halves(words)
                else:
                    weights = e.load(block + offset)
                total.value = e.fma(weights, sign, total.value)
        for offset, total in zip(offsets, sums, strict=True):
            e.store(target + step * (rows * row_bytes) + offset, total.value)


def multiply(e: Emitter) -> None:
    """Add `tiles` staged tiles times `panel` to the blocks of `out`, which are [tile][row][column]."""
    staged, tiles, panel, depth, out, block_bytes, table = e.parameters(
        POINTER, I64, POINTER, I64, POINTER, I64, POINTER
    )
    lanes, row_bytes, step_bytes = e.isa.lanes, 4 * e.isa.panel_width, TILE_ROWS * e.vector_bytes
    vectors, tile_bytes = range(0, row_bytes, e.vector_bytes), TILE_ROWS * row_bytes
    terms = _resolve(e, table, block_bytes * PARTS, block_bytes)
    for tile in e.loop(tiles):
        for block, _ in _blocks(e, terms, out + tile * tile_bytes):
            for offset in range(0, tile_bytes, _CACHE_LINE):
                e.prefetch(block + offset)
        sums = [[Variable(e.constant(0.0)) for _ in vectors] for _ in range(TILE_ROWS)]
        for step in e.loop(depth / lanes):
            rows = e.opaque(staged + tile * depth * (4 * TILE_ROWS) + step * step_bytes)
            weights = e.opaque(panel + step * (lanes * row_bytes))
            for offset in range(0, step_bytes, _CACHE_LINE):
                e.prefetch(rows + (_AHEAD + offset))
            for lane in range(lanes):
                columns = [e.load(weights + (lane * row_bytes + offset)) for offset in vectors]
                for row, totals in enumerate(sums):
                    factor = e.spread(e.load(rows + (row * e.vector_bytes + 4 * lane), F32))
                    for total, column in zip(totals, columns, strict=True):
                        total.value = e.fma(column, factor, total.value)
                e.fence()  # or loads are hoisted, and the sums lose their registers
        for block, sign in _blocks(e, terms, out + tile * tile_bytes):
            for index, total in enumerate(itertools.chain(*sums)):
                place = block + index * e.vector_bytes
                e.store(place, e.fma(total.value, sign, e.load(place)))
