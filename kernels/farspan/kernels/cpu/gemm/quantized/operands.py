"""Routines that make a tile's operands: rows rounded to int8, and panels decoded once for many rows."""

import functools
import math
from collections.abc import Callable

from llvmlite import ir

from farspan.kernels.cpu.gemm.description import (
    CACHE_LINE,
    CHUNK_K,
    PACK_A_PARAMETERS,
    PACK_B_PARAMETERS,
    Layout,
    panel_groups,
)
from farspan.kernels.cpu.gemm.quantized.coding import (
    OPERAND_BYTES,
    STEP_BYTES,
    WIDTH,
    Coding,
    read_operand,
    read_scales,
    read_zeros,
)
from farspan.kernels.cpu.runtime.emitter import F32, I8, I32, ROUNDER, Emitter, Value

LARGEST_BYTE = 127
BYTE_HEADER_BYTES = 8
_ROUNDER_BITS = 0x4B400000
_INFINITY_BITS = 0x7F800000
_GROUPS_AT_ONCE = 8
_AHEAD = 1024  # bytes


def byte_rows(coding: Coding) -> Layout:
    """Rows in int8. Each group starts with the int32 from which its sums start, and its float32 scale."""
    return Layout(1, coding.group, coding.group, BYTE_HEADER_BYTES)


def round_row(e: Emitter, group: int, zero: int) -> None:
    """Pack a row as `byte_rows`.

    A sum's start takes the weights' `zero` out of it. It also adds the bits of `ROUNDER`, so that the finished sum,
    read as a float, is `ROUNDER` plus the product. That saves `add_byte_sums` a conversion.
    """
    target, source, k, scale = e.parameters(*PACK_A_PARAMETERS)
    memory = e.stack(3 * e.vector_bytes)
    for first, count in panel_groups(e, k / group, _GROUPS_AT_ONCE):
        places = [
            [source + (first + it) * (4 * group) + at for at in range(0, 4 * group, e.vector_bytes)]
            for it in range(count)
        ]
        sizes = [[e.load(place, e.words) & 0x7FFFFFFF for place in own] for own in places]  # NaN's bits are the highest
        peaks = _reduce_each(e, sizes, Value.at_least)
        units = (peaks.bits_as(e.floats) * (1 / LARGEST_BYTE)).at_least(2.0**-126)
        e.store(memory, units.like(1.0) / units)
        units = units.masked_fill(peaks.compare("==", 0), 0.0).masked_fill(
            peaks.compare(">=", _INFINITY_BITS), math.nan
        )
        e.store(memory + e.vector_bytes, units * e.broadcast(scale.converted(F32)))
        e.fence()  # reading a lane from memory is cheaper than moving it between registers

        headers, levels = [target + (first + it) * (BYTE_HEADER_BYTES + group) for it in range(count)], []
        for index, (header, own) in enumerate(zip(headers, places, strict=True)):
            factor = e.broadcast(e.load(memory + 4 * index, F32))
            levels.append([e.fma(e.load(place), factor, ROUNDER).bits_as(e.words) for place in own])
            for position, vector in enumerate(levels[-1]):
                octets = vector.converted(ir.VectorType(I8, e.isa.lanes))
                e.store(header + (BYTE_HEADER_BYTES + position * e.isa.lanes), octets)
        totals = (_reduce_each(e, levels, Value.__add__) << 16).signed_shift(16)  # the rest is `ROUNDER`'s
        e.store(memory + 2 * e.vector_bytes, totals * -zero + _ROUNDER_BITS)
        e.fence()
        for index, header in enumerate(headers):
            e.store(header, e.load(memory + (2 * e.vector_bytes + 4 * index), I32))
            e.store(header + 4, e.load(memory + (e.vector_bytes + 4 * index), I32))


def _reduce_each(e: Emitter, groups: list[list[Value]], combine: Callable[[Value, Value], Value]) -> Value:
    """A vector whose nth lane combines all lanes of the nth group's vectors. The groups number a power of two."""
    vectors, lanes = [functools.reduce(combine, group) for group in groups], e.isa.lanes
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [combine(*(e.shuffle(a, range(odd, 2 * lanes, 2), b) for odd in (0, 1))) for a, b in pairs]
    return vectors[0]


def add_byte_sums(e: Emitter, total: Value, sums: Value, column_scales: Value, row_scale: Value) -> Value:
    """`total` plus a group's product. `sums` began with the start that `round_row` wrote."""
    return e.fma(e.fma(sums.bits_as(e.floats), column_scales, column_scales * -ROUNDER), row_scale, total)


def folds_scales(coding: Coding) -> bool:
    """Whether decoded panels hold each code times its scale, which BF16 then represents exactly."""
    is_short = coding.code in ("e2m1", "e4m3") and coding.scale in ("e8m0", "e4m3")
    return coding.operand == "bfloat16" and (is_short or coding.scale is None)


def decoded_header_bytes(coding: Coding) -> int:
    """A decoded group is the columns' scales in float32, unless they are folded, and then a step for each operand."""
    return 0 if folds_scales(coding) else STEP_BYTES


def decoded_group_bytes(coding: Coding) -> int:
    return decoded_header_bytes(coding) + WIDTH * coding.group * OPERAND_BYTES[coding.operand]


def decoded_panel_bytes(coding: Coding) -> int:
    """A decoded panel always has room for `CHUNK_K` inputs, so that a tile needs one address for all its panels."""
    return CHUNK_K // coding.group * decoded_group_bytes(coding)


def decoded_panels(coding: Coding) -> Layout:
    value_bytes = OPERAND_BYTES[coding.operand]
    return Layout(value_bytes, CHUNK_K, CHUNK_K, decoded_panel_bytes(coding) // WIDTH - CHUNK_K * value_bytes)


def decode_panels(e: Emitter, coding: Coding) -> None:
    """Turn stored panels into `decoded_panels`. They are read side by side, to keep several memory streams going."""
    target, target_stride, source, source_stride, panels, k, _, _ = e.parameters(*PACK_B_PARAMETERS)
    turn_k, group_bytes = min(coding.group, 32), decoded_group_bytes(coding)
    stored_turn_bytes, turn_bytes = WIDTH * turn_k * coding.bits // 8, WIDTH * turn_k * OPERAND_BYTES[coding.operand]
    for group in e.loop(k / coding.group):
        for panel in e.loop(panels):
            stored = source + panel * source_stride + group * coding.group_bytes
            decoded = target + panel * target_stride + group * group_bytes
            for turn in e.loop(k.like(coding.group // turn_k)):
                steps = stored + coding.header_bytes + turn * stored_turn_bytes
                for line in range(0, stored_turn_bytes + coding.header_bytes, CACHE_LINE):
                    e.prefetch(steps + (_AHEAD + line), level=2)
                for column in range(0, WIDTH, e.isa.lanes):
                    scales, zeros = read_scales(e, coding, stored, column), read_zeros(e, coding, stored, column)
                    indices = range(turn_k // coding.operand_k)
                    operands = [read_operand(e, coding, steps, column, index, zeros) for index in indices]
                    if folds_scales(coding):
                        operands = [operand * scales for operand in operands]
                    else:
                        e.store(decoded + 4 * column, scales)
                    if coding.operand == "bfloat16":
                        bits = [operand.bits_as(e.words) for operand in operands]
                        operands = [
                            low >> 16 | high & -0x10000 for low, high in zip(bits[::2], bits[1::2], strict=True)
                        ]
                    place = decoded + turn * turn_bytes + (decoded_header_bytes(coding) + 4 * column)
                    for index, operand in enumerate(operands):
                        e.store(place + index * STEP_BYTES, operand)
