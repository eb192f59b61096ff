"""Calls whose arguments are raw text between `<parameter>` tags."""

from collections.abc import Sequence
from functools import cached_property

from farspan.parser_service.engine.limits import MAX_HELD_CHARS, MAX_NAME_CHARS, MalformedCallError
from farspan.parser_service.engine.reply import Reply
from farspan.parser_service.engine.scanner import Markers, Reader, Sink, discard, hold, hold_blank, match, scan
from farspan.parser_service.engine.schema import Toolbox
from farspan.parser_service.engine.syntax.base import Call, Syntax, raw_text, read_until, start_call, unquote
from farspan.parser_service.engine.values import RawValue, quote

_NAME_END = Markers(">", before=("<", "\n"))
_VALUE_CLOSER = "</parameter>"
_VALUE_END = Markers(_VALUE_CLOSER)


def read_closed_value(closer: Markers, followers: Markers, sink: Sink) -> Reader[str]:
    """Reads a value up to a closer whose next non-blank text is one of `followers`, and returns that one."""
    while True:
        held = [(yield scan(closer, sink))]
        yield hold_blank(held)
        if follower := (yield match(followers)):
            return follower
        sink("".join(held))


class Tagged(Syntax):
    """`CALL_OPENER NAME>`, then `KEY_OPENER KEY>VALUE</parameter>` for each argument, then `CALL_CLOSER`."""

    def __init__(
        self, opener: str, call_opener: str, key_opener: str, call_closer: str, *, name_quote: str, newline: str
    ) -> None:
        self.openers = (opener,)
        self.closer = opener.replace("<", "</")
        self.call_openers = (call_opener,)
        self.tags = (key_opener, _VALUE_CLOSER, call_closer)
        self._key_opener = key_opener
        self._call_closer = call_closer
        self._name_quote = name_quote
        self._newline = newline
        self._followers = Markers(key_opener, call_closer)
        self._first_tags = Markers(key_opener, call_closer, before=(opener, call_opener, self.closer))

    def read_call(self, reply: Reply, tools: Toolbox) -> Reader[None]:
        name = yield from read_until(">", _NAME_END)
        yield from self._read_arguments(unquote(name), reply, tools)

    def _read_arguments(self, name: str, reply: Reply, tools: Toolbox) -> Reader[None]:
        start_call(reply, name)
        shape = tools.shape(name)
        reply.write("{")
        separator = ""
        tag = yield scan(self._first_tags, discard)
        while tag == self._key_opener:
            key = unquote((yield from read_until(">", _NAME_END, MAX_HELD_CHARS)))
            reply.write(f"{separator}{quote(key)}: ")
            separator = ", "
            value = RawValue(shape.member(key).types, reply.write)
            tag = yield from self._read_value(value.write)
            value.close()
        if tag != self._call_closer:
            raise MalformedCallError
        reply.write("}")
        reply.end_call(complete=True)

    def _read_value(self, sink: Sink) -> Reader[str]:
        """Reads a value, and returns the key opener or call closer that follows it."""
        return read_closed_value(_VALUE_END, self._followers, sink)

    def _write_value(self, value: object) -> str:
        return raw_text(value)

    def _write_call(self, call: Call) -> str:
        name, arguments = call
        mark = self._name_quote
        lines = [
            f"{self._key_opener}{mark}{key}{mark}>{self._write_value(value)}{_VALUE_CLOSER}"
            for key, value in arguments.items()
        ]
        return self._newline.join([f"{self.call_openers[0]}{mark}{name}{mark}>", *lines, self._call_closer])

    def write_calls(self, calls: Sequence[Call]) -> str:
        return self._newline.join([self.openers[0], *map(self._write_call, calls), self.closer]) if calls else ""


class Functions(Tagged):
    """`<function=NAME>` tags, with a wrapper for each call."""

    def __init__(self, newline: str = "") -> None:
        super().__init__("<tool_call>", "<function=", "<parameter=", "</function>", name_quote="", newline=newline)

    def write_calls(self, calls: Sequence[Call]) -> str:
        return self._newline.join([Tagged.write_calls(self, [call]) for call in calls])


class _Lines:
    """Passes a value on without one newline at each end."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._started = False
        self._held = ""
        self.at_line_start = False

    def write(self, text: str) -> None:
        self.at_line_start = text[-1] == "\n"
        if not self._started:
            self._started = True
            text = text.removeprefix("\n")
        text = self._held + text
        self._held = "\n" if self.at_line_start and text else ""
        self._sink(text[:-1] if self._held else text)


class FunctionLines(Functions):
    """Function tags on lines of their own. The layout lets a missing wrapper or value closer be repaired."""

    bare_opener = "<function="

    def __init__(self) -> None:
        super().__init__(newline="\n")
        self._value_ends = Markers(_VALUE_CLOSER, self._key_opener, self._call_closer)
        self._block_end = Markers(before=[self.closer])

    @cached_property
    def _bare_followers(self) -> Markers:
        return Markers(before=self._followers.whole)

    def enter(self, opener: str, reply: Reply, tools: Toolbox) -> Reader[bool]:
        if opener != self.bare_opener:
            return (yield from super().enter(opener, reply, tools))
        held: list[str] = []
        end = yield hold(_NAME_END, held, MAX_NAME_CHARS)
        name = unquote("".join(held))
        if end == ">":
            held.append(end)
            yield hold_blank(held)
            if name and (yield match(self._bare_followers)):
                yield from self._read_arguments(name, reply, tools)
                return True
        reply.write(opener + "".join(held))
        return False

    def _read_value(self, sink: Sink) -> Reader[str]:
        lines = _Lines(sink)
        while True:
            tag = yield scan(self._value_ends, lines.write)
            held = [tag]
            if tag == _VALUE_CLOSER:
                yield hold_blank(held)
                if follower := (yield match(self._followers)):
                    return follower
            elif lines.at_line_start:
                if tag == self._key_opener:
                    return tag
                yield hold_blank(held)
                if (yield match(self._block_end)):
                    return tag
            lines.write("".join(held))

    def _write_value(self, value: object) -> str:
        return f"\n{raw_text(value)}\n"
