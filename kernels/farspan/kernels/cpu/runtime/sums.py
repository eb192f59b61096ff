"""Sums of float32 values for drivers, in an order that depends on their count and not on the processor.

Values are added into 32 lanes, which are folded into one. What is left goes into 4 lanes, and then one at a time.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_F32, _I32 = ir.FloatType(), ir.IntType(32)
_LANE_COUNTS = (32, 4, 1)
_FOLDED_LANES = 8


def _ordered_sum(squares: bool) -> Callable[[int, int], Any]:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (address, count), total = args, _F32(0.0)
        for lanes in _LANE_COUNTS:
            kind, turns = ir.VectorType(_F32, lanes), builder.udiv(count, count.type(lanes))
            sums = cgutils.alloca_once_value(builder, builder.insert_element(kind([0.0] * lanes), total, _I32(0)))
            vectors = builder.inttoptr(address, kind.as_pointer())
            with cgutils.for_range(builder, turns) as loop:
                values = builder.load(builder.gep(vectors, [loop.index]), align=4)
                builder.store(
                    builder.fadd(builder.load(sums), builder.fmul(values, values) if squares else values), sums
                )
            total, done = _fold(builder, builder.load(sums)), builder.mul(turns, count.type(lanes))
            address, count = builder.add(address, builder.mul(done, count.type(4))), builder.sub(count, done)
        return total

    def typed(typing_context: Any, address: Any, count: Any) -> Any:
        return types.float32(types.int64, types.int64), emit

    return cast(Callable[[int, int], Any], intrinsic(typed))


def _fold(builder: Any, vector: Any) -> Any:
    """Add its pieces of eight lanes in order, and then halve it."""
    while (lanes := vector.type.count) > 1:
        size = min(_FOLDED_LANES, lanes // 2)
        masks = (ir.VectorType(_I32, size)(list(range(first, first + size))) for first in range(0, lanes, size))
        vector = functools.reduce(builder.fadd, [builder.shuffle_vector(vector, vector, mask) for mask in masks])
    return builder.extract_element(vector, _I32(0))


sum_of_values, sum_of_squares = _ordered_sum(squares=False), _ordered_sum(squares=True)  # (address, count)
