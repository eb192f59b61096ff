"""Which template a request gets, and what the template is given."""

import json

import pytest
from transformers import AutoTokenizer

from farspan.common.errors import StartupError
from farspan.protos.v1.inference_pb2 import TOOL_MODE_AUTO, TOOL_MODE_REQUIRED
from farspan.rpc.errors import RequestError
from farspan.services.preprocessor.prompts import PromptBuilder
from tests.support.byte_tokenizer import write_byte_tokenizer
from tests.support.chat_prompts import PLAIN, TOOLS, builder_with, calling, ids_of, prepare, prompt, result, turn

ASK = [turn("user", "q")]
LISTING = "{% for tool in tools %}({{ tool.function.name }}){% endfor %}"


def test_the_reasoning_effort_reaches_the_template_which_may_refuse_it(tmp_path):
    check = "{% if reasoning_effort | default('low') not in ['low', 'high'] %}"
    check += "{{ raise_exception('low or high') }}{% endif %}"
    builder = builder_with(tmp_path, check + "{{ reasoning_effort }}|" + PLAIN)
    assert prompt(builder, ASK).startswith("|") and prompt(builder, ASK, reasoning_effort="low").startswith("low|")
    variables = '{"reasoning_effort": "high"}'
    assert prompt(builder, ASK, reasoning_effort="low", template_kwargs_json=variables).startswith("high|")
    with pytest.raises(RequestError, match=r"^reasoning_effort is 'max', .*: low or high$"):
        prepare(builder, ASK, reasoning_effort="max")


def test_another_refusal_is_not_blamed_on_the_reasoning_effort(tmp_path):
    with pytest.raises(RequestError, match=r"^messages were refused"):
        prepare(builder_with(tmp_path), [result("")], reasoning_effort="low")


@pytest.mark.parametrize(
    "template",
    [
        LISTING + PLAIN,
        PLAIN.replace("{{ m.content }}", "{{ m.content }}{% if m.role == 'system' %}" + LISTING + "{% endif %}"),
    ],
)
def test_a_template_that_takes_tools_for_granted_works_without_them(tmp_path, template):
    assert "system:s«[e~[»«]~b]»user:q" in prompt(builder_with(tmp_path, template), [turn("system", "s"), *ASK])


def test_a_template_that_needs_tools_keeps_its_system_message(tmp_path):
    builder = builder_with(tmp_path, "{{ tools[0].function.name }}" + PLAIN)
    assert prompt(builder, [turn("system", "s"), *ASK], tools=TOOLS).startswith("f«]~b]»system:s«")


def test_the_template_for_tools_is_read_as_transformers_saves_it(tmp_path):
    oracle = AutoTokenizer.from_pretrained(write_byte_tokenizer(tmp_path / "first"))
    oracle.chat_template = {"default": PLAIN, "tool_use": "T" + LISTING + PLAIN}
    oracle.save_pretrained(tmp_path / "saved")
    builder, messages = PromptBuilder(tmp_path / "saved"), [turn("system", "s"), *ASK]
    assert prompt(builder, messages, tools=TOOLS) == "T(f)(g)" + prompt(builder, messages)

    (path := tmp_path / "mine.jinja").write_text("M" + LISTING + PLAIN)
    assert prompt(PromptBuilder(tmp_path / "saved", chat_template_path=str(path)), ASK, tools=TOOLS).startswith("M(f)")


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{{ prompt }}]~b]assistant:", "does not show a user's"), ("{{ 1 / 0 }}", "division by zero")],
)
def test_a_chat_template_flag_that_shows_no_message_is_refused_at_start_up(tmp_path, template, cause):
    (path := tmp_path / "mine.jinja").write_text(template)
    with pytest.raises(StartupError, match=f"^--chat-template: .*mine.jinja.*{cause}"):
        PromptBuilder(write_byte_tokenizer(tmp_path), chat_template_path=str(path))


def test_a_checkpoints_template_that_shows_no_message_is_refused_in_chat(tmp_path):
    with pytest.raises(RequestError, match=r"^messages .*shows a user's message \(see --chat-template\)"):
        prepare(builder_with(tmp_path, "{{ prompt }}]~b]assistant:"), ASK)


@pytest.mark.parametrize(
    ("fields", "key"), [({}, {}), ({"shows_strict": True}, {"strict": False}), ({"strict": True}, {"strict": True})]
)
def test_strict_is_shown_as_the_client_wrote_it(tmp_path, fields, key):
    builder = builder_with(tmp_path)
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}, **key}}
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(ASK, [tool], add_generation_prompt=True)
    assert ids_of(prepare(builder, ASK, tools=[TOOLS[0] | fields])) == expected["input_ids"]


@pytest.mark.parametrize("num_listed", [0, 1])
def test_a_deferred_tool_is_known_to_all_but_the_prompt(tmp_path, num_listed):
    builder, listed, history = builder_with(tmp_path), TOOLS[:num_listed], [*ASK, calling("x"), result("x")]
    tools = [TOOLS[1] | {"deferred": True}, *listed]
    prepared = prepare(builder, history, tools=tools, tool_choice={"name": "g"})
    assert prepared.token_ids == prepare(builder, history, tools=listed).token_ids
    assert [tool.name for tool in prepared.parsing.tools] == [tool["name"] for tool in tools]
    assert not prepared.parsing.reasoning_only and json.dumps('name="g"')[1:-1] in prepared.grammar.lark


@pytest.mark.parametrize("mode", [TOOL_MODE_AUTO, TOOL_MODE_REQUIRED])
def test_allowed_names_limit_the_grammar_and_not_the_prompt(tmp_path, mode):
    builder = builder_with(tmp_path)
    prepared = prepare(builder, ASK, tools=TOOLS, tool_choice={"mode": mode, "allowed_names": ["g"]})
    assert prepared.token_ids == prepare(builder, ASK, tools=TOOLS).token_ids and len(prepared.parsing.tools) == 2
    assert [name for name in "fg" if json.dumps(f'name="{name}"')[1:-1] in prepared.grammar.lark] == ["g"]
    with pytest.raises(RequestError, match=r"^tool_choice allows 'h'"):
        prepare(builder, ASK, tools=TOOLS, tool_choice={"mode": mode, "allowed_names": ["g", "h"]})
    with pytest.raises(RequestError, match=r"^tool_choice cannot be enforced"):
        prepare(
            builder_with(tmp_path, dialect=None), ASK, tools=TOOLS, tool_choice={"mode": mode, "allowed_names": ["g"]}
        )
