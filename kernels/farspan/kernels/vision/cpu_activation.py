"""The bias and GELU that follow a matrix product on the CPU."""

import functools
import math
from typing import NamedTuple

from torch import Tensor

from farspan.kernels.cpu.emitter import F32, I64, POINTER, Emitter, Value, load_routines
from farspan.kernels.cpu.isa import InstructionSet
from farspan.kernels.cpu.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.memory import address
from farspan.kernels.cpu.native import ceil_div, invoke, native
from farspan.kernels.cpu.pool import parallel
from farspan.kernels.vision.interface import Gelu

_LOG2_E = math.log2(math.e)
_VALUES_PER_TASK = 32768
_CACHE_LINE = 64
# Abramowitz and Stegun's formula 7.1.26, within 1.5e-7: erfc(z) = t P(t) exp(-z^2), where t = 1 / (1 + p z).
_ERFC_P, _ERFC_COEFFICIENTS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def _gelu(e: Emitter, x: Value, gelu: Gelu | None) -> Value:
    if gelu is None:
        return x
    if gelu is Gelu.TANH:  # (1 + tanh u) / 2 is the logistic function of 2u
        slope = -2 * math.sqrt(2 / math.pi) * _LOG2_E
        return x / (e.exp2(x * e.fma(x * x, x.like(0.044715 * slope), slope), may_be_positive=True) + 1.0)
    size = (x.bits_as(e.words) & 0x7FFFFFFF).bits_as(e.floats)
    t = x.like(1.0) / e.fma(size, x.like(_ERFC_P / math.sqrt(2)), 1.0)
    series = x.like(_ERFC_COEFFICIENTS[0] / 2)
    for coefficient in _ERFC_COEFFICIENTS[1:]:
        series = e.fma(series, t, coefficient / 2)
    return x.at_least(0.0) - size * t * series * e.exp2(x * x * (-_LOG2_E / 2))


def _finish(e: Emitter, gelu: Gelu | None) -> None:
    """`target = gelu(source + addend)` for `count` floats, while as many at `following` are prefetched.

    `source` comes in pieces as wide as a panel, which are `stride` bytes apart. Either input may be `target`.
    """
    target, source, addend, count, stride, following = e.parameters(POINTER, POINTER, POINTER, I64, I64, POINTER)
    width, pieces = e.isa.panel_width, count / e.isa.panel_width
    for piece in e.loop(pieces):
        for lane in range(0, 4 * width, e.vector_bytes):
            offset = piece * (4 * width) + lane
            if lane % _CACHE_LINE == 0:
                e.prefetch(following + offset)
            e.store(target + offset, _gelu(e, e.load(source + piece * stride + lane) + e.load(addend + offset), gelu))
    for index in e.loop(count - pieces * width):
        offset = (pieces * width + index) * 4
        x = e.spread(e.load(source + pieces * stride + index * 4, F32) + e.load(addend + offset, F32))
        e.store(target + offset, e.first_lane(_gelu(e, x, gelu)))


@functools.cache
def finish_address(isa: InstructionSet, gelu: Gelu | None) -> int:
    return load_routines(__name__, gelu, isa, {"finish": functools.partial(_finish, gelu=gelu)})[0]


class _Finish(NamedTuple):
    routine: int
    panel_width: int
    x: int
    bias: int
    rows: int
    width: int


def add_bias(threads: ThreadPool, isa: InstructionSet, x: Tensor, bias: Tensor, gelu: Gelu | None) -> Tensor:
    """`gelu(x + bias)`, in place."""
    rows, width = x.shape
    routine = finish_address(isa, gelu)
    _add_bias(threads, _Finish(routine, isa.panel_width, address(x, x.shape), address(bias, (width,)), rows, width))
    return x


@Kernel
def _add_bias(context: int, a: _Finish) -> int:
    per_task = ceil_div(_VALUES_PER_TASK, a.width)
    parallel(context, _finish_rows, ceil_div(a.rows, per_task), (a, per_task))
    return 0


@native
def _finish_rows(task: int, _: int, a: _Finish, per_task: int) -> None:
    for row in range(task * per_task, min(a.rows, (task + 1) * per_task)):
        start = a.x + row * a.width * 4
        invoke(a.routine, (start, start, a.bias, a.width, 4 * a.panel_width, start + a.width * 4))
