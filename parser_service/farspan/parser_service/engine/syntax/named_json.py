"""Mistral's calls: a JSON list after the opener, or a name and its JSON arguments after each opener."""

import json
from collections.abc import Sequence

from farspan.parser_service.engine.limits import MAX_NAME_CHARS
from farspan.parser_service.engine.reply import Reply
from farspan.parser_service.engine.scanner import Boundary, Markers, Reader, hold, hold_blank, match
from farspan.parser_service.engine.schema import Toolbox
from farspan.parser_service.engine.syntax.base import Call, read_until
from farspan.parser_service.engine.syntax.json_calls import JsonList, read_arguments
from farspan.parser_service.engine.syntax.json_text import BrokenJsonError, next_token

_OPENER, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"

_LIST = Markers(before=("[", _OPENER))
_NAME_END = Boundary(r"[\s\[{]")
_AFTER_NAME = Markers(_ID, _ARGUMENTS, before="{")
_ID_END = Markers(_ARGUMENTS, before=(_OPENER,))
_NEXT_CALL = Markers(before=(_OPENER,))


class NamedJson(JsonList):
    openers = (_OPENER,)
    tags = (_ID, _ARGUMENTS)

    def enter(self, opener: str, reply: Reply, tools: Toolbox) -> Reader[bool]:
        held = [opener]
        yield hold_blank(held)
        if (yield match(_LIST)) == "[":
            return (yield from super().enter("".join(held), reply, tools))
        word: list[str] = []
        yield hold(_NAME_END, word, MAX_NAME_CHARS)
        tag = (yield match(_AFTER_NAME)) if word else ""
        if not tag:
            reply.write("".join(held + word))
            return False
        reply.start_call("".join(word))
        if tag == _ID:  # the model's own id may repeat an earlier one, so it is not used
            yield from read_until(_ARGUMENTS, _ID_END)
        if (yield match(_NEXT_CALL)):
            raise BrokenJsonError(0)
        yield from read_arguments((yield from next_token()), reply.write)
        reply.end_call(complete=True)
        return False

    def write_calls(self, calls: Sequence[Call]) -> str:
        return "".join(f"{_OPENER}{name}{_ARGUMENTS}{json.dumps(it, ensure_ascii=False)}" for name, it in calls)
