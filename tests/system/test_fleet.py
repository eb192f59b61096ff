"""A gateway in front of real engines: routing through both indexes, a worker's states, and the spans."""

import asyncio
import threading
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from farspan import tracing
from farspan.kv_store.block_hash import hash_blocks, root_hash
from farspan.kv_store.index import redis as redis_index
from farspan.model_worker.config.serving import ServingConfig
from farspan.model_worker.sampling.grammars.library import GrammarLibrary
from farspan.model_worker.server.service import serve_engine
from farspan.protos.v1.worker_pb2 import WorkerInput
from farspan.protos.v1.worker_pb2_grpc import WorkerStub
from farspan.rpc.channels import open_channel
from farspan.services.api.deltas import ReplyJoiner
from farspan.services.client import AsyncClient
from farspan.services.gateway.service import Gateway
from tests.support.byte_tokenizer import write_byte_tokenizer
from tests.support.checkpoints import CONFIGS, write_config
from tests.support.collector import collecting
from tests.support.engines import random_tokens, small_engine
from tests.support.scripted import scripted_stack, until

SHORT = {"max_tokens": 2, "ignore_eos": True}
SEEDED = {"max_tokens": 12, "ignore_eos": True, "seed": 1, "logprobs": 2, "return_token_ids": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_byte_tokenizer(write_config(tmp_path_factory.mktemp("m3"), CONFIGS["m3_short"]))


@pytest.fixture(autouse=True)
def quick_redis(monkeypatch):
    monkeypatch.setattr(redis_index, "RENEWAL_S", 0.05)
    monkeypatch.setattr("farspan.services.gateway.routing.workers.DISCOVERY_S", 0.05)


class Worker:
    """Its engine stops in a step once `num_steps_left` runs out, until `release` is set."""

    def __init__(self, folder, address, num_pages, settings):
        self.address, self.engine = address, small_engine(folder, num_pages=num_pages)
        self.num_steps_left, self.release, self.stop = float("inf"), threading.Event(), asyncio.Event()
        step = self.engine.step

        def gated_step():
            self.num_steps_left -= 1
            if self.num_steps_left < 0:
                self.release.wait()
            return step()

        self.engine.step = gated_step
        grammars = GrammarLibrary(str(folder), 512)
        self.task = asyncio.create_task(serve_engine(self.engine, grammars, address, self.stop, settings))

    async def close(self):
        self.release.set()
        if not self.stop.is_set():
            await self.until_healthy()
        self.stop.set()
        await self.task

    async def is_healthy(self):
        async with open_channel(self.address) as channel:
            check = health_pb2_grpc.HealthStub(channel).Check
            answer = await check(health_pb2.HealthCheckRequest(), wait_for_ready=True, timeout=60)
        return answer.status == health_pb2.HealthCheckResponse.SERVING

    async def until_healthy(self, expected=True):
        async with asyncio.timeout(60):
            while await self.is_healthy() != expected:
                await asyncio.sleep(0.02)


class Fleet:
    def __init__(self, folder, stack, exits, redis_url):
        self._folder, self._stack, self._exits, self._redis_url = folder, stack, exits, redis_url
        self.workers = {}

    def add_worker(self, name, num_pages=32, **settings):
        config = ServingConfig(self._redis_url, **settings)
        worker = self.workers[name] = Worker(self._folder, self._stack.address(name), num_pages, config)
        self._exits.push_async_callback(worker.close)
        return worker

    async def add_gateway(self, **settings):
        static = () if self._redis_url else tuple(worker.address for worker in self.workers.values())
        config = self._stack.config(worker_addresses=static, redis_url=self._redis_url, **settings)
        gateway = await self._exits.enter_async_context(Gateway(config))
        gateway.client = await self._exits.enter_async_context(AsyncClient(gateway.grpc_address, timeout_s=60))
        await until(lambda: gateway.pipeline.is_ready and len(gateway.pipeline.workers) == len(self.workers))
        return gateway


@asynccontextmanager
async def real_fleet(folder, names, redis_url=None, **settings):
    async with scripted_stack(folder) as stack, AsyncExitStack() as exits:  # for its preprocessor and parser
        fleet = Fleet(folder, stack, exits, redis_url)
        for name in names:
            fleet.add_worker(name, **settings)
        yield fleet


async def indexed(gateway, prompt, salt="", where=lambda match, count: match.num_held == count):
    """Wait until the gateway's index has some worker with the prompt."""
    infos = [link.info for link in gateway.pipeline.workers]
    hashes = hash_blocks(root_hash(infos[0].model_identity, salt), prompt)
    lookup, names = gateway.pipeline._relay.fleet.index.lookup, [info.incarnation for info in infos]
    async with asyncio.timeout(60):
        while not any(where(match, len(hashes)) for match in await lookup(b"".join(hashes), names)):
            await asyncio.sleep(0.005)


async def cached_tokens(gateway, prompt, **options):
    return (await gateway.client.generate(prompt, **SHORT, **options)).usage.cached_tokens


async def joined(stream):
    joiner = ReplyJoiner()
    async for message in stream:
        joiner.add(message)
    return joiner.whole()


@pytest.mark.parametrize("index", ["memory", "redis"])
async def test_each_turn_finds_its_history_through_any_gateway(folder, index, request):
    redis_url = request.getfixturevalue("redis_server").url if index == "redis" else None
    async with real_fleet(folder, "ab", redis_url) as fleet:
        first, histories = await fleet.add_gateway(), [random_tokens(700, seed) for seed in range(4)]
        assert [await cached_tokens(first, history) for history in histories] == [0] * 4
        assert all(worker.engine.scheduler.cache.pool._page_of for worker in fleet.workers.values())
        second = await fleet.add_gateway()
        for history, gateway in zip(histories[::-1], (first, second, second, first), strict=True):
            await indexed(gateway, history)
            assert await cached_tokens(gateway, history + random_tokens(100)) == 640
        assert await cached_tokens(first, histories[0], cache_salt="tenant") == 0
        await indexed(second, histories[0], "tenant")
        assert await cached_tokens(second, histories[0], cache_salt="tenant") == 640


async def test_workers_join_and_leave_and_outlast_redis(folder, redis_server):
    async with real_fleet(folder, "a", redis_server.url) as fleet:
        gateway, prompt = await fleet.add_gateway(), random_tokens(300)
        await cached_tokens(gateway, prompt)
        fleet.add_worker("b")
        await until(lambda: len(gateway.pipeline.workers) == 2)
        for mishap in (redis_server.client.flushall, redis_server.kill):
            mishap()
            await asyncio.gather(*(cached_tokens(gateway, random_tokens(200, seed)) for seed in range(1, 5)))
            assert len(gateway.pipeline.workers) == 2
        redis_server.start()
        await indexed(gateway, prompt)
        assert await cached_tokens(gateway, prompt) == 256

        old = {link.info.incarnation for link in gateway.pipeline.workers}
        await fleet.workers["a"].close()
        await until(lambda: len(gateway.pipeline._relay.fleet._links) == 1)
        fleet.add_worker("a")
        await until(lambda: len({link.info.incarnation for link in gateway.pipeline.workers} - old) == 1)
        assert await cached_tokens(gateway, prompt) == 0


async def test_an_engine_that_stops_stepping_turns_unhealthy_and_loses_its_streams(folder):
    async with real_fleet(folder, "ab", step_timeout_s=3) as fleet:
        gateway, (stuck, _) = await fleet.add_gateway(routing_policy="round-robin"), fleet.workers.values()
        for _ in "ab":
            expected = await gateway.client.generate("q", **SEEDED)
        stuck.num_steps_left = 5
        assert (await gateway.client.generate("q", **SEEDED)).choices == expected.choices
        assert stuck.num_steps_left == -1 and not await stuck.is_healthy()
        stuck.release.set()
        await stuck.until_healthy()
        await until(lambda: len(gateway.pipeline.workers) == 2)


async def test_an_engine_that_is_busy_or_idle_stays_healthy(folder):
    async with real_fleet(folder, "a") as warm:  # so that no step has kernels to compile
        await (await warm.add_gateway()).client.generate("q", **SEEDED)
    async with real_fleet(folder, "a", step_timeout_s=1) as fleet:
        gateway, worker = await fleet.add_gateway(failover_timeout_s=0), fleet.workers["a"]
        await gateway.client.generate("q", **SEEDED)
        frozen = fleet.add_worker("b", step_timeout_s=1)  # the clock: once it is unhealthy, the timeout has passed
        frozen.num_steps_left = 0
        await frozen.until_healthy()
        async with open_channel(frozen.address) as channel:
            call = WorkerStub(channel).Run()
            await call.write(WorkerInput())  # any message starts a step
            await frozen.until_healthy(False)
        assert await worker.is_healthy()
        step, worker.engine.step = worker.engine.step, lambda: worker.release.wait(0.15) or step()
        assert (await gateway.client.generate("q", **SEEDED)).usage.completion_tokens == 12


@pytest.mark.parametrize("shutdown_timeout_s", [3600, 0])
async def test_a_draining_worker_finishes_its_streams_or_hands_them_on(folder, shutdown_timeout_s):
    async with real_fleet(folder, "ab", shutdown_timeout_s=shutdown_timeout_s) as fleet:
        gateway, (leaving, staying) = await fleet.add_gateway(routing_policy="round-robin"), fleet.workers.values()
        leaving.num_steps_left = 5
        reply = asyncio.create_task(joined(gateway.client.generate_stream("q", **SEEDED)))
        await until(lambda: leaving.num_steps_left < 0)
        leaving.stop.set()
        await until(lambda: sum(not link.is_draining for link in gateway.pipeline.workers) == 1)
        expected = [await gateway.client.generate("q", **SEEDED) for _ in "ab"]
        if shutdown_timeout_s:
            assert not await leaving.is_healthy() and not reply.done()
            staying.num_steps_left = 0
        else:
            await reply
        leaving.release.set()
        assert (await reply).choices == expected[0].choices == expected[1].choices
        await leaving.task


async def test_a_trace_has_each_stage_and_tells_why_the_cache_missed(folder):
    with collecting() as collector:
        with tracing.exporting("test", collector.endpoint):
            async with real_fleet(folder, "ab", num_pages=4) as fleet:
                gateway, prompt = await fleet.add_gateway(routing_policy="round-robin"), random_tokens(400)
                await cached_tokens(gateway, prompt[:300])  # to a
                await indexed(gateway, prompt[:300])
                await cached_tokens(gateway, prompt)  # to b
                for seed in (1, 2):  # each evicts all but the first block
                    await cached_tokens(gateway, random_tokens(300, seed))
                await indexed(gateway, prompt, where=lambda match, _: (match.num_held, match.num_known) == (1, 3))
                await indexed(gateway, prompt, where=lambda match, _: (match.num_held, match.num_known) == (1, 2))
                await gateway.client.generate(prompt, max_tokens=30, ignore_eos=True)
        routes = sorted((span for span in collector.spans if span.name == "route"), key=lambda span: span.start_ns)
    causes = ["hit_tokens", "miss.held_elsewhere_tokens", "miss.evicted_tokens", "miss.new_tokens"]
    found = [[route.attributes[f"farspan.cache.{cause}"] for cause in causes] for route in routes]
    assert found == [[0, 0, 0, 300], [0, 256, 0, 144], [0, 0, 0, 300], [0, 0, 0, 300], [128, 0, 256, 16]]

    stages = [span for span in collector.trace(routes[-1].trace_id) if span.parent_id == routes[-1].parent_id]
    assert sorted(span.name for span in stages if span.name != "tokenize") == [
        "decode",
        "parse",
        "prefill",
        "queue",
        "route",
    ]
    route, queue, prefill, decode, parse = (
        next(span for span in stages if span.name == name) for name in ("route", "queue", "prefill", "decode", "parse")
    )
    assert route.end_ns <= queue.start_ns <= queue.end_ns == prefill.start_ns < prefill.end_ns == decode.start_ns
    assert prefill.attributes["farspan.cached_tokens"] == 128
    assert decode.attributes["farspan.output_tokens"] == parse.attributes["farspan.parsed_tokens"] == 30
