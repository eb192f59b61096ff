"""OpenAI's Responses, through the real SDK, gateway, preprocessor and parser."""

import json
from itertools import groupby

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.agents import CALLS, REPLY, RESPONSES_TOOL, events_of, last_prompt, post, written
from tests.support.byte_tokenizer import END
from tests.support.scripted import FAIL, PAUSE, scripted_stack

PATH = "/v1/responses"
ASK = {"model": "gpt-5.5", "input": "Weather?", "tools": [RESPONSES_TOOL | {"strict": False}]}
PATCH = '*** Begin "Patch"\n+ø\\\n'
APPLY_PATCH = {
    "type": "custom",
    "name": "apply",
    "format": {"type": "grammar", "syntax": "regex", "definition": "x|(?s:.*)"},
}
NAMESPACE = {"type": "namespace", "name": "mcp__sky", "description": "About the sky.", "tools": ASK["tools"]}
CODEX_TOOLS = [{"type": "web_search"}, APPLY_PATCH, NAMESPACE]
CODEX_REPLY = [*written(("mcp__sky__weather", CALLS[0][1]), ("apply", {"input": PATCH})), END]


async def both_ways(m3, **request):
    async with m3.responses.stream(**request) as stream:
        streamed = await stream.get_final_response()
    return streamed, await m3.responses.create(**request)


async def stream_of(stack, body):
    async with stack.http.post(PATH, json=body | {"stream": True}) as response:
        return [event async for event in events_of(response)]


@pytest.mark.parametrize("tokens_per_step", [1, 7, 1000])
async def test_reasoning_text_and_calls_arrive_streamed_and_whole(m3, tokens_per_step):
    m3.worker.script, m3.worker.tokens_per_step, m3.worker.num_cached_tokens = REPLY, tokens_per_step, 128
    for reply in await both_ways(m3, **ASK):
        reasoning, _, *calls = reply.output
        assert (reasoning.content[0].text, reply.output_text, reply.status) == ("Hmm", "Let me see.", "completed")
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
        usage, num_tokens = reply.usage, len(m3.worker.requests[-1].prompt_token_ids) // 4
        assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (num_tokens, 128)
        assert (usage.output_tokens, usage.output_tokens_details.reasoning_tokens) == (len(REPLY), 5)


@pytest.mark.parametrize(("script", "tools"), [(REPLY, ASK["tools"]), (CODEX_REPLY, CODEX_TOOLS)])
@pytest.mark.parametrize("tokens_per_step", [1, 1000])
async def test_events_fit_the_sdks_types_and_add_up_to_the_last(m3, script, tools, tokens_per_step):
    m3.worker.script, m3.worker.tokens_per_step = script, tokens_per_step
    events = await stream_of(m3, ASK | {"tools": tools})
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    output = events[-1]["response"]["output"]
    runs = [list(run) for _, run in groupby(events[2:-1], lambda event: event["output_index"])]
    for item, (added, *inner, done) in zip(output, runs, strict=True):
        assert (added["item"]["id"], added["item"].get("call_id"), done["item"]) == (
            item["id"],
            item.get("call_id"),
            item,
        )
        assert {event["item_id"] for event in inner} == {item["id"]}
        text = item.get("arguments") or item.get("input") or item["content"][0]["text"]
        assert "".join(event.get("delta", "") for event in inner) == text


async def test_codexs_tools_keep_their_names_and_their_calls_replay_as_written(m3, m3_folder):
    m3.worker.script = CODEX_REPLY
    for reply in await both_ways(m3, **ASK | {"tools": CODEX_TOOLS}):
        function, custom = reply.output
        assert (function.name, function.namespace, json.loads(function.arguments)) == (
            "weather",
            "mcp__sky",
            CALLS[0][1],
        )
        assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply", PATCH)
    first = last_prompt(m3, m3_folder)
    assert "About the sky." in first and "x|(?s:.*)" in first and "web_search" not in first
    results = [{"type": f"{it.type}_output", "call_id": it.call_id, "output": "Done"} for it in reply.output]
    items = [{"type": "additional_tools", "tools": CODEX_TOOLS}, {"role": "user", "content": "Weather?"}]
    await m3.responses.create(model="x", input=[*items, *reply.output, *results])
    second = last_prompt(m3, m3_folder)
    assert second.startswith(first) and PATCH in second and second.count("]~b]assistant") == 2


async def test_a_reply_that_is_cut_off_or_fails_says_so(m3):
    m3.worker.script = REPLY
    *_, done, last = await stream_of(m3, ASK | {"max_output_tokens": len(REPLY) - 70})
    assert (done["item"]["status"], last["type"]) == ("incomplete", "response.incomplete")
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}
    m3.worker.script = [65, FAIL]
    last = (await stream_of(m3, ASK))[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "server_error")


async def test_a_format_and_a_choice_of_tools_reach_the_grammar(m3):
    m3.worker.script, tools = [*b'"the_constant"', END], [*ASK["tools"], APPLY_PATCH]
    form = {"type": "json_schema", "name": "x", "schema": {"const": "the_constant"}}
    await m3.responses.create(model="x", input="Hi", text={"format": form})
    assert "the_constant" in m3.worker.grammars[-1].lark
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "apply"}]}
    for choice in (allowed, allowed["tools"][0]):
        await m3.responses.create(**ASK | {"tools": tools, "tool_choice": choice})
        assert "apply" in m3.worker.grammars[-1].lark and "weather" not in m3.worker.grammars[-1].lark


IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AA==", "detail": "original"}
CALL = {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"}
RESULT = {"type": "function_call_output", "call_id": "a", "output": [IMAGE]}


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
        ({"input": [{"id": "a"}]}, "input[0]"),
        ({"input": []}, "input"),
        ({"input": None}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0].type"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].image_url"),
        ({"instructions": "a", "input": [CALL, RESULT]}, "input[1].output[0]"),
        ({"input": [CALL, RESULT | {"call_id": "b", "output": ""}]}, "input[1].call_id"),
        (
            {"tools": [NAMESPACE | {"tools": [RESPONSES_TOOL | {"parameters": {"$ref": 1}, "strict": True}]}]},
            "tools[0].tools[0].parameters",
        ),
        ({"tools": [{"name": "f"}]}, "tools[0].type"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"input": "a" * 5000}, "input"),
    ],
)
async def test_bad_input_names_the_callers_field_before_any_event(m3, change, param):
    status, body = await post(m3, PATH, ASK | change | {"stream": True})
    assert (status, body["error"]["param"]) == (400, param), body
    assert body["error"]["message"].startswith(param) or body["error"]["code"] == "context_length_exceeded"


async def test_a_long_prefill_repeats_in_progress(m3_folder):
    async with scripted_stack(m3_folder, keep_alive_s=0.002) as stack:
        stack.worker.script, stack.worker.is_paused, events = [PAUSE, *REPLY], True, []
        async with stack.http.post(PATH, json=ASK | {"stream": True}) as response:
            async for event in events_of(response):
                events.append(event)
                if len(events) == 6:
                    stack.worker.resume()
    assert [event["type"] for event in events[1:6]] == ["response.in_progress"] * 5
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert len(events[-1]["response"]["output"]) == 4
