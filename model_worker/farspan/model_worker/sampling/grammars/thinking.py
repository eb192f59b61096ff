"""`thinking_token_budget`: once the reasoning has had its tokens, only its closing marker can be sampled."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from farspan.model_worker.sampling.grammars.compiler import Compiler
from farspan.model_worker.sampling.grammars.source import ThinkingBudget
from farspan.model_worker.sampling.params import Grammar, Matcher

_MAX_TOKENS_TO_END_CHARACTER = 3


@dataclass(frozen=True, slots=True)
class BudgetedGrammar:
    """A grammar, or free output, whose reasoning has a budget."""

    grammar: Grammar | None
    budget: ThinkingBudget
    vocabulary: Compiler

    def start(self, stop_token_ids: Sequence[int]) -> Matcher:
        return _BudgetMatcher(
            self.grammar.start(stop_token_ids) if self.grammar else None, self.budget, self.vocabulary
        )


class _BudgetMatcher:
    def __init__(self, inner: Matcher | None, budget: ThinkingBudget, vocabulary: Compiler) -> None:
        self.is_slow = inner is not None and inner.is_slow
        self._inner = inner
        self._budget = budget
        self._vocabulary = vocabulary
        self._ends = (budget.closer, *budget.enders)
        self._lead = b"" if budget.opener else None  # the output, while it may still become the opener
        self._is_open = not budget.opener
        self._tail = b""  # enough of the reasoning's end to find a marker that spans tokens
        self._num_tokens = 0

    def accept(self, token_id: int) -> bool:
        text = self._vocabulary.token_bytes[token_id]
        if self._is_open:
            self._num_tokens += 1
            self._add_reasoning(text)
        elif self._lead is not None:
            lead, opener = (self._lead + text).lstrip(), self._budget.opener
            self._lead = lead if opener[:-1].startswith(lead) else None
            if lead.startswith(opener):
                self._add_reasoning(lead.removeprefix(opener))
        return self._inner is None or self._inner.accept(token_id)

    def fill(self, bits: NDArray[np.int32]) -> None:
        if self._inner:
            self._inner.fill(bits)
        else:
            bits[:] = -1
        excess = self._num_tokens - self._budget.max_tokens
        if not self._is_open or excess < 0 or (excess < _MAX_TOKENS_TO_END_CHARACTER and self._is_in_character()):
            return
        if (token_id := self._next_of_closer(bits.view(np.uint8))) is not None:
            bits[:] = 0
            bits.view(np.uint8)[token_id // 8] = 1 << token_id % 8

    def _add_reasoning(self, text: bytes) -> None:
        tail = self._tail + text
        self._is_open = not any(end in tail for end in self._ends)
        self._tail = tail[-max(4, *map(len, self._ends)) :]

    def _is_in_character(self) -> bool:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        decoder.decode(self._tail)
        return bool(decoder.getstate()[0])

    def _next_of_closer(self, allowed: NDArray[np.uint8]) -> int | None:
        """The longest allowed token that continues the closer."""
        closer = self._budget.closer
        written = max((size for size in range(len(closer)) if self._tail.endswith(closer[:size])), default=0)
        for end in range(len(closer), written, -1):
            token_id = self._vocabulary.token_ids.get(closer[written:end])
            if token_id is not None and allowed[token_id // 8] >> token_id % 8 & 1:
                return token_id
        return None
