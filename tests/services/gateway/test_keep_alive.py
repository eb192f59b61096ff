"""A stream is never silent for long, wherever its request is waiting."""

import asyncio
import json

import grpc
import pytest

from farspan.protos.v1 import inference_pb2 as pb
from farspan.protos.v1.inference_pb2_grpc import InferenceStub
from farspan.services.preprocessor.service import PreprocessorServicer
from tests.support.scripted import PAUSE, scripted_stack, until
from tests.support.wire import CHAT, TEXT

KEEP_ALIVE = b": keep-alive\n\n"
REQUEST = {"prompt": "q", "messages": [{"role": "user", "content": "q"}], "stream": True}


@pytest.fixture
async def stack(folder, monkeypatch):
    prepare, may_prepare = PreprocessorServicer.Prepare, asyncio.Event()

    async def prepare_later(self, request, context):
        await may_prepare.wait()
        return await prepare(self, request, context)

    monkeypatch.setattr(PreprocessorServicer, "Prepare", prepare_later)
    async with scripted_stack(folder, keep_alive_s=0.02) as stack:
        stack.may_prepare, stack.worker.script, stack.worker.is_paused = may_prepare, [PAUSE, 65], True
        yield stack


async def hear_keep_alives(response):
    for _ in range(3):
        await response.content.readuntil(KEEP_ALIVE)


async def last_events(response):
    return [it.removeprefix("data: ") for it in (await response.text()).split("\n\n") if it.startswith("data: ")]


@pytest.mark.parametrize("path", [CHAT, TEXT])
async def test_through_preprocessing_compiling_and_the_wait_for_a_first_token(stack, path):
    stack.worker.compiles_grammars = False
    async with stack.http.post(path, json=REQUEST | {"response_format": {"type": "json_object"}}) as response:
        assert (response.status, response.content_type) == (200, "text/event-stream")
        await hear_keep_alives(response)
        stack.may_prepare.set()
        await until(lambda: stack.worker.grammars)
        response.content.read_nowait()
        await hear_keep_alives(response)
        stack.worker.compiles_grammars = True
        await until(lambda: stack.worker.running)
        response.content.read_nowait()
        await hear_keep_alives(response)
        stack.worker.resume()
        *chunks, done = await last_events(response)
    assert done == "[DONE]" and '"A"' in "".join(chunks) and "X-Request-Id" in response.headers


async def test_a_refusal_after_a_keep_alive_is_an_event(stack):
    async with stack.http.post(TEXT, json=REQUEST | {"prompt": "q" * 5000}) as response:
        await hear_keep_alives(response)
        stack.may_prepare.set()
        error, done = await last_events(response)
    assert (json.loads(error)["error"]["code"], done) == ("context_length_exceeded", "[DONE]")


async def test_leaving_a_silent_stream_cancels_it(stack):
    stack.may_prepare.set()
    async with stack.http.post(TEXT, json=REQUEST):
        await until(lambda: stack.worker.running)
    await until(lambda: not stack.worker.running)


async def test_grpc_has_empty_replies_between_the_first_and_the_last(stack):
    async with grpc.aio.insecure_channel(stack.gateway.grpc_address) as channel:
        call = InferenceStub(channel).Generate(pb.GenerateRequest(text="q"))
        async with stack.http.post(TEXT, json=REQUEST) as beside:  # it shows that keep-alives have fallen due
            await hear_keep_alives(beside)
        stack.may_prepare.set()
        assert (await call.read()).id
        assert [await call.read() for _ in range(3)] == [pb.Reply()] * 3
        stack.worker.resume()
        while not (await call.read()).HasField("usage"):
            pass
        assert await call.read() is grpc.aio.EOF
