"""Copies between the host and the device that do not hold up the host.

Pinned buffers come from torch's caching allocator, which does not hand one out again while a copy of it is under way.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from farspan.model_worker.request import TokenLogprobs
from farspan.model_worker.sampling import Sampled


def upload(columns: list[list[int]], device: torch.device) -> Tensor:
    """The columns end to end, as int64, in one copy."""
    packed = array("q")
    for column in columns:
        packed.fromlist(column)
    tensor = torch.frombuffer(packed, dtype=torch.int64)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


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
        self._fields = [field.to("cpu", non_blocking=True) for field in fields if field is not None]
        self._copied = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait(self) -> list[tuple[Draw]]:
        """Block until this step has run, but not for any step launched after it."""
        if self._copied is not None:
            self._copied.synchronize()
        return [(Draw(*row),) for row in zip(*(field.tolist() for field in self._fields), strict=True)]
