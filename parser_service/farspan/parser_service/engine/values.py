"""Gives raw argument text the JSON type that its schema allows."""

import json
import re
from itertools import accumulate
from json.encoder import encode_basestring as quote

from farspan.parser_service.engine.limits import MAX_DEPTH, MAX_HELD_CHARS
from farspan.parser_service.engine.scanner import Sink

__all__ = ["NUMBER", "RawValue", "escaping", "quote"]

NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*+)(?P<fraction>(?:\.[0-9]++)?(?:[eE][-+]?[0-9]++)?)")
_LOOSE_NUMBER = re.compile(r"([-+]?)(?=\.?[0-9])([0-9]*+)\.?([0-9]*+)(?:[eE]([-+]?[0-9]++))?")
_MAX_ADDED_ZEROS = 308  # a double's range; without a limit, a few characters could stand for gigabytes of digits
_NOT_NUMERIC = re.compile(r"[^-+.0-9eE\s]")
_NOT_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^][{}"]++', re.DOTALL)
_CONTAINERS = {"{": "object", "[": "array"}
_WORDS = {"null": "null", "none": "null", "true": "boolean", "false": "boolean"}
_STRING = frozenset({"string"})


def escaping(out: Sink) -> Sink:
    """A sink that writes its text to `out` as part of a JSON string."""
    return lambda text: out(quote(text)[1:-1])


class RawValue:
    """Writes one value to `out` as JSON. It is held only while it may still fit a type other than string."""

    def __init__(self, types: frozenset[str], out: Sink, may_be_dropped: bool = False) -> None:
        """With `may_be_dropped`, it is held whatever it fits, for as long as `is_held`."""
        self._may_be_dropped = may_be_dropped
        self._types = types
        self._out = out
        self._held: list[str] = []
        self._size = 0
        self._head = ""  # the first characters that are not blank: one more than the longest word has
        self._may_be_number = "integer" in types or "number" in types
        self._is_string = False
        if types <= _STRING:
            self._settle_as_string()

    @property
    def is_held(self) -> bool:
        return not self._is_string

    def write(self, text: str) -> None:
        if self._is_string:
            self._out(quote(text)[1:-1])
            return
        self._held.append(text)
        self._size += len(text)
        if self._size > MAX_HELD_CHARS or not (self._may_be_dropped or self._may_fit(text)):
            self._settle_as_string()

    def close(self) -> None:
        if self._is_string:
            self._out('"')
        else:
            text = "".join(self._held)
            self._out(_fit(text.strip(), self._types) or quote(text))

    def _settle_as_string(self) -> None:
        self._is_string = True
        self._out(quote("".join(self._held))[:-1])
        self._held.clear()

    def _may_fit(self, text: str) -> bool:
        if len(self._head) < 6:
            self._head += "".join(text.split(maxsplit=6))[: 6 - len(self._head)].lower()
        head = self._head
        if not head or _CONTAINERS.get(head[0]) in self._types:
            return True
        if self._may_be_number and not _NOT_NUMERIC.search(text):
            return True
        self._may_be_number = False
        return any(word.startswith(head) for word, kind in _WORDS.items() if kind in self._types)


def _fit(text: str, types: frozenset[str]) -> str:
    """`text` as JSON of the first of `types` that it fits, or ""."""
    if text == "null" or (text == "None" and "string" not in types):
        return "null" if "null" in types else ""
    number = NUMBER.fullmatch(text)
    if number and ("number" in types or ("integer" in types and not number["fraction"])):
        return text
    if "string" not in types and (loose := _LOOSE_NUMBER.fullmatch(text)):
        sign, whole, fraction, exponent = loose.groups("")
        write = _as_number if "number" in types else _as_integer if "integer" in types else None
        return write(sign.removeprefix("+"), whole, fraction, exponent) if write else ""
    if text.lower() in ("true", "false"):
        return text.lower() if "boolean" in types else ""
    return text if _CONTAINERS.get(text[:1]) in types and _is_json(text) else ""


def _as_number(sign: str, whole: str, fraction: str, exponent: str) -> str:
    return sign + (whole.lstrip("0") or "0") + (fraction and f".{fraction}") + (exponent and f"e{exponent}")


def _as_integer(sign: str, whole: str, fraction: str, exponent: str) -> str:
    """The number as a JSON integer, or "" if it is not whole. It works on the digits, since `int` is quadratic."""
    digits = (whole + fraction).lstrip("0")
    if not digits:
        return "0"
    power = exponent.lstrip("+-").lstrip("0") or "0"
    if len(power) > 9:
        return ""
    shift = (-int(power) if exponent.startswith("-") else int(power)) - len(fraction)
    if shift < 0:
        return "" if digits[shift:].strip("0") else sign + digits[:shift]
    return sign + digits + "0" * shift if shift <= _MAX_ADDED_ZEROS else ""


def _is_json(text: str) -> bool:
    depths = accumulate(1 if bracket in "[{" else -1 for bracket in _NOT_BRACKETS.sub("", text))
    if max(depths) >= MAX_DEPTH:
        return False
    try:
        # Numbers are not converted, since `int` is quadratic. `int` refuses NaN and Infinity, which are not JSON.
        json.loads(text, parse_int=len, parse_float=len, parse_constant=int)
    except (ValueError, RecursionError):
        return False
    return True
