"""Routines that make a tile's operands: rows rounded to int8, and panels decoded once for many rows."""

import functools
import math
import operator

from llvmlite import ir

from farspan.kernels.cpu.gemm.description import CACHE_LINE, PACK_A_PARAMETERS, PACK_B_PARAMETERS, Layout
from farspan.kernels.cpu.gemm.quantized.coding import (
    OPERAND_BYTES,
    STEP_BYTES,
    WIDTH,
    Coding,
    read_operand,
    read_scales,
    read_zeros,
)
from farspan.kernels.cpu.runtime.emitter import F32, I8, ROUNDER, Emitter, Value

LARGEST_BYTE = 127
BYTE_HEADER_BYTES = 8
_ROUNDER_BITS = 0x4B400000
_INFINITY_BITS = 0x7F800000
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
    for index in e.loop(k / group):
        header = target + index * (BYTE_HEADER_BYTES + group)
        vectors = [e.load(source + (index * group + first) * 4) for first in range(0, group, e.isa.lanes)]
        sizes = [vector.bits_as(e.words) & 0x7FFFFFFF for vector in vectors]  # NaN's bits are the highest
        peak = e.first_lane(e.across_lanes(functools.reduce(Value.at_least, sizes), Value.at_least))
        unit = (peak.bits_as(F32) * (1 / LARGEST_BYTE)).at_least(2.0**-126)
        factor = e.broadcast(unit.like(1.0) / unit)
        levels = [e.fma(vector, factor, ROUNDER).bits_as(e.words) for vector in vectors]
        for position, vector in enumerate(levels):
            bytes_ = vector.converted(ir.VectorType(I8, e.isa.lanes))
            e.store(header + (BYTE_HEADER_BYTES + position * e.isa.lanes), bytes_)
        total = e.first_lane(e.across_lanes(functools.reduce(operator.add, levels), operator.add))
        total = (total << 16).signed_shift(16)  # the rest is `ROUNDER`'s
        e.store(header, total * -zero + _ROUNDER_BITS)
        unit = unit.masked_fill(peak.compare("==", 0), 0.0).masked_fill(peak.compare(">=", _INFINITY_BITS), math.nan)
        e.store(header + 4, unit * scale.converted(F32))


def add_byte_sums(e: Emitter, total: Value, sums: Value, column_scales: Value, row_scale: Value) -> Value:
    """`total` plus a group's product. `sums` began with the start that `round_row` wrote."""
    return e.fma(e.fma(sums.bits_as(e.floats), column_scales, column_scales * -ROUNDER), row_scale, total)


def folds_scales(coding: Coding) -> bool:
    """Whether decoded panels hold each code times its scale, which BF16 then represents exactly."""
    is_short = coding.code in ("e2m1", "e4m3") and coding.scale in ("e8m0", "e4m3")
    return coding.operand == "bfloat16" and (is_short or coding.scale is None)


def decoded_panels(coding: Coding) -> Layout:
    """Each group is the columns' scales in float32, unless they are folded, and then a step for each operand."""
    return Layout(OPERAND_BYTES[coding.operand], coding.group, coding.group, 0 if folds_scales(coding) else 4)


def decode_panels(e: Emitter, coding: Coding) -> None:
    """Turn stored panels into `decoded_panels`. They are read side by side, to keep several memory streams going."""
    target, target_stride, source, source_stride, panels, k, _, _ = e.parameters(*PACK_B_PARAMETERS)
    layout, turn_k = decoded_panels(coding), min(coding.group, 32)
    group_bytes = WIDTH * (layout.header_bytes + coding.group * layout.value_bytes)
    stored_turn_bytes, turn_bytes = WIDTH * turn_k * coding.bits // 8, WIDTH * turn_k * layout.value_bytes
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
                    place = decoded + turn * turn_bytes + (WIDTH * layout.header_bytes + 4 * column)
                    for index, operand in enumerate(operands):
                        e.store(place + index * STEP_BYTES, operand)
