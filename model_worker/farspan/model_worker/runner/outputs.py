"""What the sampler drew, as the host sees it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from farspan.kernels.transfer import Download
from farspan.model_worker.engine.request import TokenLogprobs
from farspan.model_worker.sampling import Sampled


@dataclass(frozen=True, slots=True)
class Draw:
    """One row of `Sampled`, on the host."""

    token_id: int
    failed: bool
    logprob: float = 0.0
    top_token_ids: Sequence[int] = ()
    top_logprobs: Sequence[float] = ()

    def logprobs(self, num_top: int) -> TokenLogprobs:
        return TokenLogprobs(self.logprob, list(self.top_token_ids[:num_top]), list(self.top_logprobs[:num_top]))


class PendingDraws:
    """A step's draws on their way to the host. A step that samples nothing has none, and still has an end."""

    def __init__(self, sampled: Sampled | None, device: torch.device) -> None:
        fields: tuple[Tensor | None, ...] = ()
        if sampled is not None:
            fields = (sampled.token_ids, sampled.failed, sampled.logprobs, sampled.top_token_ids, sampled.top_logprobs)
        self._download = Download([field for field in fields if field is not None], device)

    def wait(self) -> list[tuple[Draw]]:
        return [(Draw(*row),) for row in zip(*(field.tolist() for field in self._download.wait()), strict=True)]
