"""Intel AMX's tile instructions for routines, and an emulation of them in vector code that runs on any processor.

A tile register holds up to 16 rows of 64 bytes. `dot` adds `A @ B` to `C`, where a row of `B` holds, for each of 16
columns, a 32-bit word of values along K: two BF16 values or four bytes, which are signed in `A` alone.
"""

from collections.abc import Sequence
from typing import Literal

from llvmlite import ir

from farspan.kernels.cpu.runtime.emitter import I8, I32, I64, Emitter, Value, Variable
from farspan.kernels.cpu.runtime.integer_products import emulate_byte_products

TILE_COUNT, TILE_ROWS, ROW_BYTES = 8, 16, 64
TILE_BYTES = TILE_ROWS * ROW_BYTES

Element = Literal["bf16", "int8"]

_CONFIG_BYTES, _WIDTHS_AT, _HEIGHTS_AT = 64, 16, 48
_FULL_WIDTHS = (ROW_BYTES,) * TILE_COUNT


def tile_unit(e: Emitter) -> "_Hardware | _Emulated":
    return _Emulated(e) if e.isa.emulated else _Hardware(e)


class _Hardware:
    """The AMX instructions. Tiles are named by number, and a stride is the bytes between rows in memory."""

    def __init__(self, e: Emitter) -> None:
        self._e = e

    def configure(self, heights: Sequence[Value], widths: Sequence[int] = _FULL_WIDTHS) -> None:
        """Set each tile's row count and row bytes. Every routine calls this first, and it may clear the tiles.

        The configuration belongs to the thread, and oneDNN changes it too. Loading one takes ten times as long as
        reading it, so it is loaded only if it differs.
        """
        e, kind = self._e, ir.VectorType(I8, _CONFIG_BYTES)
        layout = [0] * _CONFIG_BYTES
        layout[0] = 1  # the palette
        layout[_WIDTHS_AT : _WIDTHS_AT + 2 * TILE_COUNT : 2] = widths
        wanted = kind(layout)
        for tile, height in enumerate(heights):
            wanted = e.builder.insert_element(wanted, e.builder.trunc(height.raw, I8), I32(_HEIGHTS_AT + tile))
        config = e.stack(_CONFIG_BYTES)
        self._run("sttilecfg", config)
        differences = e.load(config, kind).compare("!=", Value(e.builder, wanted)).bits_as(I64)
        with e.when(differences.compare("!=", 0)):
            e.store(config, Value(e.builder, wanted))
            self._run("ldtilecfg", config)

    def zero(self, tile: int) -> None:
        self._run("tilezero", tile)

    def load(self, tile: int, start: Value, stride: Value) -> None:
        self._run("tileloadd64", tile, start, stride)

    def store(self, tile: int, start: Value, stride: Value) -> None:
        self._run("tilestored64", tile, start, stride)

    def dot(self, element: Element, c: int, a: int, b: int) -> None:
        """`c += a @ b`, where `c` and `a` have the same row count and `b` has a row for each word in a row of `a`."""
        self._run("tdpbf16ps" if element == "bf16" else "tdpbsud", c, a, b)

    def _run(self, instruction: str, *operands: Value | int) -> None:
        values = [self._e.constant(it, I8) if isinstance(it, int) else it for it in operands]
        self._e.call(f"llvm.x86.{instruction}", ir.VoidType(), *values)


class _Emulated:
    """`_Hardware` in vector code, with tiles on the stack. BF16 sums have the hardware's order, and so its bits."""

    def __init__(self, e: Emitter) -> None:
        self._e = e
        self._memory = e.stack(TILE_COUNT * TILE_BYTES)
        self._heights: Sequence[Value] = ()
        self._widths: Sequence[int] = ()

    def configure(self, heights: Sequence[Value], widths: Sequence[int] = _FULL_WIDTHS) -> None:
        self._heights, self._widths = heights, widths

    def zero(self, tile: int) -> None:
        for row in self._e.loop(self._heights[tile]):
            self._e.store(self._row(tile, row), self._e.constant(0.0))

    def load(self, tile: int, start: Value, stride: Value) -> None:
        for row in self._e.loop(self._heights[tile]):
            self._e.store(
                self._row(tile, row), self._e.load(start + row * stride, ir.VectorType(I8, self._widths[tile]))
            )

    def store(self, tile: int, start: Value, stride: Value) -> None:
        for row in self._e.loop(self._heights[tile]):
            self._e.store(start + row * stride, self._e.load(self._row(tile, row)))

    def dot(self, element: Element, c: int, a: int, b: int) -> None:
        e = self._e
        for row in e.loop(self._heights[c]):
            place = self._row(c, row)
            chains = [Variable(e.constant(0, e.words if element == "int8" else e.floats)) for _ in range(2)]
            for step in e.loop(self._heights[b]):
                left = e.broadcast(e.load(self._row(a, row) + step * 4, I32))
                right = e.load(self._row(b, step), e.words)
                if element == "int8":
                    chains[0].value = emulate_byte_products(chains[0].value, right, left)
                    continue
                for chain, half in zip(chains, (e.low_halves, e.high_halves), strict=True):  # even k, then odd
                    chain.value = self._flushed(
                        e.fma(self._flushed(half(left)), self._flushed(half(right)), chain.value)
                    )
            if element == "int8":
                e.store(place, e.load(place, e.words) + chains[0].value)
            else:
                product = self._flushed(chains[0].value + chains[1].value)
                e.store(place, self._flushed(self._flushed(e.load(place)) + product))

    def _row(self, tile: int, row: Value) -> Value:
        return self._memory + (row * ROW_BYTES + tile * TILE_BYTES)

    def _flushed(self, x: Value) -> Value:
        """`x` with subnormal values flushed to zero, as the hardware treats inputs and results."""
        return x.masked_fill((x.bits_as(self._e.words) & 0x7F800000).compare("==", 0), 0.0)
