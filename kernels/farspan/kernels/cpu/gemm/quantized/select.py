"""Chooses how an instruction set multiplies a `WeightFormat`, and describes that GEMM."""

import functools
import math
from dataclasses import dataclass, replace
from functools import partial

import torch

from farspan.kernels.cpu.gemm.description import BFLOAT16_PAIRS, Gemm
from farspan.kernels.cpu.gemm.fixed_point import quantize_row
from farspan.kernels.cpu.gemm.pack_routines import pack_a_row
from farspan.kernels.cpu.gemm.quantized import amx_tile, vector_tile
from farspan.kernels.cpu.gemm.quantized.coding import MAX_GROUP, WIDTH, Coding
from farspan.kernels.cpu.gemm.quantized.operands import LARGEST_BYTE, decode_panels, decoded_panels, round_row
from farspan.kernels.cpu.runtime import amx
from farspan.kernels.cpu.runtime.isa import InstructionSet
from farspan.kernels.formats.matrix import WeightFormat
from farspan.kernels.specs import cdiv

_MANY_ROWS, _MANY_INT8_ROWS = 13, 32  # int8 operands cost a tile little to decode


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class QuantizedGemm(Gemm):
    coding: Coding


def coding_of(isa: InstructionSet, form: WeightFormat) -> Coding:
    """A group that does not divide `MAX_GROUP` becomes several that do."""
    coding = Coding(form.code, "float32")
    if form.group:
        coding = Coding(form.code, "float32", math.gcd(form.group, MAX_GROUP), form.scale, form.has_zeros)
    if isa.bf16_product == "fma":
        return coding
    has_amx = isa.bf16_product == "amx"
    if form.rounds_activations and not form.has_zeros and (form.is_integer or (form.code == "e2m1" and not has_amx)):
        largest_narrow_sum = 2 * coding.zero * LARGEST_BYTE * coding.group // 2
        if isa.lanes == 16 or largest_narrow_sum < 1 << 15:
            return replace(coding, operand="int8")
    if has_amx:
        return replace(coding, operand="bfloat16")
    return coding if form.code == "e4m3" else replace(coding, operand="int16")


@functools.cache
def quantized_gemm(isa: InstructionSet, coding: Coding) -> QuantizedGemm:
    pack_a = {
        "float32": partial(pack_a_row),
        "bfloat16": partial(pack_a_row, bfloat16=True),
        "int16": partial(quantize_row),
        "int8": partial(round_row, group=coding.group, zero=coding.zero),
    }[coding.operand]
    rows = BFLOAT16_PAIRS if coding.operand == "bfloat16" else vector_tile.row_layout(coding)
    heights = range(1, vector_tile.tile_rows(isa, coding, decoded=False) + 1)
    tiles = tuple(partial(vector_tile.tile, coding=coding, rows=height, decoded=False) for height in heights)
    stored = coding.layout
    few = QuantizedGemm(
        isa, torch.uint8, WIDTH, rows, stored, stored, tiles, pack_a, has_column_scales=True, coding=coding
    )
    many = replace(few, panels=decoded_panels(coding), pack_b=partial(decode_panels, coding=coding))
    if isa.bf16_product == "amx":
        tiles = tuple(partial(amx_tile.tile, coding=coding, halves=it) for it in (1, 2) for _ in range(amx.TILE_ROWS))
        many = replace(many, tiles=tiles, row_granule=amx.TILE_ROWS)
        return many if coding.operand == "bfloat16" else replace(few, for_many_rows=many, many_rows=_MANY_ROWS)
    many_rows = _MANY_INT8_ROWS if coding.operand == "int8" else _MANY_ROWS
    tallest = vector_tile.tile_rows(isa, coding, decoded=True)
    shortest = min(it // cdiv(it, tallest) for it in range(many_rows, 2 * many_rows))  # rows are divided evenly
    tall = (partial(vector_tile.tile, coding=coding, rows=it, decoded=True) for it in range(shortest, tallest + 1))
    return replace(few, for_many_rows=replace(many, tiles=(*[None] * (shortest - 1), *tall)), many_rows=many_rows)
