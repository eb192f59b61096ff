"""The ops that add results, or join them side by side."""

from collections.abc import Sequence
from typing import NamedTuple

from numpy import float32
from torch import Tensor

from farspan.kernels.cpu.runtime.intrinsics import cdiv, float32s, native
from farspan.kernels.cpu.runtime.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.runtime.memory import address, new_result
from farspan.kernels.cpu.runtime.thread_pool import parallel

_ROWS_PER_TASK = 8


class _Rows(NamedTuple):
    source: int
    addend: int  # or 0
    rows: int
    width: int
    out: int
    out_width: int
    scale: float = 1.0  # of a sum


def add(pool: ThreadPool, x: Tensor, y: Tensor, scale: float) -> Tensor:
    out, width = new_result(*x.shape), x.shape[-1]
    rows = x.shape[:-1].numel()
    _write(pool, _Rows(address(x, x.shape), address(y, x.shape), rows, width, out.data_ptr(), width, scale))
    return out


def concatenate(pool: ThreadPool, parts: Sequence[Tensor]) -> Tensor:
    rows, widths = len(parts[0]), [part.shape[1] for part in parts]
    out, column = new_result(rows, sum(widths)), 0
    for part, width in zip(parts, widths, strict=True):
        _write(pool, _Rows(address(part, (rows, width)), 0, rows, width, out.data_ptr() + 4 * column, sum(widths)))
        column += width
    return out


@Kernel
def _write(context: int, a: _Rows) -> int:
    parallel(context, _write_rows, cdiv(a.rows, _ROWS_PER_TASK), (a,))
    return 0


@native
def _write_rows(task: int, _: int, a: _Rows) -> None:
    for row in range(task * _ROWS_PER_TASK, min(a.rows, (task + 1) * _ROWS_PER_TASK)):
        source, addend = float32s(a.source + 4 * row * a.width), float32s(a.addend + 4 * row * a.width)
        out = float32s(a.out + 4 * row * a.out_width)
        for i in range(a.width):
            out[i] = (source[i] + addend[i]) * float32(a.scale) if a.addend else source[i]
