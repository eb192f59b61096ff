"""How many guesses are worth checking: that depends on how often they are right, and on what a token adds to a step."""

from collections.abc import Sequence
from itertools import chain
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from farspan.model_worker.models.spec import ModelSpec, MoeSpec
from farspan.model_worker.scheduling import sequence as scheduling
from farspan.model_worker.speculation.drafter import Draft

# The multiplications that a device does in the time that it reads one 16-bit weight.
_MULTIPLICATIONS_PER_READ = {"cpu": 5.0, "cuda": 250.0}
_REQUEST_LEARNING_RATE = 0.1
_ENGINE_LEARNING_RATE = 0.01


class Acceptance:
    """Running rates of acceptance by grade. A request starts from the engine's, and then follows its own."""

    def __init__(self, prior_chances: Sequence[float]) -> None:
        self._engine = list(prior_chances)
        self._requests: WeakKeyDictionary[scheduling.Sequence, list[float]] = WeakKeyDictionary()

    def chances(self, sequence: scheduling.Sequence) -> list[float]:
        return self._requests.get(sequence) or self._requests.setdefault(sequence, list(self._engine))

    def record(self, draft: Draft, drawn_ids: Sequence[int]) -> None:
        """The last token drawn also judges a guess that was not checked, so a grade that is out of use can recover."""
        for guess, grade, drawn in zip(draft.token_ids, draft.grades, drawn_ids, strict=False):
            for rates, speed in ((draft.chances, _REQUEST_LEARNING_RATE), (self._engine, _ENGINE_LEARNING_RATE)):
                rates[grade] += speed * ((guess == drawn) - rates[grade])


class StepCost:
    """A step's time in weights read, from the model's geometry. No clock has a say, so noise cannot mislead it."""

    def __init__(self, spec: ModelSpec, device_type: str) -> None:
        head = spec.vocab_size * spec.hidden_size
        self._multiplications_per_read = _MULTIPLICATIONS_PER_READ[device_type]
        self._per_token = spec.multiplications_per_token + head
        self._per_token_and_position = spec.multiplications_per_token / spec.doubling_depth
        self._always_read = head
        self._routed = self._read_per_position = 0
        self._share_missed = 0.0  # of the routed experts, by one token
        for layer in spec.layers:
            attention, mlp = layer.attention, layer.mlp
            widths = sum(attention.projection_widths) + attention.num_heads * attention.head_dim
            expert = 3 * spec.hidden_size * mlp.width
            self._always_read += spec.hidden_size * widths
            self._always_read += expert * (mlp.routing.num_shared if isinstance(mlp, MoeSpec) else 1)
            self._read_per_position += (
                attention.indexer.head_dim if attention.indexer else attention.cached_values_per_token
            )
            if isinstance(mlp, MoeSpec):
                self._routed += expert * mlp.num_routed
                self._share_missed = 1 - mlp.routing.top_k / mlp.num_routed

    def times(self, chunks: list[scheduling.Chunk], max_extra: int) -> NDArray[np.float64]:
        """The time of a step with these chunks and 0, 1, ... `max_extra` drafted tokens."""
        num_tokens = sum(chunk.end - chunk.start for chunk in chunks) + np.arange(max_extra + 1)
        depths = sum(chunk.end for chunk in chunks)
        reading = self._routed * (1 - self._share_missed**num_tokens)
        reading += self._always_read + self._read_per_position * depths
        per_token = self._per_token + self._per_token_and_position * depths / len(chunks)
        times: NDArray[np.float64] = np.hypot(reading, num_tokens * (per_token / self._multiplications_per_read))
        return times


def min_survival(times: NDArray[np.float64], num_tokens: int, num_drafts: int, round_cost: float) -> float:
    """The chance at which a guess pays for itself, at the lowest price that a checked token can have in this step."""
    price = min(times[1] - times[0], (times[-1] - times[0]) / (len(times) - 1))
    return float((price + round_cost / num_drafts) * num_tokens / times[0])


def best_lengths(drafts: list[Draft], times: NDArray[np.float64], num_tokens: int) -> list[int]:
    """How much of each draft to check, for the most tokens expected in a unit of time."""
    survivals = np.fromiter(chain.from_iterable(draft.survivals for draft in drafts), np.float64)
    order = np.argsort(-survivals, kind="stable")  # keeps each draft's own order, since its survivals never rise
    expected = num_tokens + np.concatenate([[0.0], survivals[order].cumsum()])
    chosen = order[: int(np.argmax(expected / times[: len(expected)]))]
    owners = np.repeat(np.arange(len(drafts)), [len(draft.survivals) for draft in drafts])
    lengths: list[int] = np.bincount(owners[chosen], minlength=len(drafts)).tolist()
    return lengths
