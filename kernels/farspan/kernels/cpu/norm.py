"""RMSNorm on the CPU."""

import math
from typing import NamedTuple

from numpy import float32
from torch import Tensor

from farspan.kernels.cpu.runtime.intrinsics import ceil_div, float32s, native
from farspan.kernels.cpu.runtime.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.runtime.memory import address, new_result
from farspan.kernels.cpu.runtime.sums import sum_of_squares
from farspan.kernels.cpu.runtime.thread_pool import parallel

_VALUES_PER_TASK = 16384


class _Norm(NamedTuple):
    residual: int
    branch: int  # or 0
    residual_multiplier: float
    weight: int
    eps: float
    rows: int
    width: int
    out: int


def rms_norm(
    threads: ThreadPool, residual: Tensor, weight: Tensor, eps: float, branch: Tensor | None, residual_multiplier: float
) -> Tensor:
    rows, width = shape = residual.shape
    out = new_result(rows, width)
    start, added = address(residual, shape), 0 if branch is None else address(branch, shape)
    _rms_norm(
        threads, _Norm(start, added, residual_multiplier, address(weight, (width,)), eps, rows, width, out.data_ptr())
    )
    return out


@Kernel
def _rms_norm(context: int, a: _Norm) -> int:
    per_task = ceil_div(_VALUES_PER_TASK, a.width)
    parallel(context, _norm_rows, ceil_div(a.rows, per_task), (a, per_task))
    return 0


@native
def _norm_rows(task: int, _: int, a: _Norm, per_task: int) -> None:
    for row in range(task * per_task, min(a.rows, (task + 1) * per_task)):
        offset = row * a.width * 4
        if a.branch:
            for i in range(a.width):
                float32s(a.residual + offset)[i] += float32s(a.branch + offset)[i] * float32(a.residual_multiplier)
        normalize(a.out + offset, a.residual + offset, a.weight, a.width, a.eps)


@native
def normalize(target: int, source: int, weight: int, width: int, eps: float) -> None:
    factor = float32(1.0 / math.sqrt(sum_of_squares(source, width) / width + eps))
    for i in range(width):
        float32s(target)[i] = float32s(source)[i] * factor * float32s(weight)[i]
