"""Reads the JSON that a request carries as text: schemas, the arguments of calls and template variables."""

import json
import re
from typing import Any

import jiter

from farspan.common import limits
from farspan.common.limits import OverLimit

# An escaped backslash, a surrogate pair, or (captured) half of one.
_ESCAPES = re.compile(r"\\(?:\\|u[dD][89abAB]..\\u[dD][c-fC-F]..|(u[dD][89a-fA-F][0-9a-fA-F]{2}))")
_OTHER_BYTES = bytes(byte for byte in range(256) if byte not in b",[{")
_PIECE_BYTES = 1 << 20  # other threads run between pieces


def read_json_text(text: str, may_be_cut: bool = False) -> Any:
    """Parses JSON, or raises `OverLimit` or `ValueError`. With `may_be_cut`, a truncated object keeps what it has."""
    if count_values(text.encode()) > limits.VALUES.maximum:
        raise OverLimit(limits.VALUES)
    text = without_lone_surrogates(text.removeprefix("\ufeff"))
    try:
        value = json.loads(text)
    except RecursionError:
        raise OverLimit(limits.JSON_DEPTH) from None
    except ValueError:
        if not may_be_cut:
            raise
        value = _start_of(text)
    if text.count("[") + text.count("{") > limits.JSON_DEPTH.maximum:
        _check_depth(value)
    return value


def count_values(data: bytes) -> int:
    """An upper bound on the values in JSON text, found without parsing: its commas and opening brackets."""
    pieces = (data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES))
    return sum(len(piece.translate(None, _OTHER_BYTES)) for piece in pieces)


def _start_of(text: str) -> Any:
    try:
        return jiter.from_json(text.encode(), partial_mode="trailing-strings")
    except ValueError as error:
        if "recursion limit" in str(error):
            raise OverLimit(limits.JSON_DEPTH) from None
        raise


def without_lone_surrogates(text: str) -> str:
    """JSON text with each unpaired surrogate escape as U+FFFD. Clients that cut a UTF-16 string leave those."""
    if "\\ud" not in text and "\\uD" not in text:
        return text
    return _ESCAPES.sub(lambda match: "\\ufffd" if match[1] else match[0], text)


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(limits.JSON_DEPTH.maximum):
        members = (it.values() if isinstance(it, dict) else it for it in level if isinstance(it, dict | list))
        if not (level := [it for group in members for it in group if isinstance(it, dict | list)]):
            return
    raise OverLimit(limits.JSON_DEPTH)
