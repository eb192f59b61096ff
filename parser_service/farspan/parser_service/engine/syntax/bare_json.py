"""Llama 3's calls: JSON objects with a `name` and `parameters`, which need no marker at the start of a reply."""

import json
from collections.abc import Sequence
from functools import cached_property

from farspan.parser_service.engine.limits import MAX_NAME_CHARS
from farspan.parser_service.engine.reply import Reply
from farspan.parser_service.engine.scanner import EndOfOutput, Markers, Reader, hold, hold_blank, match
from farspan.parser_service.engine.schema import Toolbox
from farspan.parser_service.engine.syntax.base import Call
from farspan.parser_service.engine.syntax.json_calls import JsonCalls, read_members

_COLON, _COMMA = Markers(":"), Markers(",")
_FIRST_KEY = Markers('"name"', '"type"')
_AFTER_TYPE = (_COLON, Markers('"function"'), _COMMA, Markers('"name"'))
_BEFORE_NAME = (_COLON, Markers('"'))
_NAME_END = Markers('"', before=("\\", "\n"))
_AFTER_NAME = (_COMMA, Markers('"parameters"', '"arguments"'), _COLON, Markers(before="{"))


class BareJson(JsonCalls):
    openers = ("<|python_tag|>",)
    closer = ""
    closer_is_adjacent = True
    leading_opener = "{"
    fillers = ("}", ",", ";")
    argument_keys = ("parameters", "arguments")

    @cached_property
    def heads(self) -> tuple[Markers, ...]:
        return Markers("{"), Markers(before='"')

    @cached_property
    def _after_call(self) -> Markers:
        return Markers(self.leading_opener, *self.fillers)

    def enter(self, opener: str, reply: Reply, tools: Toolbox) -> Reader[bool]:
        is_call = yield from self._read_bare(reply, tools) if opener == "{" else super().enter(opener, reply, tools)
        while is_call:
            blank: list[str] = []
            yield hold_blank(blank)
            marker = yield match(self._after_call)
            if not marker:
                reply.write("".join(blank))
                break
            if marker == "{":
                is_call = yield from self._read_bare(reply, tools)
        return False

    def _read_bare(self, reply: Reply, tools: Toolbox) -> Reader[bool]:
        """Reads a call after a brace with no marker. JSON that does not start as a call does is written back."""
        held = ["{"]
        try:
            name = yield from _read_head(held)
        except EndOfOutput as end:
            reply.write("".join(held) + end.partial)
            raise
        if not name:
            reply.write("".join(held))
            return False
        reply.start_call(name)
        if (yield from read_members(reply, self.argument_keys, name)):
            yield from self.read_call(reply, tools)
        return True

    def write_calls(self, calls: Sequence[Call]) -> str:
        objects = [json.dumps({"name": name, "parameters": it}, ensure_ascii=False) for name, it in calls]
        return self.openers[0] + "; ".join(objects) if calls else ""


def _read_head(held: list[str]) -> Reader[str]:
    """The name, if the text up to the arguments' brace is a call's, or else "". `held` gets all that is read."""
    if not (yield from _follow((_FIRST_KEY,), held)):
        return ""
    if not (yield from _follow((*_AFTER_TYPE, *_BEFORE_NAME) if held[-1] == '"type"' else _BEFORE_NAME, held)):
        return ""
    start = len(held)
    if (yield hold(_NAME_END, held, MAX_NAME_CHARS)) != '"':
        return ""
    name = "".join(held[start:])
    held.append('"')
    return name if name and (yield from _follow(_AFTER_NAME, held)) else ""


def _follow(steps: Sequence[Markers], held: list[str]) -> Reader[bool]:
    for step in steps:
        yield hold_blank(held)
        if not (marker := (yield match(step))):
            return False
        held.append(marker)
    return True
