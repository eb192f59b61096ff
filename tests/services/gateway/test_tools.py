"""Reasoning and tool calls through the real gateway, preprocessor and parser."""

import json

import openai
import pytest

from farspan.parser_service.engine.dialects import DIALECTS
from farspan.protos.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS
from farspan.services.client import RequestError
from tests.support.agents import last_prompt
from tests.support.byte_tokenizer import END, SPECIAL, TEMPLATE, THINK, UNTHINK, write_byte_tokenizer
from tests.support.scripted import scripted_stack

QUESTION = [{"role": "user", "content": "Weather?"}]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}
CALLS = [("weather", {"city": "Tromsø", "days": 3}), ("weather", {"city": "007"})]
BLOCK = DIALECTS["minimax_m3"].write_calls(CALLS).encode()
REPLY = [THINK, *b"Hmm", UNTHINK, *b"Let me see.", *BLOCK, END]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_byte_tokenizer(tmp_path_factory.mktemp("m3"))
    (folder / "config.json").write_text('{"model_type": "minimax_m3_vl"}')
    return folder


@pytest.fixture
async def sdk(stack):
    async with openai.AsyncOpenAI(base_url=f"{stack.gateway.http_url}/v1", api_key="none", max_retries=0) as sdk:
        yield sdk


@pytest.mark.parametrize("tokens_per_step", [1, 7, 1000])
async def test_streamed_whole_and_grpc_replies_agree(stack, sdk, tokens_per_step):
    stack.worker.script, stack.worker.tokens_per_step = REPLY, tokens_per_step
    request = {"model": "tiny", "messages": QUESTION, "tools": [TOOL], "n": 2}
    strict = {"tools": [TOOL | {"function": TOOL["function"] | {"strict": True}}]}  # the helper takes no others
    async with sdk.chat.completions.stream(**request | strict, stream_options={"include_usage": True}) as stream:
        streamed = await stream.get_final_completion()
    for reply in (streamed, await sdk.chat.completions.create(**request)):
        assert reply.usage.completion_tokens_details.reasoning_tokens == 2 * 5
        assert len({call.id for choice in reply.choices for call in choice.message.tool_calls}) == 4
        for choice in reply.choices:
            message = choice.message
            assert (message.reasoning, message.reasoning_content, message.content) == ("Hmm", "Hmm", "Let me see.")
            assert [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls] == CALLS
            assert choice.finish_reason == "tool_calls"
    for choice in (await stack.client.chat(**request)).choices:
        assert [(call.name, json.loads(call.arguments_json)) for call in choice.tool_calls if call.complete] == CALLS
        assert (choice.reasoning, choice.finish_reason) == ("Hmm", FINISH_REASON_TOOL_CALLS)


async def test_a_call_cut_anywhere_ends_in_length_and_can_be_sent_back(stack, sdk, folder):
    stack.worker.script, stack.worker.tokens_per_step = REPLY, 1000
    start, num_cut = REPLY.index(ord("T")) - 20, 0
    for max_tokens in range(start, start + 110, 3):
        request = {"model": "tiny", "tools": [TOOL], "max_tokens": max_tokens}
        (choice,) = (await sdk.chat.completions.create(messages=QUESTION, **request)).choices
        assert (choice.finish_reason, choice.message.content) == ("length", "Let me see.")
        history = [*QUESTION, choice.message.model_dump(), *QUESTION]
        (again,) = (await stack.client.chat(history, **request)).choices
        assert "<mm:think>Hmm</mm:think>" in last_prompt(stack, folder)
        if any(not call.complete and "Trom" in call.arguments_json for call in again.tool_calls):
            num_cut += 1
            assert "<city>Trom" in last_prompt(stack, folder)
    assert num_cut > 5


async def test_finish_reasons(stack):
    async def reason(**options):
        return (await stack.client.chat(QUESTION, tools=[TOOL], **options)).choices[0].finish_reason

    stack.worker.script = REPLY
    assert await reason(stop="007") == FINISH_REASON_LENGTH
    assert await reason(stop="see") == FINISH_REASON_STOP
    assert await reason(tool_choice={"type": "function", "function": {"name": "weather"}}) == FINISH_REASON_STOP


async def test_markup_is_text_without_tools_and_in_plain_completions(stack):
    stack.worker.script = REPLY
    (choice,) = (await stack.client.chat(QUESTION)).choices
    assert (choice.reasoning, choice.content, len(choice.tool_calls)) == ("Hmm", "Let me see." + BLOCK.decode(), 0)
    (choice,) = (await stack.client.generate("x")).choices
    assert (choice.reasoning, choice.content) == ("", "<mm:think>Hmm</mm:think>Let me see." + BLOCK.decode())


@pytest.mark.parametrize(
    ("options", "thinks"),
    [
        ({}, False),
        ({"thinking_mode": "enabled"}, True),
        ({"thinking_mode": "adaptive", "reasoning_effort": "high"}, False),
        ({"reasoning_effort": "low"}, True),
        ({"reasoning_effort": "none"}, False),
        ({"chat_template_kwargs": {"enable_thinking": True}}, True),
        ({"chat_template_kwargs": {"thinking_mode": "enabled"}, "thinking_mode": "disabled"}, True),
    ],
)
async def test_the_thinking_mode_reaches_the_template_and_the_parser(stack, options, thinks):
    stack.worker.script = [*b"a", UNTHINK, *b"b", END]
    reply = await stack.client.chat([{"role": "user", "content": "Say <mm:think>"}], **options)
    found = reply.choices[0].reasoning, reply.choices[0].content, reply.usage.reasoning_tokens
    assert found == (("a", "b", 2) if thinks else ("", "ab", 0))


async def test_thinking_is_disabled_even_where_the_template_has_no_switch(tmp_path):
    folder = write_byte_tokenizer(tmp_path, TEMPLATE.replace(" if thinking_mode == 'enabled'", ""))
    (folder / "config.json").write_text('{"model_type": "minimax_m3"}')
    async with scripted_stack(folder) as stack:
        stack.worker.script = [*b"a", END]
        assert (await stack.client.chat(QUESTION)).choices[0].reasoning == "a"
        assert (await stack.client.chat(QUESTION, thinking_mode="disabled")).choices[0].content == "a"
        assert last_prompt(stack, folder).endswith("<mm:think></mm:think>")


async def test_a_special_marker_reaches_the_parser_and_returns_as_history(tmp_path):
    template = "{% if tools %}Use <|tool_call|>: {{ tools }}{% endif %}"
    template += "{% for m in messages %}]~b]{{ m.content }}[e~[{% endfor %}]~b]"
    folder, marker = write_byte_tokenizer(tmp_path, template, (*SPECIAL, "<|tool_call|>")), END + 1
    async with scripted_stack(folder) as stack:
        assert (await stack.client.model_info()).dialect == "granite"
        stack.worker.script = [marker, *b'[{"name": "weather", "arguments": {"city": "<|tool_call|>"}}]', END]
        (choice,) = (await stack.client.chat(QUESTION, tools=[TOOL], tool_choice="required")).choices
        assert choice.content == "" and stack.worker.requests[-1].grammar.marker_token_ids == [marker]
        (call,) = choice.tool_calls
        turn = {
            "role": "assistant",
            "tool_calls": [{"function": {"name": call.name, "arguments": call.arguments_json}}],
        }
        assert (await stack.client.tokenize([*QUESTION, turn])).count(marker) == 1  # the one in the argument is text


async def test_only_requests_that_need_a_grammar_get_one(stack, folder):
    async def has_grammar(messages=QUESTION, **options):
        await stack.client.chat(messages, **options)
        return stack.worker.requests[-1].HasField("grammar")

    stack.worker.script = [END]
    assert not await has_grammar(tools=[TOOL], tool_choice="auto", response_format={"type": "text"})
    assert not await has_grammar(tool_choice="none", parallel_tool_calls=False)
    assert not stack.worker.grammars
    assert await has_grammar(tools=[TOOL], parallel_tool_calls=False)
    assert await has_grammar(response_format={"type": "json_object"})
    assert await has_grammar(tools=[TOOL], tool_choice="none") and "days" not in last_prompt(stack, folder)
    called = [*QUESTION, {"role": "assistant", "tool_calls": [{"function": {"name": "weather"}}]}, *QUESTION]
    assert await has_grammar(called, tools=[TOOL], tool_choice="none") and "days" in last_prompt(stack, folder)


def tool(**function):
    return {"function": {"name": "f", **function}}


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"tools": [TOOL, tool(parameters={"items": {"type": "text"}}, strict=True)]}, "tools[1].parameters"),
        ({"tools": [tool(parameters={"type": "array"}, strict=True)]}, "tools[0].parameters"),
        ({"tools": [TOOL, TOOL]}, "tools[1].name"),
        ({"tools": [TOOL], "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": "required", "ignore_eos": True}, "ignore_eos"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 3}}}}, "response_format"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"chat_template_kwargs": {"thinking_mode": ["on"]}}, "chat_template_kwargs.thinking_mode"),
    ],
)
async def test_refusals_name_the_field_and_reach_no_worker(stack, options, param):
    with pytest.raises(RequestError) as caught:
        await stack.client.chat(QUESTION, **options)
    assert caught.value.param == param and not stack.worker.requests


async def test_with_no_known_dialect_calls_are_content_and_cannot_be_demanded(tmp_path):
    async with scripted_stack(write_byte_tokenizer(tmp_path)) as stack:
        stack.worker.script = [*BLOCK, END]
        assert (await stack.client.chat(QUESTION, tools=[TOOL])).choices[0].content == BLOCK.decode()
        with pytest.raises(RequestError, match="--tool-call-parser"):
            await stack.client.chat(QUESTION, tools=[TOOL], tool_choice="required")
