"""What goes into the engine and what comes out."""

from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
from numpy.typing import ArrayLike

from farspan.model_worker.multimodal.item import MediaItem
from farspan.model_worker.sampling import SamplingParams


@dataclass(frozen=True, slots=True)
class Request:
    id: Hashable
    prompt_ids: ArrayLike
    params: SamplingParams = field(default_factory=SamplingParams)
    generated_ids: ArrayLike = ()  # output of an earlier attempt, which this one continues
    block_hashes: Sequence[bytes] = ()  # of the prompt's full blocks; the engine computes them if there are none
    cache_salt: str = ""
    media: Sequence[MediaItem] = ()  # in the order of their placeholders


class Ending(Enum):
    STOP = auto()  # a stop token was drawn
    LENGTH = auto()  # `max_tokens` or the end of the context was reached
    FAILED = auto()  # no token could be drawn
    STUCK = auto()  # its grammar allows none
    LOST = auto()  # it does not fit on the device, and the disk tier cannot keep its blocks


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    logprob: float
    top_token_ids: list[int]
    top_logprobs: list[float]


@dataclass(slots=True)
class Timings:
    """As `time.time_ns()` gives them; 0 until they happen."""

    arrived_ns: int
    scheduled_ns: int = 0
    first_token_ns: int = 0


@dataclass(slots=True)
class SpeculationCounts:
    """Since start-up."""

    num_drafts: int = 0  # steps that checked at least one drafted token
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0

    def add(self, num_drafted: int, num_accepted: int) -> None:
        self.num_drafts += 1
        self.num_draft_tokens += num_drafted
        self.num_accepted_tokens += num_accepted


@dataclass(slots=True)
class Output:
    """What a step adds to one request. The last output of every request that is not cancelled has an `ending`."""

    request_id: Hashable
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # one for each token, if asked for
    ending: Ending | None = None
    num_cached_tokens: int = 0  # of the prompt
    num_preemptions: int = 0
    num_draft_tokens: int = 0  # so far
    num_accepted_tokens: int = 0  # of those
    timings: Timings | None = field(default=None, compare=False)  # None only for a request that ended on arrival


def checked_token_ids(name: str, token_ids: ArrayLike, vocab_size: int) -> "array[int]":
    values = np.asarray(token_ids)
    if values.size and (values.ndim != 1 or values.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be a list of integers")
    outside = values[(values < 0) | (values >= vocab_size)]
    if outside.size:
        raise ValueError(f"{name} holds token {outside[0]}, outside the vocabulary of {vocab_size}")
    return array("i", values.astype(np.intc).tobytes())
