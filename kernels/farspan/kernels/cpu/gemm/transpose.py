"""Turns rows of 32-bit words into a panel."""

from farspan.kernels.cpu.runtime.emitter import I64, POINTER, Emitter
from farspan.kernels.cpu.runtime.intrinsics import int32s, invoke, native

_TRANSPOSED_STEPS = 16  # a multiple of every vector's lanes


@native
def transpose_panel(routine: int, target: int, source: int, steps: int, width: int, columns: int) -> None:
    """`routine` is the address of `transpose_squares`. The panel's columns past the first `columns` become zeros."""
    whole_steps = steps & -_TRANSPOSED_STEPS if columns == width else 0
    invoke(routine, (target, source, steps * 4, width, whole_steps))
    for column in range(width):
        for step in range(whole_steps, steps):
            int32s(target)[step * width + column] = int32s(source)[column * steps + step] if column < columns else 0


def transpose_squares(e: Emitter) -> None:
    """Transpose the first `steps` words of `width` rows into a panel, a square of vectors at a time."""
    target, source, stride, width, steps = e.parameters(POINTER, POINTER, I64, I64, I64)
    lanes, half = e.isa.lanes, e.isa.lanes // 2
    zips = [[first + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for first in (0, half)]
    for step in (square * lanes for square in e.loop(steps / lanes)):
        for column in (square * lanes for square in e.loop(width / lanes)):
            vectors = [e.load(source + (column + row) * stride + step * 4, e.words) for row in range(lanes)]
            for _ in range(half.bit_length()):
                vectors = [e.shuffle(vectors[row], order, vectors[row + half]) for row in range(half) for order in zips]
            for row, vector in enumerate(vectors):
                e.store(target + ((step + row) * width + column) * 4, vector)
