"""What the families' templates need: their own terms for thinking, and histories in their own shapes."""

import re
from functools import cache

import pytest

from farspan.protos.v1.inference_pb2 import THINKING_MODE_DISABLED, THINKING_MODE_ENABLED
from farspan.rpc.errors import RequestError
from farspan.services.preprocessor.prompts import PromptBuilder
from tests.support.chat_prompts import TOOLS, calling, ids_of, prepare, result, turn
from tests.support.family_templates import GEMMA, GRANITE, HARMONY, HY3, MISTRAL, write_family

ASK, RULES = turn("user", "q"), turn("system", "RULES")
ON, OFF = {"thinking_mode": THINKING_MODE_ENABLED}, {"thinking_mode": THINKING_MODE_DISABLED}
TEMPLATES = {"harmony": HARMONY, "mistral": MISTRAL, "hy3": HY3, "granite": GRANITE, "gemma": GEMMA}


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    return cache(lambda family: PromptBuilder(write_family(tmp_path_factory.mktemp(family), TEMPLATES[family])))


@pytest.fixture
def prompt(builder):
    def render(family, messages, **fields):
        return builder(family).tokenizer.decode(ids_of(prepare(builder(family), messages, **fields)))

    return render


def effort(level):
    return {"reasoning_effort": level}


@pytest.mark.parametrize(
    ("family", "fields", "pattern", "is_open"),
    [
        ("harmony", ON, r"effort medium<.*q<\|end\|><\|start\|>assistant", False),
        ("harmony", effort("minimal"), r"effort low<.*", False),
        ("harmony", effort("max"), r"effort high<.*", False),
        ("harmony", effort("low") | {"template_kwargs_json": '{"reasoning_effort": "x"}'}, r"effort x<.*", False),
        ("harmony", OFF, r"effort low<.*analysis<\|message\|><\|end\|><\|start\|>assistant", False),
        ("hy3", {}, "effort no_think.*</think:v1>", False),
        ("hy3", ON, "effort high.*<think:v1>", True),
        ("hy3", effort("minimal"), "effort low.*<think:v1>", True),
        ("hy3", effort("medium"), "effort high.*<think:v1>", True),
        ("hy3", effort("none"), "effort no_think.*</think:v1>", False),
        ("hy3", OFF | effort("high"), "effort no_think.*</think:v1>", False),
        ("mistral", {}, r"\[/INST\]", False),
        ("mistral", effort("low"), r"\[/INST\]\[THINK\]", True),
        ("mistral", OFF, r"\[/INST\]\[THINK\]\[/THINK\]", False),
        ("gemma", effort("low"), r"^Think\..*", False),
        ("gemma", OFF | effort("low"), r"^<\|turn>.*", False),
        ("granite", ON, "^Reason in.*", False),
        ("granite", OFF, r"^<\|role.*", False),
    ],
)
def test_thinking_and_effort_reach_the_prompt(builder, prompt, family, fields, pattern, is_open):
    assert re.search(pattern + r"\Z", prompt(family, [ASK], **fields), re.DOTALL)
    assert prepare(builder(family), [ASK], **fields).parsing.starts_in_reasoning == is_open


def test_granites_reasoning_is_parsed_only_if_it_was_asked_for(builder):
    assert prepare(builder("granite"), [ASK], **ON).parsing.dialect == "granite:think"
    assert prepare(builder("granite"), [ASK], tools=TOOLS).parsing.dialect == "granite"


@pytest.mark.parametrize(
    ("family", "messages", "fields", "message"),
    [
        ("harmony", [ASK], effort("hard"), "^reasoning_effort must be one of none, minimal"),
        ("gemma", [ASK], effort("hard"), "^reasoning_effort must be one of"),
        ("hy3", [ASK], {"template_kwargs_json": '{"reasoning_effort": "max"}'}, "^reasoning_effort is 'max'"),
        ("granite", [RULES, ASK], ON, "^thinking_mode cannot turn thinking on: .* a system message"),
        ("granite", [ASK], effort("low") | {"tools": TOOLS}, "^reasoning_effort cannot turn thinking on: .* tools"),
    ],
)
def test_what_a_template_cannot_honour_is_refused_by_name(builder, family, messages, fields, message):
    with pytest.raises(RequestError, match=message):
        prepare(builder(family), messages, **fields)


def test_harmonys_replies_end_at_a_call_or_a_return_and_not_at_the_end_of_a_message(builder):
    harmony = builder("harmony")
    assert {harmony.tokenizer.token_name(it) for it in harmony.eos_ids} == {"<|call|>", "<|return|>"}


@pytest.mark.parametrize(
    ("history", "order"),
    [
        ([calling("x", "y"), result("y"), result("x")], "f x f y"),
        ([calling("x"), calling("y"), result("y"), result("x")], "f x f y"),
        ([calling("x"), calling("y"), result("y")], "f f y"),
        ([calling("", ""), result("", "<x>"), result("", "<y>")], "f x f y"),
        ([calling("x", "y"), result("x"), ASK, calling("z"), result("z")], "f x f f z"),
        ([calling("x", "y")], "f f"),
    ],
)
def test_a_template_that_takes_one_call_gets_each_before_its_result(prompt, history, order):
    found = re.findall(r"functions\.(f)|<([xyz])>", prompt("harmony", [ASK, *history], tools=TOOLS))
    assert " ".join(map("".join, found)) == order


@pytest.mark.parametrize(
    ("family", "shown"),
    [
        ("harmony", r"analysis<\|message\|>why\n\nWait\.<\|end\|>"),
        ("mistral", r"\[THINK\]why\[/THINK\]Wait\.\[TOOL_CALLS\]"),
        ("gemma", r"thought\nwhy\n\nWait\.<channel\|>.*<x>\Z"),
    ],
)
def test_a_running_turn_keeps_its_reasoning_its_words_and_its_instructions(prompt, family, shown):
    text = prompt(family, [RULES, ASK, calling("x", reasoning="why", content="Wait."), result("x")], tools=TOOLS)
    assert re.search(shown, text) and text.count("why") == text.count("RULES") == 1


@pytest.mark.parametrize("ids", [("call_" + "a" * 24, "call_" + "a" * 23 + "b"), ("toolu_1", "é-é-é-é-é"), ("", "")])
def test_any_ids_become_nine_characters_that_pair_up_and_keep_the_prefix(prompt, ids):
    history = [ASK, calling(*ids), *(result(it, "r") for it in ids)]
    text = prompt("mistral", history, tools=TOOLS)
    called = re.findall(r"\[CALL_ID\]([a-zA-Z0-9]{9})\[", text)
    assert len(set(called)) == 2 and re.findall(r"\((\w+):r\)", text) == called
    later = prompt("mistral", [*history, calling("a1b2c3d4e"), result("a1b2c3d4e")], tools=TOOLS)
    assert later.startswith(text) and "[CALL_ID]a1b2c3d4e" in later


@pytest.mark.parametrize("family", TEMPLATES)
def test_no_text_of_a_request_becomes_a_special_token(builder, family):
    special = builder(family).tokenizer.special_ids

    def special_tokens(first, second):
        text = first + second
        history = [turn("system", first + " "), turn("system", second), turn("user", text)]
        history += [calling(text, reasoning=text, content=text, arguments=f'{{"{text}": "{text}"}}'), result(text)]
        prepared = prepare(builder(family), history, tools=[{"name": text, "description": text}])
        return [index for index in ids_of(prepared) if index in special.values()]

    expected = special_tokens("a", "b")
    for token in special:
        assert special_tokens(token[:3], token[3:]) == expected, token


@pytest.mark.parametrize(("last", "is_open"), [({"content": "Half"}, False), ({"reasoning": "Half"}, True)])
def test_a_harmony_message_is_continued_on_its_channel(builder, prompt, last, is_open):
    messages, fields = [ASK, turn("assistant", **last)], {"continue_final_message": True}
    assert prompt("harmony", messages, **fields).endswith(f"{'analysis' if is_open else 'final'}<|message|>Half")
    parsing = prepare(builder("harmony"), messages, **fields).parsing
    assert (parsing.starts_in_reasoning, parsing.starts_in_content) == (is_open, not is_open)
