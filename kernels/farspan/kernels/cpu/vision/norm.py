"""The residual update and LayerNorm in one pass on the CPU."""

import math
from typing import NamedTuple

from numpy import float32
from torch import Tensor

from farspan.kernels.cpu.runtime.intrinsics import ceil_div, float32s, native
from farspan.kernels.cpu.runtime.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.runtime.memory import address, new_result
from farspan.kernels.cpu.runtime.sums import sum_of_squares, sum_of_values
from farspan.kernels.cpu.runtime.thread_pool import parallel
from farspan.kernels.interface.vision import LayerNorm

_VALUES_PER_TASK = 32768


class _Norm(NamedTuple):
    residual: int
    branch: int  # or 0
    weight: int
    bias: int
    eps: float
    rows: int
    width: int
    out: int


def layer_norm(threads: ThreadPool, residual: Tensor, norm: LayerNorm, branch: Tensor | None) -> Tensor:
    rows, width = shape = residual.shape
    out = new_result(rows, width)
    start, added = address(residual, shape), 0 if branch is None else address(branch, shape)
    weight, bias = address(norm.weight, (width,)), address(norm.bias, (width,))
    _layer_norm(threads, _Norm(start, added, weight, bias, norm.eps, rows, width, out.data_ptr()))
    return out


@Kernel
def _layer_norm(context: int, a: _Norm) -> int:
    per_task = ceil_div(_VALUES_PER_TASK, a.width)
    parallel(context, _norm_rows, ceil_div(a.rows, per_task), (a, per_task))
    return 0


@native
def _norm_rows(task: int, _: int, a: _Norm, per_task: int) -> None:
    for row in range(task * per_task, min(a.rows, (task + 1) * per_task)):
        offset = row * a.width * 4
        x, out = float32s(a.residual + offset), float32s(a.out + offset)
        if a.branch:
            for i in range(a.width):
                x[i] += float32s(a.branch + offset)[i]
        mean = float32(sum_of_values(a.residual + offset, a.width) / a.width)
        for i in range(a.width):
            out[i] = x[i] - mean
        factor = float32(1.0 / math.sqrt(sum_of_squares(a.out + offset, a.width) / a.width + a.eps))
        for i in range(a.width):
            out[i] = out[i] * factor * float32s(a.weight)[i] + float32s(a.bias)[i]
