"""RMSNorms over two runs of a projection's columns, in two steps so that ranks can add their sums in between."""

import math
from typing import NamedTuple

from numpy import float32
from torch import Tensor

from farspan.kernels.cpu.runtime.intrinsics import cdiv, float32s, native
from farspan.kernels.cpu.runtime.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.runtime.memory import address, new_result, optional_address
from farspan.kernels.cpu.runtime.sums import sum_of_squares
from farspan.kernels.cpu.runtime.thread_pool import parallel

_ROWS_PER_TASK = 4


class _Columns(NamedTuple):
    x: int
    rows: int
    columns: int
    first_width: int
    second_width: int
    means: int
    weight: int  # or 0, to write the means
    eps: float


def mean_squares(pool: ThreadPool, x: Tensor, widths: tuple[int, int]) -> Tensor:
    means = new_result(len(x), 2)
    normalize_columns(pool, x, widths, means, None, 0.0)
    return means


def normalize_columns(
    pool: ThreadPool, x: Tensor, widths: tuple[int, int], means: Tensor, weight: Tensor | None, eps: float
) -> None:
    """Normalize by `means` in place. Without a `weight`, compute them instead."""
    rows, columns = x.shape
    if min(widths) < 1 or sum(widths) > columns:
        raise ValueError(f"runs of {widths[0]} and {widths[1]} columns do not fit in rows of {columns}")
    inputs = address(means, (rows, 2)), optional_address(weight, (sum(widths),))
    _column_norm(pool, _Columns(address(x, x.shape), rows, columns, *widths, *inputs, eps))


@Kernel
def _column_norm(context: int, a: _Columns) -> int:
    parallel(context, _column_norm_rows, cdiv(a.rows, _ROWS_PER_TASK), (a,))
    return 0


@native
def _column_norm_rows(task: int, _: int, a: _Columns) -> None:
    for row in range(task * _ROWS_PER_TASK, min(a.rows, (task + 1) * _ROWS_PER_TASK)):
        for run in range(2):
            first, width = (a.first_width, a.second_width) if run else (0, a.first_width)
            start, mean = a.x + 4 * (row * a.columns + first), float32s(a.means + 8 * row + 4 * run)
            if not a.weight:
                mean[0] = sum_of_squares(start, width) / width
                continue
            values, weight = float32s(start), float32s(a.weight + 4 * first)
            factor = float32(1.0 / math.sqrt(mean[0] + a.eps))
            for i in range(width):
                values[i] = values[i] * factor * weight[i]
