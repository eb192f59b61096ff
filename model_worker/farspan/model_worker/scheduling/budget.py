"""How a step's time is shared between prefills."""

import math
from dataclasses import dataclass

from farspan.model_worker.scheduling.sequence import Chunk, Sequence


@dataclass(frozen=True, slots=True)
class _Allowance:
    """What a step may spend on prefills: the lower of two limits, but enough to outweigh reading the weights."""

    token_budgets: float
    seconds: float
    min_cost: float


_ALONE = _Allowance(4.0, 2.0, 512)  # only a request that has yet to arrive can be kept waiting
_AMONG_PREFILLS = _Allowance(1.0, 1.0, 512)
_AMONG_DECODES = _Allowance(0.25, 0.25, 256)  # each decode waits this long for its next token

_SHORT_STEPS = 20  # for so long after a stream has ended beside a prefill, its client's next request is expected
_MIN_TIMED_COST = 200  # a smaller step says more about fixed costs than about the rate
_OLDEST_FRACTION = 0.25
_FINISHING_SLACK = 1.25  # a step runs over by this much to end a prompt, since a small last chunk rereads the weights
_MIN_CHUNK_TOKENS = 16  # shorter chunks take no less time: they are bound by reading the cache


@dataclass(slots=True)
class StepBudget:
    """A step's limits: in tokens, for memory, and in cost, for time. The unit of cost is one token at position 0."""

    max_tokens: int
    attention_breakeven_len: float = math.inf  # the position at which a token costs 2; cost grows linearly
    cost_per_second: float = 0.0  # follows the steps that are timed; until the first, chunks are small
    _num_short_steps: int = 0

    def cost(self, start: int, count: int) -> float:
        return count * (1 + (start + count / 2) / self.attention_breakeven_len)

    def record(self, chunks: list[Chunk], duration_s: float) -> None:
        """Learn the device's speed from a step that has run."""
        cost = sum(self.cost(chunk.start, chunk.end - chunk.start) for chunk in chunks if chunk.end - chunk.start > 1)
        cost += sum(chunk.encoder_cost for chunk in chunks)
        if cost >= _MIN_TIMED_COST and duration_s > 0:
            rate = cost / duration_s
            self.cost_per_second = (self.cost_per_second + rate) / 2 if self.cost_per_second else rate

    def allocate_tokens(self, prefills: list[Sequence], num_decodes: int) -> dict[Sequence, int]:
        """Tokens for each of `prefills`, given oldest first, in a step where `num_decodes` others take one each.

        The oldest always advances, so none starves. The rest of the budget goes by priority, and then to those closest
        to their first token.
        """
        if not prefills:
            self._num_short_steps = 0
            return {}
        self._num_short_steps = _SHORT_STEPS if num_decodes else max(0, self._num_short_steps - 1)
        allowance = _AMONG_DECODES if self._num_short_steps else _AMONG_PREFILLS if len(prefills) > 1 else _ALONE
        limit = min(allowance.token_budgets * self.max_tokens, allowance.seconds * self.cost_per_second)
        cost_left = max(limit, allowance.min_cost)
        tokens_left = self.max_tokens - num_decodes
        oldest = prefills[0]
        kept_tokens = self._fit(oldest, math.ceil(tokens_left * _OLDEST_FRACTION), cost_left * _OLDEST_FRACTION)
        kept_cost = min(self._next_cost(oldest, kept_tokens), cost_left * _OLDEST_FRACTION)
        tokens_left, cost_left = tokens_left - kept_tokens, cost_left - kept_cost
        grants = {}
        for sequence in sorted(prefills, key=lambda it: (it.priority, self._next_cost(it, it.num_uncomputed))):
            if sequence is oldest:
                tokens_left, cost_left = tokens_left + kept_tokens, max(cost_left, 0) + kept_cost
            if tokens_left > 0 and cost_left > 0:
                grants[sequence] = count = self._fit(sequence, tokens_left, cost_left)
                tokens_left -= count
                cost_left -= self._next_cost(sequence, count)
        return grants

    def _next_cost(self, sequence: Sequence, count: int) -> float:
        return self.cost(sequence.num_computed, count) + sequence.encoder_cost(count)

    def _fit(self, sequence: Sequence, max_tokens: int, max_cost: float) -> int:
        """The length of the sequence's next chunk. A pass of the tower cannot be cut, so a chunk may have one."""
        start, count = sequence.num_computed, self._fit_text(sequence, max_tokens, max_cost)
        spent = 0.0
        for position, cost in sequence.media.encoder_costs(start, start + count):
            if spent and self.cost(start, position - start) + spent + cost > max_cost:
                return position - start
            spent += cost
        return count

    def _fit_text(self, sequence: Sequence, max_tokens: int, max_cost: float) -> int:
        if self.cost(sequence.num_computed, sequence.num_uncomputed) <= _FINISHING_SLACK * max_cost:
            return min(sequence.num_uncomputed, max_tokens)
        first = 1 + sequence.num_computed / self.attention_breakeven_len
        # The inverse of `cost`.
        affordable = 2 * max_cost / (first + math.sqrt(first**2 + 2 * max_cost / self.attention_breakeven_len))
        return min(sequence.num_uncomputed, max_tokens, max(math.ceil(affordable), _MIN_CHUNK_TOKENS))
