"""Gemma 4's calls: bare keys in braces, and raw strings between delimiter tokens."""

import json
import re
from collections.abc import Mapping, Sequence

from farspan.parser_service.engine.limits import MAX_DEPTH, MAX_NAME_CHARS, MalformedCallError
from farspan.parser_service.engine.reply import Reply
from farspan.parser_service.engine.scanner import (
    SKIP_BLANK,
    Markers,
    Reader,
    Sink,
    hold,
    hold_blank,
    look,
    match,
    scan,
)
from farspan.parser_service.engine.schema import Shape, Toolbox
from farspan.parser_service.engine.syntax.base import Call, Syntax, start_call
from farspan.parser_service.engine.syntax.json_text import copy_string, decode_string
from farspan.parser_service.engine.values import NUMBER, escaping, quote

_OPENER, _CLOSER, _DELIMITER = "<|tool_call>", "<tool_call|>", '<|"|>'
_WRAPPERS = (_OPENER, _CLOSER)
_QUOTES = ('"', "'")
_BRACKETS = {"{": "}", "[": "]", "(": ")"}
_WORDS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}

_HEAD = Markers("call:", ":")
_NAME_END = Markers(before=("{", "(", "\n", *_WRAPPERS))
_WORD_END = Markers(before=("{", "(", "\n", " ", *_WRAPPERS))
_BODY = Markers("{", "(", before=[_CLOSER])
_SEPARATORS = Markers(",", "}", "]", ")", before=_WRAPPERS)
_KEY_START = Markers(_DELIMITER, *_QUOTES)
_KEY_END = Markers(":", "=", before=(_DELIMITER, *_WRAPPERS))
_VALUE_START = Markers(before=(_DELIMITER, *_QUOTES, "{", "["))
_VALUE_OPENERS = Markers(*_VALUE_START.whole)
_BARE_ENDS = {closer: Markers(before=(",", closer, _DELIMITER, *_WRAPPERS)) for closer in _BRACKETS.values()}
_STRING_END = Markers(_DELIMITER)
_NEXT_DELIMITER = Markers(_DELIMITER, *_WRAPPERS)
_LATER_KEY = re.compile(r",[^,:=]++[:=]")


class Braces(Syntax):
    openers = (_OPENER,)
    closer = _CLOSER
    fillers = ("}", ")")
    tags = (_DELIMITER,)

    def enter(self, opener: str, reply: Reply, tools: Toolbox) -> Reader[bool]:
        held = [opener]
        yield hold_blank(held)
        head = yield match(_HEAD)
        if head == "call:":
            reply.set_reasoning(False)
            yield from self.read_call(reply, tools)
            return True
        name: list[str] = []
        if head and (yield hold(_WORD_END, name, MAX_NAME_CHARS)) in _BODY.whole and name:
            yield from _read_body("".join(name), reply, tools)
            return True
        reply.write("".join([*held, head, *name]))
        return False

    def read_call(self, reply: Reply, tools: Toolbox) -> Reader[None]:
        name: list[str] = []
        if not (yield hold(_NAME_END, name, MAX_NAME_CHARS)):
            raise MalformedCallError
        yield SKIP_BLANK
        yield from _read_body("".join(name).strip(), reply, tools)

    def write_calls(self, calls: Sequence[Call]) -> str:
        return "".join(f"{_OPENER}call:{name}{_write(arguments)}{_CLOSER}" for name, arguments in calls)


def _write(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join([f"{_write_key(key)}:{_write(member)}" for key, member in value.items()]) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_write, value)) + "]"
    return f"{_DELIMITER}{value}{_DELIMITER}" if isinstance(value, str) else json.dumps(value)


def _write_key(key: str) -> str:
    return key if re.fullmatch(r"[-\w]([-.\w ]*[-.\w])?", key) else _write(key)


def _read_body(name: str, reply: Reply, tools: Toolbox) -> Reader[None]:
    start_call(reply, name)
    bracket = yield match(_BODY)
    if not bracket:
        raise MalformedCallError
    if bracket == _CLOSER:
        reply.write("{}")
    else:
        yield from _read_object(_BRACKETS[bracket], tools.shape(name), reply.write)
    reply.end_call(complete=True)


def _read_object(closer: str, shape: Shape, out: Sink) -> Reader[None]:
    """Reads the arguments up to `closer`. Commas are optional wherever a value's end is clear without one."""
    out("{")
    containers = [(closer, shape)]
    separator = ""
    while containers:
        closer, shape = containers[-1]
        yield SKIP_BLANK
        token = yield match(_SEPARATORS)
        if token == closer:
            containers.pop()
            out("]" if closer == "]" else "}")
            separator = ", "
        elif not token:
            if closer == "]":
                out(separator)
                shape = shape.items
            else:
                key = yield from _read_key()
                out(f"{separator}{quote(key)}: ")
                shape = shape.member(key)
            bracket = yield from _read_value(closer, shape, out)
            separator = "" if bracket else ", "
            if bracket:
                if len(containers) == MAX_DEPTH:
                    raise MalformedCallError
                out(bracket)
                containers.append((_BRACKETS[bracket], shape))
        elif token != ",":
            raise MalformedCallError


def _read_key() -> Reader[str]:
    held: list[str] = []
    mark = yield match(_KEY_START)
    if mark in _QUOTES:
        held.append((yield from decode_string(mark)))
    elif mark and not (yield hold(_STRING_END, held)):
        raise MalformedCallError
    if mark:
        yield SKIP_BLANK
    if (yield match(_KEY_END) if mark else hold(_KEY_END, held)) not in (":", "="):
        raise MalformedCallError
    return "".join(held) if mark else "".join(held).rstrip()


def _read_value(closer: str, shape: Shape, out: Sink) -> Reader[str]:
    """Writes a string or a scalar and returns "", or consumes the bracket that opens a container and returns it."""
    held: list[str] = []
    yield hold_blank(held)
    start = yield match(_VALUE_START)
    if start in ("", "{", "[") and shape.types == {"string"} and (yield from _lacks_opener(closer)):
        yield from _copy_delimited("".join(held), out)
    elif start:
        yield match(_VALUE_OPENERS)
        if start in _BRACKETS:
            return start
        yield from _copy_delimited("", out) if start == _DELIMITER else copy_string(out, start)
    else:
        end = yield hold(_BARE_ENDS[closer], held)
        word = "".join(held).strip()
        if end not in (",", closer) or not word:
            raise MalformedCallError
        out(_WORDS.get(word) or (word if NUMBER.fullmatch(word) else quote(word)))
    return ""


def _copy_delimited(start: str, out: Sink) -> Reader[None]:
    out(quote(start)[:-1])
    yield scan(_STRING_END, escaping(out))
    out('"')


def _lacks_opener(closer: str) -> Reader[bool]:
    """Whether the next delimiter closes a string that starts here, rather than opening a later one."""
    seen: list[str] = []
    if (yield look(_NEXT_DELIMITER, seen)) != _DELIMITER:
        return False
    text = "".join(seen).rstrip()
    if not text.endswith((":", "=", "[", "{", ",")):
        return True
    if text.startswith(("{", "[")) or _LATER_KEY.search(text):
        return False
    word = text[:-1].strip()
    return not (text.endswith(",") and (closer == "]" or word in _WORDS or NUMBER.fullmatch(word)))
