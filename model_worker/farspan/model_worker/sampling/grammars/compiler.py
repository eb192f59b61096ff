"""llguidance behind the sampler's `Grammar` and `Matcher`."""

from collections.abc import Collection, Sequence

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from farspan.checkpoint.vocabulary import Vocabulary
from farspan.common.guidance import new_matcher, new_tokenizer
from farspan.model_worker.sampling.grammars.errors import GrammarError
from farspan.model_worker.sampling.grammars.source import GrammarSource
from farspan.model_worker.sampling.grammars.structural_tags import as_lark

# With more, a mask can take tens of milliseconds with no warning, and all of a request's choices reach it in one step.
_MANY_TERMINALS = 1000


def _token_bits(is_set: NDArray[np.bool_]) -> NDArray[np.int32]:
    return np.packbits(np.pad(is_set, (0, -len(is_set) % 32)), bitorder="little").view("<i4")


class _Matcher:
    def __init__(
        self, matcher: LLMatcher, is_text: NDArray[np.bool_], stop_token_ids: Sequence[int], is_slow: bool
    ) -> None:
        self.is_slow = is_slow
        is_stop = np.zeros_like(is_text)
        is_stop[list(stop_token_ids)] = True
        self._matcher = matcher
        self._stop_ids = frozenset(stop_token_ids)
        self._text_bits, self._stop_bits = _token_bits(is_text & ~is_stop), _token_bits(is_stop)
        self._end_id = len(is_text)

    def accept(self, token_id: int) -> bool:
        return token_id not in self._stop_ids and self._matcher.consume_token(token_id)

    def fill(self, bits: NDArray[np.int32]) -> None:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():  # nothing fits, or the grammar is past llguidance's limits
            bits[:] = 0
            return
        np.bitwise_and(np.frombuffer(mask, "<i4", len(bits)), self._text_bits, out=bits)
        if mask[self._end_id // 8] >> self._end_id % 8 & 1:
            bits |= self._stop_bits


class CompiledGrammar:
    def __init__(self, matcher: LLMatcher, is_text: NDArray[np.bool_], is_slow: bool) -> None:
        self._is_slow = is_slow
        self._matcher = matcher
        self._is_text = is_text

    def start(self, stop_token_ids: Sequence[int]) -> _Matcher:
        return _Matcher(self._matcher.deep_copy(), self._is_text, stop_token_ids, self._is_slow)


class Compiler:
    """The grammar compiler for one vocabulary, in which no special token but the markers can be sampled."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int, marker_ids: Collection[int]) -> None:
        banned = vocabulary.special_ids.difference(marker_ids)
        tokens = [b"" if index in banned else token for index, token in enumerate(vocabulary.token_bytes[:vocab_size])]
        self.token_bytes = tokens + [b""] * (vocab_size - len(tokens))
        self.token_ids = {token: index for index, token in enumerate(tokens)}
        self._is_text = np.array([bool(token) for token in self.token_bytes])
        self._tokenizer = new_tokenizer(self.token_bytes)

    def compile(self, source: GrammarSource) -> CompiledGrammar:
        try:
            matcher = new_matcher(self._tokenizer, source.lark or as_lark(source.format_json), source.user_lark)
        except ValueError as error:
            raise GrammarError(source.param, f"cannot be enforced: {error}") from None
        matcher.compute_bitmask()  # here, so that every copy begins with the lexer states that it builds
        return CompiledGrammar(matcher, self._is_text, source.lark.count("\nT") > _MANY_TERMINALS)
