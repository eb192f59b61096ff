"""Anthropic's Messages, through the real SDK, gateway, preprocessor and parser."""

from itertools import groupby

import anthropic
import pytest

from farspan.services.gateway.http.anthropic.replies import MAX_PINGS
from tests.support.agents import ANTHROPIC_TOOL, CALLS, REPLY, anthropic_sdk, events_of, last_prompt, post, written
from tests.support.byte_tokenizer import END, THINK, UNTHINK
from tests.support.scripted import FAIL, PAUSE, scripted_stack

PATH = "/v1/messages?beta=true"
ASK = {"model": "claude-opus-5-6", "max_tokens": 3000, "messages": [{"role": "user", "content": "Weather?"}]}
WITH_TOOL = ASK | {"tools": [ANTHROPIC_TOOL]}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def round_trip(*result, name="weather", **more):
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": name, "input": {}}]}
    return [*ASK["messages"], call, user({"type": "tool_result", "tool_use_id": "a", "content": list(result), **more})]


async def both_ways(m3, **request):
    async with m3.messages.stream(**request) as stream:
        streamed = await stream.get_final_message()
    return streamed, await m3.messages.create(**request)


async def prompt_of(m3, folder, **request):
    m3.worker.script = [END]
    status, body = await post(m3, PATH, ASK | request)
    assert status == 200, body
    return last_prompt(m3, folder)


@pytest.mark.parametrize("tokens_per_step", [1, 7, 1000])
async def test_thinking_text_and_calls_arrive_streamed_and_whole(m3, tokens_per_step):
    m3.worker.script, m3.worker.tokens_per_step, m3.worker.num_cached_tokens = REPLY, tokens_per_step, 128
    count = (await m3.messages.count_tokens(model="x", messages=ASK["messages"], tools=[ANTHROPIC_TOOL])).input_tokens
    for reply in await both_ways(m3, **WITH_TOOL):
        thinking, said, *calls = reply.content
        assert (thinking.thinking, said.text, reply.model) == ("Hmm", "Let me see.", "tiny") and thinking.signature
        assert [(call.name, call.input) for call in calls] == CALLS and reply.stop_reason == "tool_use"
        usage = reply.usage
        assert (usage.input_tokens, usage.cache_read_input_tokens) == (count - 128, 128)
        assert (usage.cache_creation_input_tokens, usage.output_tokens) == (0, len(REPLY))


async def test_each_delta_has_its_blocks_type_and_one_block_is_open_at_a_time(m3):
    m3.worker.script = REPLY
    async with m3.http.post(PATH, json=WITH_TOOL | {"stream": True}) as response:
        events = [(it.get("index"), it.get("delta", {}).get("type", it["type"])) async for it in events_of(response)]
    inner = [["thinking_delta", "signature_delta"], ["text_delta"], ["input_json_delta"], ["input_json_delta"]]
    blocks = [
        (n, it) for n, deltas in enumerate(inner) for it in ("content_block_start", *deltas, "content_block_stop")
    ]
    ends = [(None, name) for name in ("message_start", "message_delta", "message_stop")]
    assert [event for event, _ in groupby(events)] == [ends[0], *blocks, *ends[1:]]


@pytest.mark.parametrize(
    ("script", "settings", "reason"),
    [
        ([*b"one END two"], {"stop_sequences": ["zzz", "END"]}, "stop_sequence"),
        ([*b"one", END], {}, "end_turn"),
        ([*b"one two"], {"max_tokens": 3}, "max_tokens"),
        ([*b"one two"], {"max_tokens": 0}, "max_tokens"),
        ([*written(CALLS[0]), END], {"tool_choice": {"type": "tool", "name": "weather"}}, "tool_use"),
        ([*written(CALLS[0])[:-90]], {}, "max_tokens"),
        ([65] * 5000, {"max_tokens": 9000}, "model_context_window_exceeded"),
    ],
)
async def test_the_stop_reason_is_told(m3, script, settings, reason):
    m3.worker.script, m3.worker.tokens_per_step = script, 500
    for reply in await both_ways(m3, **WITH_TOOL | settings):
        assert (reply.stop_reason, reply.stop_sequence) == (reason, "END" if reason == "stop_sequence" else None)
        assert all(isinstance(block.input, dict) for block in reply.content if block.type == "tool_use")


async def test_what_claude_code_varies_between_requests_changes_no_token(m3, m3_folder):
    marked = {"cache_control": {"type": "ephemeral"}}
    forms = [
        {"system": "Be brief."},
        {"system": "x-anthropic-billing-header: cch=1;\n\nBe brief.", "metadata": {"user_id": "a"}},
        {"system": [text("x-anthropic-billing-header: cch=2;"), text("Be brief.", **marked)]},
        {"system": [text("Be brief.")], "messages": [user(text("Weather?", **marked))], "unknown": 1},
    ]
    (prompt,) = {await prompt_of(m3, m3_folder, **form) for form in forms}
    assert "Be brief." in prompt and "billing" not in prompt


async def test_a_system_message_stays_where_it_is_in_the_history(m3, m3_folder):
    first = [*ASK["messages"], {"role": "system", "content": "Today is Monday."}]
    second = [*first, *round_trip(text("Rain"))[1:], {"role": "system", "content": [text("9 tokens left")]}]
    before, after = [await prompt_of(m3, m3_folder, messages=it, tools=[ANTHROPIC_TOOL]) for it in (first, second)]
    assert after.startswith(before) and after.index("Rain") < after.index("9 tokens left")


async def test_a_deferred_tool_is_described_in_place_and_can_be_called(m3, m3_folder):
    search = {"name": "search", "input_schema": {"type": "object"}}
    before = await prompt_of(m3, m3_folder, tools=[search, {"type": "web_search_20250305", "name": "web_search"}])
    history = round_trip({"type": "tool_reference", "tool_name": "weather"}, name="search")
    m3.worker.script = [*written(CALLS[0]), END]
    tools = [ANTHROPIC_TOOL | {"defer_loading": True}, search]
    (call,) = (await m3.messages.create(**ASK | {"messages": history, "tools": tools})).content
    assert (call.name, call.input) == CALLS[0]  # `days` is a number, so the parser knew the schema
    after = last_prompt(m3, m3_folder)
    assert after.startswith(before) and '<functions><function>{"description":"The forecast.","name":"weather"' in after


async def test_every_kind_of_block_reaches_the_prompt_in_order(m3, m3_folder):
    document = {"type": "document", "title": "B", "source": {"type": "text", "media_type": "text/plain", "data": "C"}}
    nested = {"type": "document", "source": {"type": "content", "content": [text("D")]}}
    found = {"type": "search_result", "title": "E", "source": "F", "content": [text("G")]}
    history = round_trip(text("A"), document, nested, found, is_error=True)
    history[1]["content"][:0] = {"type": "thinking", "thinking": "Why", "signature": ""}, {"type": "redacted_thinking"}
    history[2]["content"].append(text("H"))
    prompt = await prompt_of(m3, m3_folder, messages=[*history, user(text("I"))], tools=[ANTHROPIC_TOOL])
    assert "<mm:think>Why</mm:think>" in prompt and prompt.count("]~b]user") == 2
    assert [it for it in prompt.partition("Error: ")[2] if it.isupper()] == list("ABCDEFGHI")


async def test_a_last_assistant_message_is_continued(m3, m3_folder):
    prompt = await prompt_of(m3, m3_folder, messages=[*ASK["messages"], {"role": "assistant", "content": "One, two,"}])
    assert prompt.endswith("One, two,")
    empty = [*ASK["messages"], {"role": "assistant", "content": []}]
    assert await prompt_of(m3, m3_folder, messages=empty) == await prompt_of(m3, m3_folder)


PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AA=="}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"max_tokens": None}, "max_tokens cannot be used"),
        ({"max_tokens": 2**70}, "max_tokens cannot be used"),
        ({"messages": []}, "messages must have at least one"),
        ({"messages": [{"role": "user"}]}, "messages[0].content is required"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role cannot be used"),
        ({"messages": [user({"type": "audio"})]}, "messages[0].content[0].type cannot be used"),
        ({"messages": [user(text("a"), PDF)]}, "messages[0].content[1].source must be of type text"),
        ({"system": "a", "messages": round_trip(text("a"), IMAGE)}, "messages[2].content[0].content[1] cannot be used"),
        ({"messages": round_trip(text("a"), tool_use_id="b")}, "messages[2].content[0].tool_use_id "),
        ({"messages": round_trip()[:2]}, "messages[1] "),
        (
            {"tools": [{"type": "bash_20250124"}, {"name": "f", "input_schema": {"$ref": 1}, "strict": True}]},
            "tools[1].input_schema ",
        ),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema is required"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name is required"),
        ({"stop_sequences": [""]}, "stop_sequences strings must not be empty"),
        ({"temperature": -1}, "temperature must be at least 0"),
        ({"mcp_servers": [{}]}, "mcp_servers can only be []"),
    ],
)
async def test_bad_input_names_the_callers_field_before_any_event(m3, change, words):
    status, body = await post(m3, PATH, ASK | change | {"stream": True})
    assert (status, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert body["error"]["message"].startswith(words), body


@pytest.mark.parametrize("length", [5000, 500_000])
async def test_an_overflow_is_a_400_with_both_numbers(m3, length):
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 4095 maximum") as caught:
        await m3.messages.create(**ASK | {"messages": [user(text("a" * length))]}, stream=True)
    assert int(caught.value.body["error"]["message"].split()[4]) == pytest.approx(length, rel=0.05)


async def test_a_failure_in_mid_stream_is_an_error_event(m3):
    m3.worker.script = [65, FAIL]
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        await both_ways(m3, **ASK)


async def test_the_key_comes_in_either_header_and_errors_have_anthropics_shape(m3_folder):
    async with scripted_stack(m3_folder, api_key="secret") as stack:
        stack.worker.script = [65, END]
        for key in ({"api_key": "secret"}, {"api_key": None, "auth_token": "secret"}):
            async with anthropic_sdk(stack, **key) as sdk:
                assert (await sdk.messages.create(**ASK)).content[0].text == "A"
        async with anthropic_sdk(stack, api_key="wrong") as sdk:
            with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
                await sdk.messages.create(**ASK)


@pytest.mark.parametrize(("thinking", "kinds"), [("adaptive", ["thinking", "text"]), ("disabled", ["text"])])
async def test_a_long_prefill_gets_pings_and_then_empty_deltas(m3_folder, thinking, kinds):
    async with scripted_stack(m3_folder, keep_alive_s=0.002) as stack, anthropic_sdk(stack) as sdk:
        reasoning = [THINK, *b"Hmm", UNTHINK] if thinking == "adaptive" else []
        stack.worker.script, stack.worker.is_paused = [PAUSE, *reasoning, 65, END], True
        async with stack.http.post(PATH, json=ASK | {"stream": True, "thinking": {"type": thinking}}) as response:
            events = events_of(response)
            names = [(await anext(events))["type"] for _ in range(MAX_PINGS + 6)]
        assert names[1:-4] == ["ping"] * (MAX_PINGS + 1)
        assert names[-4:] == ["content_block_start", "content_block_delta", "ping", "content_block_delta"]
        async with sdk.messages.stream(**ASK, thinking={"type": thinking}) as stream:
            async for event in stream:
                if event.type == "content_block_delta":
                    stack.worker.resume()
            assert [block.type for block in (await stream.get_final_message()).content] == kinds
