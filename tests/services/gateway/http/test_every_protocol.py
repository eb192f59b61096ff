"""The promises that hold in Chat Completions, Responses and Messages alike."""

import asyncio
import json
import random

import pytest

from farspan.protos.v1.inference_pb2 import ChoiceDelta
from farspan.services.api.deltas import join_output
from farspan.services.gateway.http.blocks import Change, ContentBlocks
from tests.support import agents
from tests.support.agents import CALLS, REPLY, anthropic_sdk, last_prompt, openai_sdk, post, written
from tests.support.byte_tokenizer import END
from tests.support.scripted import PAUSE, scripted_stack, until

QUESTION = {"role": "user", "content": "Weather?"}
MESSAGES = {"model": "tiny", "max_tokens": 999, "system": "Be brief.", "tools": [agents.ANTHROPIC_TOOL]}
RESPONSES = {"model": "tiny", "instructions": "Be brief.", "tools": [agents.RESPONSES_TOOL]}
CHAT = {"model": "tiny", "tools": [agents.CHAT_TOOL]}


async def test_one_tool_loop_gives_the_same_tokens_in_all_three(m3, m3_folder):
    m3.worker.script, prompts = REPLY, set()

    settings = MESSAGES | {"thinking": {"type": "enabled", "budget_tokens": 1024}, "output_config": {"effort": "low"}}
    blocks = (await m3.messages.create(messages=[QUESTION], **MESSAGES)).content
    results = [{"type": "tool_result", "tool_use_id": it.id, "content": it.input["city"]} for it in blocks[:1:-1]]
    history = [QUESTION, {"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
    await m3.messages.create(messages=history, **settings)
    prompts.add(last_prompt(m3, m3_folder))

    items = (await m3.responses.create(input=[QUESTION], **RESPONSES)).output
    outputs = [(it.call_id, json.loads(it.arguments)["city"]) for it in items[2:]]
    results = [{"type": "function_call_output", "call_id": call_id, "output": city} for call_id, city in outputs]
    await m3.responses.create(input=[QUESTION, *items, *results], reasoning={"effort": "low"}, **RESPONSES)
    prompts.add(last_prompt(m3, m3_folder))

    history = [{"role": "system", "content": "Be brief."}, QUESTION]
    message = (await m3.chat.create(messages=history, **CHAT)).choices[0].message
    outputs = [(it.id, json.loads(it.function.arguments)["city"]) for it in message.tool_calls]
    results = [{"role": "tool", "tool_call_id": call_id, "content": city} for call_id, city in outputs]
    await m3.chat.create(messages=[*history, message, *results], reasoning_effort="low", **CHAT)
    assert prompts == {last_prompt(m3, m3_folder)}
    assert "Hmm" in last_prompt(m3, m3_folder) and last_prompt(m3, m3_folder).count("Tromsø") == 2


@pytest.mark.parametrize("service", ["worker", "parser"])
async def test_a_service_that_is_killed_inside_a_call_is_invisible(m3_folder, service):
    async def messages(sdk):
        async with sdk.messages.stream(messages=[QUESTION], **MESSAGES) as stream:
            return [(it.name, it.input) for it in (await stream.get_final_message()).content[2:]]

    async def responses(sdk):
        async with sdk.responses.stream(input=[QUESTION], **RESPONSES) as stream:
            return [(it.name, json.loads(it.arguments)) for it in (await stream.get_final_response()).output[2:]]

    inside = REPLY.index(ord("ø".encode()[:1])) + 1  # between the bytes of a character
    async with scripted_stack(m3_folder) as stack, anthropic_sdk(stack) as claude, openai_sdk(stack) as gpt:
        worker = stack.worker
        worker.script, worker.is_paused = [*REPLY[:inside], PAUSE, *REPLY[inside:]], True
        replies = asyncio.gather(messages(claude), responses(gpt))
        await until(lambda: [it.num_generated for it in worker.running.values()] == [inside] * 2)
        await stack.stop(service)
        await stack.start(service)
        worker.resume()
        assert await replies == [CALLS, CALLS]


@pytest.mark.parametrize("tokens_per_step", [1, 50, 1000])
async def test_text_between_calls_keeps_its_place(m3, tokens_per_step):
    m3.worker.script = [*"Før".encode(), *written(CALLS[0]), *b"then", *written(CALLS[1]), *b"last", END]
    m3.worker.tokens_per_step = tokens_per_step
    async with m3.messages.stream(messages=[QUESTION], **MESSAGES) as stream:
        replies = await stream.get_final_message(), await m3.messages.create(messages=[QUESTION], **MESSAGES)
    for reply in replies:
        blocks = [it.text if it.type == "text" else it.input for it in reply.content]
        assert blocks == ["Før", CALLS[0][1], "then", CALLS[1][1], "last"]


@pytest.mark.parametrize("seed", range(20))
def test_blocks_do_not_depend_on_how_deltas_are_merged(seed):
    rng, deltas, expected, num_chars = random.Random(seed), [ChoiceDelta(reasoning="r")] * 2, ["rr"], 0
    for index in range(4):
        pieces = rng.choices("aø", k=rng.randrange(3))
        deltas += [ChoiceDelta(content=piece) for piece in pieces]
        num_chars += len(pieces)
        calls = [{"id": "c", "content_offset": num_chars}, {"arguments_json": "{"}, {"arguments_json": "}"}]
        deltas += [ChoiceDelta(tool_calls=[{"index": index, **it}]) for it in (*calls, {"complete": True})]
        expected += filter(None, ["".join(pieces), "{}"])
    cuts, blocks, steps = sorted(rng.sample(range(1, len(deltas)), rng.randrange(6))), ContentBlocks(), []
    for start, end in zip([0, *cuts], [*cuts, len(deltas)], strict=True):
        join_output(deltas[start:end], merged := ChoiceDelta())
        steps += blocks.feed(merged)
    assert [block.text for change, block in steps if change is Change.CLOSE] == expected


@pytest.mark.parametrize(
    ("path", "body", "header"),
    [
        ("/v1/messages", MESSAGES | {"messages": [QUESTION]}, "X-Claude-Code-Session-Id"),
        ("/v1/responses", RESPONSES | {"input": "Hi"}, "session-id"),
        ("/v1/responses", RESPONSES | {"input": "Hi"}, None),
        ("/v1/chat/completions", {"messages": [QUESTION]}, None),
    ],
)
async def test_a_conversation_stays_with_its_worker_though_no_index_knows_it(m3_folder, path, body, header):
    async with scripted_stack(m3_folder, num_workers=2) as stack:
        for worker in stack.workers.values():
            worker.script = [END]
        for name in "abaaabab":
            hint = {"headers": {header: name}} if header else {}
            assert (await post(stack, path, body | {"prompt_cache_key": None if header else name}, **hint))[0] == 200
        assert sorted(len(worker.requests) for worker in stack.workers.values()) == [3, 5]


async def test_an_unknown_route_lists_those_that_exist(m3):
    for path, headers in (
        ("/v1/complete", {}),
        ("/v1/messages/batches", {}),
        ("/v1/files", {"anthropic-version": "1"}),
    ):
        status, body = await post(m3, path, {}, headers=headers)
        assert status == 404 and "POST /v1/responses, POST /v1/messages," in body["error"]["message"]
        assert (body["error"]["type"] == "not_found_error") == (path != "/v1/complete")


@pytest.mark.parametrize(
    ("origin", "is_allowed"),
    [
        ("http://localhost:8380", True),
        ("http://[::1]", True),
        ("https://app.example", True),
        ("https://localhost.example", False),
        ("http://[", False),
        ("null", False),
    ],
)
async def test_browsers_may_call_from_loopback_and_from_named_origins(m3_folder, origin, is_allowed):
    async with scripted_stack(m3_folder, api_key="key", allowed_origins=("https://app.example",)) as stack:
        stack.worker.script, path, body = [END], "/v1/chat/completions", {"messages": [QUESTION], "stream": True}
        asks = {
            "Origin": origin,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "x-api-key",
        }
        preflight = await stack.http.options(path, headers=asks)
        refusal, stream = [
            await stack.http.post(path, json=body, headers={"Origin": origin, "X-Api-Key": it}) for it in ("", "key")
        ]
        assert [it.status for it in (preflight, refusal, stream)] == [204, 401, 200]
        for response in (preflight, refusal, stream):
            assert response.headers.get("Access-Control-Allow-Origin") == (origin if is_allowed else None)
        assert ("x-api-key" in preflight.headers.get("Access-Control-Allow-Headers", "")) == is_allowed
        stream.close()
