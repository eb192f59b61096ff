"""What the repetition, presence and frequency penalties know of each request's tokens. It stays on the device."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from farspan.kernels.interface.sampling_settings import HISTORY_SLOT, Settings
from farspan.kernels.transfer import upload
from farspan.model_worker.sampling.params import SamplingParams

_FLOAT32 = np.finfo(np.float32)


def has_penalties(params: SamplingParams) -> bool:
    return params.repetition_penalty != 1 or params.presence_penalty != 0 or params.frequency_penalty != 0


def effective_repetition_penalty(penalty: float) -> float:
    """The nearest value that float32 holds as neither 0 nor infinity."""
    return min(max(penalty, float(_FLOAT32.tiny)), float(_FLOAT32.max))


class TokenHistory:
    """A row of counts for each penalized request: twice a token's uses in the output, plus 1 if the prompt has it.

    Slot 0 is never read. Requests without penalties record into it, so one scatter serves a mixed batch.
    """

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self.counts = torch.zeros(1, vocab_size, dtype=torch.int32, device=device)
        self._free_slots: list[int] = []

    def acquire(self, prompt_ids: NDArray[np.int64], output_ids: NDArray[np.int64]) -> int:
        if not self._free_slots:
            size = len(self.counts)
            self.counts = torch.cat([self.counts, torch.empty_like(self.counts)])
            self._free_slots += range(size, 2 * size)
        counts = 2 * np.bincount(output_ids, minlength=self.counts.shape[1]).astype(np.int32)
        counts[prompt_ids] |= 1
        slot = self._free_slots.pop()
        self.counts[slot] = upload(counts, self.counts.device)
        return slot

    def release(self, slot: int) -> None:
        self._free_slots.append(slot)

    def record(self, settings: Settings, token_ids: Tensor) -> None:
        cells = token_ids.add(settings.table[:, HISTORY_SLOT].long(), alpha=self.counts.shape[1])
        self.counts.view(-1).index_add_(0, cells, self.counts.new_full(cells.shape, 2))
