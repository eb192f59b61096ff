"""The products that attention uses on a cache's pages, and the table through which drivers reach its routines."""

import functools
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from farspan.kernels.cpu.attention.int16 import quantize_values, weigh_fixed
from farspan.kernels.cpu.attention.softmax import SCORE_ROWS, SCORE_STRIDE, maximum, merge, weigh
from farspan.kernels.cpu.gemm.description import BFLOAT16_PAIRS, CACHE_LINE, Gemm, layout_bytes
from farspan.kernels.cpu.gemm.fixed_point import quantize_panels
from farspan.kernels.cpu.gemm.matmul import matmul_address
from farspan.kernels.cpu.gemm.select import exact_gemm
from farspan.kernels.cpu.gemm.tiles.int16 import int16_gemm
from farspan.kernels.cpu.runtime.emitter import Routine, routine_address
from farspan.kernels.cpu.runtime.intrinsics import cdiv, native, read_record
from farspan.kernels.cpu.runtime.isa import InstructionSet
from farspan.kernels.cpu.runtime.memory import permanent_words
from farspan.kernels.specs import PAGE_SIZE

INT16_FROM_GROUP = 12  # fewer query heads to a KV head do not pay for converting the page in a decode


@dataclass(frozen=True, slots=True)
class PageFormat:
    """How the pages of one head size are stored and multiplied."""

    keys: Gemm
    values: Gemm
    weigh: Routine
    head_dim: int


@functools.cache
def page_format(isa: InstructionSet, dtype: torch.dtype, head_dim: int, may_round: bool = False) -> PageFormat:
    """If it `may_round`, BF16 pages are converted to fixed point on the instruction sets that have it."""
    if may_round and isa.bf16_product == "int16" and dtype is torch.bfloat16:
        keys = replace(int16_gemm(isa), dtype=dtype, stored=BFLOAT16_PAIRS, stage_panels=quantize_panels)
        return PageFormat(keys, replace(keys, stage_panels=quantize_values), weigh_fixed, head_dim)
    keys, values = exact_gemm(isa, dtype), exact_gemm(isa, dtype, head_dim)
    return PageFormat(keys, values, partial(weigh, bfloat16=values.rows == BFLOAT16_PAIRS), head_dim)


class PageRoutines(NamedTuple):
    """A compiled `PageFormat`. A thread's buffer starts with scores, and the last five are offsets in it."""

    key_matmul: int
    value_matmul: int
    weigh: int
    merge: int
    maximum: int
    head_bytes: int  # of one head's keys in a page, or of its values
    key_panel_bytes: int
    value_panel_bytes: int
    factors: int  # two floats for each row of scores
    staged_keys: int
    staged_values: int
    value_scales: int
    buffer_bytes: int


@functools.cache
def page_routines_address(form: PageFormat) -> int:
    """Where the `PageRoutines` record lies. The routines are compiled or loaded here."""
    keys, values, head_dim = form.keys, form.values, form.head_dim
    routines = [routine_address(keys.isa, routine) for routine in (form.weigh, merge, maximum)]
    key_bytes, value_bytes = layout_bytes(keys.stored, head_dim), layout_bytes(values.stored, PAGE_SIZE)
    sizes = [PAGE_SIZE * key_bytes, keys.width * key_bytes, values.width * value_bytes]
    staged = [PAGE_SIZE * layout_bytes(keys.panels, head_dim), head_dim * layout_bytes(values.panels, PAGE_SIZE)]
    offsets = [SCORE_ROWS * SCORE_STRIDE]
    for size in (8 * SCORE_ROWS, *(staged if keys.stage_panels else (0, 0)), 4 * PAGE_SIZE):
        offsets.append(offsets[-1] + cdiv(size, CACHE_LINE) * CACHE_LINE)
    return permanent_words([matmul_address(keys), matmul_address(values), *routines, *sizes, *offsets])


@native
def read_routines(address: int) -> PageRoutines:
    routines: PageRoutines = read_record(PageRoutines, address)
    return routines
