"""Values in brackets: JSON, and Gemma's variant of it."""

import json
import re
from typing import Any

from farspan.common.lark_text import Rules, either, literal
from farspan.services.preprocessor.grammars.notation import Notation
from farspan.services.preprocessor.grammars.scalars import JSON_QUOTING, Quoting, Scalars
from farspan.services.preprocessor.grammars.values import Array, Constants, Number, Object, Option, String, Value

# Bounded, or a model that would rather not go on writes blanks until its tokens run out.
_BLANKS = r"/[ \t\r\n]{0,20}/"
_GEMMA_QUOTE = '<|"|>'


def json_spellings(value: Any) -> list[str]:
    whole = [str(int(value))] if isinstance(value, float) and value.is_integer() else []
    return list(dict.fromkeys([json.dumps(value, ensure_ascii=False), json.dumps(value), *whole]))


class JsonNotation(Notation):
    _quoting = JSON_QUOTING

    def __init__(self, rules: Rules, scalars: Scalars) -> None:
        super().__init__(rules, scalars)
        self._blanks = rules.terminal(_BLANKS)
        self._colon = rules.terminal(self._blanks, '":"', self._blanks)
        self.separator = rules.terminal(self._blanks, '","', self._blanks)

    def _alternatives(self, value: Value) -> list[str]:
        return list(map(self._option, value.options))

    def _option(self, option: Option) -> str:
        match option:
            case Constants(values):
                return self._rules.terminal(
                    " | ".join(literal(it) for value in values for it in self._spellings(value))
                )
            case Number():
                return self._scalars.number(option)
            case String():
                return self._scalars.string(option, self._quoting)
            case Array():
                return self._bracketed("[", self._items(option), "]")
        return self._bracketed("{", self._members(option), "}")

    def _bracketed(self, opener: str, inside: str, closer: str) -> str:
        terminal = self._rules.terminal
        return f"{terminal(literal(opener), self._blanks)} {inside} {terminal(self._blanks, literal(closer))}"

    def _spellings(self, value: Any) -> list[str]:
        return json_spellings(value)

    def _key(self, key: str) -> str:
        return self._rules.terminal(" | ".join(map(literal, self._spellings(key))))

    def _member(self, key: str, value: Value) -> str:
        return f"{self._key(key)} {self._colon} {self._name(value)}"

    def _other_member(self, option: Object, value: Value) -> str:
        listed = (literal(it[1:-1]) for key in option.members for it in json_spellings(key))
        key = self._rules.terminal(r'"\""', self._scalars.text(option.other_keys, JSON_QUOTING, listed), r'"\""')
        return f"{key} {self._colon} {self._name(value)}"


class GemmaNotation(JsonNotation):
    """Bare keys, and raw strings between delimiters."""

    _quoting = Quoting(_GEMMA_QUOTE, _GEMMA_QUOTE, (_GEMMA_QUOTE,))

    def _spellings(self, value: Any) -> list[str]:
        return [f"{_GEMMA_QUOTE}{value}{_GEMMA_QUOTE}"] if isinstance(value, str) else json_spellings(value)

    def _member(self, key: str, value: Value) -> str:
        is_bare = re.fullmatch(r"""[^\s"',:=<)\]}](?:[^:=<]*[^\s:=<])?""", key)
        keys = either(map(literal, [key] * bool(is_bare) + self._spellings(key)))
        return f"{self._rules.terminal(keys, self._colon)} {self._name(value)}"

    def _other_member(self, option: Object, value: Value) -> str:
        text = self._scalars.text(option.other_keys, self._quoting, map(literal, option.members))
        bare, quote = r"""/[^\s"',:=<)\]}](?:[^:=<,}\n]*[^\s:=<,}])?/""", literal(_GEMMA_QUOTE)
        key = self._rules.terminal(f"(({text} & {bare}) | {quote} {text} {quote})", self._colon)
        return f"{key} {self._name(value)}"
