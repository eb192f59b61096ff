"""What is remembered of one request."""

import time
from dataclasses import dataclass, field

from farspan.protos.v1.common_pb2 import FinishReason
from farspan.services.gateway.history.fingerprint import Fingerprint
from farspan.services.gateway.requests.generation import Generation
from farspan.services.gateway.requests.placement import Placement


@dataclass(eq=False, slots=True)
class Record:
    """A request's counts and times, as of its last `update`. Times are `time.monotonic()`."""

    number: int
    request_id: str
    fingerprint: Fingerprint
    num_prompt_tokens: int
    scores_prompt: bool = False
    arrived_at: float = 0.0
    prepared_at: float = 0.0
    sent_at: float = 0.0
    first_token_at: float | None = None
    updated_at: float = 0.0
    prefill_s: float = 0.0
    placement: Placement = field(default_factory=Placement)
    num_cached_tokens: int = 0
    num_matched_tokens: int = 0
    num_output_tokens: int = 0
    num_failovers: int = 0
    status: str = "running"

    def update(self, generation: Generation) -> None:
        self.updated_at, self.first_token_at = time.monotonic(), generation.first_token_at
        self.prefill_s = generation.prefill_s
        self.placement, self.num_failovers = generation.placement, generation.num_failovers
        self.num_cached_tokens = generation.num_first_cached_tokens
        self.num_matched_tokens = generation.num_matched_tokens
        self.num_output_tokens = sum(choice.num_parsed_tokens for choice in generation.choices)

    def finish(self, generation: Generation) -> None:
        self.update(generation)
        if generation.is_over:
            self.status = FinishReason.Name(generation.choices[0].finish_reason).removeprefix("FINISH_REASON_").lower()
        else:
            self.status = generation.error.status.name if generation.error else "cancelled"

    def stages(self) -> dict[str, float]:
        """The seconds that each stage took, in order. They add up to the request's time."""
        ends = {"preprocess": self.prepared_at, "route": self.sent_at}
        if self.first_token_at is None:
            ends["waiting"] = self.updated_at
        else:
            ends["queue"] = max(self.sent_at, self.first_token_at - self.prefill_s)
            ends |= {"prefill": self.first_token_at, "decode": self.updated_at}
        stages, start = {}, self.arrived_at
        for name, end in ends.items():
            stages[name], start = max(0.0, end - start), max(start, end)
        return stages
