"""The building blocks of a structural tag."""

from collections.abc import Iterable
from typing import Any

Format = dict[str, Any]

_MAX_BLANKS = 20  # in a row, or a model that would rather not go on writes them until its tokens run out


def text(value: str) -> Format:
    return {"type": "const_string", "value": value}


def sequence(*parts: Format | str) -> Format:
    elements = [text(part) if isinstance(part, str) else part for part in parts if part]
    return {"type": "sequence", "elements": elements} if elements else text("")


def either(choices: Iterable[Format]) -> Format:
    return {"type": "or", "elements": list(choices)}


def repeat(content: Format, at_least: int = 0, at_most: int = -1) -> Format:
    return {"type": "repeat", "min": at_least, "max": at_most, "content": content}


def optional(content: Format) -> Format:
    return {"type": "optional", "content": content}


def regex(pattern: str) -> Format:
    return {"type": "regex", "pattern": pattern}


def blanks() -> Format:
    return regex(r"[ \n]{0,4}")


def any_text(excludes: Iterable[str], max_chars: int | None = None) -> Format:
    limit = {} if max_chars is None else {"max_chars": max_chars}
    return {"type": "any_text", "excludes": list(excludes), **limit}


def json_value(schema: Any, style: str = "json") -> Format:
    return {"type": "json_schema", "json_schema": schema, "style": style, "max_whitespace_cnt": _MAX_BLANKS}
