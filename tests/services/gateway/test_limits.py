"""Each stated limit: a request at it is served, and one past it is refused by name, over HTTP and gRPC."""

import asyncio
import gzip
import json
from dataclasses import replace
from pathlib import Path

import grpc
import pytest

from farspan.common import limits
from farspan.protos.v1 import inference_pb2 as pb
from farspan.protos.v1.common_pb2 import Tool
from farspan.protos.v1.parser_pb2 import ParseRequest, ParseResponse, ParseSettings, ParseStream, ParseText
from farspan.services.api.json_fields import Fields
from farspan.services.api.openai_json import chat_request
from farspan.services.client import RequestError
from tests.support.byte_tokenizer import write_byte_tokenizer
from tests.support.scripted import HANG, scripted_stack, until
from tests.support.wire import CHAT, TEXT, call, field, post

HELLO = {"role": "user", "content": "hi"}
# It shows everything, in few tokens. Its tags make the dialect Hermes's.
TEMPLATE = """{% for m in messages %}{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}{% endfor %}
{{ tools | tojson if tools }}{{ deep | tojson(indent=8) if deep }}[e~["""


@pytest.fixture(scope="module")
def terse(tmp_path_factory):
    folder = write_byte_tokenizer(tmp_path_factory.mktemp("terse"), TEMPLATE, generation_config={"eos_token_id": 258})
    (folder / "config.json").write_text('{"model_type": "qwen3"}')
    return folder


@pytest.fixture
async def stack(terse):
    async with (
        scripted_stack(terse, vocab_size=20_000, max_model_len=1 << 23, max_queued_requests=200) as stack,
        grpc.aio.insecure_channel(stack.gateway.grpc_address) as stack.channel,
    ):
        stack.worker.script = [65]
        yield stack


def nested(levels, key="a", innermost=None):
    value = innermost or {}
    for _ in range(levels - 1):
        value = {key: value}
    return value


def tools(*schemas, **settings):
    return {"tools": [{"function": {"name": f"f{i}", "parameters": it, **settings}} for i, it in enumerate(schemas)]}


def keys(count):
    return [str(number) for number in range(count)]


def saying(*contents):
    return {"messages": [{"role": "user", "content": content} for content in contents]}


def calling(*arguments):
    calls = [{"function": {"name": "f", "arguments": it}} for it in arguments]
    return {"messages": [{"role": "assistant", "tool_calls": calls}]}


def enforcing(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def chain(length):
    definitions = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(1, length)} | {str(length): {}}
    return {"$ref": "#/$defs/1", "$defs": definitions}


# The limit, the field that is blamed, and a request of a given size.
CASES = {
    "messages": ("MESSAGES", "messages", lambda n: saying(*[""] * n)),
    "parts": ("CONTENT_PARTS", "messages", lambda n: saying([""] * (n - 1), ["a"])),
    "calls": ("TOOL_CALLS", "messages", lambda n: calling(*[""] * n)),
    "tools": ("TOOLS", "tools", lambda n: tools(*[None] * n)),
    "schema depth": ("JSON_DEPTH", "tools[0].parameters", lambda n: tools(nested(n, "items"))),
    "arguments depth": ("JSON_DEPTH", "messages[0].tool_calls[0].arguments", lambda n: calling(json.dumps(nested(n)))),
    "cut arguments depth": ("JSON_DEPTH", "messages[0].tool_calls[0].arguments", lambda n: calling('{"a":' * n + "1")),
    "variables depth": ("JSON_DEPTH", "chat_template_kwargs", lambda n: {"chat_template_kwargs": nested(n, "deep")}),
    "constant depth": ("JSON_DEPTH", "response_format", lambda n: enforcing(nested(n, "const"))),
    "enforced chain": ("SCHEMA_CHAIN", "response_format", lambda n: enforcing(chain(n))),
    "pattern": ("PATTERN_LENGTH", "response_format", lambda n: enforcing({"pattern": "a" * n})),
    "groups": ("PATTERN_DEPTH", "response_format", lambda n: enforcing({"pattern": "(" * n + "a" + ")" * n})),
    "n": ("CHOICES", "n", lambda n: {"n": n}),
    "stop": ("STOP_STRINGS", "stop", lambda n: {"stop": ["x"] * n}),
    "stop length": ("STOP_CHARS", "stop", lambda n: {"stop": "é" * n}),
    "stop_token_ids": ("STOP_TOKEN_IDS", "stop_token_ids", lambda n: {"stop_token_ids": [1] * n}),
    "logit_bias": ("LOGIT_BIASES", "logit_bias", lambda n: {"logit_bias": dict.fromkeys(keys(n), 1)}),
    "cache_salt": ("CACHE_SALT", "cache_salt", lambda n: {"cache_salt": "s" * n}),
}


def assert_refused(outcome, limit, param):
    assert outcome.status in (413, "RESOURCE_EXHAUSTED"), outcome
    assert (outcome.param, outcome.code) == (param, "request_too_large")
    assert outcome.message.startswith(param) and f"over the limit of {limit}" in outcome.message


async def both_ways(stack, body):
    body = {"messages": [HELLO]} | body
    return await post(stack.http, CHAT, body), (await call(stack.channel, "Chat", chat_request(Fields(body))))[0]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
async def test_at_a_limit_and_past_it(stack, name):
    limit_name, param, build = CASES[name]
    limit = getattr(limits, limit_name)
    for outcome in await both_ways(stack, build(limit.maximum + 1)):
        assert_refused(outcome, limit, param)
    assert not stack.worker.requests
    over_http, over_grpc = await both_ways(stack, build(limit.maximum))
    assert (over_http.status, over_grpc.status) == (200, "OK"), over_grpc


@pytest.mark.parametrize("levels", [300, 1500, 100_000])
async def test_depths_that_defeat_each_json_library_name_the_same_limit(stack, levels):
    deep = '{"a":' * levels + "1" + "}" * levels
    start = '{"messages": [{"role": "user", "content": "hi"}], "chat_template_kwargs": '
    outcomes = [await post(stack.http, CHAT, f"{start}{deep}}}".encode())]
    for text in (deep, deep[: 5 * levels]):
        outcomes += await both_ways(stack, calling(text))
    for outcome in outcomes:
        assert_refused(outcome, limits.JSON_DEPTH, outcome.param)


async def test_the_size_of_a_body_however_it_is_sent(stack):
    body = json.dumps({"prompt": "q"}).encode().ljust(limits.HTTP_BODY.maximum)
    assert (await post(stack.http, TEXT, body)).status == 200
    assert_refused(await post(stack.http, TEXT, body + b" "), limits.HTTP_BODY, "body")
    packed = gzip.compress(body + b" ", 1)
    async with stack.http.post(TEXT, data=packed, headers={"Content-Encoding": "gzip"}, chunked=True) as response:
        assert response.status == 413 and "Retry-After" not in response.headers

    reader, writer = await asyncio.open_connection(*stack.gateway.http_url.removeprefix("http://").split(":"))
    writer.write(f"POST {TEXT} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body) + 1}\r\n\r\n".encode())
    assert b" 413 " in await reader.readline()  # with none of the body sent
    writer.close()


@pytest.mark.slow
async def test_the_size_of_a_message(stack):
    def of_size(size):
        request = pb.GenerateRequest(text="q").SerializeToString()
        return request + field(15, bytes(size - len(request) - 5))

    size = limits.GRPC_MESSAGE.maximum
    assert (await call(stack.channel, "Generate", of_size(size)))[0].status == "OK"
    outcome, _ = await call(stack.channel, "Generate", of_size(size + 1))
    assert outcome.status == "RESOURCE_EXHAUSTED" and f"{size + 1} vs. {size}" in outcome.message


async def test_the_number_of_values(stack):
    def over_grpc(count):  # the field that holds the ids is a value too
        return call(stack.channel, "Generate", field(3, field(1, b"\1" * (count - 1))))

    def over_http(count, encoding="utf-8"):
        return post(stack.http, TEXT, ('{"prompt": [' + "1," * (count - 2) + "1]}").encode(encoding))

    most = limits.VALUES.maximum
    assert ((await over_http(most)).status, (await over_grpc(most))[0].status) == (200, "OK")
    for encoding in ("utf-8", "utf-16", "utf-32-be"):
        assert_refused(await over_http(most + 1, encoding), limits.VALUES, "body")
    assert_refused((await over_grpc(most + 1))[0], limits.VALUES, "request")
    halves = chat_request(Fields(calling(*['{"a": [' + "1," * (most // 2) + "1]}"] * 2)))
    assert_refused((await call(stack.channel, "Chat", halves))[0], limits.VALUES, "messages")


async def test_limits_on_what_a_request_turns_into(stack, monkeypatch):
    for name in ("TOKENIZED", "GRAMMAR"):
        monkeypatch.setattr(limits, name, replace(getattr(limits, name), maximum=1000))
    monkeypatch.setattr(limits, "PROMPT_CHARS", replace(limits.PROMPT_CHARS, maximum=5000))
    assert len(await stack.client.tokenize("a" * 1000)) == 1000
    assert_refused(
        (await call(stack.channel, "Tokenize", pb.TokenizeRequest(text="a" * 1001)))[0], limits.TOKENIZED, "prompt"
    )
    for outcome in await both_ways(stack, {"chat_template_kwargs": nested(40, "deep")}):
        assert_refused(outcome, limits.PROMPT_CHARS, "messages")
    await both_ways(stack, {"guided_choice": [""]})
    room = 1000 - len(stack.worker.grammars[0].lark)
    assert [it.status for it in await both_ways(stack, {"guided_choice": ["a" * room]})] == [200, "OK"]
    for outcome, param in zip(
        await both_ways(stack, {"guided_choice": ["a" * (room + 1)]}), ("guided_choice", "response_format"), strict=True
    ):
        assert_refused(outcome, limits.GRAMMAR, param)


async def assert_full(stack, unit):
    async with stack.http.post(TEXT, json={"prompt": "q"}) as response:
        error = (await response.json())["error"]
        assert (response.status, response.headers["Retry-After"], error["code"]) == (429, "1", "queue_full")
    outcome, _ = await call(stack.channel, "Generate", pb.GenerateRequest(text="q"))
    assert (outcome.status, outcome.code) == ("RESOURCE_EXHAUSTED", "queue_full")
    assert unit in outcome.message and unit in error["message"]


async def test_a_full_queue_refuses_until_a_request_leaves(stack):
    stack.worker.script = [HANG]
    assert (await post(stack.http, TEXT, {"prompt": [], "n": 128})).status == 400  # it must give its places back
    streams = [stack.client.generate_stream("q", n=n) for n in (128, 47, *[1] * 24)]
    for stream in streams:
        await anext(stream)
    async with stack.http.post(TEXT, json={"prompt": "q", "stream": True}) as last:
        assert last.status == 200
        await assert_full(stack, "200 queued requests (--max-num-queued-reqs)")
        assert (await call(stack.channel, "Tokenize", pb.TokenizeRequest(text="q")))[0].code == "queue_full"
    await until(lambda: len(stack.worker.running) == 199)
    stack.worker.script = [65]
    assert (await post(stack.http, TEXT, {"prompt": "q"})).status == 200
    for stream in streams:
        await stream.aclose()


@pytest.mark.parametrize(("name", "maximum"), [("QUEUED_TOKENS", 100), ("QUEUED_BYTES", 150)])
async def test_the_queue_is_bounded_in_tokens_and_in_bytes(terse, monkeypatch, name, maximum):
    monkeypatch.setattr(limits, name, limit := replace(getattr(limits, name), maximum=maximum))
    async with scripted_stack(terse) as stack, grpc.aio.insecure_channel(stack.gateway.grpc_address) as stack.channel:
        holder = stack.client.generate_stream("q" * 100, n=3)
        await anext(holder)
        await assert_full(stack, str(limit))
        await holder.aclose()


async def test_a_vast_text_is_refused_before_it_is_decoded(stack, monkeypatch):
    monkeypatch.setattr(limits, "TEXT_BYTES", replace(limits.TEXT_BYTES, maximum=50_000))
    for prompt, send in (
        ("q" * 50_001, stack.client.generate),
        ([HELLO | {"content": "q" * 50_001}], stack.client.chat),
    ):
        with pytest.raises(RequestError, match=str(limits.TEXT_BYTES)):
            await send(prompt)


async def test_the_parser_service_refuses_one_stream_and_goes_on(stack):
    def with_tools(count, levels=1):
        schema = json.dumps(nested(levels, "items"))
        tools = [Tool(name=f"f{i}", parameters_json=schema) for i in range(count)]
        return {"parsing": ParseSettings(dialect="hermes", tools=tools)}

    builders = {
        limits.TOOLS: with_tools,
        limits.JSON_DEPTH: lambda n: with_tools(1, n),
        limits.STOP_STRINGS: lambda n: {"stop": ["x"] * n},
    }
    async with grpc.aio.insecure_channel(stack.address("parser")) as channel:
        for limit, build in builders.items():
            opened = [ParseStream(id=past, **build(limit.maximum + past)) for past in (0, 1)]
            request = ParseRequest(open=opened, texts=[ParseText(stream_id=0, text="ok")], finish=[0, 1])
            _, responses = await call(channel, "Parse", request, service="Parser")
            deltas = {it.stream_id: it for response in responses for it in ParseResponse.FromString(response).deltas}
            assert (deltas[0].content, deltas[0].finished, deltas[1].failure.code) == ("ok", True, 8)
            assert str(limit) in deltas[1].failure.message


def test_the_manual_states_every_limit():
    page = (Path(__file__).parents[3] / "docs" / "limits.md").read_text()
    for name, limit in vars(limits).items():
        if isinstance(limit, limits.Limit):
            spellings = [f"{limit.maximum:,}", f"{limit.maximum >> 20} MiB", f"{limit.maximum >> 30} GiB"]
            assert any(f"| {spelling} " in page for spelling in spellings), name
