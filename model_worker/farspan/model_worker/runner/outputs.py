"""The sampler's results, as the host sees them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from farspan.kernels.transfer import Download
from farspan.model_worker.sampling import Sampled


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    logprob: float
    top_token_ids: list[int]
    top_logprobs: list[float]
    rank: int = 0  # for a prompt's token: 1 more than the number of likelier ones


@dataclass(frozen=True, slots=True)
class SampledToken:
    """One row of `Sampled`, on the host."""

    token_id: int
    failed: bool
    logprob: float = 0.0
    top_token_ids: Sequence[int] = ()
    top_logprobs: Sequence[float] = ()

    def logprobs(self, num_top: int) -> TokenLogprobs:
        return TokenLogprobs(self.logprob, list(self.top_token_ids[:num_top]), list(self.top_logprobs[:num_top]))


class AsyncSamplerOutput:
    """A step's sampled tokens on their way to the host. If there are none, `wait` still waits for the step."""

    def __init__(self, sampled: Sampled | None, device: torch.device) -> None:
        fields: tuple[Tensor | None, ...] = ()
        if sampled is not None:
            fields = (sampled.token_ids, sampled.failed, sampled.logprobs, sampled.top_token_ids, sampled.top_logprobs)
        self._download = Download([field for field in fields if field is not None], device)

    def wait(self) -> list[tuple[SampledToken]]:
        return [(SampledToken(*row),) for row in zip(*(field.tolist() for field in self._download.wait()), strict=True)]
