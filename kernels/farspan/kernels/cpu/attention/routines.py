"""The GEMMs that attention runs on KV pages, and the table of routine addresses that its drivers use."""

import functools
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from farspan.kernels.cpu.attention.int16 import quantize_values_int16, softmax_update_int16
from farspan.kernels.cpu.attention.softmax import SCORE_ROWS, SCORE_STRIDE, maximum, merge, softmax_update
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

INT16_FROM_GROUP = 12  # with fewer query heads per KV head, converting a page in decode costs more than it saves


@dataclass(frozen=True, slots=True)
class PageFormat:
    """How the pages of one size of keys and values are stored and multiplied."""

    keys: Gemm
    values: Gemm
    softmax_update: Routine
    head_dim: int
    value_dim: int


@functools.cache
def page_format(
    isa: InstructionSet, dtype: torch.dtype, head_dim: int, value_dim: int, allow_int16: bool = False
) -> PageFormat:
    """The format of `dtype` pages. With `allow_int16`, BF16 ones are multiplied in fixed point if `isa` does that."""
    if allow_int16 and isa.bf16_product == "int16" and dtype is torch.bfloat16:
        keys = replace(int16_gemm(isa), dtype=dtype, stored=BFLOAT16_PAIRS, pack_b=quantize_panels)
        return PageFormat(keys, replace(keys, pack_b=quantize_values_int16), softmax_update_int16, head_dim, value_dim)
    keys, values = exact_gemm(isa, dtype), exact_gemm(isa, dtype, value_dim)
    return PageFormat(
        keys, values, partial(softmax_update, bfloat16=values.rows == BFLOAT16_PAIRS), head_dim, value_dim
    )


class PageRoutines(NamedTuple):
    """A compiled `PageFormat`. The last five fields are offsets in a thread's buffer, which starts with scores."""

    key_matmul: int
    value_matmul: int
    softmax_update: int
    merge: int
    maximum: int
    head_bytes: int  # of one head's keys in a page
    value_head_bytes: int
    key_panel_bytes: int
    value_panel_bytes: int
    factors: int  # two floats for each row of scores
    packed_keys: int
    packed_values: int
    value_scales: int
    buffer_bytes: int


@functools.cache
def page_routines_address(form: PageFormat) -> int:
    """The address of the `PageRoutines` record. The first call compiles or loads the routines."""
    keys, values, head_dim, value_dim = form.keys, form.values, form.head_dim, form.value_dim
    routines = [routine_address(keys.isa, routine) for routine in (form.softmax_update, merge, maximum)]
    key_bytes, value_bytes = layout_bytes(keys.stored, head_dim), layout_bytes(values.stored, PAGE_SIZE)
    sizes = [PAGE_SIZE * key_bytes, value_dim * value_bytes, keys.width * key_bytes, values.width * value_bytes]
    packed = [PAGE_SIZE * layout_bytes(keys.panels, head_dim), value_dim * layout_bytes(values.panels, PAGE_SIZE)]
    offsets = [SCORE_ROWS * SCORE_STRIDE]
    for size in (8 * SCORE_ROWS, *(packed if keys.pack_b else (0, 0)), 4 * PAGE_SIZE):
        offsets.append(offsets[-1] + cdiv(size, CACHE_LINE) * CACHE_LINE)
    return permanent_words([matmul_address(keys), matmul_address(values), *routines, *sizes, *offsets])


@native
def read_routines(address: int) -> PageRoutines:
    routines: PageRoutines = read_record(PageRoutines, address)
    return routines
