"""Reads regular expressions: ECMA-262's, as JSON Schema has them, with the Python and Rust forms that people write."""

import re
import sys
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
import regex

from farspan.common import limits
from farspan.common.limits import OverLimit
from farspan.services.preprocessor.grammars.regular import (
    ANY_CHAR,
    ANYTHING,
    Anchor,
    Chars,
    Concat,
    Repeat,
    Tree,
    Union,
)

_COUNT = re.compile(
    r"(?:(?P<mark>[*+?])|\{\s*(?=,?\s*\d)(?P<low>\d*)\s*(?P<comma>,\s*(?P<high>\d*)\s*)?\})(?P<mode>[?+]?)"
)
_MARKS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_MAX_COUNT = 2**31
_FLAGS = re.compile(r"\(\?([imsau]*)(?:-([ims]+))?([:)])")
_GROUP = re.compile(r"\((?:(?P<look>\?<?[=!])|\?P?<(?P<name>[\w$]+)>|(?P<atomic>\?>)|(?!\?))")
_REFERENCE = re.compile(r"\\([1-9]\d?)|\\k<([\w$]+)>|\(\?P=(\w+)\)")
_CODE = re.compile(r"\\(?:[xu]\{(\w{1,6})\}|x(\w\w)|u([dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\w{4})|U(\w{8}))")
_PROPERTY = re.compile(r"\\([pP])(?:\{([\w =]{1,60})\}|(\w))|\[:(\w{1,10}):\]")
_OCTAL = re.compile(r"\\([0-7]{1,3})")
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "a": "\a", "e": "\x1b", "b": "\b"}
_DIGITS = Chars(((0x30, 0x39),))
_WORD = _DIGITS | Chars(((0x41, 0x5A), (0x61, 0x7A))) | Chars.among("_")
_SPACE = Chars(((0x2000, 0x200A),)) | Chars.among(" \t\n\v\f\r\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff")
_EMPTY = Concat(())
MAX_PYTHON_CHARS = 1 << 19  # \p{L} alone is 8,000


@dataclass(frozen=True, slots=True)
class Pattern:
    tree: Tree  # it leaves out lookarounds and backreferences, so it may match more
    python: str  # the exact meaning


def read_pattern(source: str, flags: str = "", unicode_words: bool = False) -> Pattern:
    """Raises `ValueError`, with words that follow the field's name and do not quote the pattern."""
    if len(source) > limits.PATTERN_LENGTH.maximum:
        raise OverLimit(limits.PATTERN_LENGTH)
    reader = _Reader(source, flags, _named(r"\w") if unicode_words else _WORD)
    tree = reader.alternatives(0)
    if reader.position < len(source):
        raise reader.error("a parenthesis closes nothing")
    return Pattern(tree, "".join(reader.python))


@lru_cache(4096)
def _named(name: str) -> Chars:
    """The characters of a class, which take tens of milliseconds to find."""
    return Chars(tuple((run.start(), run.end() - 1) for run in regex.finditer(f"{name}+", _every_character())))


@cache
def _every_character() -> str:
    return np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


def _in_either_case(chars: Chars) -> Chars:
    """ASCII, Latin, Greek and Cyrillic letters."""
    letters = "".join([chr(code) for first, last in chars.ranges for code in range(first, min(last, 0x52F) + 1)])
    return chars | Chars.among("".join([it for it in map(str.swapcase, letters) if len(it) == 1]))


class _Reader:
    def __init__(self, source: str, flags: str, word: Chars) -> None:
        self._source = source
        self._flags = set(flags)
        self._classes = {"d": _DIGITS, "w": word, "s": _SPACE}
        self._group_names: list[str | None] = []
        self._num_python_chars = 0
        self.position = 0
        self.python: list[str] = []

    def error(self, problem: str) -> ValueError:
        return ValueError(f"has a bad pattern ({problem}, at character {self.position})")

    def alternatives(self, depth: int) -> Tree:
        if depth > limits.PATTERN_DEPTH.maximum:
            raise OverLimit(limits.PATTERN_DEPTH)
        branches: list[list[Tree]] = [[]]
        while self.position < len(self._source) and self._source[self.position] != ")":
            if self._skip("|"):
                self.python.append("|")
                branches.append([])
            elif (item := self._repeated(depth)) is not _EMPTY:
                branches[-1].append(item)
        trees = tuple(Concat(tuple(branch)) for branch in branches)
        return trees[0] if len(trees) == 1 else Union(trees)

    def _repeated(self, depth: int) -> Tree:
        start, tree = len(self.python), self._atom(depth)
        while count := self._take(_COUNT):
            if (depth := depth + 1) > 2 * limits.PATTERN_DEPTH.maximum:
                raise OverLimit(limits.PATTERN_DEPTH)
            low, high = _MARKS.get(count["mark"]) or self._bounds(count)
            self.python.insert(start, "(?:")
            self.python.append(f"){{{low},{'' if high is None else high}}}{count['mode']}")
            tree = Repeat(tree, low, high)
        return tree

    def _bounds(self, count: re.Match[str]) -> tuple[int, int | None]:
        low = min(int(count["low"].lstrip("0")[:11] or 0), _MAX_COUNT)
        if count["comma"] and not count["high"]:
            return low, None
        high = min(int(count["high"].lstrip("0")[:11] or 0), _MAX_COUNT) if count["comma"] else low
        if high < low:
            raise self.error("a count's bounds are out of order")
        return low, high

    def _atom(self, depth: int) -> Tree:
        if reference := self._take(_REFERENCE):
            name = reference[2] or reference[3]
            number = self._group_names.index(name) + 1 if name and name in self._group_names else int(reference[1] or 0)
            if not 0 < number <= len(self._group_names):
                raise self.error("a backreference names no group")
            return self._emit(f"(?({number})(?{'i' * ('i' in self._flags)}:\\{number}))", ANYTHING)
        if self._source.startswith("(", self.position):
            return self._group(depth)
        for spellings, anchor, python in (
            (("^", r"\A"), Anchor.START, r"\A"),
            (("$", r"\z", r"\Z"), Anchor.END, r"\Z"),
        ):
            if "m" in self._flags and self._skip(spellings[0]):
                return self._emit(f"(?m:{spellings[0]})", _EMPTY)
            if any(map(self._skip, spellings)):
                return self._emit(python, anchor)
        for boundary in (r"\b", r"\B"):
            if self._skip(boundary):
                return self._emit(f"(?{'a' * (self._classes['w'] is _WORD)}:{boundary})", _EMPTY)
        if self._source[self.position] in _MARKS:
            raise self.error("there is nothing to repeat")
        if self._skip("."):
            chars = ANY_CHAR if "s" in self._flags else ~Chars.among("\n")
        else:
            chars = self._class() if self._skip("[") else self._cased(self._char(in_class=False))
        return self._emit(str(chars), chars)

    def _group(self, depth: int) -> Tree:
        outer, is_lookaround = set(self._flags), False
        if flags := self._take(_FLAGS):
            self._flags = (self._flags | set(flags[1])) - set(flags[2] or "")
            if flags[3] == ")":
                return _EMPTY
            self.python.append("(?:")
        elif group := self._take(_GROUP):
            is_lookaround, mark = bool(group["look"]), group["look"] or group["atomic"] or ""
            self._group_names += [] if mark else [group["name"]]
            self.python.append(f"({mark}")
        else:
            raise self.error("a group is of an unknown kind")
        tree, self._flags = self.alternatives(depth + 1), outer
        if not self._skip(")"):
            raise self.error("a parenthesis is not closed")
        return self._emit(")", _EMPTY if is_lookaround else tree)

    def _class(self) -> Chars:
        is_negated, start = self._skip("^"), self.position
        ranges: list[tuple[int, int]] = []
        # In ECMA-262 `[]` is empty, and in Python a first `]` is a member.
        has_first_bracket = self._source.startswith("]", start) and re.match(r"[^\[]*\]", self._source[start + 1 :])
        while (has_first_bracket and self.position == start) or not self._skip("]"):
            first = self._char(in_class=True)
            if _is_single(first) and not self._source.startswith("-]", self.position) and self._skip("-"):
                last = self._char(in_class=True)
                if _is_single(last) and last.ranges[0][0] < first.ranges[0][0]:
                    raise self.error("a range is out of order")
                span = Chars(((first.ranges[0][0], last.ranges[0][0]),))
                first = span if _is_single(last) else first | last | Chars.among("-")
            ranges += first.ranges
            self._spend(len(first.ranges))
        chars = self._cased(Chars.of(ranges))
        return ~chars if is_negated else chars

    def _char(self, in_class: bool) -> Chars:
        """A character, or an escape for several."""
        if self.position >= len(self._source) or self._source[self.position :] == "\\":
            raise self.error("it ends too soon")
        if (in_class or self._source[self.position] == "\\") and (name := self._take(_PROPERTY)):
            try:
                word = re.sub("[ _]", "", name[name.lastindex or 0]).upper()
                chars = _named(f"(?a:[[:{word}:]])" if name[4] else f"\\p{{{word}}}")
            except regex.error:
                raise self.error("a Unicode property is unknown") from None
            return ~chars if name[1] == "P" else chars
        if code := self._take(_CODE):
            return self._code_point(code[code.lastindex or 0])
        if octal := self._take(_OCTAL):
            return Chars.among(chr(int(octal[1], 8)))
        is_escaped = self._skip("\\")
        char = self._source[self.position]
        self.position += 1
        if is_escaped and (named := self._classes.get(char.lower())):
            return named if char.islower() else ~named
        if is_escaped and char == "c" and (letter := self._take(re.compile("[a-zA-Z]"))):
            return Chars.among(chr(ord(letter[0]) % 32))
        return Chars.among(_CONTROLS.get(char, char) if is_escaped else char)

    def _code_point(self, digits: str) -> Chars:
        try:
            high, _, low = digits.partition("\\u")
            return Chars.among(bytes.fromhex(high + low).decode("utf-16-be") if low else chr(int(high, 16)))
        except (ValueError, OverflowError):
            raise self.error("an escape names no character") from None

    def _cased(self, chars: Chars) -> Chars:
        return _in_either_case(chars) if "i" in self._flags else chars

    def _emit(self, python: str, tree: Tree) -> Tree:
        self._spend(len(python))
        self.python.append(python)
        return tree

    def _spend(self, num_chars: int) -> None:
        self._num_python_chars += num_chars
        if self._num_python_chars > MAX_PYTHON_CHARS:
            raise OverLimit(limits.PATTERN_LENGTH, "its Unicode classes, written out")

    def _skip(self, text: str) -> bool:
        is_next = self._source.startswith(text, self.position)
        self.position += len(text) * is_next
        return is_next

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._source, self.position):
            self.position = found.end()
        return found


def _is_single(chars: Chars) -> bool:
    return len(chars.ranges) == 1 and chars.ranges[0][0] == chars.ranges[0][1]
