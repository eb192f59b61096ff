"""The interface of a drafter."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from farspan.model_worker.sampling import SamplingState
from farspan.model_worker.scheduling.sequence import Chunk


@dataclass(slots=True)
class Draft:
    """The draft tokens that follow a decode's chunk, in its lookahead slots."""

    chunk: Chunk
    sampling: SamplingState
    acceptance_rates: list[float]  # this request's, by bucket, given that all earlier tokens are accepted
    min_acceptance: float  # below this, another token is not worth drafting
    token_ids: list[int] = field(default_factory=list)
    buckets: list[int] = field(default_factory=list)
    cumulative_acceptance: list[float] = field(default_factory=list)  # each token's chance of being accepted

    @property
    def wants_more(self) -> bool:
        return (
            len(self.token_ids) < self.chunk.num_lookahead_tokens
            and (self.cumulative_acceptance or [1.0])[-1] >= self.min_acceptance
        )

    def add(self, token_id: int, bucket: int) -> None:
        self.cumulative_acceptance.append((self.cumulative_acceptance or [1.0])[-1] * self.acceptance_rates[bucket])
        self.token_ids.append(token_id)
        self.buckets.append(bucket)


@dataclass(frozen=True, slots=True)
class Computed:
    """The tokens of a chunk that stand after a step: its own, and the drafted ones that were accepted."""

    chunk: Chunk
    first_row: int  # in the step's aux hidden states
    next_token_ids: list[int]  # for each token from `chunk.start` on, the one that follows it


class Drafter(Protocol):
    """Proposes draft tokens. It can change only a reply's speed, since the model samples every token itself."""

    @property
    def prior_acceptance_rates(self) -> Sequence[float]:
        """The starting rate of each confidence bucket, which is how sure the drafter is of a token."""

    @property
    def round_cost(self) -> float:
        """The time to draft one more token for a batch, in weights read."""

    def propose(self, drafts: list[Draft]) -> None:
        """Add tokens to each draft while it wants more and there is one to propose."""

    def observe(self, computed: list[Computed], aux_states: tuple[Tensor, ...]) -> None:
        """Called after every step, with every chunk. It comes before the step's tokens join their sequences."""


class PaddedDrafter:
    """A drafter whose drafts are filled up with token 0, so that a dummy run has the largest step."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter, self.observe = drafter, drafter.observe
        self.prior_acceptance_rates, self.round_cost = drafter.prior_acceptance_rates, drafter.round_cost

    def propose(self, drafts: list[Draft]) -> None:
        self._drafter.propose(drafts)
        for draft in drafts:
            while draft.wants_more:
                draft.add(0, 0)
