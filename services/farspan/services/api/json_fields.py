"""Reads typed fields from parsed JSON, with errors that name the field. A null counts as absent."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import orjson

from farspan.common import limits
from farspan.rpc.errors import invalid, too_large

T = TypeVar("T")

_SURROGATE = re.compile("[\ud800-\udfff]")
_PIECE_CHARS = 1 << 16  # other threads run between pieces
_TYPE_NAMES = {
    str: "a string",
    bool: "true or false",
    int: "an integer",
    float: "a number",
    list: "an array",
    dict: "an object",
}


def typed(value: Any, kind: type[T], param: str) -> T:
    if kind is str and type(value) is str and not value.isascii():
        value = replace_lone_surrogates(value)
    if (kind, type(value)) == (int, float) and value.is_integer():
        value = int(value)
    if type(value) is int and kind is float:
        value = float(str(value))  # infinite if it is too large, and so refused by its range
    if type(value) is int and kind is int and not -(2**63) <= value < 2**63:
        raise invalid(param, "must fit in a signed 64-bit integer")
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise invalid(param, f"must be {_TYPE_NAMES[kind]}, not {_describe(value)}")
    return value


def token_ids(value: Any, param: str) -> list[int]:
    """`value` as a list of token ids, checked without a Python loop, as there may be a million."""
    ids = typed(value, list, param)
    if ids and (set(map(type, ids)) != {int} or min(ids) < 0 or max(ids) >= 2**32):
        raise invalid(param, "must have only token ids: integers from 0 to below the vocabulary's size")
    return ids


def json_text(value: object, param: str) -> str:
    """A value as JSON text with its keys in order, or "" for None."""
    try:
        return "" if value is None else orjson.dumps(value).decode()
    except orjson.JSONEncodeError:
        pass
    try:  # The slower writer takes huge integers and lone surrogates, and more levels than are allowed.
        return json.dumps(value)
    except RecursionError:
        raise too_large(param, limits.JSON_DEPTH) from None
    except (TypeError, ValueError) as error:
        raise invalid(param, f"cannot be used: {error}") from None


class Fields:
    """A JSON object, and the path that leads to it."""

    def __init__(self, value: Any, path: str = "") -> None:
        self.values: Mapping[str, Any] = typed(value, dict, path or "body")
        self._prefix = f"{path}." if path else ""

    def param(self, name: str) -> str:
        return self._prefix + name

    def get(self, name: str, kind: type[T]) -> T | None:
        value = self.values.get(name)
        return None if value is None else typed(value, kind, self.param(name))

    def require(self, name: str, kind: type[T]) -> T:
        if (value := self.get(name, kind)) is None:
            raise invalid(self.param(name), "is required")
        return value

    def one_of(self, name: str, meanings: Mapping[str, T]) -> T | None:
        word = self.get(name, str)
        if word is not None and word not in meanings:
            raise invalid(self.param(name), f"must be one of {', '.join(meanings)}, not {word[:40]!r}")
        return None if word is None else meanings[word]

    def child(self, name: str) -> "Fields":
        return Fields(self.get(name, dict) or {}, self.param(name))

    def children(self, name: str) -> Iterator["Fields"]:
        for index, item in enumerate(self.get(name, list) or ()):
            yield Fields(item, f"{self.param(name)}[{index}]")

    def object_as_text(self, name: str) -> str:
        """An object as JSON text with its keys in order, or "" if it is absent."""
        return json_text(self.get(name, dict), self.param(name))

    def refuse(self, name: str, *harmless: Any) -> None:
        """Refuse a field that would change the reply if it were served, unless it has a `harmless` value."""
        value = self.values.get(name)
        if value is not None and value not in harmless:
            allowed = " or ".join(orjson.dumps(choice).decode() for choice in harmless)
            raise invalid(self.param(name), f"can only be {allowed} on this server" if harmless else "is not supported")


def replace_lone_surrogates(text: str) -> str:
    """`text` with each unpaired surrogate as U+FFFD. Clients that cut a UTF-16 string leave those."""
    try:
        text.encode()
    except UnicodeEncodeError:
        pieces = (text[start : start + _PIECE_CHARS] for start in range(0, len(text), _PIECE_CHARS))
        return "".join(_SURROGATE.sub("\ufffd", piece) for piece in pieces)
    return text


def _describe(value: Any) -> str:
    if value is None or isinstance(value, bool | int | float):
        return {"None": "null", "True": "true", "False": "false"}.get(str(value), str(value)[:40])
    return _TYPE_NAMES.get(type(value), type(value).__name__)
