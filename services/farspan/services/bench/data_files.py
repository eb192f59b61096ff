"""Reads the records of a dataset or prompt file. Every failure is a `StartupError` that names the file and the line."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from farspan.common.errors import StartupError
from farspan.common.json_text import without_lone_surrogates
from farspan.common.text_files import read_text

T = TypeVar("T")

_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # concatenated files keep their byte-order marks


def bad_line(path: Path, line: int, cause: object) -> StartupError:
    return StartupError(f"{path}, line {line}: {cause}")


def read_data_text(path: Path) -> str:
    """A file's text, with every kind of line ending as a newline."""
    return read_text(path).replace("\r\n", "\n").replace("\r", "\n")


def parse_records(path: Path, parse: Callable[[int, Any], T]) -> list[T]:
    """`parse(line, record)` for each record. Its `ValueError` is reported with the line."""
    parsed = []
    for line, record in read_records(path):
        try:
            parsed.append(parse(line, record))
        except ValueError as error:
            raise bad_line(path, line, error) from None
    return parsed


def read_records(path: Path) -> Iterator[tuple[int, Any]]:
    """The values of a JSON Lines file, or the items of a JSON array, each with the line on which it starts."""
    return records_in(read_data_text(path), path)


def records_in(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """`read_records` for a file's text. Items are decoded singly, since `json.loads` would not tell their lines."""
    text, decoder = without_lone_surrogates(text), json.JSONDecoder()
    line, start, end = 1, 0, 0
    punctuation = "["  # what may come next: "[" outside an array, "]" before an item, ",]" after one
    while found := _NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        if found[0] in punctuation:
            punctuation, end = "[" if found[0] == "]" else "]", found.end()
            continue
        if punctuation == ",]":
            raise bad_line(path, line, "not valid JSON: expected ',' or ']'")
        try:
            record, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise bad_line(path, line, f"not valid JSON: {error}") from None
        punctuation = "[" if punctuation == "[" else ",]"
        yield line, record
    if punctuation != "[":
        raise bad_line(path, line, "not valid JSON: the file ends inside its array")
