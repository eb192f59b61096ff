"""RMSNorm and LayerNorm on the CPU, each fused with the residual add."""

import math
from typing import NamedTuple

from numpy import float32
from torch import Tensor

from farspan.kernels.cpu.runtime.intrinsics import cdiv, float32s, native
from farspan.kernels.cpu.runtime.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.runtime.memory import address, new_result, optional_address
from farspan.kernels.cpu.runtime.sums import sum_of_squares, sum_of_values
from farspan.kernels.cpu.runtime.thread_pool import parallel

_RMS_VALUES_PER_TASK, _LAYER_VALUES_PER_TASK = 16384, 32768


class _Norm(NamedTuple):
    residual: int
    hidden_states: int  # or 0
    weight: int
    rows: int
    width: int
    out: int
    eps: float
    residual_multiplier: float  # RMSNorm only
    bias: int  # LayerNorm only, or else 0


def add_and_norm(
    pool: ThreadPool,
    residual: Tensor,
    hidden_states: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    residual_multiplier: float = 1.0,
) -> Tensor:
    """Add `hidden_states` to `residual` in place. Returns its LayerNorm if there is a `bias`, or else its RMSNorm."""
    rows, width = shape = residual.shape
    out, kernel = new_result(rows, width), _rms_norm if bias is None else _layer_norm
    inputs = address(residual, shape), optional_address(hidden_states, shape), address(weight, (width,))
    bias_start = optional_address(bias, (width,))
    kernel(pool, _Norm(*inputs, rows, width, out.data_ptr(), eps, residual_multiplier, bias_start))
    return out


@Kernel
def _rms_norm(context: int, a: _Norm) -> int:
    per_task = cdiv(_RMS_VALUES_PER_TASK, a.width)
    parallel(context, _rms_norm_rows, cdiv(a.rows, per_task), (a, per_task))
    return 0


@native
def _rms_norm_rows(task: int, _: int, a: _Norm, per_task: int) -> None:
    multiplier = float32(a.residual_multiplier)
    for row in range(task * per_task, min(a.rows, (task + 1) * per_task)):
        offset = row * a.width * 4
        if a.hidden_states:
            for i in range(a.width):
                float32s(a.residual + offset)[i] += float32s(a.hidden_states + offset)[i] * multiplier
        normalize(a.out + offset, a.residual + offset, a.weight, a.width, a.eps)


@native
def normalize(target: int, source: int, weight: int, width: int, eps: float) -> None:
    factor = float32(1.0 / math.sqrt(sum_of_squares(source, width) / width + eps))
    for i in range(width):
        float32s(target)[i] = float32s(source)[i] * factor * float32s(weight)[i]


@Kernel
def _layer_norm(context: int, a: _Norm) -> int:
    per_task = cdiv(_LAYER_VALUES_PER_TASK, a.width)
    parallel(context, _layer_norm_rows, cdiv(a.rows, per_task), (a, per_task))
    return 0


@native
def _layer_norm_rows(task: int, _: int, a: _Norm, per_task: int) -> None:
    for row in range(task * per_task, min(a.rows, (task + 1) * per_task)):
        offset = row * a.width * 4
        x, out = float32s(a.residual + offset), float32s(a.out + offset)
        if a.hidden_states:
            for i in range(a.width):
                x[i] += float32s(a.hidden_states + offset)[i]
        mean = float32(sum_of_values(a.residual + offset, a.width) / a.width)
        for i in range(a.width):
            out[i] = x[i] - mean
        factor = float32(1.0 / math.sqrt(sum_of_squares(a.out + offset, a.width) / a.width + a.eps))
        for i in range(a.width):
            out[i] = out[i] * factor * float32s(a.weight)[i] + float32s(a.bias)[i]
