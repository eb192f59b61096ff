"""The elementwise ops that take an exponential: a sigmoid gate, and the soft cap of logits."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from farspan.kernels.cpu.gemm.matmul import LOG2_E
from farspan.kernels.cpu.runtime.emitter import F32, I64, POINTER, Emitter, Routine, Value, routine_address
from farspan.kernels.cpu.runtime.intrinsics import cdiv, invoke, native
from farspan.kernels.cpu.runtime.isa import InstructionSet
from farspan.kernels.cpu.runtime.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.runtime.memory import address, new_result
from farspan.kernels.cpu.runtime.thread_pool import parallel

_VALUES_PER_TASK = 16384
_TANH_SERIES = (62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0)  # Taylor's for tanh(x) / x, in powers of x ** 2
_TANH_SERIES_BELOW = 0.25  # where the formula with an exponential would cancel its leading digits


def sigmoid_gate(pool: ThreadPool, isa: InstructionSet, x: Tensor, gate: Tensor) -> Tensor:
    return _apply(pool, isa, _sigmoid_gate, new_result(*x.shape), x, gate, 0.0)


def soft_cap(pool: ThreadPool, isa: InstructionSet, logits: Tensor, cap: float) -> Tensor:
    """In place."""
    return _apply(pool, isa, _soft_cap, logits, logits, logits, cap)


def times_sigmoid(e: Emitter, x: Value, gate: Value) -> Value:
    return x / (e.exp2(gate * -LOG2_E, may_be_positive=True) + 1.0)


def _tanh(e: Emitter, x: Value) -> Value:
    size, sign = (x.bits_as(e.words) & 0x7FFFFFFF).bits_as(e.floats), x.bits_as(e.words) & -0x80000000
    series, power = x.like(_TANH_SERIES[0]), e.exp2(size * (-2 * LOG2_E))
    for coefficient in _TANH_SERIES[1:]:
        series = e.fma(series, x * x, coefficient)
    large = (((x.like(1.0) - power) / (power + 1.0)).bits_as(e.words) | sign).bits_as(e.floats)
    return (series * x).masked_fill(size.compare(">=", _TANH_SERIES_BELOW), large)


def _sigmoid_gate(e: Emitter) -> None:
    _emit_loop(e, lambda x, gate, _: times_sigmoid(e, x, gate))


def _soft_cap(e: Emitter) -> None:
    _emit_loop(e, lambda x, _, cap: cap * _tanh(e, x / cap))


def _emit_loop(e: Emitter, function: Callable[[Value, Value, Value], Value]) -> None:
    """`out = function(x, y, constant)` for `count` floats, with the same bits in any lane."""
    out, x, y, count, scalar = e.parameters(POINTER, POINTER, POINTER, I64, F32)
    vectors, constant = count / e.isa.lanes, e.broadcast(scalar)
    for vector in e.loop(vectors):
        offset = vector * e.vector_bytes
        e.store(out + offset, function(e.load(x + offset), e.load(y + offset), constant))
    for index in e.loop(count - vectors * e.isa.lanes):
        offset = (vectors * e.isa.lanes + index) * 4
        first, second = (e.broadcast(e.load(source + offset, F32)) for source in (x, y))
        e.store(out + offset, e.first_lane(function(first, second, constant)))


class _Map(NamedTuple):
    routine: int
    out: int
    x: int
    y: int
    values: int
    constant: float


def _apply(
    pool: ThreadPool, isa: InstructionSet, routine: Routine, out: Tensor, x: Tensor, y: Tensor, constant: float
) -> Tensor:
    inputs = address(x, x.shape), address(y, x.shape)
    _map(pool, _Map(routine_address(isa, routine), out.data_ptr(), *inputs, x.numel(), constant))
    return out


@Kernel
def _map(context: int, a: _Map) -> int:
    parallel(context, _map_task, cdiv(a.values, _VALUES_PER_TASK), (a,))
    return 0


@native
def _map_task(task: int, _: int, a: _Map) -> None:
    first = task * _VALUES_PER_TASK
    count = min(_VALUES_PER_TASK, a.values - first)
    invoke(a.routine, (a.out + 4 * first, a.x + 4 * first, a.y + 4 * first, count, a.constant))
