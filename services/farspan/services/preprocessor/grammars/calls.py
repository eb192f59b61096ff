"""The grammar of tool calls in each dialect, which allows only the form that the models' templates write."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from farspan.common.lark_text import Rules, literal
from farspan.parser_service.engine.dialects import Dialect
from farspan.services.preprocessor.grammars.json_notation import GemmaNotation, JsonNotation
from farspan.services.preprocessor.grammars.notation import Notation
from farspan.services.preprocessor.grammars.scalars import Scalars
from farspan.services.preprocessor.grammars.tag_notation import Tags
from farspan.services.preprocessor.grammars.values import Value

BLANKS = r"/[ \n]{0,4}/"


@dataclass(frozen=True, slots=True)
class CallSyntax:
    """What follows a block's opener."""

    lead: str | None  # before the first call; None is a list's bracket, which blanks may come before
    opener: str  # of a call: NAME stands for the name, and "NAME" in JSON for the name as a string
    notation: Callable[[Rules, Scalars], Notation]
    closer: str
    block_closer: str
    separator: str | None = None  # between the calls of a block; None if each call has a block of its own
    strays: tuple[str, ...] = ()  # markup that could begin a call without the block's opener

    def block(self, rules: Rules, scalars: Scalars, arguments_by_name: Mapping[str, Value], single: bool) -> str:
        notation = self.notation(rules, scalars)
        layout = self.notation.lead if isinstance(self.notation, Tags) else ""
        closer = rules.terminal(layout and f"{literal(layout)}?", literal(self.closer))
        calls = (f"{literal(self._begin(name))} {notation.write(value)}" for name, value in arguments_by_name.items())
        call = rules.rule(rules.rule(" | ".join(calls)), closer)
        more = "" if self.separator is None or single else f"({literal(self.separator)} {call})*"
        lead = rules.terminal(BLANKS, '"["') if self.lead is None else literal(self.lead)
        return rules.rule(lead, call, more, literal(self.block_closer))

    def _begin(self, name: str) -> str:
        in_json = self.opener.startswith("{")
        return self.opener.replace("NAME", json.dumps(name, ensure_ascii=False)[1:-1] if in_json else name)


_M3 = "]<]minimax[>["
_JSON_CALL = '{"name": "NAME", "arguments": '

_MISTRAL_ID = "/[a-zA-Z0-9]{9}/"


class _MistralCalls(CallSyntax):
    """A list of calls, or one named call. The model takes the form that it was trained on."""

    def block(self, rules: Rules, scalars: Scalars, arguments_by_name: Mapping[str, Value], single: bool) -> str:
        notation = self.notation(rules, scalars)
        values = {name: notation.write(value) for name, value in arguments_by_name.items()}
        before_arguments = f'("[CALL_ID]" {_MISTRAL_ID})? "[ARGS]"'
        named = [f"{rules.terminal(literal(name), before_arguments)} {value}" for name, value in values.items()]
        id_key, quote = literal(', "id": "'), literal('"')
        closer = rules.terminal(f"({id_key} {_MISTRAL_ID} {quote})?", '"}"')
        call = rules.rule(rules.rule(" | ".join(f"{literal(self._begin(k))} {v}" for k, v in values.items())), closer)
        listed = rules.rule(rules.terminal(BLANKS, '"["'), call, "" if single else f'(", " {call})*', '"]"')
        return rules.rule(" | ".join([listed, *named]))


_CALL_SYNTAX = {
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
    "gemma4": CallSyntax("", "call:NAME", GemmaNotation, "<tool_call|>", ""),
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
    "hermes": CallSyntax("\n", _JSON_CALL, JsonNotation, "}", "\n</tool_call>"),
    "granite": CallSyntax(None, _JSON_CALL, JsonNotation, "}", "]", separator=", "),
    "mistral": _MistralCalls(None, _JSON_CALL, JsonNotation, "}", "]"),
}


def call_syntax(dialect: Dialect) -> CallSyntax | None:
    """None for a dialect whose replies have a writer of their own."""
    if dialect.family != "hy_v3":
        return _CALL_SYNTAX.get(dialect.family)
    separator, key, key_closer, value, value_closer, call_closer = dialect.syntax.tags
    return CallSyntax(
        "\n",
        f"{dialect.syntax.call_openers[0]}NAME{separator}",
        Tags(f"{key}KEY{key_closer}~{value}", value_closer, (value_closer,), lead="\n"),
        f"{call_closer}\n",
        dialect.syntax.closer,
        separator="",
    )
