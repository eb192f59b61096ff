"""The AMX tile for quantized weights, which multiplies decoded panels in BF16 or int8.

Its groups and blocks are those of the register tile, so in int8 the two give the same bits. Where scales are folded
into the panels, a whole block is one sum.
"""

from farspan.kernels.cpu.gemm.description import RESUME, TILE_PARAMETERS, panel_groups
from farspan.kernels.cpu.gemm.quantized.coding import OPERAND_BYTES, STEP_BYTES, WIDTH, Coding
from farspan.kernels.cpu.gemm.quantized.operands import (
    BYTE_HEADER_BYTES,
    add_byte_sums,
    decoded_group_bytes,
    decoded_header_bytes,
    folds_scales,
)
from farspan.kernels.cpu.gemm.quantized.vector_tile import SharedPrefetch, add_to_output
from farspan.kernels.cpu.runtime.amx import ROW_BYTES, TILE_BYTES, TILE_ROWS, tile_unit
from farspan.kernels.cpu.runtime.emitter import F32, I32, Emitter, Value
from farspan.kernels.specs import cdiv

# Registers 0 to 3 hold sums, the next two rows, and the last two panels.
_SUMS, _A, _B = 4, 4, 6


def tile(e: Emitter, coding: Coding, halves: int) -> None:
    """The micro-kernel for rows that fill `halves` registers, and a `k` of at most one block."""
    a, a_stride, rows, b, panel_stride, panels, k, out, out_stride, mode, column_scales, ahead, prefetch_stride = (
        e.parameters(*TILE_PARAMETERS)
    )
    unit, at_once, value_bytes = tile_unit(e), _SUMS // halves, OPERAND_BYTES[coding.operand]
    is_bytes, is_folded = coding.operand == "int8", folds_scales(coding)
    step_bytes = ROW_BYTES if is_folded else min(ROW_BYTES, coding.group * value_bytes)  # of a row
    step_k, a_header_bytes = step_bytes // value_bytes, BYTE_HEADER_BYTES * is_bytes
    group_k = k if is_folded else k.like(coding.group)
    stored_step_bytes = cdiv(coding.group_bytes * step_k, coding.group)

    heights, line = [rows] if halves == 1 else [rows.like(TILE_ROWS), rows - TILE_ROWS], rows.like(ROW_BYTES)
    unit.configure(
        [*(it for it in heights for _ in range(at_once)), heights[0], heights[-1], *[rows.like(step_bytes // 4)] * 2],
        [step_bytes if _A <= register < _B else ROW_BYTES for register in range(_B + 2)],
    )
    stream = SharedPrefetch(e, b + ahead, prefetch_stride)
    sums, totals = e.stack(_SUMS * TILE_BYTES), e.stack(_SUMS * TILE_BYTES)

    def place(row: Value, panel: int) -> Value:
        return row * ROW_BYTES + panel * halves * TILE_BYTES

    def multiply(first_panel: Value, count: int) -> None:
        registers = {half * at_once + it: (it * halves + half) for half in range(halves) for it in range(count)}
        for row in e.loop(rows):
            for panel in range(count):
                e.store(totals + place(row, panel), e.constant(0.0))
        for group in e.loop(k / group_k):
            a_group = a + group * (coding.group * value_bytes + a_header_bytes)
            offset = group * decoded_group_bytes(coding)
            groups = [b + (first_panel + panel) * panel_stride + offset for panel in range(count)]
            for register in registers:
                unit.zero(register)
            for step in e.loop(group_k / step_k):
                stream.advance(count * stored_step_bytes)
                for panel, start in enumerate(groups):
                    unit.load(_B + panel % 2, start + decoded_header_bytes(coding) + step * (WIDTH * step_bytes), line)
                    for half in range(halves):
                        if panel == 0:
                            a_step = a_group + a_header_bytes + step * step_bytes
                            unit.load(_A + half, a_step + a_stride * (half * TILE_ROWS), a_stride)
                        unit.dot("int8" if is_bytes else "bf16", half * at_once + panel, _A + half, _B + panel % 2)
            for register, index in registers.items():
                unit.store(register, (totals if is_folded else sums) + index * TILE_BYTES, line)
            if not is_folded:
                add_scaled(a_group, [e.load(start) for start in groups])
        for row in e.loop(rows):
            for panel in range(count):
                offset, total = (first_panel + panel) * STEP_BYTES, e.load(totals + place(row, panel))
                target = out + out_stride * row + offset
                add_to_output(e, target, total, column_scales + offset, mode.compare("==", RESUME))

    def add_scaled(a_group: Value, scales: list[Value]) -> None:
        for row in e.loop(rows):
            header = a_group + row * a_stride
            for panel, scale in enumerate(scales):
                partial, total = e.load(sums + place(row, panel)), e.load(totals + place(row, panel))
                if is_bytes:
                    started = partial.bits_as(e.words) + e.broadcast(e.load(header, I32))
                    total = add_byte_sums(e, total, started, scale, e.broadcast(e.load(header + 4, F32)))
                else:
                    total = e.fma(partial, scale, total)
                e.store(totals + place(row, panel), total)

    for first_panel, count in panel_groups(e, panels, at_once):
        multiply(first_panel, count)
