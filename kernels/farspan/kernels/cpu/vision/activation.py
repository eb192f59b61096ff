"""The bias and GELU that follow a matrix product on the CPU."""

import functools
import math
from typing import NamedTuple

from torch import Tensor

from farspan.kernels.cpu.gemm.matmul import LOG2_E
from farspan.kernels.cpu.runtime.emitter import F32, I64, POINTER, Emitter, Value, routine_address
from farspan.kernels.cpu.runtime.intrinsics import cdiv, invoke, native
from farspan.kernels.cpu.runtime.isa import InstructionSet
from farspan.kernels.cpu.runtime.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.runtime.memory import address
from farspan.kernels.cpu.runtime.thread_pool import parallel
from farspan.kernels.interface.vision import Gelu

_VALUES_PER_TASK = 32768
# Abramowitz and Stegun's formula 7.1.26, within 1.5e-7: erfc(z) = t P(t) exp(-z^2), where t = 1 / (1 + p z).
_ERFC_P, _ERFC_COEFFICIENTS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def _gelu(e: Emitter, x: Value, gelu: Gelu | None) -> Value:
    if gelu is None:
        return x
    if gelu is Gelu.TANH:  # (1 + tanh u) / 2 is the logistic function of 2u
        slope = -2 * math.sqrt(2 / math.pi) * LOG2_E
        return x / (e.exp2(x * e.fma(x * x, x.like(0.044715 * slope), slope), may_be_positive=True) + 1.0)
    size = (x.bits_as(e.words) & 0x7FFFFFFF).bits_as(e.floats)
    t = x.like(1.0) / e.fma(size, x.like(_ERFC_P / math.sqrt(2)), 1.0)
    series = x.like(_ERFC_COEFFICIENTS[0] / 2)
    for coefficient in _ERFC_COEFFICIENTS[1:]:
        series = e.fma(series, t, coefficient / 2)
    return x.at_least(0.0) - size * t * series * e.exp2(x * x * (-LOG2_E / 2))


def _finish(e: Emitter, gelu: Gelu | None) -> None:
    """`row = gelu(row + bias)` for `count` floats, while the next row is prefetched."""
    row, bias, count = e.parameters(POINTER, POINTER, I64)
    vectors = count / e.isa.lanes
    for vector in e.loop(vectors):
        offset = vector * e.vector_bytes
        e.prefetch(row + count * 4 + offset)
        e.store(row + offset, _gelu(e, e.load(row + offset) + e.load(bias + offset), gelu))
    for index in e.loop(count - vectors * e.isa.lanes):
        offset = (vectors * e.isa.lanes + index) * 4
        x = e.broadcast(e.load(row + offset, F32) + e.load(bias + offset, F32))
        e.store(row + offset, e.first_lane(_gelu(e, x, gelu)))


class _Finish(NamedTuple):
    routine: int
    x: int
    bias: int
    rows: int
    width: int


def add_bias(pool: ThreadPool, isa: InstructionSet, x: Tensor, bias: Tensor, gelu: Gelu | None) -> Tensor:
    """`gelu(x + bias)`, in place."""
    rows, width = x.shape
    routine = routine_address(isa, functools.partial(_finish, gelu=gelu))
    _add_bias(pool, _Finish(routine, address(x, x.shape), address(bias, (width,)), rows, width))
    return x


@Kernel
def _add_bias(context: int, a: _Finish) -> int:
    per_task = cdiv(_VALUES_PER_TASK, a.width)
    parallel(context, _finish_rows, cdiv(a.rows, per_task), (a, per_task))
    return 0


@native
def _finish_rows(task: int, _: int, a: _Finish, per_task: int) -> None:
    for row in range(task * per_task, min(a.rows, (task + 1) * per_task)):
        invoke(a.routine, (a.x + row * a.width * 4, a.bias, a.width))
