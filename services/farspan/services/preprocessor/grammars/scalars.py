"""The grammar of strings and numbers. A rule that llguidance cannot follow cheaply is left to the final check."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from farspan.common import guidance
from farspan.common.lark_text import ANY_TEXT, Rules, either, literal, repeat, text_without
from farspan.services.preprocessor.grammars.regular import ANY_CHAR, NEEDS_ESCAPE, Chars, spell
from farspan.services.preprocessor.grammars.user_grammars import UserGrammar
from farspan.services.preprocessor.grammars.values import Number, String

_JSON_CHAR = spell(ANY_CHAR, in_json=True)
_INTEGER = "/-?(?:0|[1-9][0-9]*)/"
_NUMBER = rf"{_INTEGER[:-1]}(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?/"
_MANTISSA = r"[1-9](?:\.[0-9]{1,17})?[eE]"
_MAX_BOUND = 2**63 - 1
_MAX_PROBES = 256  # in a request; each takes up to a few milliseconds
_MAX_PROBE_CHARS = 1 << 16
_MAX_CACHED_PROBE_CHARS = 1 << 13
_MAX_COUNTED = 8192  # the lexer keeps states for every character that it counts
_MAX_COUNTED_IN_INTERSECTION = 512  # as a minimum: it searches for a text that long


@dataclass(frozen=True, slots=True)
class Quoting:
    """How a string is written."""

    opener: str = ""
    closer: str = ""
    enders: tuple[str, ...] = ()  # what a parser may take for its end, so it cannot hold them
    in_json: bool = False


JSON_QUOTING = Quoting('"', '"', in_json=True)


@lru_cache(4096)
def _cached_probe(expression: str) -> bool:
    return guidance.probe(f"start: {expression}") is not None


class Scalars:
    """Writes the scalars of one request. `unenforced` gathers the user grammars that had to be left out."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._probed: dict[str, bool] = {}
        self.unenforced: set[UserGrammar] = set()

    def string(self, string: String, quoting: Quoting) -> str:
        opener, closer = literal(quoting.opener), literal(quoting.closer)
        if grammar := string.grammar:
            if grammar.is_regular:
                text = f"({grammar.write(self._rules, quoting.in_json)} & {self._free(quoting)})"
                return self._rules.terminal(opener, text, closer)
            if not grammar.may_run_into(NEEDS_ESCAPE if quoting.in_json else Chars.among(quoting.closer[0])):
                return self._rules.rule(opener, grammar.write(self._rules, quoting.in_json), closer)
            self.unenforced.add(grammar)
        return self._rules.terminal(opener, self.text(string, quoting), closer)

    def text(self, string: String, quoting: Quoting, excluded: Iterable[str] = ()) -> str:
        """A terminal for what is between the quotes, which is none of the terminals `excluded`."""
        languages = [spell(tree, quoting.in_json) for tree in string.languages]
        free = [text_without(quoting.enders)] if quoting.enders else []
        at_least = min(string.at_least, _MAX_COUNTED_IN_INTERSECTION if languages or free else _MAX_COUNTED)
        at_most = None if string.at_most is None or string.at_most > _MAX_COUNTED else string.at_most
        char = _JSON_CHAR if quoting.in_json else "/(?s:.)/"
        maximum = [] if at_most is None else [repeat(char, 0, at_most)]
        lengths = [repeat(char, at_least, at_most)] if at_least else maximum
        for parts in filter(None, (languages + lengths, languages, lengths, maximum)):
            needs_no_search = parts == maximum or (parts == lengths and not free)
            if needs_no_search or self._compiles("T\nT: " + " & ".join(parts + free)):
                text = self._rules.terminal(" & ".join(parts + free))
                break
        else:
            text = self._free(quoting)
        return self._rules.terminal(f"{text} & ~{either(others)}") if (others := list(excluded)) else text

    def number(self, number: Number) -> str:
        bounds = {keyword: bound for keyword, bound in number.bounds.items() if abs(bound) <= _MAX_BOUND}
        ranges = {keyword: bound for keyword, bound in bounds.items() if keyword != "multipleOf"}
        for rules in filter(None, (bounds, ranges)):
            # With no flexible whitespace, it shares the lexer of the grammar around it.
            schema = {
                "type": "integer" if number.is_integer else "number",
                "x-guidance": {"whitespace_flexible": False},
            }
            if self._compiles(expression := f"%json {json.dumps(schema | rules)}"):
                exponents = [] if number.is_integer or "multipleOf" in rules else _with_exponents(rules)
                return self._rules.rule(" | ".join([self._rules.rule(expression), *exponents]))
        return self._rules.terminal(_INTEGER if number.is_integer else _NUMBER)

    def _free(self, quoting: Quoting) -> str:
        if quoting.in_json:
            return self._rules.terminal(f"{_JSON_CHAR}*")
        return self._rules.terminal(text_without(quoting.enders) if quoting.enders else ANY_TEXT)

    def _compiles(self, expression: str) -> bool:
        if expression not in self._probed and len(self._probed) < _MAX_PROBES and len(expression) <= _MAX_PROBE_CHARS:
            probe = _cached_probe if len(expression) <= _MAX_CACHED_PROBE_CHARS else _cached_probe.__wrapped__
            self._probed[expression] = probe(expression)
        return self._probed.get(expression, False)


def _with_exponents(bounds: dict[str, float]) -> list[str]:
    """llguidance allows no exponent in a bounded number, so a model would have 1e-5 cut to 1. These are in range."""
    low = max((bound for keyword, bound in bounds.items() if keyword.endswith("inimum")), default=-math.inf)
    high = min((bound for keyword, bound in bounds.items() if keyword.endswith("aximum")), default=math.inf)
    forms = []
    for sign, nearest, furthest in (("", low, high), ("-", -high, -low)):
        if nearest <= 0 and furthest >= 1:
            forms.append(f"/{sign}{_MANTISSA}-0?[1-9][0-9]?/")
        if nearest <= 1 and furthest == math.inf:
            forms.append(rf"/{sign}{_MANTISSA}\+?0?[1-9][0-9]?/")
    return forms
