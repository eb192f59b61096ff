"""What every syntax of tool calls has in common."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

from farspan.parser_service.engine.limits import MAX_NAME_CHARS, MalformedCallError
from farspan.parser_service.engine.reply import Reply
from farspan.parser_service.engine.scanner import Markers, Reader, discard, hold, hold_blank, match, scan
from farspan.parser_service.engine.schema import Toolbox

Call: TypeAlias = tuple[str, Mapping[str, Any]]  # name, arguments


class Syntax(ABC):
    """A block of calls: an opener, calls that each start with a call opener, and a closer."""

    openers: tuple[str, ...]  # the usual one first
    closer: str
    closer_is_adjacent = False  # it counts only straight after a call, since prose may hold it too
    call_openers: tuple[str, ...] = ()  # start another call anywhere in an open block
    adjacent_call_openers: tuple[str, ...] = ()  # start one only straight after a call
    fillers: tuple[str, ...] = ()  # dropped straight after a call
    bare_opener = ""  # starts a call in content, with no block around it
    leading_opener = ""  # may start a call at the very start of the reply, with no block around it
    tags: tuple[str, ...] = ()  # the rest of the markup

    @cached_property
    def heads(self) -> tuple[Markers, ...]:
        """What must follow an opener, step by step with optional whitespace, for it not to be prose."""
        return (Markers(*self.call_openers),)

    @cached_property
    def _resumptions(self) -> Markers:
        return Markers(before=(*self.openers, *self.call_openers, self.closer))

    def enter(self, opener: str, reply: Reply, tools: Toolbox) -> Reader[bool]:
        """Reads a block's first call, or writes the opener back as prose. Returns whether a block is left open."""
        held = [opener]
        for head in self.heads:
            yield hold_blank(held)
            held.append((yield match(head)))
            if not held[-1]:
                reply.write("".join(held))
                return False
        reply.set_reasoning(False)
        if held[-1] == self.closer:
            return False
        yield from self.read_call(reply, tools)
        return True

    @abstractmethod
    def read_call(self, reply: Reply, tools: Toolbox) -> Reader[None]:
        """Reads one call, whose call opener has been consumed. Raises `MalformedCallError` to give it up."""

    def skip_call(self, error: MalformedCallError) -> Reader[None]:
        """Passes over the rest of a malformed call."""
        yield scan(self._resumptions, discard)

    @abstractmethod
    def write_calls(self, calls: Sequence[Call]) -> str:
        """The calls as the model would write them."""


def read_until(end: str, stops: Markers, limit: int = MAX_NAME_CHARS) -> Reader[str]:
    """The text before `end`, which must be the first of `stops` to come, within `limit` characters."""
    held: list[str] = []
    if (yield hold(stops, held, limit)) != end:
        raise MalformedCallError
    return "".join(held)


def unquote(name: str) -> str:
    name = name.strip()
    return name[1:-1] if len(name) > 1 and name[0] == name[-1] and name[0] in "\"'" else name


def start_call(reply: Reply, name: str) -> None:
    if not name:
        raise MalformedCallError
    reply.start_call(name)


def raw_text(value: object) -> str:
    """A value where the wire carries no types: a string as it is, anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
