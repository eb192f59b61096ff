"""Prompts that end inside the assistant's turn, or open none."""

import pytest
from transformers import AutoTokenizer

from farspan.rpc.errors import RequestError
from tests.support.byte_tokenizer import TEMPLATE
from tests.support.chat_prompts import PLAIN, QWEN_LIKE, TOOLS, builder_with, calling, ids_of, prepare, text_of, turn

ASK = turn("user", "Count: One, two,")
JSON = {"json_schema": '{"type": "object"}'}
FORGETFUL = PLAIN.replace("{{ m.content }}", "{{ m.content.split('</mm:think>')[-1] }}")
each_template = pytest.mark.parametrize("template", [TEMPLATE, QWEN_LIKE, PLAIN], ids=["m3", "qwen", "plain"])


def continued(builder, content="", reasoning="", **fields):
    return prepare(
        builder, [ASK, turn("assistant", content, reasoning=reasoning)], continue_final_message=True, **fields
    )


def start_of(prepared):
    return prepared.parsing.starts_in_reasoning, prepared.parsing.starts_in_content


@each_template
def test_ids_equal_transformers(tmp_path, template):
    builder, oracle = builder_with(tmp_path, template), AutoTokenizer.from_pretrained(tmp_path)
    messages = [ASK, turn("assistant", "One, two,", reasoning_content="hm")]
    prepared = continued(builder, "One, two,", "hm")
    assert ids_of(prepared) == oracle.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    assert start_of(prepared) == (False, True)
    closed = prepare(builder, [ASK], target=None, add_generation_prompt=False)
    assert ids_of(closed) == oracle.apply_chat_template([ASK])["input_ids"]


@each_template
@pytest.mark.parametrize("content", ["e", "[", "[e~[", "assistant:", "```py\n", "12", "CONTINUE_FINAL_MESSAGE_TAG "])
def test_the_prompt_ends_exactly_with_the_content(tmp_path, template, content):
    builder = builder_with(tmp_path, template)
    assert text_of(continued(builder, content)) == text_of(continued(builder, "@")).removesuffix("@") + content


@pytest.mark.parametrize("template", [TEMPLATE, QWEN_LIKE, FORGETFUL], ids=["m3", "qwen", "forgetful"])
def test_a_message_with_only_reasoning_goes_on_in_it(tmp_path, template):
    prepared = continued(builder_with(tmp_path, template), reasoning="So [e~[ ", response_format=JSON)
    assert text_of(prepared).endswith("«]~b]»assistant:«<mm:think>»So [e~[ ") and start_of(prepared) == (True, False)
    assert "</mm:think>" in prepared.grammar.lark


@pytest.mark.parametrize(
    ("content", "start"),
    [
        ("<mm:think>So", (True, False)),
        ("<mm:think>So</mm:think>One", (False, True)),
        ("The tag is <mm:think>", (False, True)),
        ("", (False, False)),
    ],
)
def test_the_parser_is_told_where_the_content_leaves_it(tmp_path, content, start):
    prepared = continued(builder_with(tmp_path), content, template_kwargs_json='{"thinking_mode": "disabled"}')
    assert start_of(prepared) == start
    assert text_of(prepared).replace("«", "").replace("»", "").endswith(f"assistant:{content}")


def test_a_forced_call_follows_the_content_with_no_reasoning(tmp_path):
    grammar = continued(builder_with(tmp_path), "Let me look.", tools=TOOLS, tool_choice={"name": "f"}).grammar
    assert "<invoke" in grammar.lark and "think" not in grammar.lark


@pytest.mark.parametrize(
    ("template", "last", "fields", "cause"),
    [
        (TEMPLATE, ASK, {}, "the assistant's"),
        (TEMPLATE, calling("x"), {}, "tool calls"),
        (TEMPLATE, turn("assistant", '{"a":'), {"response_format": JSON}, "response_format"),
        (PLAIN, turn("assistant", reasoning="So"), {}, "only reasoning"),
        ("{{ messages[0].content }}", turn("assistant", "One"), {}, "does not show"),
    ],
    ids=range(5),
)
def test_what_cannot_be_continued_is_refused_by_name(tmp_path, template, last, fields, cause):
    with pytest.raises(RequestError, match=f"^continue_final_message .*{cause}"):
        prepare(builder_with(tmp_path, template), [ASK, last], continue_final_message=True, **fields)


def test_a_reply_needs_an_open_turn(tmp_path):
    builder = builder_with(tmp_path)
    with pytest.raises(RequestError, match=r"^add_generation_prompt "):
        prepare(builder, [ASK], add_generation_prompt=False)
    assert continued(builder, "One", add_generation_prompt=False) == continued(builder, "One")
