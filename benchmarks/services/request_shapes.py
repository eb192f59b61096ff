"""Chat requests that grow along one axis each, for `request_cost`."""

import json
import random
import string
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

Json = dict[str, Any]

# It has the habits of M3's: a namespace, a filtered loop, tools as JSON, and arguments as tags from a recursive macro.
M3_STYLE_TEMPLATE = """\
{% macro tags(value) %}
{%- if value is mapping %}{% for k, v in value.items() if v is not none %}<{{ k }}>{{ tags(v) }}</{{ k }}>{% endfor %}
{%- elif value is iterable and value is not string %}{% for v in value %}<item>{{ tags(v) }}</item>{% endfor %}
{%- else %}{{ value }}{% endif %}{% endmacro %}
{% set state = namespace(called=false) %}
<|start_of_role|>developer {% for tool in tools or [] %}<tool>{{ tool.function | tojson }}</tool>{% endfor %}
{% for turn in messages if turn.role != 'system' %}
{% if turn.role == 'tool' and not state.called %}{{ raise_exception('a result needs a call') }}{% endif %}
{% if turn.role != 'tool' or loop.previtem.role != 'tool' %}<|end_of_text|><|start_of_role|>{{ turn.role }}{% endif %}
{% if turn.reasoning_content %}<mm:think>{{ turn.reasoning_content }}</mm:think>{% endif %}
{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}{{ part.text }}{% endfor %}
{% endif %}
{% for call in turn.tool_calls %}{% set state.called = true %}
<invoke name="{{ call.function.name }}">{{ tags(call.function.arguments) }}</invoke>
{% endfor %}
{% endfor %}
<|end_of_text|><|start_of_role|>ai"""


@dataclass(frozen=True, slots=True)
class Axis:
    name: str
    size: int  # the larger of the two that are sent
    build: Callable[[int], Json]
    is_concurrent: bool = False  # the size is a number of requests at once


@cache
def _random_text(length: int, alphabet: str = string.ascii_lowercase) -> str:
    return "".join(random.Random(0).choices(alphabet, k=length))


def _prose(length: int) -> str:
    words = ["the", "server", "reads", "every", "request", "once,", "and", "then", "answers.", "it", "quickly\n"]
    return " ".join(random.Random(0).choices(words, k=length // 5))[:length]


def _says(content: Any) -> Json:
    return {"messages": [{"role": "user", "content": content}]}


def _turns(count: int) -> Json:
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": f"This is turn {i}."} for i in range(count)]}


def _round(numbers: range, arguments: Any) -> list[Json]:
    calls = [{"id": str(i), "function": {"name": "f0", "arguments": json.dumps(arguments)}} for i in numbers]
    results = [{"role": "tool", "tool_call_id": str(i), "content": "done"} for i in reversed(numbers)]
    return [{"role": "assistant", "tool_calls": calls}, *results]


def _history(*rounds: list[Json]) -> Json:
    return {"messages": [*_says("Go.")["messages"], *(turn for each in rounds for turn in each)]}


def _wide(count: int, required: bool = True) -> Json:
    properties = {f"key{i}": {"type": "string"} for i in range(count)}
    return {"type": "object", "properties": properties, "required": list(properties) * required}


def _deep(levels: int) -> Json:
    return {"type": "object", "properties": {"a": _deep(levels - 1)}} if levels else {"type": "string"}


def _nested(levels: int) -> Any:
    return {"a": _nested(levels - 1)} if levels else 1


def _enum(count: int) -> Json:
    return {"properties": {"a": {"enum": [_random_text(8 * count)[8 * i : 8 * i + 8] for i in range(count)]}}}


def _tools(schemas: list[Json], strict: bool = False) -> Json:
    tools = [{"function": {"name": f"f{i}", "parameters": it, "strict": strict}} for i, it in enumerate(schemas)]
    return _says("Go.") | {"tools": tools}


AXES = [
    Axis("prose, bytes", 3_000_000, lambda n: _says(_prose(n))),
    Axis("letters with no space", 1_000_000, lambda n: _says(_random_text(n))),
    Axis("one letter", 2_000_000, lambda n: _says("a" * n)),
    Axis("spaces", 2_000_000, lambda n: _says(" " * n + "a")),
    Axis("mixed white space", 1_000_000, lambda n: _says(_random_text(n, " \n\t\r"))),
    Axis("digits", 900_000, lambda n: _says(_random_text(n, string.digits))),
    Axis("combining marks", 400_000, lambda n: _says("e" + "\u0301" * n)),
    Axis("special tokens as text", 100_000, lambda n: _says("<|end_of_text|>" * n)),
    Axis("lone surrogates", 300_000, lambda n: _says("\ud83d " * n)),
    Axis("ignored bytes", 60_000_000, lambda n: _says("Go.") | {"metadata": "a" * n}),
    Axis("messages", 40_000, _turns),
    Axis("content parts", 100_000, lambda n: _says([{"type": "text", "text": "word "}] * n)),
    Axis(
        "rounds of a call and its result", 10_000, lambda n: _history(*(_round(range(1), {"a": 1}) for _ in range(n)))
    ),
    Axis("calls in one message", 10_000, lambda n: _history(_round(range(n), {"a": 1}))),
    Axis("values in arguments", 100_000, lambda n: _history(_round(range(1), {"a": [1] * n}))),
    Axis("depth of 300 arguments", 120, lambda n: _history(_round(range(300), _nested(n)))),
    Axis("tools", 4000, lambda n: _tools([_wide(4)] * n)),
    Axis("schema width", 20_000, lambda n: _tools([_wide(n)])),
    Axis("depth of 40 schemas", 60, lambda n: _tools([_deep(n)] * 40)),
    Axis("enum size", 100_000, lambda n: _tools([_enum(n)])),
    Axis("strict tools", 200, lambda n: _tools([_wide(2)] * n, strict=True)),
    Axis("strict width", 400, lambda n: _tools([_wide(n)], strict=True)),
    Axis("strict width, all optional", 400, lambda n: _tools([_wide(n, required=False)], strict=True)),
    Axis("depth of 10 strict schemas", 30, lambda n: _tools([_deep(n)] * 10, strict=True)),
    Axis("strict enum size", 10_000, lambda n: _tools([_enum(n)], strict=True)),
    Axis("stop strings", 60, lambda n: _says("Go.") | {"stop": [f"{i} " * 300 for i in range(n)], "n": 100}),
    Axis("logit_bias", 16_000, lambda n: _says("Go.") | {"logit_bias": dict.fromkeys(map(str, range(n)), 1), "n": 10}),
    Axis("n, with 300 tools", 120, lambda n: _tools([_wide(4)] * 300) | {"n": n}),
    Axis("requests at once", 600, lambda n: _says("Go."), is_concurrent=True),
]
