"""Formats, thinking budgets and the final check, through every protocol. The scripted worker follows no grammar."""

import asyncio
import json
from dataclasses import replace

import anthropic
import grpc
import openai
import pytest

from farspan.common import limits
from farspan.parser_service.checks import checker
from farspan.services.client import RequestError
from tests.support.agents import events_of, post, written
from tests.support.byte_tokenizer import END, THINK, UNTHINK
from tests.support.scripted import PAUSE, until

QUESTION = [{"role": "user", "content": "Tags?"}]
SCHEMA = {"type": "object", "properties": {"tags": {"type": "array", "items": {"type": "string"}, "uniqueItems": True}}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "tags", "schema": SCHEMA}}
TOOL = {"name": "tag", "parameters": SCHEMA, "strict": True}
GOOD, BAD = {"tags": ["a", "b"]}, {"tags": ["a", "a"]}
CHAT = "/v1/chat/completions"


def saying(value):
    return [THINK, *b"Hmm", UNTHINK, *json.dumps(value).encode(), END]


async def test_a_reply_that_does_not_fit_is_an_error_in_each_protocols_shape(m3):
    m3.worker.script, problem = saying(BAD), "was not met: the model's reply breaks uniqueItems at #/tags"
    with pytest.raises(RequestError, match=f"^response_format {problem}") as caught:
        await m3.client.chat(QUESTION, response_format=FORMAT)
    assert (caught.value.status, caught.value.reason) == (grpc.StatusCode.INTERNAL, "invalid_output")
    status, body = await post(m3, CHAT, {"messages": QUESTION, "guided_json": SCHEMA})
    assert (status, body["error"]["code"], body["error"]["param"]) == (500, "invalid_output", "guided_json")
    with pytest.raises(openai.APIError, match=problem):
        async for chunk in await m3.chat.create(model="tiny", messages=QUESTION, response_format=FORMAT, stream=True):
            assert not chunk.choices[0].finish_reason
    with pytest.raises(anthropic.APIStatusError, match=f"output_config.format {problem}"):
        config = {"format": {"type": "json_schema", "schema": SCHEMA}}
        async with m3.messages.stream(model="tiny", max_tokens=99, messages=QUESTION, output_config=config) as stream:
            await stream.get_final_message()
    text = {"format": {"type": "json_schema", "name": "tags", "schema": SCHEMA}}
    events = [it async for it in await m3.responses.create(model="tiny", input="Tags?", text=text, stream=True)]
    assert (events[-1].type, events[-1].response.error.message) == ("response.failed", f"text.format {problem}")


async def test_content_that_is_cut_off_is_not_checked(m3):
    m3.worker.script = saying(BAD)
    for options, reason in (({"max_tokens": 12}, "length"), ({"stop": ","}, "stop")):
        reply = await m3.chat.create(model="tiny", messages=QUESTION, response_format=FORMAT, **options)
        assert reply.choices[0].finish_reason == reason


@pytest.mark.parametrize("tokens_per_step", [1, 1000])
async def test_a_call_that_does_not_fit_is_never_reported_as_done(m3, tokens_per_step):
    m3.worker.script = [*written(("tag", GOOD), ("tag", BAD), ("tag", GOOD)), END]
    m3.worker.tokens_per_step = tokens_per_step
    body = {"input": "Tags?", "tools": [TOOL | {"type": "function"}], "stream": True}
    async with m3.http.post("/v1/responses", json=body) as response:
        events = [event async for event in events_of(response)]
    done = [json.loads(it["item"]["arguments"]) for it in events if it["type"] == "response.output_item.done"]
    assert done in ([], [GOOD]) and events[-1]["response"]["error"]["code"] == "server_error"


@pytest.mark.parametrize("service", ["worker", "parser"])
async def test_the_check_sees_the_whole_value_after_a_restart(m3, service):
    async def read(stream, pieces):
        async for message in stream:
            pieces += (it.content + "".join(call.arguments_json for call in it.tool_calls) for it in message.choices)

    for value in (GOOD, BAD):
        for script, options in (
            (saying(value), {"response_format": FORMAT}),
            ([*written(("tag", GOOD), ("tag", value)), END], {"tools": [{"function": TOOL}]}),
        ):
            cut = len(script) - (6 if "response_format" in options else 110)
            m3.worker.script, m3.worker.is_paused, pieces = [*script[:cut], PAUSE, *script[cut:]], True, []
            reading = asyncio.create_task(read(m3.client.chat_stream(QUESTION, **options), pieces))
            await until(lambda: "".join(pieces).count('"a') == 1 + ("tools" in options))  # noqa: B023
            await m3.stop(service)
            await m3.start(service)
            m3.worker.resume()
            (error,) = await asyncio.gather(reading, return_exceptions=True)
            assert error is None if value is GOOD else "uniqueItems" in error.message


async def test_a_pattern_that_backtracks_fails_its_own_request_and_delays_no_other(m3, monkeypatch, caplog):
    monkeypatch.setattr(limits, "CHECK_TIME", replace(limits.CHECK_TIME, maximum=0.1))
    slow_queue, others_are_done = checker.shared_checker()._slow.thread, asyncio.Event()
    slow_queue.submit(asyncio.run_coroutine_threadsafe(others_are_done.wait(), asyncio.get_running_loop()).result, 60)
    m3.worker.script = saying("a" * 60 + "b")
    slow = asyncio.create_task(m3.client.chat(QUESTION, guided_json={"pattern": r"^(a|aa)+\1$|private"}))
    await until(lambda: slow_queue._work_queue.qsize())
    m3.worker.script = saying(GOOD)
    assert json.loads((await m3.client.chat(QUESTION, response_format=FORMAT)).choices[0].content) == GOOD
    others_are_done.set()
    with pytest.raises(RequestError, match="could not be checked within the limit"):
        await slow
    assert "private" not in caplog.text


async def test_a_checking_process_that_has_died_is_replaced(m3):
    child = checker.shared_checker()._quick
    process = await asyncio.wrap_future(child.thread.submit(child.start))
    process.kill()
    m3.worker.script = saying(BAD)
    with pytest.raises(RequestError, match="uniqueItems"):
        await m3.client.chat(QUESTION, response_format=FORMAT)


@pytest.mark.parametrize(
    "spellings",
    [
        [
            {"response_format": FORMAT},
            {"response_format": {"type": "json_object", "schema": SCHEMA}},
            {"response_format": {"type": "json_object"}, "json_schema": SCHEMA},
            {"structured_outputs": {"json": json.dumps(SCHEMA), "regex": None}},
            {"guided_json": SCHEMA},
        ],
        [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}],
        [{"structured_outputs": {"regex": "a+"}}, {"guided_regex": "a+"}],
        [{"structured_outputs": {"choice": ["a"]}}, {"guided_choice": ["a"]}],
        [
            {"structured_outputs": {"grammar": 'root ::= "a"'}},
            {"guided_grammar": 'root ::= "a"'},
            {"grammar": 'root ::= "a"'},
        ],
    ],
)
async def test_every_name_for_a_format_gives_the_same_grammar(m3, spellings):
    m3.worker.script = [*b"a"]
    for fields in spellings:
        assert (await post(m3, "/v1/completions", {"prompt": "q", **fields}))[0] == 200
        await m3.client.generate("q", **fields)
    assert len(m3.worker.grammars) == 2 * len(spellings) and len({str(it) for it in m3.worker.grammars}) == 1


async def test_a_thinking_budget_reaches_the_worker_unless_it_cannot_be_reached(m3):
    def budget():
        grammar = m3.worker.requests[-1].grammar
        return grammar.thinking_budget.max_tokens if grammar.HasField("thinking_budget") else None

    m3.worker.script = saying(GOOD)
    await m3.client.chat(QUESTION, thinking_token_budget=0, min_tokens=2)
    assert budget() == 0
    await m3.messages.create(
        model="tiny", max_tokens=99, messages=QUESTION, thinking={"type": "enabled", "budget_tokens": 7}
    )
    assert budget() == 7 and not m3.worker.requests[-1].grammar.thinking_budget.opener
    for asked, sent in ((8, 8), (99, None), (-1, None)):
        await post(m3, CHAT, {"messages": QUESTION, "max_tokens": 99, "thinking_token_budget": asked})
        assert budget() == sent
    status, body = await post(m3, CHAT, {"messages": QUESTION, "thinking_token_budget": -2})
    assert (status, body["error"]["param"]) == (400, "thinking_token_budget")


async def test_a_custom_tools_format_is_enforced_in_responses(m3):
    m3.worker.script = [*written(("run", {"input": "xy"})), END]
    tool = {"type": "custom", "name": "run", "format": {"type": "grammar", "syntax": "regex", "definition": "(?!x)..."}}
    status, body = await post(m3, "/v1/responses", {"input": "Go", "tools": [tool]})
    assert (status, body["error"]["param"]) == (500, "tools[0].format") and m3.worker.grammars[-1].lark
