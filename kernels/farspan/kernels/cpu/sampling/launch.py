"""Launches the CPU sampling kernels. Each row is one task, so time grows linearly with the batch."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from farspan.kernels.cpu.runtime.intrinsics import float32s, float64s, int32s, int64s, native, uint8s
from farspan.kernels.cpu.runtime.kernel import Kernel, shared_pool
from farspan.kernels.cpu.runtime.memory import address
from farspan.kernels.cpu.runtime.thread_pool import out_of_workspace, parallel, reserve, thread_count
from farspan.kernels.cpu.sampling.results import gumbel_max, log_normalizer, logprob_of, penalize_row, top_tokens
from farspan.kernels.cpu.sampling.rows import extremes, nth_tie
from farspan.kernels.cpu.sampling.search import find_cut, scratch_bytes
from farspan.kernels.interface.sampling_settings import (
    HISTORY_SLOT,
    NUM_COLUMNS,
    NUM_LOGPROBS,
    TEMPERATURE,
    Settings,
    mass_bits,
)


class _Batch(NamedTuple):
    logits: int
    table: int
    rows: int
    size: int
    unit: float  # the mass of a row's likeliest token
    block: int


class _Select(NamedTuple):
    batch: _Batch
    mask: int  # 0 to sample a token instead
    token_ids: int
    failed: int


class _Logprobs(NamedTuple):
    batch: _Batch
    token_ids: int
    width: int
    sampled: int
    top_ids: int
    top: int


class _Penalize(NamedTuple):
    batch: _Batch
    counts: int
    out: int


@dataclass(frozen=True, slots=True)
class CpuSampling:
    """The `SamplingKernels` of the CPU. Its fields only decide how the work is split, and change no result."""

    block: int = 1024  # tokens that are added to the histogram, or searched for ties, at a time
    threads: int | None = None

    def keep_mask(self, logits: Tensor, settings: Settings) -> Tensor:
        logits = logits.float()
        mask = torch.empty(logits.shape, dtype=torch.bool)
        _select(shared_pool(self.threads), _Select(self._batch(logits, settings), mask.data_ptr(), 0, 0))
        return mask

    def draw(self, logits: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
        token_ids, failed = torch.empty(len(logits), dtype=torch.int64), torch.empty(len(logits), dtype=torch.bool)
        arguments = _Select(self._batch(logits, settings), 0, token_ids.data_ptr(), failed.data_ptr())
        _select(shared_pool(self.threads), arguments)
        return token_ids, failed

    def logprobs(
        self, logits: Tensor, settings: Settings, token_ids: Tensor, width: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows = len(logits)
        sampled, top = logits.new_zeros(rows), logits.new_zeros((rows, width))
        top_ids = torch.zeros(rows, width, dtype=torch.int32)
        inputs = (self._batch(logits, settings), address(token_ids, (rows,), torch.int64), width)
        _logprobs(shared_pool(self.threads), _Logprobs(*inputs, sampled.data_ptr(), top_ids.data_ptr(), top.data_ptr()))
        return sampled, top_ids, top

    def penalize(self, logits: Tensor, settings: Settings, counts: Tensor) -> Tensor:
        out = torch.empty_like(logits)
        history = address(counts, (len(counts), logits.shape[1]), torch.int32)
        _penalize(shared_pool(self.threads), _Penalize(self._batch(logits, settings), history, out.data_ptr()))
        return out

    def _batch(self, logits: Tensor, settings: Settings) -> _Batch:
        rows, size = logits.shape
        table = address(settings.table, (rows, NUM_COLUMNS), torch.float64)
        return _Batch(address(logits, (rows, size)), table, rows, size, 2.0 ** mass_bits(size), self.block)


@native
def _row(batch: _Batch, index: int) -> tuple[Any, Any]:
    """A row's logits and settings."""
    return float32s(batch.logits + 4 * index * batch.size), float64s(batch.table + 8 * index * NUM_COLUMNS)


@Kernel
def _select(context: int, a: _Select) -> int:
    scratch = reserve(context, thread_count(context) * scratch_bytes(a.batch.size))
    if not out_of_workspace(context):
        parallel(context, _select_task, a.batch.rows, (a, scratch))
    return 0


@native
def _select_task(index: int, thread: int, a: _Select, scratch: int) -> None:
    (x, row), size = _row(a.batch, index), a.batch.size
    least, peak = extremes(x, size)
    failed = not math.isfinite(peak)
    if failed:
        cut, last_tie = np.float32(np.nan), 0
    elif row[TEMPERATURE] == 0:
        cut, last_tie = peak, nth_tie(x, size, peak, 1, a.batch.block)
    else:
        scratch += thread * scratch_bytes(size)
        cut, last_tie = find_cut(x, size, row, least, peak, np.float32(a.batch.unit), a.batch.block, scratch)
    if a.mask:
        mask, ties_end = uint8s(a.mask + index * size), min(last_tie + 1, size)
        for i in range(ties_end):
            mask[i] = x[i] >= cut
        for i in range(ties_end, size):
            mask[i] = x[i] > cut
    else:
        decided = failed or row[TEMPERATURE] == 0
        int64s(a.token_ids)[index] = last_tie if decided else gumbel_max(x, size, row, peak, cut, last_tie)
        uint8s(a.failed)[index] = failed


@Kernel
def _logprobs(context: int, a: _Logprobs) -> int:
    parallel(context, _logprobs_task, a.batch.rows, (a,))
    return 0


@native
def _logprobs_task(index: int, thread: int, a: _Logprobs) -> None:
    (x, row), size = _row(a.batch, index), a.batch.size
    count = int(row[NUM_LOGPROBS])
    if count < 0:
        return
    _, peak = extremes(x, size)
    if not math.isfinite(peak):
        return
    normalizer = log_normalizer(x, size, peak)
    float32s(a.sampled)[index] = logprob_of(x[int64s(a.token_ids)[index]], peak, normalizer)
    top_ids, top = int32s(a.top_ids + 4 * index * a.width), float32s(a.top + 4 * index * a.width)
    if count:
        top_tokens(x, size, count, top_ids)
    for rank in range(count):
        top[rank] = logprob_of(x[top_ids[rank]], peak, normalizer)


@Kernel
def _penalize(context: int, a: _Penalize) -> int:
    parallel(context, _penalize_task, a.batch.rows, (a,))
    return 0


@native
def _penalize_task(index: int, thread: int, a: _Penalize) -> None:
    (x, row), size = _row(a.batch, index), a.batch.size
    out, slot = float32s(a.out + 4 * index * size), int(row[HISTORY_SLOT])
    if slot:
        penalize_row(x, size, row, int32s(a.counts + 4 * slot * size), out)
    else:
        for i in range(size):
            out[i] = x[i]
