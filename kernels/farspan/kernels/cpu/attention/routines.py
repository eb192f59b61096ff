"""The table through which drivers reach attention's vector routines."""

import functools
from typing import NamedTuple

from farspan.kernels.cpu.attention.cache import value_width
from farspan.kernels.cpu.attention.int16 import fix_values, weigh_fixed
from farspan.kernels.cpu.attention.softmax import maximum, merge, weigh
from farspan.kernels.cpu.gemm.fixed_point import fix_columns
from farspan.kernels.cpu.gemm.matmul import fixed_matmul_address, matmul_address
from farspan.kernels.cpu.gemm.tiles.fma import TileFormat
from farspan.kernels.cpu.runtime.emitter import Routines, load_routines
from farspan.kernels.cpu.runtime.isa import InstructionSet
from farspan.kernels.cpu.runtime.memory import permanent_words


class PageRoutines(NamedTuple):
    key_matmul: int
    value_matmul: int
    weigh: int
    merge: int
    maximum: int
    fix_keys: int  # or 0, if pages are read as they lie
    fix_values: int


@functools.cache
def page_routines_address(form: TileFormat, head_dim: int) -> int:
    """Where the `PageRoutines` record lies for keys in `form`."""
    routines: Routines = {
        "weigh": functools.partial(weigh, bfloat16=form.bfloat16_rows),
        "merge": merge,
        "maximum": maximum,
    }
    code = load_routines(__name__, form.bfloat16_rows, form.isa, routines)
    value_form = TileFormat(form.isa, form.value_bytes, value_width(form.width, head_dim))
    return permanent_words([matmul_address(form), matmul_address(value_form), *code, 0, 0])


@functools.cache
def fixed_page_routines_address(isa: InstructionSet) -> int:
    """Likewise for BF16 pages that are multiplied in fixed point."""
    routines = {emit.__name__: emit for emit in (weigh_fixed, merge, maximum, fix_columns, fix_values)}
    matmul = fixed_matmul_address(isa)
    return permanent_words([matmul, matmul, *load_routines(__name__, "fixed", isa, routines)])
