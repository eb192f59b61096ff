"""Hy3's calls: a block of them, each with a name, `<tool_sep>`, and GLM's pairs of keys and values."""

from collections.abc import Sequence

from farspan.parser_service.engine.limits import MAX_NAME_CHARS, MalformedCallError
from farspan.parser_service.engine.reply import Reply
from farspan.parser_service.engine.scanner import Markers, Reader, discard, hold, scan
from farspan.parser_service.engine.schema import Toolbox
from farspan.parser_service.engine.syntax.base import Call, Syntax
from farspan.parser_service.engine.syntax.key_value import Pairs


class KeyValueList(Syntax):
    def __init__(self, suffix: str) -> None:
        """Every tag's name ends with `suffix`."""
        self._pairs = pairs = Pairs(suffix)
        self._separator = f"<tool_sep{suffix}>"
        self.openers = (f"<tool_calls{suffix}>",)
        self.closer = f"</tool_calls{suffix}>"
        self.call_openers = (pairs.call_opener,)
        self.tags = (self._separator, *pairs.tags, pairs.call_closer)
        breaks = (*self.openers, self.closer, pairs.call_opener)
        self._first_tags = Markers(pairs.key, pairs.call_closer, before=breaks)
        self._name_ends = Markers(self._separator, pairs.key, pairs.call_closer, before=breaks)

    def read_call(self, reply: Reply, tools: Toolbox) -> Reader[None]:
        held: list[str] = []
        tag = yield hold(self._name_ends, held, MAX_NAME_CHARS)
        if tag == self._separator:
            tag = yield scan(self._first_tags, discard)
        name = "".join(held).strip()
        if not name or tag not in (self._pairs.key, self._pairs.call_closer):
            raise MalformedCallError
        yield from self._pairs.read(name, tag, reply, tools)

    def write_calls(self, calls: Sequence[Call]) -> str:
        pairs, lines = self._pairs, []
        for name, arguments in calls:
            lines += [f"{pairs.call_opener}{name}{self._separator}", *pairs.write(arguments), pairs.call_closer]
        return "\n".join([self.openers[0], *lines, self.closer]) if calls else ""
