"""Calls written as JSON objects with a `name` and `arguments`."""

import json
from collections.abc import Sequence
from functools import cached_property

from farspan.parser_service.engine.limits import MAX_NAME_CHARS, Held, MalformedCallError
from farspan.parser_service.engine.reply import Reply
from farspan.parser_service.engine.scanner import NOTHING, Markers, Reader, Scanner, Sink, discard, scan
from farspan.parser_service.engine.schema import Toolbox
from farspan.parser_service.engine.syntax.base import Call, Syntax
from farspan.parser_service.engine.syntax.json_text import (
    BrokenJsonError,
    copy_value,
    decode_string,
    next_token,
    read_string,
)


class JsonCalls(Syntax):
    """Calls that are JSON objects. Unless a subclass has a marker for it, only its brackets show where one ends."""

    adjacent_call_openers = ("{",)
    fillers: tuple[str, ...] = ("}", ",")
    argument_keys: tuple[str, ...] = ("arguments",)

    @cached_property
    def _structure(self) -> Markers:
        return Markers(*'{}[]"', "\\\\", '\\"', before=self.openers)

    def read_call(self, reply: Reply, tools: Toolbox) -> Reader[None]:
        while (yield from read_members(reply, self.argument_keys)):
            pass

    def skip_call(self, error: MalformedCallError) -> Reader[None]:
        depth, in_string = (error.depth, error.in_string) if isinstance(error, BrokenJsonError) else (1, False)
        while depth > 0 and (token := (yield scan(self._structure, discard))) not in self.openers:
            if token == '"':
                in_string = not in_string
            elif not in_string:
                depth += (token in ("{", "[")) - (token in ("}", "]"))


def read_members(reply: Reply, argument_keys: tuple[str, ...], name: str = "") -> Reader[bool]:
    """Reads a call after its opening brace. Returns whether the next call's brace came in place of its closing one.

    With a `name`, the call has been started and read up to its arguments' value.
    """
    has_arguments = False
    early = Held()  # arguments that come before the name
    token = '"' if name else (yield from next_token())
    at_arguments = bool(name)
    while token != "}":
        if token == "{":
            reply.end_call(complete=False)
            return True
        if token != '"':
            raise BrokenJsonError(1, token)
        key = argument_keys[0] if at_arguments else (yield from _read_key())
        at_arguments = False
        token = yield from next_token()
        try:
            if key == "name" and token == '"' and not name:
                name = yield from decode_string()
                if not 0 < len(name) <= MAX_NAME_CHARS:
                    raise BrokenJsonError(0)
                reply.start_call(name)
                reply.write(early.text())
            elif key in argument_keys and not has_arguments:
                has_arguments = True
                yield from read_arguments(token, reply.write if name else early.write)
            else:
                yield from copy_value(token, discard)
        except BrokenJsonError as error:
            error.depth += 1
            raise
        token = yield from next_token()
        if token == ",":
            token = yield from next_token()
        elif token not in ("{", "}"):
            raise BrokenJsonError(1, token)
    reply.write("{}" if name and not has_arguments else "")
    reply.end_call(complete=True)
    return False


def _read_key() -> Reader[str]:
    key = yield from decode_string()
    if (token := (yield from next_token())) != ":":
        raise BrokenJsonError(1, token)
    return key


def read_arguments(token: str, out: Sink) -> Reader[None]:
    """Writes the arguments that `token` starts: an object, a string that holds one, or null."""
    if token == "{":
        yield from copy_value(token, out)
    elif token == '"':
        quoted = _QuotedArguments(out)
        yield from read_string(quoted.scanner.feed, quoted.feed_escape)
        quoted.scanner.finish()
        if not quoted.is_valid:
            raise BrokenJsonError(0)
        out("" if quoted.has_object else "{}")
    else:
        held = Held()
        yield from copy_value(token, held.write)
        if held.text() != "null":
            raise BrokenJsonError(0)
        out("{}")


class _QuotedArguments:
    """Arguments in a string, which is decoded as it arrives and read by a scanner of its own."""

    def __init__(self, out: Sink) -> None:
        self.is_valid = True
        self.has_object = False
        self.scanner = Scanner(self._read(out))

    def feed_escape(self, escape: str) -> None:
        character = json.loads(f'"{escape}"')
        # Half a surrogate pair can only be inside an inner string, where the same escape means the same.
        self.scanner.feed(escape if "\ud800" <= character <= "\udfff" else character)

    def _read(self, out: Sink) -> Reader[None]:
        token = yield from next_token()
        self.is_valid = False
        if token == "{":
            self.has_object = True
            try:
                yield from copy_value(token, out)
                self.is_valid = True
                while (yield from next_token()) == "}":
                    pass
            except MalformedCallError:
                pass
        self.is_valid = False
        yield scan(NOTHING, discard)


def _as_json(call: Call) -> str:
    return json.dumps({"name": call[0], "arguments": call[1]}, ensure_ascii=False)


class JsonObjects(JsonCalls):
    """One object in each wrapper."""

    openers = ("<tool_call>",)
    closer = "</tool_call>"

    @cached_property
    def heads(self) -> tuple[Markers, ...]:
        return Markers("{"), Markers(before='"')

    def skip_call(self, error: MalformedCallError) -> Reader[None]:
        return Syntax.skip_call(self, error)

    def write_calls(self, calls: Sequence[Call]) -> str:
        return "\n".join(f"{self.openers[0]}\n{_as_json(call)}\n{self.closer}" for call in calls)


class JsonList(JsonCalls):
    """A list of objects after the opener. The list's end is the block's."""

    openers: tuple[str, ...] = ("<|tool_call|>", "<tool_call>")
    closer = "]"
    closer_is_adjacent = True

    @cached_property
    def heads(self) -> tuple[Markers, ...]:
        return Markers("["), Markers("{", self.closer)

    def write_calls(self, calls: Sequence[Call]) -> str:
        return f"{self.openers[0]}[{', '.join(map(_as_json, calls))}]" if calls else ""
