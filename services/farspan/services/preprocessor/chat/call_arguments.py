"""Reads the arguments of a past tool call. Clients send back whatever the model wrote, on every later turn."""

import json
import re

from farspan.common import limits
from farspan.common.json_text import read_json_text
from farspan.common.limits import OverLimit
from farspan.services.preprocessor.chat.template import JsonObject

_MAX_ENCODINGS = 4

# A quote ends its string only where the JSON around it can go on. A word after a comma is prose.
_AFTER_STRING = r"\s*+(?:[:}\]]|\Z|,\s*+(?:(?![^\W\d])|(?:true|false|null)\b|[a-z]{1,4}\Z))"
_STRING = re.compile(rf'"((?:[^"\\]++|\\.|"(?!{_AFTER_STRING}))*+)"?', re.DOTALL)
_ESCAPE_OR_BAD_CHARACTER = re.compile(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|["\\\x00-\x1f]')
_NEEDS_REPAIR = bytes([*range(0x20), *b'"\\'])


def read_arguments(text: str, max_encodings: int = _MAX_ENCODINGS) -> JsonObject:
    """As much of a JSON object as `text` holds, which may be nothing. Raises only `OverLimit`."""
    value = _parsed(text)
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, str) and max_encodings > 1:
        value = read_arguments(value, max_encodings - 1) or None
    if not isinstance(value, dict) and "{" in text:
        repaired = _with_valid_strings(text[text.index("{") :])
        value = _parsed(repaired[: _readable_length(repaired)])
    return value if isinstance(value, dict) else {}


def _parsed(text: str) -> object:
    try:
        return read_json_text(text, may_be_cut=True)
    except OverLimit:
        raise
    except ValueError:
        return None


def _with_valid_strings(text: str) -> str:
    """`text` with the bare quotes, backslashes and control characters in its strings escaped."""
    data = text.encode()
    if len(data) - len(data.translate(None, _NEEDS_REPAIR)) > limits.VALUES.maximum:  # each costs a Python call
        return text

    def escape(match: re.Match[str]) -> str:
        return match[1] or json.dumps(match[0])[1:-1]

    return _STRING.sub(lambda string: f'"{_ESCAPE_OR_BAD_CHARACTER.sub(escape, string[1])}"', text)


def _readable_length(text: str) -> int:
    """Where the first JSON value in `text` ends, or goes wrong."""
    try:
        return json.JSONDecoder(parse_int=len).raw_decode(text)[1]
    except json.JSONDecodeError as error:
        return error.pos
    except RecursionError:
        raise OverLimit(limits.JSON_DEPTH) from None
