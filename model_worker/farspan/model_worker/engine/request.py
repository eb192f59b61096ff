"""What goes into the engine and what comes out."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum

from numpy.typing import ArrayLike

from farspan.model_worker.multimodal.item import MediaItem
from farspan.model_worker.runner.outputs import TokenLogprobs
from farspan.model_worker.sampling import SamplingParams
from farspan.model_worker.scheduling.peers import KVSource


@dataclass(frozen=True, slots=True)
class EngineInfo:
    model_identity: str
    architecture: str
    backend: str
    dtype: str
    vocab_size: int
    max_model_len: int
    accepts_media: bool = False
    arithmetic: str = ""  # what decides a result's bits, beside the model's identity
    weights_identity: str = ""
    cache_layout: str = ""
    kv_transport: str = ""
    role: str = "both"
    prefix_caching_disabled: bool = False


@dataclass(frozen=True, slots=True)
class Request:
    id: Hashable
    prompt_ids: ArrayLike
    params: SamplingParams = field(default_factory=SamplingParams)
    generated_ids: ArrayLike = ()  # output of an earlier attempt, which this one continues
    block_hashes: Sequence[bytes] = ()  # of the prompt's full blocks; the engine computes them if there are none
    cache_salt: str = ""
    media: Sequence[MediaItem] = ()  # in the order of their placeholders
    num_scored_tokens: int = 0  # prompt logprobs that an earlier attempt has given
    forks: Sequence["Request"] = ()  # its other choices, which have the same prompt
    group: Hashable = None  # the same for the prompts of one client request
    priority: int = 0  # lower goes first
    queued_at: float = field(default_factory=time.monotonic)  # for a resumed request, when its first attempt was
    source: KVSource | None = None  # a peer that has the prompt's blocks, or is computing them
    lease_id: str = ""  # makes it a prefill-only request, whose one output is its end


class FinishReason(Enum):
    """Why a request ended. The values are what traces call them."""

    STOP = "stop"  # a stop token was sampled
    LENGTH = "length"  # `max_tokens` or the end of the context was reached
    SAMPLING_FAILED = "failed"  # the logits held NaN, or every token was masked
    GRAMMAR_DEAD_END = "stuck"  # its grammar allows no token
    KV_LOAD_FAILED = "lost"  # it does not fit on the device, and the disk tier cannot keep its blocks


@dataclass(slots=True)
class Timings:
    """A request's milestones, in `time.time_ns()`. Each is 0 until it happens."""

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
        self.num_drafts += num_drafted > 0
        self.num_draft_tokens += num_drafted
        self.num_accepted_tokens += num_accepted


@dataclass(slots=True)
class Output:
    """What a step adds to one request. The last output of a request that is not cancelled has a finish reason."""

    request_id: Hashable
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # one for each token, if asked for
    finish_reason: FinishReason | None = None
    num_cached_tokens: int = 0  # of the prompt
    num_matched_tokens: int = 0  # of a hybrid model: more than those, if the match went past its last resume point
    num_preemptions: int = 0
    num_draft_tokens: int = 0  # so far
    num_accepted_tokens: int = 0  # of those
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)  # an output that has these has nothing else
    timings: Timings | None = field(default=None, compare=False)  # None only for a request that ended on arrival
    failure: str = ""  # the cause of KV_LOAD_FAILED
