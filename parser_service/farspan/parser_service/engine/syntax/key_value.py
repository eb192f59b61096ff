"""GLM's calls: a bare name, then `<arg_key>` and `<arg_value>` pairs."""

from collections.abc import Sequence

from farspan.parser_service.engine.limits import MAX_HELD_CHARS, MAX_NAME_CHARS, MalformedCallError
from farspan.parser_service.engine.reply import Reply
from farspan.parser_service.engine.scanner import Boundary, EndOfOutput, Markers, Reader, hold, hold_blank, match
from farspan.parser_service.engine.schema import Toolbox
from farspan.parser_service.engine.syntax.base import Call, Syntax, raw_text, read_until
from farspan.parser_service.engine.syntax.tagged import read_closed_value
from farspan.parser_service.engine.values import RawValue, quote

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"
_KEY, _KEY_CLOSER, _VALUE, _VALUE_CLOSER = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"

_WORD_END = Boundary(r"[\s<]")
_LINE_END = Boundary(r"[\n<]")
_AFTER_NAME = Markers(_KEY, _CLOSER, _KEY_CLOSER)
_KEY_END = Markers(_KEY_CLOSER, before=(_OPENER, _CLOSER))
_FUSED_KEY_END = Markers(_KEY_CLOSER)
_VALUE_START = Markers(_VALUE)
_VALUE_END = Markers(_VALUE_CLOSER)
_AFTER_VALUE = Markers(_KEY, _CLOSER)


class KeyValue(Syntax):
    openers = (_OPENER,)
    closer = _CLOSER
    tags = (_KEY, _KEY_CLOSER, _VALUE, _VALUE_CLOSER)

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
        reply.start_call(name)
        shape = tools.shape(name)
        reply.write("{")
        separator = ""
        while tag != _CLOSER:
            if tag == _KEY:
                key = yield from read_until(_KEY_CLOSER, _KEY_END, MAX_HELD_CHARS)
            key = key.strip()
            reply.write(f"{separator}{quote(key)}: ")
            separator = ", "
            value = RawValue(shape.member(key).types, reply.write)
            gap: list[str] = []
            yield hold_blank(gap)
            if not (yield match(_VALUE_START)):
                value.write("".join(gap))
            tag = yield from read_closed_value(_VALUE_END, _AFTER_VALUE, value.write)
            value.close()
        reply.write("}")
        reply.end_call(complete=True)

    def write_calls(self, calls: Sequence[Call]) -> str:
        pieces = []
        for name, arguments in calls:
            pairs = [f"{_KEY}{k}{_KEY_CLOSER}{_VALUE}{raw_text(v)}{_VALUE_CLOSER}" for k, v in arguments.items()]
            pieces += [_OPENER, name, *pairs, _CLOSER]
        return "".join(pieces)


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
