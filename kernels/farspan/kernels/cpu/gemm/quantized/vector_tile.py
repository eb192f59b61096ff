"""The register tile for quantized weights, which multiplies in float32, int16 or int8.

A group's unscaled codes make one sum, which is exact if it is an integer. It is scaled and added to the groups before
it in its block. A block's total is then scaled by the column's own scale, and added to the output. A tile that reads
decoded panels does the same arithmetic as one that decodes them in registers.
"""

from farspan.kernels.cpu.gemm.description import (
    CACHE_LINE,
    CHUNK_K,
    FLOAT32,
    RESUME,
    TILE_PARAMETERS,
    Layout,
    layout_bytes,
    panel_groups,
)
from farspan.kernels.cpu.gemm.fixed_point import FIXED_BLOCK, FIXED_ROWS, ROW_HEADER_BYTES
from farspan.kernels.cpu.gemm.quantized.coding import STEP_BYTES, WIDTH, Coding, read_operand, read_scales, read_zeros
from farspan.kernels.cpu.gemm.quantized.operands import (
    BYTE_HEADER_BYTES,
    add_byte_sums,
    byte_rows,
    decoded_group_bytes,
    decoded_panel_bytes,
)
from farspan.kernels.cpu.runtime.emitter import F32, I32, Emitter, Value, Variable
from farspan.kernels.cpu.runtime.integer_products import (
    add_byte_products,
    add_pair_products,
    emulate_byte_products,
    joined_halves,
)
from farspan.kernels.cpu.runtime.isa import InstructionSet
from farspan.kernels.specs import cdiv

_AHEAD = 1024  # bytes
_SPARE_REGISTERS = 4  # for operands and scales, and as many again to decode them


def row_layout(coding: Coding) -> Layout:
    return byte_rows(coding) if coding.operand == "int8" else FIXED_ROWS if coding.operand == "int16" else FLOAT32


def _takes_four_vectors(isa: InstructionSet, coding: Coding) -> bool:
    """Whether tall tiles do. Two vectors of columns leave registers for the totals, which short groups add to often."""
    return isa.registers == 32 and (isa.lanes < WIDTH or coding.group // coding.operand_k >= 16)


def tile_rows(isa: InstructionSet, coding: Coding, decoded: bool) -> int:
    """The height of the tallest tile, whose sums all stay in registers."""
    if isa.registers == 32:
        return 7 if decoded and not _takes_four_vectors(isa, coding) else 6
    return (12 if decoded else 8) * isa.lanes // WIDTH


class _InMemory:
    """A `Variable` for which there is no register to spare."""

    def __init__(self, e: Emitter, place: Value) -> None:
        self._e, self._place = e, place
        self.value = e.constant(0.0)

    @property
    def value(self) -> Value:
        return self._e.load(self._place)

    @value.setter
    def value(self, new: Value) -> None:
        self._e.store(self._place, new)


class SharedPrefetch:
    """A tile's part in prefetching the next stored panels, while it reads decoded ones."""

    _TILES = 8  # so many that share the work fetch every line

    def __init__(self, e: Emitter, start: Value, prefetch_stride: Value) -> None:
        self._e, self._cursor, self._stride = e, Variable(start), prefetch_stride

    def advance(self, stored_bytes: int) -> None:
        """Call this for each part of the panels, with its size when stored."""
        for offset in range(0, cdiv(stored_bytes, self._TILES), CACHE_LINE):
            self._e.prefetch(self._cursor.value + offset, level=2)
        self._cursor.value += self._stride * stored_bytes / CACHE_LINE


def tile(e: Emitter, coding: Coding, rows: int, decoded: bool) -> None:
    """The micro-kernel for `rows` rows. It does not support `BLEND`."""
    a, a_stride, _, b, panel_stride, panels, k, out, out_stride, mode, column_scales, shared, prefetch_stride = (
        e.parameters(*TILE_PARAMETERS)
    )
    is_fixed, is_bytes = coding.operand == "int16", coding.operand == "int8"
    is_narrow = is_bytes and e.isa.lanes == 8  # AVX2 sums bytes in 16 bits
    block_k, a_layout = FIXED_BLOCK if is_fixed else CHUNK_K, row_layout(coding)
    a_group_bytes = coding.group * a_layout.value_bytes + BYTE_HEADER_BYTES * is_bytes
    group_bytes = decoded_group_bytes(coding) if decoded else coding.group_bytes
    header_bytes = STEP_BYTES if decoded else coding.header_bytes
    operands = min(coding.group // coding.operand_k, 8 if coding.operand == "float32" else 16)  # in a turn of the loop
    turns = coding.group // coding.operand_k // operands
    turn_bytes, stored_turn_bytes = (group_bytes - header_bytes) // turns, cdiv(coding.group_bytes, turns)
    stream = SharedPrefetch(e, b + shared, prefetch_stride)
    stored_bytes = k / coding.group * coding.group_bytes

    vectors = 4 if rows <= e.isa.registers // 10 or (decoded and _takes_four_vectors(e.isa, coding)) else 2
    at_once = max(1, vectors * e.isa.lanes // WIDTH)
    memory = e.stack(rows * at_once * STEP_BYTES)

    def multiply(first_panel: Value, count: int, block: Value) -> None:
        columns = [(panel, column) for panel in range(count) for column in range(0, WIDTH, e.isa.lanes)]
        a_block = a + block * layout_bytes(a_layout, block_k) + ROW_HEADER_BYTES * is_fixed
        a_rows = [e.opaque(a_block + a_stride * row) for row in range(rows)]
        first_group = block * (block_k // coding.group)
        corner = b + first_panel * panel_stride + first_group * group_bytes
        if decoded:
            starts = [corner + panel * decoded_panel_bytes(coding) for panel in range(count)]
        else:
            starts = [e.opaque(corner + panel_stride * panel) for panel in range(count)]
        in_registers = e.isa.registers - rows * len(columns) - (_SPARE_REGISTERS if decoded else 2 * _SPARE_REGISTERS)
        totals = [
            [
                Variable(e.constant(0.0)) if index < in_registers else _InMemory(e, memory + index * e.vector_bytes)
                for index in range(row * len(columns), (row + 1) * len(columns))
            ]
            for row in range(rows)
        ]

        def prefetch(offset: Value) -> None:
            """Past a panel's end, its own stream continues in the panel that the next pass reads in its place."""
            position = first_group * group_bytes + offset
            ahead = position + _AHEAD
            ahead = ahead.masked_fill(ahead.compare(">=", stored_bytes), ahead - stored_bytes + panel_stride * count)
            cursor = (shared + position * prefetch_stride / CACHE_LINE).masked_fill(shared.compare("==", 0), ahead)
            cursor -= first_group * group_bytes
            for _ in range(cdiv(stored_turn_bytes, CACHE_LINE)):
                cursor = e.opaque(cursor)
                for start in starts:
                    e.prefetch(start + cursor)
                cursor += prefetch_stride

        for group in e.loop((k - block * block_k).at_most(block_k) / coding.group):
            groups, a_groups = (
                [it + group * n for it in p] for p, n in ((starts, group_bytes), (a_rows, a_group_bytes))
            )
            firsts = [e.constant(0.0) if coding.operand == "float32" else e.constant(0, e.words)] * rows
            if is_bytes and not is_narrow:
                firsts = [e.broadcast(e.load(a_group, I32)) for a_group in a_groups]
            sums = [[Variable(first) for _ in columns] for first in firsts]
            zeros = [] if decoded else [read_zeros(e, coding, groups[panel], column) for panel, column in columns]

            for turn in e.loop(k.like(turns)):
                if decoded:
                    stream.advance(count * stored_turn_bytes)
                else:
                    prefetch(group * group_bytes + turn * stored_turn_bytes)
                steps = [start + header_bytes + turn * turn_bytes for start in groups]
                for index in range(operands):
                    weights = [
                        e.load(steps[panel] + (index * STEP_BYTES + 4 * column), firsts[0].raw.type)
                        if decoded
                        else read_operand(e, coding, steps[panel], column, index, zeros[position])
                        for position, (panel, column) in enumerate(columns)
                    ]
                    offset = turn * (4 * operands) + (4 * index + BYTE_HEADER_BYTES * is_bytes)
                    for a_group, row_sums in zip(a_groups, sums, strict=True):
                        _add_products(e, coding, row_sums, weights, a_group + offset, is_narrow)

            e.fence()
            scales = [
                e.load(groups[panel] + 4 * column) if decoded else read_scales(e, coding, groups[panel], column)
                for panel, column in columns
            ]
            for a_group, row_sums, row_totals in zip(a_groups, sums, totals, strict=True):
                for partial, total, scale in zip(row_sums, row_totals, scales, strict=True):
                    value = partial.value
                    if is_narrow:
                        value = joined_halves(e, value) + e.broadcast(e.load(a_group, I32))
                    if is_bytes:
                        total.value = add_byte_sums(e, total.value, value, scale, e.broadcast(e.load(a_group + 4, F32)))
                    else:
                        total.value = e.fma(value.converted(e.floats) if is_fixed else value, scale, total.value)

        resumes = mode.compare("==", RESUME) | block.compare(">", 0)
        for row, (a_row, row_totals) in enumerate(zip(a_rows, totals, strict=True)):
            for index, total in enumerate(row_totals):
                offset, value = first_panel * STEP_BYTES + index * e.vector_bytes, total.value
                if is_fixed:
                    value *= e.broadcast(e.load(a_row + -ROW_HEADER_BYTES, F32))
                add_to_output(e, out + out_stride * row + offset, value, column_scales + offset, resumes)

    for first_panel, count in panel_groups(e, panels, at_once):
        for block in e.loop((k + (block_k - 1)) / block_k):
            multiply(first_panel, count, block)


def add_to_output(e: Emitter, place: Value, total: Value, column_scales: Value, resumes: Value) -> None:
    earlier = e.constant(0.0).masked_fill(resumes, e.load(place))
    e.store(place, e.fma(total, e.load(column_scales), earlier))


def _add_products(
    e: Emitter, coding: Coding, sums: list[Variable], weights: list[Value], a_word: Value, is_narrow: bool
) -> None:
    inputs = e.broadcast(e.load(a_word, F32 if coding.operand == "float32" else I32))
    if coding.operand == "int16":
        add_pair_products(e, sums, weights, inputs)
        return
    for total, operand in zip(sums, weights, strict=True):
        if coding.operand == "float32":
            total.value = e.fma(operand, inputs, total.value)
        elif e.isa.emulated:
            total.value = emulate_byte_products(total.value, operand, inputs)
        else:
            value = add_byte_products(e, total.value, operand, inputs, is_narrow)
            total.value = e.pinned(value) if is_narrow else value
