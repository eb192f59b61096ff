"""The vector routine of bidirectional attention: one panel of queries takes in one block of keys.

Each vector lane is a query, so the softmax needs no sum across lanes, and a block's weights come out as the panel that
the second product reads. Keys and values are plain rows, whose channels are broadcast.

A panel is rows of `isa.panel_width` floats: `head_dim` of queries, `head_dim` of weighted values, one of the largest
scores so far and one of the sums of weights. Scores are in units of log 2.
"""

import functools
from collections.abc import Iterable

from farspan.kernels.cpu.runtime.emitter import F32, I64, POINTER, Emitter, Value, Variable
from farspan.kernels.specs import cdiv

TILE_ROWS = 6


def attend(e: Emitter, head_dim: int) -> None:
    """Whole tiles of `keys` are read, so the rows past `count` must be real keys too. `scores` is scratch."""
    panel, keys, values, count, scores = e.parameters(POINTER, POINTER, POINTER, I64, POINTER)
    row_bytes, head_bytes = 4 * e.isa.panel_width, 4 * head_dim
    lanes = range(0, row_bytes, e.vector_bytes)
    totals, peaks, masses = (panel + row * row_bytes for row in (head_dim, 2 * head_dim, 2 * head_dim + 1))
    fades = e.stack(row_bytes)  # first the peaks before this block

    def accumulate(sums: list[list[Variable]], factors: Iterable[Value], panel_row: Value) -> None:
        columns = [e.load(panel_row + lane) for lane in lanes]
        for row, place in zip(sums, factors, strict=True):
            factor = e.spread(e.load(place, F32))
            for total, column in zip(row, columns, strict=True):
                total.value = e.fma(column, factor, total.value)

    def store(target: Value, sums: list[list[Variable]]) -> None:
        for index, row in enumerate(sums):
            for lane, total in zip(lanes, row, strict=True):
                e.store(target + (index * row_bytes + lane), total.value)

    for lane in lanes:
        e.store(fades + lane, e.load(peaks + lane))
    for tile in e.loop((count + (TILE_ROWS - 1)) / TILE_ROWS):
        sums = [[Variable(e.constant(0.0)) for _ in lanes] for _ in range(TILE_ROWS)]
        tile_keys = e.opaque(keys + tile * (TILE_ROWS * head_bytes))
        for channel in e.loop(e.constant(head_dim, I64)):
            factors = (tile_keys + channel * 4 + row * head_bytes for row in range(TILE_ROWS))
            accumulate(sums, factors, panel + channel * row_bytes)
        store(scores + tile * (TILE_ROWS * row_bytes), sums)
        for lane, column in zip(lanes, zip(*sums, strict=True), strict=True):
            largest = functools.reduce(Value.at_least, (total.value for total in column))
            e.store(peaks + lane, largest.at_least(e.load(peaks + lane)) + 0.0)  # the sum averts a slow masked store

    for lane in lanes:
        peak, mass = e.load(peaks + lane), Variable(e.constant(0.0))
        for key in e.loop(count):
            place = scores + key * row_bytes + lane
            weight = e.exp2(e.load(place) - peak)
            e.store(place, weight)
            mass.value += weight
        fade = e.exp2(e.load(fades + lane) - peak)
        e.store(fades + lane, fade)
        e.store(masses + lane, e.fma(e.load(masses + lane), fade, mass.value))

    def weigh_values(first: Value, height: int) -> None:
        target, channels = totals + first * row_bytes, e.opaque(values + first * 4)
        sums = [
            [Variable(e.load(target + (row * row_bytes + lane)) * e.load(fades + lane)) for lane in lanes]
            for row in range(height)
        ]
        for key in e.loop(count):
            accumulate(sums, (channels + key * head_bytes + 4 * row for row in range(height)), scores + key * row_bytes)
        store(target, sums)

    # Channels are shared out evenly, since a short tile has too few sums to hide their latency.
    tiles = cdiv(head_dim, TILE_ROWS)
    height, taller = divmod(head_dim, tiles)
    for first, number, rows in ((0, taller, height + 1), (taller * (height + 1), tiles - taller, height)):
        if number:
            for tile in e.loop(e.constant(number, I64)):
                weigh_values(tile * rows + first, rows)
