"""What a way of guessing tokens must provide."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from farspan.kernels.specs import LayerCache
from farspan.model_worker.sampling import SamplingState
from farspan.model_worker.scheduling.sequence import Chunk


@dataclass(slots=True)
class Draft:
    """The draft tokens that follow a decode's chunk, in its lookahead slots."""

    chunk: Chunk
    sampling: SamplingState
    chances: list[float]  # by grade: how often this request has accepted such a token, given all before it
    min_survival: float  # below this, another token is not worth guessing
    token_ids: list[int] = field(default_factory=list)
    grades: list[int] = field(default_factory=list)
    survivals: list[float] = field(default_factory=list)  # for each token, the chance that it is accepted

    @property
    def wants_more(self) -> bool:
        return (
            len(self.token_ids) < self.chunk.num_lookahead_tokens and (self.survivals or [1.0])[-1] >= self.min_survival
        )

    def add(self, token_id: int, grade: int) -> None:
        self.survivals.append((self.survivals or [1.0])[-1] * self.chances[grade])
        self.token_ids.append(token_id)
        self.grades.append(grade)


@dataclass(frozen=True, slots=True)
class Computed:
    """The tokens of a chunk that stand after a step: its own, and the drafted ones that were accepted."""

    chunk: Chunk
    first_row: int  # in the step's taps
    next_token_ids: list[int]  # for each token from `chunk.start` on, the one that follows it


class Drafter(Protocol):
    """Proposes draft tokens. It can change only a reply's speed, since the model samples every token itself."""

    @property
    def prior_chances(self) -> Sequence[float]:
        """A drafter grades each guess by how sure it is. This is each grade's chance before any has been checked."""

    @property
    def round_cost(self) -> float:
        """The time to guess one more token for a batch, in weights read."""

    @property
    def caches(self) -> Sequence[LayerCache]:
        """Its own, with the target's page numbers. Their pages move between tiers with the target's."""

    @property
    def caches_identity(self) -> str:
        """A digest of all that decides their contents, beside the target."""

    def propose(self, drafts: list[Draft]) -> None:
        """Add tokens to each draft while it wants more and there is a guess."""

    def observe(self, computed: list[Computed], taps: tuple[Tensor, ...]) -> None:
        """Called after every step, with every chunk. It comes before the step's tokens join their sequences."""
