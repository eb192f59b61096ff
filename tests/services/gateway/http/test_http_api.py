import asyncio
import json

import openai
import pytest

from farspan import tracing
from farspan.services.bench import BenchConfig, run_benchmark
from farspan.services.gateway.http.openai.replies import TextFormat
from farspan.services.gateway.requests.generation import Generation
from tests.support.byte_tokenizer import END
from tests.support.scripted import FAIL, HANG, until

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
async def sdk(stack):
    async with openai.AsyncOpenAI(base_url=f"{stack.gateway.http_url}/v1", api_key="none", max_retries=0) as sdk:
        yield sdk


async def post(stack, path, body):
    async with stack.http.post(path, data=body if isinstance(body, bytes) else json.dumps(body)) as response:
        return response.status, await response.text()


async def test_streamed_and_whole_chats_agree(stack, sdk):
    stack.worker.script, stack.worker.num_cached_tokens = [*"é!".encode(), END], 2
    options = {"model": "tiny", "messages": HELLO, "n": 2, "logprobs": True, "top_logprobs": 2, "seed": 9}
    options["extra_body"] = {"return_token_ids": True}
    whole = await sdk.chat.completions.create(**options)
    stream = await sdk.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    *chunks, last = [chunk async for chunk in stream]

    assert last.choices == [] and last.usage == whole.usage and whole.usage.prompt_tokens_details.cached_tokens == 2
    assert {(chunk.id, chunk.seed) for chunk in chunks} == {(last.id, whole.seed)} and whole.seed == 9
    assert chunks[0].prompt_token_ids == whole.prompt_token_ids and whole.usage.completion_tokens == 8
    assert [choice.index for choice in whole.choices] == [0, 1]
    for choice in whole.choices:
        opening, *deltas = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert opening.delta.role == choice.message.role == "assistant"
        assert "".join(delta.delta.content for delta in deltas) == choice.message.content == "é!"
        assert [token for delta in deltas for token in delta.token_ids] == choice.token_ids == stack.worker.script
        assert [entry for delta in deltas for entry in delta.logprobs.content] == choice.logprobs.content
        assert deltas[-1].finish_reason == choice.finish_reason == "stop"
    entry = whole.choices[0].logprobs.content[0]
    assert (entry.token, entry.bytes, entry.logprob) == ("bytes:\\xc3", [0xC3], -0xC3)
    assert [rival.logprob for rival in entry.top_logprobs] == [-9999, -9999]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client calls this route legacy
async def test_text_completions(stack, sdk):
    stack.worker.script = [*"aé".encode() * 10]
    reply = await sdk.completions.create(
        model="tiny", prompt=[[1, 2]], logprobs=1, extra_body={"return_token_ids": True}
    )
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason, choice.prompt_token_ids) == ("aé" * 5 + "a", "length", [1, 2])
    assert choice.logprobs.text_offset[:5] == [0, 1, 2, 2, 3]
    assert choice.logprobs.top_logprobs[0] == {"\0": -9999, "a": -97}
    stream = await sdk.completions.create(model="tiny", prompt="q", stream=True, max_tokens=3)
    assert "".join([chunk.choices[0].text async for chunk in stream]) == "aé"


async def test_models(sdk):
    assert [model.id async for model in sdk.models.list()] == [(await sdk.models.retrieve("tiny")).id] == ["tiny"]
    with pytest.raises(openai.NotFoundError) as caught:
        await sdk.chat.completions.create(model="other", messages=HELLO)
    assert caught.value.code == "model_not_found"


async def test_an_overlong_prompt_has_the_wording_that_agents_look_for(sdk):
    with pytest.raises(openai.BadRequestError) as caught:
        await sdk.chat.completions.create(model="tiny", messages=[{"role": "user", "content": "a" * 5000}], stream=True)
    assert caught.value.body["message"].startswith("This model's maximum context length is 4096 tokens.")
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")


async def test_bad_bodies_get_400_naming_the_field_before_any_stream(stack):
    stack.worker.script = [END]
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    cases = [
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": ["hi"]}, "messages[0]"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (CHAT, {"messages": image}, "messages[0].content[0]"),
        (CHAT, {"temperature": float("nan")}, "temperature"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"n": True}, "n"),
        (CHAT, {"seed": 2**63}, "seed"),
        (CHAT, {"max_completion_tokens": -1}, "max_completion_tokens"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logit_bias": {"x": 1}}, "logit_bias"),
        (CHAT, {"stop": [1]}, "stop"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function.name"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type"),
        (CHAT, {"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        (TEXT, {"prompt": [1, -1]}, "prompt"),
        (TEXT, {"prompt": [1, 1.5]}, "prompt"),
        (TEXT, {"prompt": ["a", 1]}, "prompt[1]"),
        (CHAT, {"echo": True}, "echo"),
    ]
    for path, change, param in cases:
        status, text = await post(stack, path, {"messages": HELLO, "prompt": "q", "stream": True} | change)
        error = json.loads(text)["error"]
        assert (status, error["param"], error["type"]) == (400, param, "invalid_request_error")
        assert error["message"].startswith(param)
    for body in (b"", b"[]", b"{", b"\xff\xff\xff"):
        status, text = await post(stack, CHAT, body)
        assert (status, json.loads(text)["error"]["param"]) == (400, "body")
    for path, body, expected in (("/v1/nothing", b"", 404), ("/health", b"", 405)):
        status, text = await post(stack, path, body)
        assert status == expected and json.loads(text)["error"]["message"]
    assert not stack.worker.requests


async def test_a_late_failure_is_an_error_event_or_a_500(stack):
    stack.worker.script = [65, FAIL]
    status, text = await post(stack, TEXT, {"prompt": "q", "stream": True})
    *_, error, done = (line.removeprefix("data: ") for line in text.split("\n\n") if line)
    assert (status, done) == (200, "[DONE]") and "NaN" in json.loads(error)["error"]["message"]
    assert (await post(stack, TEXT, {"prompt": "q"}))[0] == 500


def raising(kind):
    def fail(*args, **kwargs):
        raise kind("a secret of the server's")

    return fail


async def raw_stream(stack):
    """Every byte that the server sends in answer to a streamed request."""
    body = json.dumps({"prompt": "q", "stream": True, "stream_options": {"include_usage": True}})
    reader, writer = await asyncio.open_connection(*stack.gateway.http_url.removeprefix("http://").split(":"))
    head = f"POST {TEXT} HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    writer.write((head + body).encode())
    answer = await reader.read()
    writer.close()
    return answer.decode()


@pytest.mark.parametrize("kind", [KeyError, ConnectionResetError])
@pytest.mark.parametrize(
    ("owner", "method", "script"),
    [
        (Generation, "read", [65, HANG]),
        (TextFormat, "add", [65, HANG]),
        (TextFormat, "usage_chunk", [65]),
        (Generation, "usage", [65]),
    ],
)
async def test_a_bug_in_mid_stream_ends_it_with_an_error_event(stack, monkeypatch, caplog, owner, method, script, kind):
    monkeypatch.setattr(owner, method, raising(kind))
    stack.worker.script = script
    answer = await raw_stream(stack)
    assert answer.startswith("HTTP/1.1 200") and answer.count("HTTP/1.1") == 1 and answer.endswith("\r\n0\r\n\r\n")
    *_, error, done = (line.removeprefix("data: ") for line in answer.splitlines() if line.startswith("data: "))
    assert (json.loads(error)["error"]["type"], done) == ("server_error", "[DONE]")
    assert "secret" not in answer and "secret" in caplog.text
    await until(lambda: not stack.worker.running)


async def test_a_bug_before_a_stream_is_a_500(stack, monkeypatch):
    monkeypatch.setattr(TextFormat, "opening_chunks", raising(ConnectionResetError))
    answer = await raw_stream(stack)
    assert answer.startswith("HTTP/1.1 500") and "server_error" in answer and "secret" not in answer


async def test_a_bug_after_a_stream_sends_no_second_response(stack, monkeypatch, caplog):
    span = type("BrokenSpan", (tracing.Span,), {"end": raising(KeyError)})("")
    monkeypatch.setattr(tracing, "start_root", lambda *args: span)
    stack.worker.script = [65]
    answer = await raw_stream(stack)
    assert answer.count("HTTP/1.1") == 1 and "[DONE]" in answer and "secret" in caplog.text


async def test_leaving_a_whole_reply_cancels_it(stack):
    waiting = asyncio.create_task(post(stack, CHAT, {"messages": HELLO}))
    await until(lambda: stack.worker.running)
    waiting.cancel()
    await until(lambda: not stack.worker.running)


@pytest.mark.parametrize("scheme", ["grpc", "http"])
async def test_bench_counts_what_was_served(stack, scheme):
    stack.worker.script = [65, END, *b"abcdef"]
    url = stack.gateway.http_url if scheme == "http" else f"grpc://{stack.gateway.grpc_address}"
    config = BenchConfig(url, num_prompts=40, max_concurrency=8, random_input_len=30, random_output_len=5)
    result = await asyncio.to_thread(run_benchmark, config)
    assert (result.completed, result.errors, result.input_tokens, result.output_tokens) == (40, [], 1200, 200)
    assert result.ttft_ms.p50 <= result.ttft_ms.p99 <= result.latency_ms.p99 <= 1000 * result.duration_s
    assert len({request.prompt_token_ids[:4] for request in stack.worker.requests}) == 41

    stack.worker.script = [65, FAIL]
    failed = await asyncio.to_thread(run_benchmark, BenchConfig(url, num_prompts=2, num_warmups=0))
    assert (failed.completed, len(failed.errors), failed.ttft_ms) == (0, 2, None) and "NaN" in failed.errors[0]
