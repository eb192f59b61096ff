"""The grammar of tool calls in each dialect, which allows only the form that the models' templates write."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from farspan.common.limits import STRING_LENGTH_BOUND, OverLimit
from farspan.services.preprocessor.grammars import formats as f
from farspan.services.preprocessor.grammars.formats import Format
from farspan.services.preprocessor.grammars.schemas import Schema, with_lengths_rewritten
from farspan.services.preprocessor.grammars.tagged_arguments import Tags


@dataclass(frozen=True, slots=True)
class CallSyntax:
    """What follows a block's opener."""

    lead: str | None  # before the first call; None is a list's bracket, which blanks may come before
    opener: str  # of a call: NAME stands for the name, and "NAME" in JSON for the name as a string
    arguments: Callable[[Schema], Format]
    closer: str
    block_closer: str
    separator: str | None = None  # between the calls of a block; None if each call has a block of its own
    strays: tuple[str, ...] = ()  # markup that could begin a call without the block's opener

    def block(self, arguments_by_name: Mapping[str, Format], single: bool) -> Format:
        tags = [
            {"type": "tag", "begin": self._begin(name), "content": arguments, "end": self.closer}
            for name, arguments in arguments_by_name.items()
        ]
        calls = f.either(tags)
        if self.separator is not None and not single:
            calls = {"type": "tags_with_separator", "tags": tags, "separator": self.separator, "at_least_one": True}
        return f.sequence(f.sequence(f.blanks(), "[") if self.lead is None else self.lead, calls, self.block_closer)

    def _begin(self, name: str) -> str:
        in_json = self.opener.startswith("{")
        return self.opener.replace("NAME", json.dumps(name, ensure_ascii=False)[1:-1] if in_json else name)


def _gemma_arguments(schema: Schema) -> Format:
    return f.json_value(with_lengths_rewritten(schema, _gemma_length), "gemma")


def _gemma_length(at_least: int, at_most: int | None) -> Schema:
    """A pattern for a string's length, which xgrammar's Gemma style ignores. It must not match the delimiter."""
    if at_most is None:
        return {"pattern": f"^([^<]|<+[^<|]){{{at_least}}}([^<]|<+[^<|])*$"}
    if at_most > STRING_LENGTH_BOUND.maximum:
        raise OverLimit(STRING_LENGTH_BOUND, "a maxLength in a gemma4 tool call")
    return {"pattern": f"^[^<]{{{at_least},{at_most}}}$"}


_M3 = "]<]minimax[>["
_JSON_CALL = '{"name": "NAME", "arguments": '

CALL_SYNTAX = {
    "minimax_m3": CallSyntax(
        "\n",
        f'{_M3}<invoke name="NAME">',
        Tags(f"{_M3}<KEY>", f"{_M3}</KEY>", (_M3,), nests=True),
        f"{_M3}</invoke>\n",
        f"{_M3}</tool_call>",
        separator="",
        strays=(f"{_M3} <tool_call>",),
    ),
    "minimax_m2": CallSyntax(
        "\n",
        '<invoke name="NAME">\n',
        Tags('<parameter name="KEY">', "</parameter>\n", ("</parameter>",)),
        "</invoke>\n",
        "</minimax:tool_call>",
        separator="",
    ),
    "glm": CallSyntax(
        "",
        "NAME",
        Tags("<arg_key>KEY</arg_key>~<arg_value>", "</arg_value>", ("</arg_value>",), lead="\n"),
        "</tool_call>",
        "",
    ),
    "gemma4": CallSyntax("", "call:NAME", _gemma_arguments, "<tool_call|>", ""),
    "qwen3_xml": CallSyntax(
        "\n",
        "<function=NAME>\n",
        Tags("<parameter=KEY>\n", "\n</parameter>\n", ("</parameter>", "<parameter=", "</function>")),
        "</function>\n",
        "</tool_call>",
        strays=("<function=",),
    ),
    "mimo": CallSyntax(
        "",
        "<function=NAME>",
        Tags("<parameter=KEY>", "</parameter>", ("</parameter>",)),
        "</function>",
        "</tool_call>",
        strays=("<function=",),
    ),
    "hermes": CallSyntax("\n", _JSON_CALL, f.json_value, "}", "\n</tool_call>"),
    "granite": CallSyntax(None, _JSON_CALL, f.json_value, "}", "]", separator=", "),
}
