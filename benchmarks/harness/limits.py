"""What this machine's cores and memory can do at best, measured on the kernels' own threads."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from farspan.kernels.cpu.runtime import amx
from farspan.kernels.cpu.runtime.emitter import I64, POINTER, Emitter, Value, Variable, routine_address
from farspan.kernels.cpu.runtime.integer_products import add_pair_products
from farspan.kernels.cpu.runtime.intrinsics import invoke, native
from farspan.kernels.cpu.runtime.isa import choose_instruction_set
from farspan.kernels.cpu.runtime.kernel import Kernel, shared_pool
from farspan.kernels.cpu.runtime.memory import allocate
from farspan.kernels.cpu.runtime.thread_pool import parallel

_TASK_BYTES = 1 << 20
_READS = ((4, 1), (4, 2), (8, 2))  # streams side by side, and the cache level that they prefetch into; the best counts


@dataclass(frozen=True, slots=True)
class Limits:
    flops: float  # a second, in float32
    pair_flops: float  # on pairs of 16-bit values, or `flops` if those are not used
    bytes: float  # read from memory a second

    def seconds(self, flop: float, size: float, pairs: bool = False) -> float:
        """The least time for that arithmetic and that many bytes, if the two overlap perfectly."""
        return max(flop / (self.pair_flops if pairs else self.flops), size / self.bytes)

    def __str__(self) -> str:
        in_pairs = "" if self.pair_flops == self.flops else f"{self.pair_flops / 1e9:.0f} in 16 bits, "
        return f"{self.flops / 1e9:.0f} GFLOP/s, {in_pairs}{self.bytes / 1e9:.1f} GB/s"


def best_seconds(run: Callable[[], object], budget_s: float) -> float:
    """The fastest of as many runs as fit in the budget: other work on the machine can only slow one."""
    best, deadline = float("inf"), time.perf_counter() + budget_s
    while True:
        start = time.perf_counter()
        run()
        end = time.perf_counter()
        best = min(best, end - start)
        if end > deadline:
            return best


def measure_limits(dtype: torch.dtype, isa_name: str | None = None, threads: int | None = None) -> Limits:
    isa, pool = choose_instruction_set(isa_name), shared_pool(threads)
    pairs = dtype is torch.bfloat16 and isa.bf16_product != "fma"
    on_tiles = pairs and isa.bf16_product == "amx"
    in_pairs = _multiply_tiles if on_tiles else functools.partial(_multiply, pairs=pairs)
    multiplies = [routine_address(isa, it) for it in (functools.partial(_multiply, pairs=False), in_pairs)]
    streams = [routine_address(isa, functools.partial(_stream, streams=n, level=level)) for n, level in _READS]
    memory = allocate((1024, _TASK_BYTES), torch.uint8).fill_(0)

    def seconds(routine: int, tasks: int, steps: int) -> float:
        run = functools.partial(_repeat, pool, _Repeat(routine, memory.data_ptr(), tasks, steps))
        run()  # may compile
        return best_seconds(run, 0.3)

    tasks, steps = min(32 * pool.threads, len(memory)), 20_000
    flop = tasks * steps * _sums(isa.registers) * isa.lanes * 2
    pair_flop = tasks * steps * 4 * amx.TILE_ROWS * amx.TILE_BYTES if on_tiles else (1 + pairs) * flop
    # Taking turns spreads each over time, since a shared machine can run at half speed for seconds on end.
    jobs = [*((multiply, tasks, steps) for multiply in multiplies), *((it, len(memory), 0) for it in streams)]
    turns = [[seconds(*job) for job in jobs] for _ in range(6)]
    float_s, pair_s, *stream_s = map(min, zip(*turns, strict=True))
    return Limits(flop / float_s, pair_flop / pair_s if pairs else flop / float_s, memory.numel() / min(stream_s))


def _sums(registers: int) -> int:
    return registers * 3 // 4


def _multiply(e: Emitter, pairs: bool) -> None:
    memory, steps = e.parameters(POINTER, I64)
    places = [memory + index * e.vector_bytes for index in range(_sums(e.isa.registers))]
    integers = pairs and e.isa.bf16_product == "int16"
    factor = e.load(memory, e.words if pairs else e.floats)
    sums = [Variable(e.load(place, e.words if integers else e.floats)) for place in places]
    for _ in e.loop(steps):
        if integers:
            _add_integer_products(e, sums, factor)
            continue
        for total in sums:
            total.value = e.dot_pairs(total.value, factor, factor) if pairs else e.fma(factor, factor, total.value)
    for place, total in zip(places, sums, strict=True):
        e.store(place, total.value)


def _add_integer_products(e: Emitter, sums: list[Variable], factor: Value) -> None:
    """In the tile's order, with no loads. Pinning the factor keeps the compiler from taking the products for equal."""
    for totals in zip(sums[::2], sums[1::2], strict=True):
        first = e.pinned(factor)
        factor = e.pinned(first)
        add_pair_products(e, list(totals), [first, factor], factor)


def _multiply_tiles(e: Emitter) -> None:
    memory, steps = e.parameters(POINTER, I64)
    unit, stride = amx.tile_unit(e), steps.like(amx.ROW_BYTES)
    unit.configure([steps.like(amx.TILE_ROWS)] * amx.TILE_COUNT)
    for tile in range(amx.TILE_COUNT):
        unit.load(tile, memory, stride)
    for _ in e.loop(steps):
        for sums in range(4):
            unit.dot("bf16", sums, 4 + sums // 2, 6 + sums % 2)


def _stream(e: Emitter, streams: int, level: int) -> None:
    memory, _ = e.parameters(POINTER, I64)
    total, stream_bytes = Variable(e.load(memory, I64)), _TASK_BYTES // streams
    for line in e.loop(e.constant(stream_bytes // 64, I64)):
        for stream in range(streams):
            place = memory + line * 64 + stream * stream_bytes
            e.prefetch(place + 1024 * level, level)
            total.value += e.load(place, I64)
    e.store(memory, total.value)


class _Repeat(NamedTuple):
    routine: int
    memory: int
    tasks: int
    steps: int


@Kernel
def _repeat(context: int, a: _Repeat) -> int:
    parallel(context, _task, a.tasks, (a,))
    return 0


@native
def _task(task: int, _: int, a: _Repeat) -> None:
    invoke(a.routine, (a.memory + task * _TASK_BYTES, a.steps))
