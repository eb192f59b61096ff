"""GLM's calls: a bare name, then `<arg_key>` and `<arg_value>` pairs."""

from collections.abc import Iterator, Mapping, Sequence

from farspan.parser_service.engine.limits import MAX_HELD_CHARS, MAX_NAME_CHARS, MalformedCallError
from farspan.parser_service.engine.reply import Reply
from farspan.parser_service.engine.scanner import Boundary, EndOfOutput, Markers, Reader, hold, hold_blank, match
from farspan.parser_service.engine.schema import Toolbox
from farspan.parser_service.engine.syntax.base import Call, Syntax, raw_text, read_until
from farspan.parser_service.engine.syntax.tagged import read_closed_value
from farspan.parser_service.engine.values import RawValue, quote


class Pairs:
    """The arguments of a call, up to its closer. Every tag's name ends with `suffix`."""

    def __init__(self, suffix: str = "") -> None:
        self.call_opener, self.call_closer = f"<tool_call{suffix}>", f"</tool_call{suffix}>"
        self.tags = tuple(f"<{name}{suffix}>" for name in ("arg_key", "/arg_key", "arg_value", "/arg_value"))
        self.key, self.key_closer, self._value, self._value_closer = self.tags
        self._key_end = Markers(self.key_closer, before=(self.call_opener, self.call_closer))
        self._value_start = Markers(self._value)
        self._value_end = Markers(self._value_closer)
        self._after_value = Markers(self.key, self.call_closer)

    def read(self, name: str, tag: str, reply: Reply, tools: Toolbox, key: str = "") -> Reader[None]:
        """Reads a call from `tag` on: a key's opener, the call's closer, or the closer of a first `key`."""
        reply.start_call(name)
        shape = tools.shape(name)
        reply.write("{")
        separator = ""
        while tag != self.call_closer:
            if tag == self.key:
                key = yield from read_until(self.key_closer, self._key_end, MAX_HELD_CHARS)
            key = key.strip()
            reply.write(f"{separator}{quote(key)}: ")
            separator = ", "
            value = RawValue(shape.member(key).types, reply.write)
            gap: list[str] = []
            yield hold_blank(gap)
            if not (yield match(self._value_start)):
                value.write("".join(gap))
            tag = yield from read_closed_value(self._value_end, self._after_value, value.write)
            value.close()
        reply.write("}")
        reply.end_call(complete=True)

    def write(self, arguments: Mapping[str, object]) -> Iterator[str]:
        for key, value in arguments.items():
            yield f"{self.key}{key}{self.key_closer}"
            yield f"{self._value}{raw_text(value)}{self._value_closer}"


_PAIRS = Pairs()
_OPENER, _CLOSER, _KEY_CLOSER = _PAIRS.call_opener, _PAIRS.call_closer, _PAIRS.key_closer

_WORD_END = Boundary(r"[\s<]")
_LINE_END = Boundary(r"[\n<]")
_AFTER_NAME = Markers(_PAIRS.key, _CLOSER, _KEY_CLOSER)
_FUSED_KEY_END = Markers(_KEY_CLOSER)


class KeyValue(Syntax):
    openers = (_OPENER,)
    closer = _CLOSER
    tags = _PAIRS.tags

    def enter(self, opener: str, reply: Reply, tools: Toolbox) -> Reader[bool]:
        yield from self.read_call(reply, tools)  # the opener starts the call, and the closer ends it
        return False

    def read_call(self, reply: Reply, tools: Toolbox) -> Reader[None]:
        name, tag = yield from _read_name(reply, tools)
        if not tag:
            return
        key = ""
        if tag == _KEY_CLOSER:  # the first key's opener is missing
            declared = tools.longest_name_starting(name[:-1])
            if not declared:
                reply.start_call(name)
                raise MalformedCallError
            name, key = declared, name[len(declared) :]
        yield from _PAIRS.read(name, tag, reply, tools, key)

    def write_calls(self, calls: Sequence[Call]) -> str:
        return "".join("".join([_OPENER, name, *_PAIRS.write(arguments), _CLOSER]) for name, arguments in calls)


def _read_name(reply: Reply, tools: Toolbox) -> Reader[tuple[str, str]]:
    """The name and the tag after it. If there are not both, the opener is written back as prose and the tag is ""."""
    lead: list[str] = []
    word: list[str] = []
    rest: list[str] = []
    tag = ""
    try:
        yield hold_blank(lead)
        yield hold(_WORD_END, word, MAX_NAME_CHARS)
        if _is_name("".join(word)):
            yield hold_blank(rest)
            tag = yield match(_AFTER_NAME)
            if not tag and tools.longest_name_starting("".join(word)):  # a key with no opener may hold spaces
                yield hold(_LINE_END, rest, MAX_NAME_CHARS)
                tag = yield match(_FUSED_KEY_END)
    except EndOfOutput as end:
        # A call cut in or after its name leaves nothing. A sentence that ends soon after the opener is still prose.
        ends_in_name = " " not in "".join(lead) and _is_name("".join(word)) and not "".join(rest).strip()
        if word and not end.partial and not ends_in_name:
            reply.write("".join([_OPENER, *lead, *word, *rest]))
        raise
    if not tag:
        reply.write("".join([_OPENER, *lead, *word, *rest]))
    return "".join(word + rest).strip(), tag


def _is_name(word: str) -> bool:
    return word[:1].isalnum() or word.startswith(("_", "$", "@"))
