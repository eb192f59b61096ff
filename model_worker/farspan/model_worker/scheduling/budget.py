"""How a step's time is shared between prefills."""

import math
from dataclasses import dataclass

from farspan.model_worker.scheduling.sequence import Sequence

# What prefills may cost in one step, as a multiple of the token budget.
_ALONE = 4.0  # only a request that has yet to arrive can be kept waiting
_AMONG_PREFILLS = 1.0
_AMONG_STREAMS = 0.25  # each stream waits this long for its next token
_MIN_COST = 256.0  # below this, a step's fixed costs dominate

_OLDEST_SHARE = 0.25
_MIN_CHUNK_TOKENS = 16  # shorter chunks take no less time: they are bound by reading the cache


@dataclass(frozen=True, slots=True)
class StepBudget:
    """A step is bounded in tokens, for memory, and in cost, for time. The unit of cost is one token at depth 0."""

    max_tokens: int
    doubling_depth: float = math.inf  # the position at which a token costs 2; cost grows linearly with position

    def cost(self, start: int, end: int) -> float:
        return (end - start) * (1 + (start + end) / 2 / self.doubling_depth)

    def share(self, prefills: list[Sequence], num_streams: int) -> dict[Sequence, int]:
        """Tokens for each of `prefills`, given oldest first, in a step where `num_streams` others take one each.

        The oldest always advances, so none starves. The rest of the budget goes to those closest to their first token.
        """
        if not prefills:
            return {}
        multiple = _AMONG_STREAMS if num_streams else _AMONG_PREFILLS if len(prefills) > 1 else _ALONE
        cost_left = max(_MIN_COST, multiple * self.max_tokens)
        tokens_left = self.max_tokens - num_streams
        grants: dict[Sequence, int] = {}
        by_work_left = sorted(prefills, key=lambda sequence: self.cost(sequence.num_computed, sequence.num_tokens))
        for sequence, fraction in [(prefills[0], _OLDEST_SHARE), *((sequence, 1.0) for sequence in by_work_left)]:
            if tokens_left <= 0 or cost_left <= 0:
                break
            start = sequence.num_computed + grants.get(sequence, 0)
            affordable = max(self._affordable(start, cost_left * fraction), _MIN_CHUNK_TOKENS)
            count = min(sequence.num_tokens - start, affordable, math.ceil(tokens_left * fraction))
            grants[sequence] = grants.get(sequence, 0) + count
            tokens_left -= count
            cost_left -= self.cost(start, start + count)
        return grants

    def _affordable(self, start: int, cost: float) -> int:
        """Solve `self.cost(start, start + count) == cost` for count, rounding up."""
        first = 1 + start / self.doubling_depth
        return math.ceil(2 * cost / (first + math.sqrt(first**2 + 2 * cost / self.doubling_depth)))
