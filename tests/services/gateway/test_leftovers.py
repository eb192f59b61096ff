"""A request may hold a million tokens and many pixels, so however it ends, it must not wait for the cycle collector."""

import asyncio
import gc
from contextlib import suppress

import pytest

from farspan.protos.v1.inference_pb2 import GenerateRequest
from farspan.services.client import RequestError
from farspan.services.gateway.requests.generation import Generation
from farspan.services.gateway.requests.job import Job
from tests.support.scripted import FAIL, HANG, scripted_stack, until

JSON = {"response_format": {"type": "json_object"}}


@pytest.fixture
def no_collector():
    gc.collect()
    gc.freeze()  # so that listing objects is quick
    gc.disable()
    yield
    gc.enable()
    gc.unfreeze()


async def by_grpc(stack):
    with suppress(RequestError):
        await stack.client.generate("q", n=2, **JSON)


async def by_http(stack, **more):
    async with stack.http.post("/v1/completions", json={"prompt": "q", "n": 2, **JSON, **more}) as response:
        await response.read()


async def by_http_stream(stack):
    await by_http(stack, stream=True)


def num_held():
    return sum(type(it) in (Job, Generation) for it in gc.get_objects())


@pytest.mark.parametrize("ask", [by_grpc, by_http, by_http_stream])
async def test_it_is_freed_as_it_ends(folder, no_collector, ask):
    async with scripted_stack(folder, failover_timeout_s=0) as stack:
        worker = stack.worker
        for ending in ("finish", "failure", "cancel", "cancel while compiling", "lost worker"):
            worker.script = [*b"{}", *{"finish": [], "failure": [FAIL]}.get(ending, [HANG])]
            worker.compiles_grammars, worker.grammars, worker.num_steps = False, [], 0
            request = asyncio.create_task(ask(stack))
            await until(lambda: worker.grammars)
            assert num_held() == 2
            if ending != "cancel while compiling":
                worker.compiles_grammars = True
                await until(lambda: worker.num_steps)
            if ending == "lost worker":
                await stack.stop("worker")
            elif ending.startswith("cancel"):
                request.cancel()
            await asyncio.wait([request])
            await until(lambda: not num_held() and not worker.running)


async def test_a_reader_that_leaves_output_unread_frees_it(folder, no_collector):
    async with scripted_stack(folder) as stack:
        stack.worker.script = [*b"ab", HANG]
        with await stack.gateway.pipeline.start(GenerateRequest(text="q")) as generation:
            await until(lambda: generation.choices[0].unsent)  # noqa: F821
        del generation
        await until(lambda: not num_held())
