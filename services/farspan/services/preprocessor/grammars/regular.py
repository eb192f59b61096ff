"""Regular languages as trees, and their spelling as regular expressions, raw or inside a JSON string."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import TypeAlias

_LAST = 0x10FFFF
_MAX_AMBIGUOUS_COUNT = 12
_SURROGATES = (0xD800, 0xDFFF)

Range: TypeAlias = tuple[int, int]


@dataclass(frozen=True, slots=True)
class Chars:
    """One character from a set of code points."""

    ranges: tuple[Range, ...]  # sorted, disjoint and inclusive

    @classmethod
    def of(cls, ranges: Iterable[Range]) -> "Chars":
        merged: list[Range] = []
        for first, last in sorted(ranges):
            if merged and first <= merged[-1][1] + 1:
                first, last = merged[-1][0], max(last, merged.pop()[1])
            merged.append((first, last))
        return cls(tuple(merged))

    @classmethod
    def among(cls, text: str) -> "Chars":
        return cls.of((ord(char), ord(char)) for char in text)

    def __invert__(self) -> "Chars":
        starts, ends = [0, *(last + 1 for _, last in self.ranges)], [*(first - 1 for first, _ in self.ranges), _LAST]
        return Chars(tuple((first, last) for first, last in zip(starts, ends, strict=True) if first <= last))

    def __or__(self, other: "Chars") -> "Chars":
        return Chars.of(self.ranges + other.ranges)

    def __sub__(self, other: "Chars") -> "Chars":
        return ~(~self | other)

    def __and__(self, other: "Chars") -> "Chars":
        return self - ~other

    def __bool__(self) -> bool:
        return bool(self.ranges)

    def __str__(self) -> str:
        """In the syntax that Python and Rust share."""
        if len(self.ranges) == 1 and self.ranges[0][0] == self.ranges[0][1]:
            return _escape(self.ranges[0][0])
        if not self.ranges:
            return r"[^\s\S]"
        is_negated = self.ranges[-1][1] == _LAST and len(self.ranges) > 1
        ranges = (~self).ranges if is_negated else self.ranges
        spans = (_escape(first) + (f"-{_escape(last)}" if last > first else "") for first, last in ranges)
        return f"[{'^' * is_negated}{''.join(spans)}]"


@dataclass(frozen=True, slots=True)
class Concat:
    parts: "tuple[Tree, ...]"


@dataclass(frozen=True, slots=True)
class Union:
    parts: "tuple[Tree, ...]"


@dataclass(frozen=True, slots=True)
class Repeat:
    part: "Tree"
    at_least: int
    at_most: int | None


class Anchor(Enum):
    START = 0
    END = -1


Tree: TypeAlias = Chars | Concat | Union | Repeat | Anchor

ANY_CHAR = Chars(((0, _LAST),))
ANYTHING = Repeat(ANY_CHAR, 0, None)
NEEDS_ESCAPE = Chars(((0, 0x1F),)) | Chars.among('"\\')  # in a JSON string

_NOT_ASCII = Chars(((0x80, _LAST),)) - Chars((_SURROGATES,))
_SHORT_ESCAPES = {'"': '"', "\\": r"\\", "/": r"\x2f", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_HEX = "[0-9a-fA-F]"
_PAIR = rf"[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_ABOVE_ASCII = f"00[89a-fA-F]{_HEX}|0[1-9a-fA-F]{_HEX}{{2}}|[1-9a-cA-CefEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}|{_PAIR}"


def text_tree(text: str) -> Tree:
    return Concat(tuple(map(Chars.among, text)))


def found_in_text(tree: Tree) -> Tree:
    """The texts in which `tree` is found, as JSON Schema's `pattern` means it."""
    return without_ambiguous_counts(_padded(_padded(tree, Anchor.START), Anchor.END))


def without_ambiguous_counts(tree: Tree) -> Tree:
    """`tree` with no bound on a long count that may start in many places, as in `.*a.{200}`.

    The lexer would need a state for every set of places. The final check does the counting instead.
    """
    if isinstance(tree, Union):
        return Union(tuple(map(without_ambiguous_counts, tree.parts)))
    if not isinstance(tree, Concat):
        return tree
    parts, running, marks = [], Chars(()), Chars(())  # what an earlier repeat may still be taking, and what followed it
    for part in map(without_ambiguous_counts, _flatten(tree)):
        chars = chars_in(part) if running or isinstance(part, Repeat) else Chars(())
        if isinstance(part, Repeat):
            is_long = (part.at_most or part.at_least) > _MAX_AMBIGUOUS_COUNT
            if is_long and chars & marks and (chars & running) - marks:
                part = Repeat(part.part, 0, None)
        if isinstance(part, Repeat) and part.at_most is None:
            running, marks = running | chars, Chars(())
        elif chars & running:
            marks = marks or chars
        elif chars and not (isinstance(part, Repeat) and part.at_least == 0):
            running = marks = Chars(())
        parts.append(part)
    return Concat(tuple(parts))


def _flatten(tree: Tree) -> list[Tree]:
    return [inner for part in tree.parts for inner in _flatten(part)] if isinstance(tree, Concat) else [tree]


def _padded(tree: Tree, side: Anchor) -> Tree:
    """`tree` with any text on one side, wherever no anchor holds it there."""
    if tree is side:
        return tree
    if isinstance(tree, Union) and any(_has_anchor(part, side) for part in tree.parts):
        return Union(tuple(_padded(part, side) for part in tree.parts))
    if isinstance(tree, Concat) and tree.parts:
        parts = list(tree.parts)
        parts[side.value] = _padded(parts[side.value], side)
        return Concat(tuple(parts))
    if isinstance(tree, Repeat) and tree is not ANYTHING:  # the padding can take the optional repeats
        tree = Repeat(tree.part, tree.at_least, tree.at_least)
    return Concat((ANYTHING, tree) if side is Anchor.START else (tree, ANYTHING))


def _has_anchor(tree: Tree, side: Anchor) -> bool:
    if isinstance(tree, Concat):
        return bool(tree.parts) and _has_anchor(tree.parts[side.value], side)
    return any(_has_anchor(part, side) for part in tree.parts) if isinstance(tree, Union) else tree is side


def chars_in(tree: Tree) -> Chars:
    if isinstance(tree, Concat | Union):
        return Chars.of(span for part in tree.parts for span in chars_in(part).ranges)
    return chars_in(tree.part) if isinstance(tree, Repeat) else tree if isinstance(tree, Chars) else Chars(())


def spell(tree: Tree, in_json: bool = False) -> str:
    """A Lark regular expression that matches the tree's texts as a whole. Anchors match anywhere."""
    return f"/{text}/" if (text := _spell(tree, in_json)) else '""'


def _spell(tree: Tree, in_json: bool) -> str:
    match tree:
        case Chars():
            return _json_char(tree) if in_json else _valid(tree)
        case Concat(parts):
            return "".join([_spell(part, in_json) for part in parts])
        case Union(parts):
            return f"(?:{'|'.join([_spell(part, in_json) for part in parts])})"
        case Repeat(part, at_least, at_most):
            return f"(?:{_spell(part, in_json)}){{{at_least},{'' if at_most is None else at_most}}}"
    return ""


@lru_cache(1024)
def _valid(chars: Chars) -> str:
    """Rust cannot name a surrogate, though a range may span them."""
    surrogates = Chars((_SURROGATES,))
    is_spanned = not Chars(((0xD7FF, 0xE000),)) - (chars | surrogates)
    return str(chars | surrogates if is_spanned else chars - surrogates)


@lru_cache(1024)
def _json_char(chars: Chars) -> str:
    if len(chars.ranges) == 1 and (code := chars.ranges[0][0]) == chars.ranges[0][1] and chr(code).isalnum():
        return _escape(code)
    escapes = [letter for char, letter in _SHORT_ESCAPES.items() if chars & Chars.among(char)]
    codes = []
    if not Chars(((0, 0x7F),)) - chars:
        codes.append(f"00[0-7]{_HEX}")
    elif controls := chars & Chars(((0, 0x1F),)):
        for high in (0, 1):
            lows = {f"{code % 16:x}" for a, b in controls.ranges for code in range(a, b + 1) if code // 16 == high}
            codes += [f"00{high}[{''.join(sorted(lows | set(map(str.upper, lows))))}]"] if lows else []
    if not _NOT_ASCII - chars - Chars.among("\u2028\u2029") and chars & Chars.among("\xa0"):
        codes.append(_ABOVE_ASCII)
    ways = [_valid(plain)] if (plain := chars - NEEDS_ESCAPE) or not chars else []
    ways += [rf"\\[{''.join(escapes)}]"] if escapes else []
    ways += [rf"\\u(?:{'|'.join(codes)})"] if codes else []
    return ways[0] if len(ways) == 1 else f"(?:{'|'.join(ways)})"


def _escape(code: int) -> str:
    if code < 0x80:
        return chr(code) if chr(code).isalnum() else f"\\x{code:02x}"
    return f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"
