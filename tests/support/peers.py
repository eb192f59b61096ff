"""Workers that exchange blocks, on Unix sockets, and the gateway's part in a hand-off."""

import asyncio
import os
import secrets
import struct
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager

import grpc
import pytest

from farspan.model_worker.config.serving import ServingConfig
from farspan.model_worker.sampling.grammars.library import GrammarLibrary
from farspan.model_worker.server.service import serve_engine
from farspan.model_worker.transfer import nixl
from farspan.protos.v1 import worker_pb2, worker_pb2_grpc
from tests.support.tiers import count_computed

needs_nixl = pytest.mark.skipif(not (nixl.installed_package() or os.environ.get("CI")), reason="needs NIXL")


def request(prompt, number=1, max_tokens=4, sampling=(), **fields):
    """It asks for logprobs, so equal replies mean equal logits."""
    defaults = {"temperature": 1, "top_p": 1, "repetition_penalty": 1, "seed": 5, "num_logprobs": 3}
    sampling = defaults | {"max_tokens": max_tokens} | dict(sampling)
    packed = struct.pack(f"<{len(prompt)}i", *prompt)
    return worker_pb2.WorkerRequest(id=number, prompt_token_ids=packed, sampling=sampling, **fields)


class Reply:
    def __init__(self, messages):
        self.ends = [end for it in messages for end in it.ends]
        self.num_cached_tokens = [start.num_cached_tokens for it in messages for start in it.starts]
        self.answers = {}  # by id: the logprobs of the prompt's tokens and the reply's, then of the likeliest
        entries = [entry for it in messages for entry in (*it.prompt_logprobs, *it.logprobs)]
        for name in ("logprobs", "top_logprobs"):
            for entry in entries:
                self.answers.setdefault(entry.request_id, []).extend(getattr(entry, name))


class Worker:
    """A client of one worker. In this process, it also has the `engine` and the token counts of its steps."""

    def __init__(self, address, stub, info):
        self.address, self.stub, self.info = address, stub, info

    def source(self, lease_id=""):
        return worker_pb2.KvSource(address=self.address, incarnation=self.info.incarnation, lease_id=lease_id)

    def call(self, *requests):
        return self.stub.Run(iter([worker_pb2.WorkerInput(add=requests)]))

    async def run(self, *requests):
        return Reply([message async for message in self.call(*requests)])

    async def stats(self):
        return await self.stub.GetStats(worker_pb2.GetWorkerStatsRequest())

    async def until(self, condition):
        async with asyncio.timeout(30):
            while not condition(stats := await self.stats()):
                await asyncio.sleep(0.01)
        return stats

    async def at_rest(self):
        """Its transfers' statistics, once it holds no page."""
        stats = await self.until(lambda it: it.num_free_blocks == it.num_blocks and not it.num_running + it.num_waiting)
        return stats.transfers

    async def stop(self):
        self.stopping.set()
        await self.serving


class Fleet:
    def __init__(self, exits):
        self._exits = exits
        self._sockets = exits.enter_context(tempfile.TemporaryDirectory())

    def new_address(self):
        return f"unix:{self._sockets}/{secrets.token_hex(4)}"

    async def connect(self, address):
        options = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 100)]
        stub = worker_pb2_grpc.WorkerStub(
            await self._exits.enter_async_context(grpc.aio.insecure_channel(address, options))
        )
        return Worker(address, stub, await stub.GetInfo(worker_pb2.GetWorkerInfoRequest(), wait_for_ready=True))

    async def serve(self, engine, folder, **settings):
        address, stop, computed = self.new_address(), asyncio.Event(), count_computed(engine)
        settings = ServingConfig(**{"shutdown_timeout_s": 0} | settings)
        serving = asyncio.create_task(serve_engine(engine, GrammarLibrary(str(folder), 512), address, stop, settings))
        await asyncio.sleep(0.01)
        worker = await self.connect(address)
        worker.engine, worker.computed, worker.stopping, worker.serving = engine, computed, stop, serving
        self._exits.push_async_callback(worker.stop)
        return worker


@asynccontextmanager
async def start_fleet():
    async with AsyncExitStack() as exits:
        yield Fleet(exits)


def split(prefill, whole):
    """The prefill worker's request and the decode worker's."""
    lease_id, first, second = secrets.token_hex(8), worker_pb2.WorkerRequest(), worker_pb2.WorkerRequest()
    first.CopyFrom(whole)
    second.CopyFrom(whole)
    first.prefill_lease_id = lease_id
    second.kv_source.CopyFrom(prefill.source(lease_id))
    return first, second


async def hand_off(prefill, decode, whole):
    first, second = split(prefill, whole)
    prefilled, reply = await asyncio.gather(prefill.run(first), decode.run(second))
    assert [end.HasField("failure") for end in prefilled.ends] == [False]
    assert not prefilled.answers and not prefilled.num_cached_tokens
    return reply
