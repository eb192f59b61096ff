"""Readers that pass JSON on as it arrives, checked and repaired."""

import json
import re

from farspan.parser_service.engine.limits import MAX_DEPTH, MAX_HELD_CHARS, Held, MalformedCallError
from farspan.parser_service.engine.scanner import (
    NOTHING,
    SKIP_BLANK,
    Boundary,
    Markers,
    Reader,
    Sink,
    hold,
    match,
    scan,
)
from farspan.parser_service.engine.values import NUMBER, escaping

_ESCAPES = tuple(f"\\{letter}" for letter in '"\\/bfnrt')
_STRING_STOPS = {mark: Markers(mark, "\\", "\\u", "\\'", *_ESCAPES) for mark in "\"'"}
_NOT_HEX = Boundary("[^0-9a-fA-F]")
_WORD_END = Boundary(r"[^-+.\w]")
_PUNCTUATION = Markers(*'{}[]",:')
_CLOSERS = {"{": "}", "[": "]"}
_SURROGATE = re.compile("[\ud800-\udfff]")


class BrokenJsonError(MalformedCallError):
    """`depth` brackets were open when `token`, which has been consumed, made no sense."""

    def __init__(self, depth: int, token: str = "") -> None:
        self.depth = depth + (token in ("{", "[")) - (token in ("}", "]"))
        self.in_string = token == '"'


def next_token() -> Reader[str]:
    """The next punctuation mark, or "" if a word comes first."""
    yield SKIP_BLANK
    return (yield match(_PUNCTUATION))


def read_string(on_text: Sink, on_escape: Sink, mark: str = '"') -> Reader[None]:
    """Reads up to the closing `mark`. Valid JSON escapes go to `on_escape` whole; any other backslash is text."""
    stops = scan(_STRING_STOPS[mark], on_text)
    while (stop := (yield stops)) != mark:
        if stop in _ESCAPES:
            on_escape(stop)
        elif stop == "\\u":
            held = [stop]
            yield hold(_NOT_HEX, held, 4)
            escape = "".join(held)
            (on_escape if len(escape) == 6 else on_text)(escape)
        else:
            yield match(NOTHING)  # a backslash that ends the output is half an escape, not text
            on_text(stop[-1])


def copy_string(out: Sink, mark: str = '"') -> Reader[None]:
    """Writes a string, whose opening mark has been consumed, as JSON."""
    out('"')
    yield from read_string(escaping(out), out, mark)
    out('"')


def decode_string(mark: str = '"') -> Reader[str]:
    """The value of a string whose opening mark has been consumed. Half a surrogate pair is replaced."""
    held = Held()
    yield from copy_string(held.write, mark)
    return _SURROGATE.sub("\ufffd", json.loads(held.text()))


def copy_value(token: str, out: Sink) -> Reader[None]:
    """Writes the value that `token` starts. What has been written is always the start of valid JSON."""
    closers: list[str] = []
    while True:
        separator = ""
        if token == '"':
            yield from copy_string(out)
        elif token in _CLOSERS and len(closers) < MAX_DEPTH:
            closers.append(_CLOSERS[token])
            out(token)
        elif token:
            raise BrokenJsonError(len(closers), token)
        else:
            held: list[str] = []
            yield hold(_WORD_END, held, MAX_HELD_CHARS)
            word = "".join(held)
            if word not in ("true", "false", "null") and not NUMBER.fullmatch(word):
                raise BrokenJsonError(len(closers))
            out(word)

        after_value = token not in _CLOSERS
        while True:
            if not closers:
                return
            token = yield from next_token()
            if token == closers[-1]:  # also after a trailing comma, which has not been written
                out(closers.pop())
                after_value, separator = True, ""
            elif not after_value:
                break
            elif token == ",":
                after_value, separator = False, ", "
            else:
                raise BrokenJsonError(len(closers), token)

        out(separator)
        if closers[-1] == "}":
            if token != '"':
                raise BrokenJsonError(len(closers), token)
            yield from copy_string(out)
            if (token := (yield from next_token())) != ":":
                raise BrokenJsonError(len(closers), token)
            out(": ")
            token = yield from next_token()
