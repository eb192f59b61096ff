"""Chooses how many draft tokens to verify, from their acceptance rates and from what a token adds to a step."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from farspan.model_worker.layers.base import Cost
from farspan.model_worker.scheduling import sequence as scheduling
from farspan.model_worker.speculation.drafter import Draft

_REQUEST_LEARNING_RATE = 0.1
_ENGINE_LEARNING_RATE = 0.01


class Acceptance:
    """Running acceptance rates by confidence bucket. A request starts from the engine's, and then follows its own."""

    def __init__(self, prior_acceptance_rates: Sequence[float]) -> None:
        self._engine = list(prior_acceptance_rates)
        self._requests: WeakKeyDictionary[scheduling.Sequence, list[float]] = WeakKeyDictionary()

    def acceptance_rates(self, sequence: scheduling.Sequence) -> list[float]:
        return self._requests.get(sequence) or self._requests.setdefault(sequence, list(self._engine))

    def record(self, draft: Draft, sampled_ids: Sequence[int]) -> None:
        """Update the rates. The last sampled token also judges an unverified draft, so an unused bucket can recover."""
        for drafted, bucket, sampled in zip(draft.token_ids, draft.buckets, sampled_ids, strict=False):
            for rates, speed in (
                (draft.acceptance_rates, _REQUEST_LEARNING_RATE),
                (self._engine, _ENGINE_LEARNING_RATE),
            ):
                rates[bucket] += speed * ((drafted == sampled) - rates[bucket])


@dataclass(frozen=True, slots=True)
class StepCost:
    """A step's time in weights read, from the model's geometry. It is not measured, so noise cannot affect it."""

    model: Cost
    multiplications_per_read: float

    def times(self, chunks: list[scheduling.Chunk], max_extra: int) -> NDArray[np.float64]:
        """The time of a step with these chunks and 0, 1, ... `max_extra` drafted tokens."""
        num_tokens = sum(chunk.end - chunk.start for chunk in chunks) + np.arange(max_extra + 1)
        model, positions = self.model, sum(chunk.end for chunk in chunks)
        unused = 1 - model.routed_weights_per_token / max(1, model.routed_weights)  # of the experts, by one token
        reading = model.routed_weights * (1 - unused**num_tokens)
        reading += model.weights + model.head_weights + model.cache_reads_per_position * positions
        per_token = model.multiplications + model.head_weights
        per_token += model.multiplications_per_position * positions // len(chunks)
        times: NDArray[np.float64] = np.hypot(reading, num_tokens * (per_token / self.multiplications_per_read))
        return times


def min_acceptance(times: NDArray[np.float64], num_tokens: int, num_drafts: int, round_cost: float) -> float:
    """The acceptance at which a draft token saves as much time as it costs, at this step's lowest cost a token."""
    price = min(times[1] - times[0], (times[-1] - times[0]) / (len(times) - 1))
    return float((price + round_cost / num_drafts) * num_tokens / times[0])


def best_lengths(drafts: list[Draft], times: NDArray[np.float64], num_tokens: int) -> list[int]:
    """How much of each draft to check, for the most tokens expected in a unit of time."""
    cumulative_acceptance = np.fromiter(
        chain.from_iterable(draft.cumulative_acceptance for draft in drafts), np.float64
    )
    order = np.argsort(
        -cumulative_acceptance, kind="stable"
    )  # keeps each draft's own order, since its cumulative_acceptance never rise
    expected = num_tokens + np.concatenate([[0.0], cumulative_acceptance[order].cumsum()])
    chosen = order[: int(np.argmax(expected / times[: len(expected)]))]
    owners = np.repeat(np.arange(len(drafts)), [len(draft.cumulative_acceptance) for draft in drafts])
    lengths: list[int] = np.bincount(owners[chosen], minlength=len(drafts)).tolist()
    return lengths
