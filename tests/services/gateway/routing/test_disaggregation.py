"""What the gateway asks of prefill and decode workers. They follow scripts, and the tests fill the prefix index."""

import asyncio
from contextlib import asynccontextmanager

import grpc
import pytest

from farspan import tracing
from farspan.kv_store.block_hash import MediaSpan, foreign_hashes, hash_blocks, root_hash
from farspan.kv_store.block_pool import DEVICE_TIER
from farspan.protos.v1 import worker_pb2 as pb
from farspan.services.client import RequestError
from tests.support.collector import collecting
from tests.support.media_files import saved, texture, url_part, user, write_m3_folder
from tests.support.metrics import Samples
from tests.support.scripted import FAIL, HANG, PAUSE, scripted_stack, until

BOTH = {"role": pb.WORKER_ROLE_BOTH, "weights_identity": "weights", "kv_transport": "nixl"}
DECODE, PREFILL = BOTH | {"role": pb.WORKER_ROLE_DECODE}, BOTH | {"role": pb.WORKER_ROLE_PREFILL}
WIDE_PREFILL = PREFILL | {"model_identity": "on two ranks"}
LONG = [index % 251 for index in range(3000)]


@asynccontextmanager
async def pools(folder, *infos, **settings):
    """Prefill workers hang, so that their requests can be looked at. The others pause before their first token."""
    settings = {"disaggregation_min_tokens": 1500, "failover_timeout_s": 60} | settings
    async with scripted_stack(folder, num_workers=len(infos), infos=infos, **settings) as stack:
        for worker in stack.workers.values():
            worker.script = lambda request: [HANG] if request.prefill_lease_id else [PAUSE, *b"ok"]
        yield stack, *stack.workers.values()


def name_of(stack, worker):
    return next(name for name, it in stack.workers.items() if it is worker)


def link_of(stack, worker):
    address = stack.address(name_of(stack, worker))
    return next((link for link in stack.gateway.pipeline.workers if link.address == address), None)


async def lose(stack, worker):
    await stack.stop(name_of(stack, worker))
    await until(lambda: not link_of(stack, worker))


async def hold(stack, worker, prompt, tier=DEVICE_TIER, pulled_from=None):
    hashes = hash_blocks(root_hash((pulled_from or worker).info.model_identity), prompt)
    if pulled_from:
        hashes = foreign_hashes(worker.info.model_identity, pulled_from.info.arithmetic, hashes)
    worker.ledger.record(dict.fromkeys(hashes, tier))
    lookup, names = stack.gateway.pipeline._relay.fleet.index.lookup, [link_of(stack, worker).info.incarnation]
    async with asyncio.timeout(60):
        while (await lookup(b"".join(hashes), names))[0].num_held < len(hashes):
            await asyncio.sleep(0.005)


async def source_of(stack, prompt, **options):
    """The peer that the stream's worker was given, and whether that was asked for a prefill."""
    before = {worker: len(worker.requests) for worker in stack.workers.values()}
    assert (await stack.client.generate(prompt, **options)).choices[0].content == "ok"
    (stream,) = [it for worker, count in before.items() for it in worker.requests[count:] if not it.prefill_lease_id]
    peers = {stack.address(name): worker for name, worker in stack.workers.items()}
    return peers.get(stream.kv_source.address), bool(stream.kv_source.lease_id)


async def until_idle(stack):
    await until(lambda: not any(worker.running for worker in stack.workers.values()))
    dispatcher = stack.gateway.pipeline._relay._dispatcher
    await until(lambda: not dispatcher._backlog._prompts and not dispatcher.disaggregation._by_id)
    assert not any(link.choice_ids for link in stack.gateway.pipeline.workers)


async def test_both_workers_get_the_prompt_and_the_decode_worker_owns_the_stream(folder):
    with collecting() as collector:
        with tracing.exporting("test", collector.endpoint):
            async with pools(folder, DECODE, WIDE_PREFILL) as (stack, decode, prefill):
                decode.is_paused = prefill.is_paused = True
                prefill.script = [PAUSE, 0]
                reply = asyncio.create_task(stack.client.generate(LONG, n=2, priority=-2, cache_salt="tenant"))
                await until(lambda: decode.running and prefill.running)
                (asked,), stream, link = prefill.requests, decode.requests[0], link_of(stack, prefill)
                assert asked.prefill_lease_id and not asked.forks and len(stream.forks) == 1
                assert stream.kv_source == pb.KvSource(
                    address=link.address, incarnation=link.info.incarnation, lease_id=asked.prefill_lease_id
                )
                for request, identity in ((asked, "on two ranks"), (stream, "script")):
                    assert request.block_hashes == b"".join(hash_blocks(root_hash(identity, "tenant"), LONG))
                    assert (request.priority, request.cache_salt) == (-2, "tenant")
                prefill.resume()
                await until(lambda: not link.choice_ids)
                decode.resume()
                assert [choice.content for choice in (await reply).choices] == ["ok", "ok"]
                await until_idle(stack)
                async with stack.http.get("/metrics") as response:
                    assert Samples(await response.text()).by("role", "worker_info") == {"decode": 1, "prefill": 1}
        spans = {span.name: span for span in collector.spans}
    assert spans["route"].attributes["farspan.kv_source.kind"] == "prefill"
    assert spans["remote_prefill"].attributes["farspan.ending"] == "computed"
    assert spans["remote_prefill"].parent_id == spans["route"].parent_id
    assert spans["remote_prefill"].span_id in asked.traceparent


async def test_only_the_uncached_part_counts_and_a_cached_prefix_is_pulled(folder):
    async with pools(folder, DECODE, PREFILL) as (stack, decode, prefill):
        assert await source_of(stack, LONG[:1499]) == (None, False)
        assert await source_of(stack, LONG[:1500]) == (prefill, True)
        assert await source_of(stack, LONG, prompt_logprobs=0) == (None, False)
        await hold(stack, decode, LONG[:1280])
        assert await source_of(stack, LONG[:2779]) == (None, False)
        assert await source_of(stack, LONG[:2780]) == (prefill, True)
        await until(lambda: len(prefill.requests) == 2)
        assert prefill.requests[-1].kv_source.address == stack.address("worker")  # it need not compute those 1,280

        await hold(stack, prefill, LONG[:2176])
        assert await source_of(stack, LONG) == (prefill, True)  # 896 tokens more are not worth a pull alone
        await hold(stack, prefill, LONG[:2304], tier=4)
        assert await source_of(stack, LONG) == (prefill, True)
        await hold(stack, prefill, LONG[:2304])
        assert await source_of(stack, LONG) == (prefill, False)
        assert await source_of(stack, LONG, cache_salt="another tenant") == (prefill, True)
        await until_idle(stack)


async def test_a_conversation_that_leaves_a_draining_worker_pulls_its_history(folder):
    async with pools(folder, BOTH, BOTH, BOTH | {"arithmetic": "other"}) as (stack, leaving, staying, unlike):
        await hold(stack, leaving, LONG[:2000])
        await hold(stack, unlike, LONG)
        leaving.state = unlike.state = pb.WORKER_STATE_DRAINING
        await until(lambda: link_of(stack, leaving).is_draining and link_of(stack, unlike).is_draining)
        assert await source_of(stack, LONG) == (leaving, False) and staying.requests


@pytest.mark.parametrize("role", [PREFILL, WIDE_PREFILL])
async def test_the_prefill_worker_is_chosen_by_prefix_and_load(folder, role):
    async with pools(folder, DECODE, role, role) as (stack, decode, *prefills):
        for number, prefill in enumerate(prefills):
            await hold(stack, prefill, [number] * 900)
        assert [await source_of(stack, [number] * 3000) for number in (0, 1)] == [(it, True) for it in prefills]
        await until_idle(stack)
        decode.is_paused = True
        streams = [stack.client.generate_stream([first] * 3000 + [last]) for first in (7, 8) for last in (1, 2)]
        await asyncio.gather(*map(anext, streams))
        await until(lambda: sum(len(it.running) for it in prefills) == 4)
        firsts = [[running.request.prompt_ids[0] for running in it.running.values()] for it in prefills]
        assert sorted(firsts) == [[7, 7], [8, 8]]
        for stream in streams:
            await stream.aclose()
        await until_idle(stack)


@pytest.mark.parametrize("role", [WIDE_PREFILL, PREFILL | {"arithmetic": "another chip"}])
async def test_a_conversation_keeps_the_decode_worker_that_has_its_blocks_from_an_unlike_pool(folder, role):
    async with pools(folder, DECODE, DECODE, role) as (stack, *decodes, prefill):
        for number, decode in enumerate(decodes):
            await hold(stack, decode, [number] * 2900, pulled_from=prefill)
        for number in (1, 0):
            assert await source_of(stack, [number] * 3000) == (prefill, True)  # only that finds those blocks
        assert [[request.prompt_token_ids[0] for request in it.requests] for it in decodes] == [[0], [1]]


@pytest.mark.parametrize(
    ("decoder", "peers", "expected"),
    [
        (BOTH, [PREFILL], 0),
        (BOTH, [BOTH], None),
        (DECODE, [WIDE_PREFILL, WIDE_PREFILL, PREFILL], 2),
        (DECODE, [PREFILL | {"weights_identity": "next"}, PREFILL | {"kv_transport": "disk"}], None),
        (DECODE, [PREFILL | {"max_model_len": 3000}, DECODE | {"model_identity": "minority"}, DECODE], None),
        (DECODE | {"kv_transport": "disk"}, [WIDE_PREFILL | {"kv_transport": "disk"}], None),
        (DECODE | {"kv_transport": "disk"}, [PREFILL | {"kv_transport": "disk"}], 0),
        ({}, [PREFILL, PREFILL], None),  # of a release without roles
    ],
)
async def test_which_workers_prefill_for_which(folder, decoder, peers, expected):
    async with pools(folder, decoder, *peers) as (stack, _, *workers):
        assert await source_of(stack, LONG) == ((None, False) if expected is None else (workers[expected], True))


async def test_a_worker_of_both_roles_prefills_for_a_decode_worker_if_no_prefill_worker_does(folder):
    async with pools(folder, DECODE, BOTH, PREFILL) as (stack, decode, both, prefill):
        for prompt in (LONG, LONG[1:]):
            await hold(stack, decode, prompt[:900])
        assert await source_of(stack, LONG[1:]) == (prefill, True)
        prefill.state = pb.WORKER_STATE_DRAINING
        await until(lambda: link_of(stack, prefill).is_draining)
        assert await source_of(stack, LONG) == (both, True)


async def test_a_rolling_update_follows_the_decode_workers(folder, caplog):
    new = {"model_identity": "next", "weights_identity": "next"}
    async with pools(folder, DECODE, DECODE | new, DECODE, PREFILL, *[PREFILL | new] * 3) as (stack, old, *others):
        await lose(stack, others[1])
        await lose(stack, others[0])
        await stack.start("worker1")
        await stack.ready(6)
        assert await source_of(stack, LONG) == (others[2], True) and "prefill workers get no prompts" in caplog.text
        await lose(stack, old)
        assert (await source_of(stack, LONG))[0] in others[3:]


async def test_a_deadline_ends_the_prefill_and_a_failed_prefill_ends_nothing(folder, caplog):
    async with pools(folder, DECODE, PREFILL) as (stack, decode, prefill):
        decode.is_paused = True
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as deadline:
                expire = asyncio.create_task(until(lambda: prefill.running))
                expire.add_done_callback(lambda _: deadline.reschedule(0))
                await stack.client.generate(LONG)
        await until_idle(stack)
        prefill.script = [FAIL]
        reply = asyncio.create_task(stack.client.generate(LONG))
        await until(lambda: "failed a prompt" in caplog.text)
        decode.resume()
        assert (await reply).choices[0].content == "ok"


async def test_a_request_that_a_prefill_worker_dies_under_is_served_and_reaches_no_other(folder):
    async with pools(folder, DECODE, PREFILL, PREFILL) as (stack, decode, *prefills):
        decode.is_paused = True
        reply = asyncio.create_task(stack.client.generate(LONG))
        await until(lambda: any(it.running for it in prefills))
        spare, dying = sorted(prefills, key=lambda it: len(it.running))
        await lose(stack, dying)
        (assignment,) = stack.gateway.pipeline._relay._dispatcher._assignments.values()
        assert assignment.crashes.num_crashes == assignment.job.generation.num_failovers == 0
        await lose(stack, decode)
        decode.resume()
        await stack.start("worker")
        assert (await reply).choices[0].content == "ok"
        await stack.ready(2)
        assert await source_of(stack, LONG) == (None, False)  # a client's retry
        assert not any(request.prefill_lease_id for request in spare.requests)
        assert await source_of(stack, LONG[1:]) == (spare, True)
        await lose(stack, spare)
        assert await source_of(stack, LONG[2:]) == (None, False)


async def test_a_stream_that_loses_its_worker_gets_a_new_lease_and_at_last_a_prefill_worker(folder):
    async with pools(folder, DECODE, DECODE, PREFILL) as (stack, *decodes, prefill):
        for worker in stack.workers.values():
            worker.is_paused = True
        reply = asyncio.create_task(stack.client.generate(LONG))
        await until(lambda: prefill.running and any(it.running for it in decodes))
        second, first = sorted(decodes, key=lambda it: len(it.running))
        await lose(stack, first)
        await until(lambda: second.running and len(prefill.requests) == 2 and len(prefill.running) == 1)
        leases = [it.requests[0].kv_source.lease_id for it in (first, second)]
        assert leases == [request.prefill_lease_id for request in prefill.requests] and len(set(leases)) == 2
        await lose(stack, second)
        prefill.resume()
        assert (await reply).choices[0].content == "ok" and not prefill.requests[-1].HasField("kv_source")
        await until_idle(stack)


async def test_a_stream_does_not_move_to_a_prefill_worker_of_another_layout(folder):
    async with pools(folder, DECODE, WIDE_PREFILL, failover_timeout_s=0.1) as (stack, decode, _):
        decode.is_paused = True
        reply = asyncio.create_task(stack.client.generate("q"))
        await until(lambda: decode.running)
        await lose(stack, decode)
        with pytest.raises(RequestError) as caught:
            await reply
        assert caught.value.status == grpc.StatusCode.UNAVAILABLE
        assert (await stack.client.generate("q")).choices[0].content == "ok"


async def test_the_prefill_worker_gets_the_pixels_that_it_asks_for_and_hashes_that_cover_them(tmp_path):
    picture, settings = texture(448, 448, 0), {"has_tower": True, "disaggregation_min_tokens": 200}
    async with pools(write_m3_folder(tmp_path), DECODE, WIDE_PREFILL, **settings) as (stack, decode, prefill):
        messages = user(url_part("image", saved(picture)))
        await stack.client.chat(messages)  # so that the next request comes without its pixels
        await until_idle(stack)
        prefill.encodes_media = decode.is_paused = True
        reply = asyncio.create_task(stack.client.chat(messages))
        await until(lambda: prefill.encoded == [picture.tobytes()])
        decode.resume()
        await reply
    request = prefill.requests[-1]
    (item,), token_ids = request.media, memoryview(request.prompt_token_ids).cast("I")
    spans = [MediaSpan(item.run_starts[0], item.run_length, item.digest)]
    assert not item.pixels and request.block_hashes == b"".join(
        hash_blocks(root_hash("on two ranks"), token_ids, spans)
    )
