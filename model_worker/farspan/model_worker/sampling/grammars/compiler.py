"""xgrammar behind the sampler's `Grammar` and `Matcher`."""

import json
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import xgrammar
from numpy.typing import NDArray

from farspan.checkpoint.vocabulary import Vocabulary
from farspan.common.errors import one_line
from farspan.model_worker.sampling.grammars.errors import GrammarError

logger = logging.getLogger(__name__)

_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+: (Check failed: .* is false: )?")
_COUNTED_CHAR = r"::= (([^\"\\\r\n]))"
_PLAIN_CHAR = r"[^\"\\\0-\x1f]"
_NO_MAXIMUM = re.compile(r'(_characters\w*)\{(\d+), -1\} "\\""')
_REST_OF_STRING = rf'rest_of_string ::= "\"" | {_PLAIN_CHAR} rest_of_string | "\\" [\"\\/bfnrt] rest_of_string'


class _Matcher:
    def __init__(self, matcher: xgrammar.GrammarMatcher) -> None:
        self._matcher = matcher

    def accept(self, token_id: int) -> bool:
        try:
            return self._matcher.accept_token(token_id) and not self._matcher.is_terminated()
        except RuntimeError as error:
            logger.error("a grammar failed: %s", one_line(error))
            return False

    def fill(self, bits: NDArray[np.int32]) -> None:
        self._matcher.fill_next_token_bitmask(bits[None])


class CompiledGrammar:
    def __init__(self, compiled: xgrammar.CompiledGrammar) -> None:
        self._compiled = compiled
        self.num_bytes: int = compiled.memory_size_bytes

    def start(self, stop_token_ids: Sequence[int]) -> _Matcher:
        return _Matcher(xgrammar.GrammarMatcher(self._compiled, override_stop_tokens=list(stop_token_ids) or None))


class Compiler:
    """The grammar compiler for one vocabulary. Compiling releases the GIL."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int, marker_ids: Collection[int]) -> None:
        banned = vocabulary.special_ids.difference(marker_ids)  # xgrammar never allows an empty token
        tokens = [b"" if index in banned else token for index, token in enumerate(vocabulary.token_bytes[:vocab_size])]
        info = xgrammar.TokenizerInfo(tokens, xgrammar.VocabType.RAW, vocab_size=vocab_size, stop_token_ids=[])
        self._compiler = xgrammar.GrammarCompiler(info, max_threads=1, cache_enabled=False)

    def compile(self, format_json: str) -> CompiledGrammar:
        try:
            grammar = xgrammar.Grammar.from_structural_tag(_structural_tag(format_json))
            if "Length" in format_json:
                grammar = xgrammar.Grammar.from_ebnf(_with_lengths_mended(str(grammar)))
            return CompiledGrammar(self._compiler.compile_grammar(grammar))
        except (RuntimeError, ValueError) as error:
            reason = _LOG_PREFIX.sub("", one_line(error))
            raise GrammarError(_source_at_fault(format_json), f"cannot be enforced: {reason}") from None


def _with_lengths_mended(ebnf: str) -> str:
    """In a JSON string with a length, xgrammar allows raw control characters, which are not JSON, and no escapes.

    Escapes come back only after a minimum with no maximum: counting them makes a mask a thousand times slower.
    """
    ebnf = _NO_MAXIMUM.sub(r"\1{\2, \2} rest_of_string", ebnf.replace(_COUNTED_CHAR, f"::= {_PLAIN_CHAR}"))
    return f"{ebnf}\n{_REST_OF_STRING}\n"


def _structural_tag(format_json: str) -> str:
    return f'{{"type": "structural_tag", "format": {format_json}}}'


def _source_at_fault(format_json: str) -> str:
    try:
        parts = list(_parts_with_sources(json.loads(format_json)))
    except (ValueError, RecursionError):
        parts = []
    for part in parts:
        try:
            xgrammar.Grammar.from_structural_tag(_structural_tag(json.dumps(part)))
        except (RuntimeError, ValueError):
            return str(part["source"])
    return "grammar"


def _parts_with_sources(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and "source" in value:
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _parts_with_sources(item)
