"""The merge of the ranks' partial attention on the CPU."""

import math
from typing import NamedTuple

from numpy import float32
from torch import Tensor

from farspan.kernels.cpu.runtime.intrinsics import cdiv, float32s, native
from farspan.kernels.cpu.runtime.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.runtime.memory import address, new_result, optional_address
from farspan.kernels.cpu.runtime.thread_pool import parallel

_ROWS_PER_TASK = 128
_NO_MAX = -1e300  # finite, so that an empty part's weight is 0 even if all are empty


class _Merge(NamedTuple):
    partials: int
    sinks: int  # or 0
    out: int
    parts: int
    rows: int  # (token, head) pairs
    heads: int
    value_dim: int


def merge_attention(pool: ThreadPool, partials: Tensor, sinks: Tensor | None) -> Tensor:
    parts, tokens, heads, width = partials.shape
    out = new_result(tokens, heads * (width - 1))
    tensors = address(partials, partials.shape), optional_address(sinks, (heads,)), out.data_ptr()
    _merge_attention(pool, _Merge(*tensors, parts, tokens * heads, heads, width - 1))
    return out


@Kernel
def _merge_attention(context: int, a: _Merge) -> int:
    parallel(context, _merge_rows, cdiv(a.rows, _ROWS_PER_TASK), (a,))
    return 0


@native
def _merge_rows(task: int, _: int, a: _Merge) -> None:
    row_bytes = 4 * (a.value_dim + 1)
    for row in range(task * _ROWS_PER_TASK, min(a.rows, (task + 1) * _ROWS_PER_TASK)):
        out, largest, total = float32s(a.out + 4 * row * a.value_dim), _NO_MAX, 0.0
        for part in range(a.parts):
            largest = max(largest, float32s(a.partials + (part * a.rows + row) * row_bytes)[a.value_dim])
        for i in range(a.value_dim):
            out[i] = 0.0
        for part in range(a.parts):
            partial = float32s(a.partials + (part * a.rows + row) * row_bytes)
            weight = float32(math.exp(partial[a.value_dim] - largest))
            total += float(weight)
            for i in range(a.value_dim):
                out[i] += weight * partial[i]
        if a.sinks:
            total += math.exp(float32s(a.sinks)[row % a.heads] - largest)
        factor = float32(0.0 if total == 0 else 1.0 / total)
        for i in range(a.value_dim):
            out[i] *= factor
