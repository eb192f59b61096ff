"""Histories as agents send them: broken arguments, results out of order, and system messages between turns."""

import json
import re
import sys

import pytest

from farspan.rpc.errors import TOO_LARGE, RequestError
from farspan.services.preprocessor.chat.call_arguments import read_arguments
from tests.support.byte_tokenizer import TEMPLATE
from tests.support.chat_prompts import PLAIN, QWEN_LIKE, TOOLS, builder_with, calling, prepare, prompt, result, turn

ASK, ANSWER = turn("user", "q"), turn("assistant", "a")
HOISTING = "{{ messages | selectattr('role', '==', 'system') | map(attribute='content') | join(' ') }}" + PLAIN.replace(
    "in messages", "in messages if m.role != 'system'"
)


@pytest.fixture(scope="module")
def m3(tmp_path_factory):
    return builder_with(tmp_path_factory.mktemp("m3"))


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ('{"line": "the "blue" door"}', {"line": 'the "blue" door'}),
        ('{"a": ["say "hi", then go", true], "b": 2}', {"a": ['say "hi", then go', True], "b": 2}),
        ('{"a": "x\n\\d\\n", "b": "cut', {"a": "x\n\\d\n", "b": "cut"}),
        (json.dumps('{"a": 1}'), {"a": 1}),
        (json.dumps(json.dumps('{"a": "\\ud83c"}')), {"a": "\ufffd"}),
        (json.dumps('{"a": "cut off"}')[:-8], {"a": "cut"}),
        ('"{"a": 1}"', {"a": 1}),
        ('```json\n{"a": 1}\n```', {"a": 1}),
        ('{"a": 1}{"a": 2}', {"a": 1}),
        ('{"a": 1, "b": oops, "c": 3}', {"a": 1}),
        ('{"a": [1, 2,], }', {"a": [1, 2]}),
        ('[{"a": 1}]', {"a": 1}),
        *(
            (junk, {})
            for junk in ("", "[]", "[1]", "7", "null", "oops", '"text"', "{", "}", "{oops}", "\\", "9" * 5000)
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_past_arguments_give_as_much_of_an_object_as_can_be_read(m3, text, arguments):
    assert read_arguments(text) == arguments
    assert prompt(m3, [ASK, calling("x", arguments=text)]) == prompt(
        m3, [ASK, calling("x", arguments=json.dumps(arguments))]
    )


@pytest.mark.parametrize("wrap", [str, json.dumps, "junk {}".format, '{{"a": "b "c" d", "e": {}'.format])
@pytest.mark.parametrize("depth", [200, 100_000])
def test_past_arguments_are_still_limited(m3, wrap, depth):
    with pytest.raises(RequestError, match="levels of JSON") as caught:
        prepare(m3, [ASK, calling("x", arguments=wrap('{"a":' * depth + "1" + "}" * depth))])
    assert (caught.value.param, caught.value.reason) == ("messages[1].tool_calls[0].arguments", TOO_LARGE)


@pytest.mark.parametrize(
    ("history", "param", "call_id"),
    [
        ([calling("x"), result("z")], "messages[2].tool_call_id", "z"),
        ([calling("x", "y"), result("x"), result("x")], "messages[3].tool_call_id", "x"),
        ([calling("x", "y"), result("y"), ASK], "messages[1].tool_calls[0].id", "x"),
        ([calling("x", "y"), result("x")], "messages[1].tool_calls[1].id", "y"),
        ([calling("x", "y", "z"), result("x"), result("z"), ANSWER, ASK], "messages[1].tool_calls[1].id", "y"),
        ([calling("x"), ASK, calling("y"), result("x")], "messages[4].tool_call_id", "x"),
        ([result("z")], "messages[1].tool_call_id", "z"),
    ],
)
def test_results_that_would_be_paired_wrongly_are_refused_by_id(m3, history, param, call_id):
    with pytest.raises(RequestError, match=f"'{call_id}'") as caught:
        prepare(m3, [ASK, *history])
    assert caught.value.param == param


@pytest.mark.parametrize(
    ("history", "order"),
    [
        ([calling("x", "y"), result("y"), turn("system", "s"), ASK, result("x")], "xy"),
        ([calling("x"), calling("y"), result("y"), result("x")], "xy"),
        ([calling("x"), calling("y"), result("y")], "y"),
        ([calling("x"), ASK], ""),
        ([calling("x", "y"), result("x"), ASK], "x"),
        ([calling("x", "y"), result("x"), ANSWER, ASK], "x"),
        ([calling("x"), result("x"), calling("x"), result("x")], "xx"),
        ([calling("x", "x"), result("x", "<a>"), result("x", "<b>")], "ab"),
        ([calling("", ""), result("", "<b>"), result("", "<a>")], "ba"),
        ([calling("", ""), result("y"), result("x")], "yx"),
        ([calling("x", "y"), result("", "<b>")], "b"),
        ([calling("x", "y"), result("y"), result("", "<a>")], "ay"),
    ],
)
def test_results_that_can_be_paired_are_served_in_the_order_of_their_calls(m3, history, order):
    assert "".join(re.findall(r"tool:<(.)>", prompt(m3, [ASK, *history]))) == order


def test_a_template_that_shows_ids_or_takes_a_lone_result_is_given_it(tmp_path):
    with_ids = builder_with(tmp_path / "ids", PLAIN.replace("{{ m.content }}", "{{ m.tool_call_id }}{{ m.content }}"))
    assert "tool:z<z>" in prompt(with_ids, [ASK, calling("x", "y"), result("z")])
    assert "tool:<z>" in prompt(builder_with(tmp_path / "plain", PLAIN), [ASK, ANSWER, result("z")])


@pytest.mark.parametrize("template", [TEMPLATE, QWEN_LIKE, HOISTING], ids=["m3", "qwen", "hoisting"])
def test_each_prompt_of_an_agent_is_a_prefix_of_the_next(tmp_path, template):
    builder, tools = builder_with(tmp_path, template), [] if template is HOISTING else TOOLS
    messages, previous = [turn("system", "rules"), ASK, turn("system", "date")], ""
    for step in range(3):
        text = prompt(builder, messages, tools=tools)
        assert text.startswith(previous) and text.count("user:") == 1 and "user:q\n\ndate«" in text
        assert text.count("<y>\n\nleft\n\nnote«") == step
        previous = text
        messages += [calling("x", "y", reasoning=f"step {step}"), result("y"), result("x")]
        messages += [turn("system", "left"), turn("developer", "note")]


def test_a_system_message_never_comes_between_a_call_and_its_result(m3):
    assert prompt(m3, [ASK, calling("x"), turn("system", "s"), result("x")]).count("user:") == 1


def test_a_later_instruction_takes_a_role_that_the_template_shows_there(tmp_path):
    rule = "in messages if m is sameas messages[0] or m.role not in ['root', 'developer']"
    builder = builder_with(tmp_path, PLAIN.replace("in messages", rule))
    text = prompt(builder, [turn("root", "R"), ASK, turn("root", "S"), turn("developer", "T")])
    assert re.findall(r"(\w+):(\w)", text) == [("root", "R"), ("user", "q"), ("system", "S"), ("system", "T")]


@pytest.mark.parametrize("template", [TEMPLATE, QWEN_LIKE, PLAIN], ids=["m3", "qwen", "plain"])
def test_a_string_and_one_text_part_give_the_same_ids(tmp_path, template):
    builder = builder_with(tmp_path, template)
    messages = [turn(role, f" {role}\n") for role in ("root", "system", "developer", "user", "system", "assistant")]
    messages += [ASK, calling("x"), result("x"), turn("system", "s")]
    as_parts = [each | {"content": "", "parts": [{"text": each["content"]}]} for each in messages]
    assert prompt(builder, as_parts) == prompt(builder, messages)


@pytest.mark.parametrize(
    "history",
    [
        lambda size: [calling("x"), result("x"), turn("system", "s")] * size,
        lambda size: [calling(*map(str, range(size))), *(result(str(it)) for it in reversed(range(size)))],
        lambda size: [*(calling(str(it)) for it in range(size)), *(result(str(it)) for it in range(size))],
        lambda size: [turn("system", "s")] * size,
    ],
    ids=["rounds", "calls", "turns", "instructions"],
)
def test_the_work_is_linear_in_the_history(m3, history):
    def num_calls(size):
        events = []
        sys.setprofile(lambda *event: events.append(None))
        try:
            prepare(m3, [ASK, *history(size)])
        finally:
            sys.setprofile(None)
        return len(events)

    assert num_calls(400) < 4.2 * num_calls(100)
