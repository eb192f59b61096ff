"""Reads a file of requests in OpenAI's batch format."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farspan.common.errors import StartupError
from farspan.common.json_text import without_lone_surrogates
from farspan.services.bench.data_files import bad_line, read_data_text, records_in

_URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")


@dataclass(frozen=True, slots=True)
class BatchRequest:
    line: int
    custom_id: str
    url: str
    body: bytes

    @property
    def digest(self) -> str:
        """What identifies the request, wherever it stands in the file."""
        return hashlib.sha256(json.dumps([self.custom_id, self.url]).encode() + self.body).hexdigest()[:24]


@dataclass(frozen=True, slots=True)
class BadLine:
    line: int
    custom_id: str | None  # None if it has none, or one that an earlier line has
    problem: str


def read_batch(path: Path) -> list[BatchRequest | BadLine]:
    """The file's entries, in order. Raises `StartupError` if it cannot be read, or none is a request."""
    entries: list[BatchRequest | BadLine] = []
    first_lines: dict[str, int] = {}
    for line, record in _records(read_data_text(path), path):
        custom_id = None
        try:
            custom_id = _new_id(record, first_lines)
            first_lines[custom_id] = line
            entries.append(BatchRequest(line, custom_id, _url(record), _body(record)))
        except (ValueError, RecursionError) as error:
            entries.append(BadLine(line, custom_id, str(error)))
    if not entries:
        raise StartupError(f"{path} has no requests")
    if isinstance(first := entries[0], BadLine) and all(isinstance(entry, BadLine) for entry in entries):
        raise bad_line(path, first.line, f"{first.problem}. No line of the file is a valid request")
    return entries


def _records(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each JSON value with its line. If the file is not valid as a whole, each line stands alone, or is an error."""
    try:
        yield from list(records_in(text, path))
    except StartupError:
        for line, written in enumerate(text.split("\n"), 1):
            if not (written := written.lstrip("\ufeff")).strip():  # concatenated files keep their byte-order marks
                continue
            try:
                yield line, json.loads(without_lone_surrogates(written))
            except json.JSONDecodeError as error:
                yield line, ValueError(f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}")
            except (ValueError, RecursionError) as error:
                yield line, ValueError(f"not valid JSON: {error}")


def _new_id(record: Any, first_lines: dict[str, int]) -> str:
    if isinstance(record, ValueError):
        raise record
    if not isinstance(record, dict):
        raise ValueError("a request must be an object with custom_id, url and body")
    if not isinstance(custom_id := record.get("custom_id"), str):
        raise ValueError("custom_id is missing" if custom_id is None else "custom_id must be a string")
    if custom_id in first_lines:
        raise ValueError(f"custom_id {custom_id[:100]!r} is already used on line {first_lines[custom_id]}")
    return custom_id


def _url(record: dict[str, Any]) -> str:
    if record.get("method") not in (None, "POST", "post"):
        raise ValueError("method must be POST")
    if record.get("url") not in _URLS:
        raise ValueError(f"url must be one of {', '.join(_URLS)}")
    return str(record["url"])


def _body(record: dict[str, Any]) -> bytes:
    if not isinstance(body := record.get("body"), dict):
        raise ValueError("body must be an object")
    if body.get("stream"):
        raise ValueError("body.stream must be false in a batch")
    return json.dumps(body, ensure_ascii=False).encode()
