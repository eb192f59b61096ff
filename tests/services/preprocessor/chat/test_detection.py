"""A checkpoint's dialect is the one that reads back a call as its template writes it."""

import json

import pytest

from farspan.parser_service.engine.dialects import DIALECTS, get_dialect
from farspan.services.preprocessor.prompts import PromptBuilder
from tests.support.byte_tokenizer import SPECIAL, write_byte_tokenizer
from tests.support.chat_prompts import PLAIN

HERMES_EXAMPLE = 'Call in <tool_call></tool_call> tags: <tool_call>\n{"name": <name>, "arguments": <json>}</tool_call>'


def writing(call):
    """A template that writes each call as `call`, with NAME, KEY and VALUE filled in."""
    text = f"{json.dumps(call)} | replace('NAME', it.name) | replace('KEY', key) | replace('VALUE', value)"
    loops = "{% for it in m.tool_calls | map(attribute='function') %}{% for key, value in it.arguments.items() %}"
    return PLAIN.replace("{{ m.content }}", "{{ m.content }}" + loops + "{{ " + text + " }}{% endfor %}{% endfor %}")


def own(name):
    return writing(get_dialect(name).write_calls([("NAME", {"KEY": "VALUE"})]))


def detected(folder, template, model_type="llama", override=None):
    write_byte_tokenizer(folder, template, (*SPECIAL, "<|tool_call|>"))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    dialect = PromptBuilder(folder, dialect=override and get_dialect(override)).dialect
    return dialect and dialect.name


@pytest.mark.parametrize("name", [*DIALECTS, "hy_v3:opensource"])
def test_the_calls_decide_whatever_else_the_template_quotes(tmp_path, name):
    assert detected(tmp_path, HERMES_EXAMPLE + "<arg_key>" + own(name), "qwen2") == name


@pytest.mark.parametrize(
    ("call", "name"),
    [
        ('{"name": "NAME", "parameters": {"KEY": "VALUE"}}', "llama3_json"),
        ('[TOOL_CALLS][{"name": "NAME", "arguments": {"KEY": "VALUE"}, "id": "a1b2c3d4e"}]', "mistral"),
        ("<acme:tool_call>\n<function=NAME>\n<parameter=KEY>VALUE</parameter>\n</function>\n</acme:tool_call>", None),
        ('<tool_calls>[{"name": "NAME", "arguments": {"KEY": "VALUE"}}]</tool_calls>', None),
        ('<calls><tool_call>{"name": "NAME", "arguments": {"KEY": "VALUE"}}</tool_call></calls>', None),
        ('<tool_call>{"name": "NAME", "args": {"KEY": "VALUE"}}</tool_call>', None),
    ],
)
def test_a_call_must_come_back_whole_and_leave_no_markup(tmp_path, call, name):
    assert detected(tmp_path, HERMES_EXAMPLE + writing(call)) == name


@pytest.mark.parametrize(
    ("instructions", "name"),
    [
        (HERMES_EXAMPLE, "hermes"),
        ("Write <tool_call>\n<function=name>\n<parameter=key>\nvalue\n</parameter>\n</function>", "qwen3_xml"),
        ("Write <tool_call><function=name><parameter=key>value</parameter></function>", "mimo"),
        ("Write <|tool_call|> and a list.", "granite"),
        ("Use <tool_call></tool_call> tags.", None),
        ("{# <|tool_call|> #}", None),
    ],
)
def test_a_template_that_writes_no_calls_is_known_by_its_instructions(tmp_path, instructions, name):
    assert detected(tmp_path, "{% if tools %}" + instructions + "{% endif %}" + PLAIN) == name


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("granitemoe", "granite"),
        ("qwen3", "hermes"),
        ("qwen3_5_moe", "qwen3_xml"),
        ("gpt_oss", "openai"),
        ("llama", None),
    ],
)
def test_the_model_type_decides_otherwise(tmp_path, model_type, name):
    assert detected(tmp_path, PLAIN, model_type) == name


@pytest.mark.parametrize(("override", "name"), [("glm", "glm"), ("hy_v3", "hy_v3:a"), ("hy_v3:b", "hy_v3:b")])
def test_the_flag_wins_and_takes_its_variant_from_the_template(tmp_path, override, name):
    assert detected(tmp_path, own("hy_v3:a"), override=override) == name
