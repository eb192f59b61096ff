"""Prepares conversations, written as protobuf fields, with the byte tokenizer and a template of the test's choice."""

import numpy as np

from farspan.parser_service.engine.dialects import DIALECTS
from farspan.protos.v1.preprocessor_pb2 import PrepareRequest
from farspan.services.preprocessor.prompts import PromptBuilder
from tests.support.byte_tokenizer import MARKERS, SPECIAL, TEMPLATE, write_byte_tokenizer

TARGET = {"vocab_size": 300, "max_model_len": 1 << 20}
TOOLS = [{"name": name, "parameters_json": '{"type": "object"}'} for name in ("f", "g")]

# It shows every message in its place, and nothing else.
PLAIN = """{% for m in messages %}]~b]{{ m.role }}:{{ m.content }}[e~[{% endfor %}
{% if add_generation_prompt %}]~b]assistant:{% endif %}"""

# Like Qwen3.5's, it keeps reasoning only after the last user turn, and takes a system message only at the start.
QWEN_LIKE = """\
{% set state = namespace(last_user=-1) %}
{% for m in messages %}{% if m.role == 'user' %}{% set state.last_user = loop.index0 %}{% endif %}{% endfor %}
{% if tools %}{{ tools | tojson }}{% endif %}
{% for m in messages %}
{% if m.role == 'system' and not loop.first %}{{ raise_exception('a system message must come first') }}{% endif %}
]~b]{{ m.role }}:
{%- if m.role == 'assistant' and loop.index0 > state.last_user %}
<mm:think>{{ m.reasoning_content | trim }}</mm:think>
{%- endif %}
{{ m.content | trim }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}[e~[
{%- endfor %}
{% if add_generation_prompt %}]~b]assistant:<mm:think>{% endif %}"""


def builder_with(folder, template=TEMPLATE, dialect="minimax_m3"):
    return PromptBuilder(write_byte_tokenizer(folder, template), dialect=DIALECTS.get(dialect))


def turn(role, content="", **more):
    return {"role": role, "content": content, **more}


def calling(*call_ids, arguments="", **more):
    return turn(
        "assistant", tool_calls=[{"id": it, "name": "f", "arguments_json": arguments} for it in call_ids], **more
    )


def result(call_id, content=None):
    return turn("tool", content or f"<{call_id}>", tool_call_id=call_id)


def prepare(builder, messages, target=TARGET, response_format=None, **fields):
    conversation = {"messages": messages, **fields}
    return builder.prepare(PrepareRequest(conversation=conversation, target=target, response_format=response_format))


def ids_of(prepared):
    return np.frombuffer(prepared.token_ids, "<i4").tolist()


def text_of(prepared):
    """Byte tokens as text, and the others in «»."""
    added = [f"«{text}»".encode() for text in (*SPECIAL, *MARKERS)]
    return b"".join(bytes([token]) if token < 256 else added[token - 256] for token in ids_of(prepared)).decode()


def prompt(builder, messages, **fields):
    return text_of(prepare(builder, messages, **fields))
