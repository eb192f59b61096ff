"""Writes grammars in llguidance's Lark syntax.

Its lexer is greedy, and never goes back: a terminal ends only at a byte that no current terminal can take. So free text
and the marker that ends it must be one terminal, and no terminal may be the start of a longer one that fails later.
"""

import json
from collections.abc import Iterable

ANY_TEXT = "/(?s:.*)/"
# Any bytes. With ANY_TEXT in its place, llguidance would have to search to find that a branch is dead.
_ANY_BYTES = r"(~/[^\s\S]/)"


class TooComplex(Exception):
    """Raised when a grammar, or the work of writing it, outgrows its budget."""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


def repeat(item: str, at_least: int = 0, at_most: int | None = None) -> str:
    return '""' if at_most == 0 else f"({item}){{{at_least},{'' if at_most is None else at_most}}}"


def text_without(markers: Iterable[str]) -> str:
    """The part of a terminal for any text in which none of `markers` occurs."""
    choices = [literal(marker) for marker in markers]
    return f"({ANY_TEXT} & ~({_ANY_BYTES} {either(choices)} {_ANY_BYTES}))" if choices else ANY_TEXT


class Rules:
    """The definitions of a grammar that is being written. Equal bodies share a name."""

    def __init__(self, max_chars: int) -> None:
        self._room = max_chars
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def terminal(self, *parts: str) -> str:
        return self._named("T", parts)

    def rule(self, *parts: str) -> str:
        return self._named("r", parts)

    def reserve(self, prefix: str = "r") -> str:
        """A name to `define` later, which a recursive rule needs."""
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}\n")
        self._room -= len(self._lines[-1])
        if self._room < 0:
            raise TooComplex

    def text(self, start: str) -> str:
        self.define("start", start)
        return "".join(self._lines)

    def _named(self, prefix: str, parts: Iterable[str]) -> str:
        key = prefix, " ".join(filter(None, parts)) or '""'
        if key not in self._names:
            self._names[key] = self.reserve(prefix)
            self.define(self._names[key], key[1])
        return self._names[key]
