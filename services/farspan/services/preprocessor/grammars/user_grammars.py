"""Reads a custom tool's Lark grammar, so that it can be written again inside a dialect's quotes or tags."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import TypeAlias

from farspan.common.lark_text import Rules, either, repeat
from farspan.services.preprocessor.grammars.patterns import read_pattern
from farspan.services.preprocessor.grammars.regular import Chars, Tree, chars_in, spell, text_tree

_TOKEN = re.compile(
    r"""[ \t\r]+ | (?://|\#).*
    | (?P<token> "(?:[^"\\\n]|\\.)*"i? | /(?:[^/\\\n]|\\.)+/[a-z]*
              | %?[A-Za-z_](?:\w|-(?!>))* | \d+ | -> | \.\. | \s*\| | \n | .)
    """,
    re.VERBOSE,
)
_MARKS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_FLOAT = r"(?:\d+[eE][-+]?\d+|(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?)"
_COMMON = {
    "DIGIT": r"\d",
    "HEXDIGIT": r"[\da-fA-F]",
    "INT": r"\d+",
    "SIGNED_INT": r"[-+]?\d+",
    "DECIMAL": r"\d+\.\d*|\.\d+",
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[-+]?{_FLOAT}",
    "NUMBER": rf"{_FLOAT}|\d+",
    "SIGNED_NUMBER": rf"[-+]?(?:{_FLOAT}|\d+)",
    "ESCAPED_STRING": r'"(?:[^"\\]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": r"[a-zA-Z_][a-zA-Z_\d]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}
_IGNORED = "%IGNORED"


@dataclass(frozen=True, slots=True)
class _Leaf:
    tree: Tree
    is_fixed: bool = False  # a string, not a regular expression


@dataclass(frozen=True, slots=True)
class _Repeated:
    item: "_Item"
    at_least: int
    at_most: int | None


_Branches: TypeAlias = "list[list[_Item]]"
_Item: TypeAlias = "str | _Leaf | _Repeated | _Branches"  # a string is a name


class UserGrammar:
    """A grammar that llguidance has accepted. Raises `ValueError` if it has more than plain Lark."""

    def __init__(self, text: str) -> None:
        self._definitions = _Reader(text).definitions()
        uses = {name: {it for it in _atoms(body) if isinstance(it, str)} for name, body in self._definitions.items()}
        if not all(names <= uses.keys() for names in uses.values()):
            raise ValueError("a name is not defined")
        try:
            TopologicalSorter(uses).prepare()
            self.is_regular = True
        except CycleError:
            self.is_regular = False

    def may_run_into(self, chars: Chars) -> bool:
        """Whether a terminal of open length can take one of `chars`, so that the lexer would not stop before it."""
        leaves = (it for body in self._definitions.values() for it in _atoms(body) if isinstance(it, _Leaf))
        return any(chars_in(leaf.tree) & chars for leaf in leaves if not leaf.is_fixed)

    def write(self, rules: Rules, in_json: bool) -> str:
        """Defines the grammar in `rules`. It is a single terminal if it is regular, and otherwise a rule."""
        names = {
            name: rules.reserve("T" if self.is_regular or _is_terminal(name) else "r") for name in self._definitions
        }
        gap = f" {rules.terminal(names[_IGNORED] + '+')}?" if _IGNORED in names else ""

        def expression(item: _Item, after: Callable[[bool], str]) -> str:
            if isinstance(item, str):
                return names[item] + after(_is_terminal(item))
            if isinstance(item, _Leaf):
                return spell(item.tree, in_json) + after(True)
            if isinstance(item, _Repeated):
                return repeat(expression(item.item, after), item.at_least, item.at_most)
            return either(" ".join([expression(it, after) for it in branch]) or '""' for branch in item)

        for name, body in self._definitions.items():
            own_gap = "" if _is_terminal(name) else gap
            rules.define(names[name], expression(body, own_gap.__mul__))
        return names["start"]


def _is_terminal(name: str) -> bool:
    return name.upper() == name


def _atoms(item: _Item) -> Iterator[str | _Leaf]:
    if isinstance(item, list):
        for branch in item:
            for inner in branch:
                yield from _atoms(inner)
    else:
        yield from _atoms(item.item) if isinstance(item, _Repeated) else [item]


class _Reader:
    def __init__(self, text: str) -> None:
        self._tokens = ["\n"]  # last first
        for found in reversed(list(_TOKEN.finditer(text))):
            token = found["token"] and (found["token"].lstrip() or found["token"])
            if token and not (token == "\n" and self._tokens[-1] in ("\n", "|")):
                self._tokens.append(token)

    def definitions(self) -> dict[str, _Branches]:
        definitions: dict[str, _Branches] = {}
        while self._tokens:
            if self._skip("\n"):
                continue
            if self._skip("%import"):
                definitions |= self._imports()
            elif self._skip("%ignore"):
                definitions.setdefault(_IGNORED, []).extend(self._branches())
            else:
                _ = self._skip("?") or self._skip("!")
                name = self._name()
                self._expect(":")
                definitions[name] = self._branches()
            self._expect("\n")
        return definitions

    def _imports(self) -> dict[str, _Branches]:
        self._expect("common")
        if self._skip("."):
            name = self._name()
            names = {self._name() if self._skip("->") else name: name}
        else:
            self._expect("(")
            names = {}
            while not self._skip(")"):
                name = names[name] = self._name()
                self._skip(",")
        if not _COMMON.keys() >= set(names.values()):
            raise ValueError("an import is unknown")
        return {alias: [[_Leaf(read_pattern(_COMMON[name]).tree)]] for alias, name in names.items()}

    def _branches(self) -> _Branches:
        branches: _Branches = [[]]
        while self._tokens[-1] not in ("\n", ")", "]"):
            if self._skip("|"):
                branches.append([])
            elif self._skip("->"):
                self._name()
            else:
                item = self._atom()
                counts = self._counts()
                branches[-1].append(_Repeated(item, *counts) if counts else item)
        return branches

    def _atom(self) -> _Item:
        for opener, closer in ("()", "[]"):
            if self._skip(opener):
                branches = self._branches()
                self._expect(closer)
                return branches if opener == "(" else _Repeated(branches, 0, 1)
        if self._tokens[-1].startswith("/") and len(self._tokens[-1]) > 1:
            source, _, flags = self._tokens.pop()[1:].rpartition("/")
            if set(flags) - set("ims") or re.search(r"&&|--|~~|\[[^]]*\[", source):  # Rust's operations on classes
                raise ValueError("a regular expression has more than the common syntax")
            return _Leaf(read_pattern(source, flags, unicode_words=True).tree)
        if not self._tokens[-1].startswith('"'):
            return self._name()
        ignores_case, text = self._tokens[-1].endswith("i"), self._string()
        if self._skip(".."):
            return _Leaf(Chars(((ord(text[0]), ord(self._string()[0])),)))
        return _Leaf(read_pattern(re.escape(text), "i").tree if ignores_case else text_tree(text), is_fixed=True)

    def _counts(self) -> tuple[int, int | None] | None:
        if self._tokens[-1] in _MARKS:
            return _MARKS[self._tokens.pop()]
        if self._skip("~"):
            low = int(self._tokens.pop())
            return low, int(self._tokens.pop()) if self._skip("..") else low
        if not self._skip("{"):
            return None
        low = 0 if self._tokens[-1] == "," else int(self._tokens.pop())
        high = (None if self._tokens[-1] == "}" else int(self._tokens.pop())) if self._skip(",") else low
        self._expect("}")
        return low, high

    def _string(self) -> str:
        token = re.sub(r"\\(\\)|\\x(\w\w)", lambda it: it[0] if it[1] else f"\\u00{it[2]}", self._tokens.pop())
        return str(json.loads(token.removesuffix("i"), strict=False))

    def _name(self) -> str:
        if not (self._tokens[-1][0].isalpha() or self._tokens[-1][0] == "_"):
            raise ValueError("a name is expected")
        return self._tokens.pop()

    def _skip(self, token: str) -> bool:
        return self._tokens[-1] == token and bool(self._tokens.pop())

    def _expect(self, token: str) -> None:
        if not self._skip(token):
            raise ValueError(f"{token!r} is expected")
