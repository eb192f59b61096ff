"""The logprobs of a prompt's own tokens. The head runs in slices, so memory does not grow with a step's tokens."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from farspan.kernels.transfer import Download, upload
from farspan.model_worker.runner.executor import Executor
from farspan.model_worker.runner.outputs import TokenLogprobs
from farspan.model_worker.sampling import Sampler
from farspan.model_worker.scheduling.sequence import Chunk, Sequence

_SLICE_ROWS = 128  # their logits take 100 MB at M3's vocabulary


@dataclass(frozen=True, slots=True)
class ScoredSlice:
    """The logprobs of consecutive prompt tokens, on their way to the host."""

    sequence: Sequence
    download: Download

    def wait(self) -> list[TokenLogprobs]:
        return [TokenLogprobs(*row) for row in zip(*(it.tolist() for it in self.download.wait()), strict=True)]


def score_chunk(executor: Executor, sampler: Sampler, chunk: Chunk, first_output: int) -> Iterator[ScoredSlice]:
    """Queue the work for a chunk of the step that has just been run."""
    device, sequence = executor.model.ops.device, chunk.sequence
    for offset in range(0, len(chunk.scored), _SLICE_ROWS):
        positions, first = chunk.scored[offset : offset + _SLICE_ROWS], first_output + offset
        token_ids = upload(np.array(sequence.token_ids[positions.start + 1 : positions.stop + 1], np.int64), device)
        logits = executor.logits(first, first + len(positions))
        yield ScoredSlice(sequence, Download(sampler.score(logits, token_ids, sequence.num_top_logprobs), device))
