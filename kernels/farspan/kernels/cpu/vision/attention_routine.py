"""The vector routine of bidirectional attention: one panel of queries attends to one block of keys.

Each vector lane is a query, so the softmax needs no sum across lanes, and a block's weights come out as the panel that
the second product reads. Keys and values are plain rows, whose channels are broadcast.

A panel is rows of `isa.panel_width` floats: `head_dim` of queries, `head_dim` of weighted values, one of the largest
scores so far and one of the sums of weights. Scores are scaled for base-2 exponentials.
"""

import functools
from collections.abc import Iterable

from farspan.kernels.cpu.runtime.emitter import F32, I64, POINTER, Emitter, Value, Variable
from farspan.kernels.specs import cdiv

TILE_ROWS = 6


def attend(e: Emitter, head_dim: int) -> None:
    """Accumulate `count` keys. Whole tiles are read, so rows past `count` must be real keys. `scores` is scratch."""
    panel, keys, values, count, scores = e.parameters(POINTER, POINTER, POINTER, I64, POINTER)
    row_bytes, head_bytes = 4 * e.isa.panel_width, 4 * head_dim
    lanes = range(0, row_bytes, e.vector_bytes)
    totals, maxima, row_sums = (panel + row * row_bytes for row in (head_dim, 2 * head_dim, 2 * head_dim + 1))
    rescales = e.stack(row_bytes)  # at first, the row maxima before this block

    def accumulate(sums: list[list[Variable]], factors: Iterable[Value], panel_row: Value) -> None:
        columns = [e.load(panel_row + lane) for lane in lanes]
        for row, place in zip(sums, factors, strict=True):
            factor = e.broadcast(e.load(place, F32))
            for total, column in zip(row, columns, strict=True):
                total.value = e.fma(column, factor, total.value)

    def store(target: Value, sums: list[list[Variable]]) -> None:
        for index, row in enumerate(sums):
            for lane, total in zip(lanes, row, strict=True):
                e.store(target + (index * row_bytes + lane), total.value)

    for lane in lanes:
        e.store(rescales + lane, e.load(maxima + lane))
    for tile in e.loop((count + (TILE_ROWS - 1)) / TILE_ROWS):
        sums = [[Variable(e.constant(0.0)) for _ in lanes] for _ in range(TILE_ROWS)]
        tile_keys = e.opaque(keys + tile * (TILE_ROWS * head_bytes))
        for channel in e.loop(e.constant(head_dim, I64)):
            factors = (tile_keys + channel * 4 + row * head_bytes for row in range(TILE_ROWS))
            accumulate(sums, factors, panel + channel * row_bytes)
        store(scores + tile * (TILE_ROWS * row_bytes), sums)
        for lane, column in zip(lanes, zip(*sums, strict=True), strict=True):
            largest = functools.reduce(Value.at_least, (total.value for total in column))
            e.store(maxima + lane, largest.at_least(e.load(maxima + lane)) + 0.0)  # the sum avoids a slow masked store

    for lane in lanes:
        row_max, row_sum = e.load(maxima + lane), Variable(e.constant(0.0))
        for key in e.loop(count):
            place = scores + key * row_bytes + lane
            weight = e.exp2(e.load(place) - row_max)
            e.store(place, weight)
            row_sum.value += weight
        rescale = e.exp2(e.load(rescales + lane) - row_max)
        e.store(rescales + lane, rescale)
        e.store(row_sums + lane, e.fma(e.load(row_sums + lane), rescale, row_sum.value))

    def accumulate_values(first: Value, height: int) -> None:
        target, channels = totals + first * row_bytes, e.opaque(values + first * 4)
        sums = [
            [Variable(e.load(target + (row * row_bytes + lane)) * e.load(rescales + lane)) for lane in lanes]
            for row in range(height)
        ]
        for key in e.loop(count):
            accumulate(sums, (channels + key * head_bytes + 4 * row for row in range(height)), scores + key * row_bytes)
        store(target, sums)

    # Channels are divided evenly, since a short tile has too few sums to hide their latency.
    tiles = cdiv(head_dim, TILE_ROWS)
    height, taller = divmod(head_dim, tiles)
    for first, number, rows in ((0, taller, height + 1), (taller * (height + 1), tiles - taller, height)):
        if number:
            for tile in e.loop(e.constant(number, I64)):
                accumulate_values(tile * rows + first, rows)
