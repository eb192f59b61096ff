"""Launches the Triton sampling kernels.

Finding the cuts takes two passes over the logits, each with every row split across programs, and two small kernels:

1. `sketch_kernel` finds each row's peak and samples its logits.
2. `bracket_kernel` guesses a narrow range of logits that holds the cut.
3. `collect_kernel` adds up exact masses, and lists the tokens in that range.
4. `search_kernel` checks the guess and finds the cut among them, or else searches the whole row.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from farspan.kernels.interface.sampling_settings import Settings, mass_bits
from farspan.kernels.specs import cdiv
from farspan.kernels.triton.runtime.chip import chip_of
from farspan.kernels.triton.runtime.launch import launch
from farspan.kernels.triton.sampling.bracket import bracket_kernel, sketch_kernel
from farspan.kernels.triton.sampling.collect import DEPTH, collect_kernel
from farspan.kernels.triton.sampling.results import (
    argmax_kernel,
    gumbel_max_kernel,
    logprobs_kernel,
    mask_kernel,
    penalize_kernel,
)
from farspan.kernels.triton.sampling.rows import NUM_MARKS, NUM_TALLIES
from farspan.kernels.triton.sampling.search import search_kernel

_PROGRAMS_PER_SM = 8
_MAX_SPLITS = 256
_launch = partial(launch, enable_fp_fusion=False)  # a token's mass must round alike in every kernel


class _Search(NamedTuple):
    marks: Tensor  # [rows, NUM_MARKS] float32
    tallies: Tensor  # [rows, NUM_TALLIES] int64
    candidates: Tensor  # [rows, capacity] int32 token ids, in no order


@dataclass(frozen=True, slots=True)
class TritonSampling:
    """The `SamplingKernels` of a GPU. Its fields split the work and change no result. Sizes are powers of two."""

    block: int = 2048  # tokens that a program reads at a time
    splits: int | None = None  # programs per row; by default, enough to fill the chip
    groups: int = 4096  # the size of a row's sketch
    capacity: int = 16384  # the most candidates that a program holds in registers

    def keep_mask(self, logits: Tensor, settings: Settings) -> Tensor:
        rows, vocab_size = logits.shape
        marks, tallies, _ = self._find_cuts(logits, settings)
        mask = torch.empty_like(logits, dtype=torch.bool)
        _launch(mask_kernel, (rows, cdiv(vocab_size, self.block)), logits, marks, tallies, mask, vocab_size, self.block)
        return mask

    def draw(self, logits: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
        rows, vocab_size = logits.shape
        marks, tallies, _ = self._find_cuts(logits, settings)
        splits, blocks_per_split = self.split(logits)
        scores = logits.new_empty((rows, splits))
        winners = logits.new_empty((rows, splits), dtype=torch.int32)
        _launch(
            gumbel_max_kernel,
            (rows, splits),
            logits,
            settings.table,
            marks,
            tallies,
            scores,
            winners,
            vocab_size,
            blocks_per_split,
            self.block,
            num_warps=8,
        )
        token_ids = logits.new_empty(rows, dtype=torch.int64)
        failed = logits.new_empty(rows, dtype=torch.bool)
        _launch(
            argmax_kernel, (rows, 1), scores, winners, token_ids, failed, vocab_size, splits, _MAX_SPLITS, num_warps=1
        )
        return token_ids, failed

    def logprobs(
        self, logits: Tensor, settings: Settings, token_ids: Tensor, width: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, vocab_size = logits.shape
        search = self._new_search(logits)
        self._bracket(logits, settings, search, logprobs=True)
        self._collect(logits, settings, search, logprobs=True)
        sampled = logits.new_empty(rows)
        top_ids = logits.new_empty((rows, width), dtype=torch.int32)
        top = logits.new_empty((rows, width))
        sizes = (vocab_size, width, mass_bits(vocab_size), self.capacity, self.block // 2)
        _launch(logprobs_kernel, (rows, 1), logits, settings.table, *search, token_ids, sampled, top_ids, top, *sizes)
        return sampled, top_ids, top

    def penalize(self, logits: Tensor, settings: Settings, counts: Tensor) -> Tensor:
        rows, vocab_size = logits.shape
        out = torch.empty_like(logits)
        _launch(
            penalize_kernel,
            (rows, cdiv(vocab_size, self.block)),
            logits,
            settings.table,
            counts,
            out,
            vocab_size,
            self.block,
        )
        return out

    def split(self, logits: Tensor) -> tuple[int, int]:
        """Programs per row, and blocks per program: about one full wave of programs, whatever the batch size."""
        rows, vocab_size = logits.shape
        blocks = cdiv(vocab_size, self.block)
        if self.splits:
            blocks_per_split = cdiv(blocks, self.splits)
        else:
            blocks_per_split = cdiv(blocks * rows, _PROGRAMS_PER_SM * chip_of(logits.device).num_sms)
        blocks_per_split = max(blocks_per_split, cdiv(blocks, _MAX_SPLITS))
        return cdiv(blocks, blocks_per_split), blocks_per_split

    def _find_cuts(self, logits: Tensor, settings: Settings) -> _Search:
        rows, vocab_size = logits.shape
        search = self._new_search(logits)
        if settings.any_random:
            self._bracket(logits, settings, search, logprobs=False)
        if settings.any_ranked:
            self._collect(logits, settings, search, logprobs=False)
            sizes = (vocab_size, mass_bits(vocab_size), self.capacity, 4 * self.block)
            _launch(search_kernel, (rows, 1), logits, settings.table, *search, *sizes, num_warps=16)
        return search

    def _new_search(self, logits: Tensor) -> _Search:
        rows = logits.shape[0]
        return _Search(
            logits.new_empty((rows, NUM_MARKS.value), dtype=torch.float32),
            logits.new_empty((rows, NUM_TALLIES.value), dtype=torch.int64),
            logits.new_empty((rows, self.capacity), dtype=torch.int32),
        )

    def _bracket(self, logits: Tensor, settings: Settings, search: _Search, logprobs: bool) -> None:
        rows, vocab_size = logits.shape
        # Few rows take narrow programs, so that there are enough. The interpreter's cost is per program.
        width = min(self.groups, (512 if rows >= 32 else 64) if logits.device.type != "cpu" else self.block)
        depth = min(32, 4096 // min(width, 512))
        sketches = logits.new_empty((rows, 3, self.groups), dtype=torch.float32)
        _launch(
            sketch_kernel,
            (rows, self.groups // width),
            logits,
            settings.table,
            sketches,
            vocab_size,
            logprobs,
            self.groups,
            depth,
            width,
        )
        _launch(
            bracket_kernel,
            (rows, 1),
            settings.table,
            sketches,
            search.marks,
            search.tallies,
            vocab_size,
            logprobs,
            self.groups,
            num_warps=8,
        )

    def _collect(self, logits: Tensor, settings: Settings, search: _Search, logprobs: bool) -> None:
        rows, vocab_size = logits.shape
        splits, blocks_per_split = self.split(logits)
        constants = (logprobs, mass_bits(vocab_size), self.capacity, self.block // DEPTH.value)
        # Left alone, the compiler takes so many registers that only five programs fit on an SM.
        registers = {"maxnreg": 64} if logits.is_cuda and not chip_of(logits.device).is_amd else {}
        _launch(
            collect_kernel,
            (rows, splits),
            logits,
            settings.table,
            *search,
            vocab_size,
            blocks_per_split,
            *constants,
            **registers,
        )
