"""Whatever happens to a peer, the reply is a lone worker's, and neither side keeps a page."""

import asyncio
import threading

import grpc
import pytest

from farspan import tracing
from farspan.model_worker.rank import worker as rank_worker
from farspan.protos.v1 import worker_pb2
from tests.support.checkpoints import CONFIGS, write_config
from tests.support.collector import collecting
from tests.support.engines import random_tokens
from tests.support.peers import hand_off, needs_nixl, request, split

pytestmark = needs_nixl

PROMPT = random_tokens(700)
IMPATIENT = {"kv_lease_timeout": 0.3}
_EXPECTED = []


@pytest.fixture
async def expected(start):
    if not _EXPECTED:
        _EXPECTED.append((await (await start(kv_transport="off")).run(request(PROMPT))).answers)
    return _EXPECTED[0]


@pytest.fixture
def hold():
    """Stops a worker's engine in its second step, until the event that it returns is set."""
    resume = threading.Event()

    def hold(worker):
        launch = worker.engine.runner.launch
        worker.engine.runner.launch = lambda *step: (worker.computed and resume.wait(30), launch(*step))[1]
        return resume

    yield hold
    resume.set()


async def half_way(prefill, decode, whole=None):
    """Both requests' calls, once the first step's two blocks have arrived."""
    first, second = split(prefill, whole or request(PROMPT))
    pulling, num_free = asyncio.create_task(decode.run(second)), (await decode.stats()).num_free_blocks
    await prefill.until(lambda it: prefill.engine.peers.is_busy)
    prefilling = prefill.call(first)
    await decode.until(lambda it: any(it.num_cached_blocks == 2 for it in decode.engine.scheduler.running))
    assert (await decode.stats()).num_free_blocks <= num_free - 2
    return prefilling, pulling


@pytest.mark.parametrize("fault", [None, "cancelled", "stopped", "stalled"])
async def test_a_prefill_that_is_disturbed_half_way(start, expected, hold, fault):
    prefill = await start(role="prefill", serving={"step_timeout_s": 0.5 if fault == "stalled" else 60})
    decode, resume = await start(role="decode", kv_lease_timeout=2), hold(prefill)
    prefilling, pulling = await half_way(prefill, decode)
    if fault == "cancelled":
        prefilling.cancel()
        await asyncio.sleep(0.1)
    if fault == "stopped":
        prefill.stopping.set()
    if fault in (None, "cancelled"):
        resume.set()
    assert (await pulling).answers == expected
    resume.set()
    pulled = await decode.at_rest()
    assert (pulled.num_failed_pulls, pulled.num_pulled_blocks) == (
        (1, 4 if fault == "cancelled" else 2) if fault else (0, 5)
    )
    assert sum(decode.computed) == 703 - 128 * pulled.num_pulled_blocks
    if fault != "stopped":
        assert (await prefill.at_rest()).num_leases == 0
    await asyncio.sleep(0.25 if fault == "stalled" else 0)  # until its heartbeat has seen it step again


async def test_a_cancelled_pull_ends_the_prefill(start, hold):
    prefill, decode = await start(), await start()
    resume = hold(prefill)
    prefilling, pulling = await half_way(prefill, decode, request(random_tokens(3000)))
    pulling.cancel()
    await decode.at_rest()
    await prefill.until(lambda it: any(hasattr(call, "func") for call in prefill.engine.peers._posted))
    resume.set()
    assert len([end async for message in prefilling for end in message.ends]) == 1
    assert (await prefill.at_rest()).num_expired_leases == 0 and sum(prefill.computed) <= 768


async def test_a_preempted_pull_goes_on(start, expected, hold):
    prefill, decode = await start(), await start(num_pages=7)
    resume = hold(prefill)
    _, pulling = await half_way(prefill, decode)
    await decode.run(request(random_tokens(800, 1), priority=-1))
    resume.set()
    assert (await pulling).answers == expected
    assert (await decode.stats()).num_preemptions == 1
    pulled = await decode.at_rest()
    assert (pulled.num_pulls, pulled.num_failed_pulls, pulled.num_pulled_blocks) == (2, 0, 7)
    assert (await prefill.at_rest()).num_expired_leases == 0


async def test_a_pull_preempts_a_younger_request_for_its_pages(start, expected, hold):
    prefill, decode = await start(), await start(num_pages=7)
    resume = hold(prefill)
    _, pulling = await half_way(prefill, decode)
    younger = decode.call(request(PROMPT[:120], 2, max_tokens=700))
    await decode.until(lambda it: it.num_free_blocks < 3)
    decode.engine.scheduler.running[-1].can_sample = lambda: False
    resume.set()
    assert (await pulling).answers == expected
    younger.cancel()
    assert (await decode.at_rest()).num_pulled_blocks == 5


async def test_a_damaged_batch_is_computed_and_traced(start, expected, monkeypatch, caplog):
    monkeypatch.setattr(rank_worker, "_CPU_BATCH_BYTES", 1)
    prefill, decode = await start(), await start()
    transfer = prefill.engine.runner.executor.transfer
    stage = transfer.stage

    def damaging(group, batches, *rest):
        stage(group, batches, *rest)
        for first, _, slot in batches:
            transfer._slots[slot, 1000] ^= first == 3

    transfer.stage = damaging
    with collecting() as collector:
        with tracing.exporting("worker", collector.endpoint):
            reply = await hand_off(prefill, decode, request(PROMPT, traceparent=f"00-{'4bf9' * 8}-{'00f0' * 4}-01"))
        (span,) = [span for span in collector.spans if span.name == "kv_transfer"]
    assert (span.failed, span.attributes["farspan.pulled_blocks"]) == (True, 3)
    assert reply.answers == expected and "arrived damaged" in caplog.text
    assert (await decode.at_rest()).num_failed_pulls == 1 and (await prefill.at_rest()).num_expired_leases == 0


async def test_peers_that_cannot_be_used(fleet, start, m3, tmp_path, caplog):
    decode, good, off = await start(**IMPATIENT), await start(**IMPATIENT), await start(kv_transport="off")
    other = await start(write_config(tmp_path / "other", CONFIGS["llama3"]))
    on_disk = await start(kv_transport="disk", disk=tmp_path / "kv")
    silent = fleet.new_address()
    server = await asyncio.start_unix_server(lambda *ends: held.append(ends), silent.removeprefix("unix:"))
    held, source = [], worker_pb2.KvSource
    cases = [
        (source(address=fleet.new_address(), incarnation="a", lease_id="x"), "connect"),
        (source(address="", incarnation="b"), "computed here"),
        (source(address=good.address, incarnation="c"), "another worker now has that address"),
        (source(address=silent, incarnation="d"), "has not answered for 0.3 s"),
        (source(address=silent, incarnation="d"), "has lately failed to answer"),
        (off.source(), "its --kv-transport is off"),
        (other.source(), "other weights"),
        (on_disk.source(), "its --kv-transport is disk"),
        (good.source("never comes"), "the prefill has ended early"),
    ]
    for number, (source, reason) in enumerate(cases):
        caplog.clear()
        reply = await decode.run(request(PROMPT[:130], max_tokens=1, kv_source=source, cache_salt=str(number)))
        assert reply.answers == (await off.run(request(PROMPT[:130], max_tokens=1))).answers
        assert reason in caplog.text and (await decode.at_rest()).num_failed_pulls == number + 1
    server.close()
    assert (await off.run(request(PROMPT[:130], kv_source=good.source()))).answers


async def test_folders_that_are_not_the_same(start, expected, tmp_path, caplog):
    prefill, decode = [await start(kv_transport="disk", disk=tmp_path / name) for name in "ab"]
    assert (await hand_off(prefill, decode, request(PROMPT))).answers == expected
    assert "must be the same folder" in caplog.text
    assert (await decode.at_rest()).num_failed_pulls == 1 and (await prefill.at_rest()).num_leases == 0


async def test_leases_expire_and_a_silent_reader_loses_its_slots(start):
    prefill = await start(**IMPATIENT)
    await prefill.run(request(PROMPT[:300], prefill_lease_id="nobody comes"))
    assert (await prefill.at_rest()).num_expired_leases == 1

    call, transport = prefill.stub.PullBlocks(), prefill.engine.peers.transport
    num_slots, hashes = len(transport._free_slots), b"".join(prefill.engine.scheduler.cache.pool._page_of)
    await call.write(worker_pb2.PullRequest(source=prefill.source("silent"), block_hashes=hashes, timeout_s=60))
    assert len((await call.read()).batches) == 1 and len(transport._free_slots) == num_slots - 1
    while not (response := await call.read()).error:
        pass
    assert "waited too long" in response.error
    call.cancel()
    await prefill.until(lambda it: len(transport._free_slots) == num_slots)


async def test_a_draining_worker_waits_for_its_leases(start, expected):
    prefill, decode = await start(serving={"shutdown_timeout_s": 30}), await start()
    first, second = split(prefill, request(PROMPT))
    await prefill.run(first)
    prefill.stopping.set()
    await asyncio.sleep(0.2)
    assert (await decode.run(second)).answers == expected and (await decode.at_rest()).num_pulled_blocks == 5
    await asyncio.wait_for(prefill.serving, 10)


async def test_bad_requests_are_refused_by_name(start):
    worker, off = await start(), await start(kv_transport="off")
    await worker.run(request(PROMPT[:10], prefill_lease_id="taken"))
    for server, lease_id, reason in (
        (off, "a", "is off here"),
        (worker, "taken", "still open"),
        (worker, "a" * 65, "64"),
    ):
        (end,) = (await server.run(request(PROMPT[:10], prefill_lease_id=lease_id))).ends
        assert reason in end.failure.message
    for fields, reason in (({"block_hashes": b"1"}, "block_hashes"), ({"first_block": 1}, "first_block")):
        with pytest.raises(grpc.aio.AioRpcError, match=reason):
            await worker.stub.PullBlocks(iter([worker_pb2.PullRequest(source=worker.source(), **fields)])).read()
