"""A decode worker that pulls a prompt's blocks gives the bits of a lone worker, and computes only the tail."""

import asyncio
import time
from dataclasses import replace

import pytest

from farspan.model_worker.rank import worker as rank_worker
from farspan.protos.v1 import media_pb2, worker_pb2
from tests.model_worker.engine.test_hybrid import WINDOWS
from tests.support.checkpoints import write_config
from tests.support.drafts import eagle3, save_draft
from tests.support.engines import random_tokens
from tests.support.hybrid import RECURRENT, hybrid_engine, is_at_rest
from tests.support.peers import hand_off, needs_nixl, request, split
from tests.support.tiers import tiered_engine

pytestmark = needs_nixl

PROMPT = random_tokens(700)


@pytest.fixture(params=["nixl", "disk"])
def transport(request, tmp_path):
    return {"kv_transport": request.param, "disk": tmp_path / "kv" if request.param == "disk" else None}


async def test_only_missing_blocks_move_and_only_the_tail_is_computed(start, transport):
    lone = await start(kv_transport="off")
    prefill, decode = await start(role="prefill", overlap=True, **transport), await start(role="decode", **transport)
    assert (prefill.info.role, prefill.info.kv_transport) == (worker_pb2.WORKER_ROLE_PREFILL, transport["kv_transport"])
    assert (lone.info.kv_transport, (await lone.stats()).HasField("transfers")) == ("", False)
    # The length, the salt, the blocks that move, the cache's hits, and the tokens that the decode worker computes.
    cases = [
        (100, "", 0, 0, 100),
        (256, "", 1, 0, 128),
        (257, "", 0, 256, 1),
        (700, "", 3, 256, 60),
        (300, "a", 2, 0, 44),
    ]
    num_pulled = 0
    for length, salt, num_moved, num_cached, num_computed in cases:
        whole = request(PROMPT[:length], max_tokens=1, cache_salt=salt)
        decode.computed.clear()
        reply = await hand_off(prefill, decode, whole)
        assert reply.answers == (await lone.run(whole)).answers
        assert (reply.num_cached_tokens, sum(decode.computed)) == ([num_cached], num_computed)
        sent, pulled = await prefill.at_rest(), await decode.at_rest()
        num_pulled += num_moved
        assert (pulled.num_pulled_blocks, sent.num_sent_blocks) == (num_pulled, num_pulled)
    assert (pulled.num_pulls, pulled.num_failed_pulls, sent.num_leases, sent.num_expired_leases) == (3, 0, 0, 0)
    assert pulled.pulled_bytes % 6 == 0 < pulled.pulled_bytes and pulled.pull_s > 0
    assert sum(prefill.computed) <= 7 * 128


async def test_a_long_prefix_passes_through_few_slots_and_reaches_the_disk(start, monkeypatch, tmp_path):
    monkeypatch.setattr(rank_worker, "_CPU_BATCH_BYTES", 1)
    holder, puller = await start(), await start(disk=tmp_path)
    prompt = random_tokens(20 * 128 + 1)
    expected = await holder.run(request(prompt))
    reply = await puller.run(request(prompt, kv_source=holder.source()))
    assert (reply.answers, reply.num_cached_tokens) == (expected.answers, [2560])
    await puller.until(lambda it: it.tiers.num_written_to_disk == 20)
    branch = [*prompt[:256], *random_tokens(300, 1)]
    assert (await holder.run(request(branch, kv_source=puller.source()))).num_cached_tokens == [256]
    assert (await holder.at_rest()).num_failed_pulls == 0


async def test_workers_that_hold_part_of_each_block_hand_off_through_the_disk(start, tmp_path):
    lone = await start(kv_transport="off")
    prefill, decode = [await start(kv_transport="disk", disk=tmp_path, share=0.2) for _ in range(2)]
    assert (await hand_off(prefill, decode, request(PROMPT))).answers == (await lone.run(request(PROMPT))).answers
    assert sum(decode.computed) == 63


async def test_a_prefix_is_computed_if_that_has_been_quicker(start):
    holder, puller = await start(), await start()
    await holder.run(request(PROMPT))
    puller.engine.scheduler.budget.cost_per_second = 1e12
    for length, num_cached in ((200, 128), (700, 128)):
        reply = await puller.run(request(PROMPT[:length], kv_source=holder.source()))
        assert reply.num_cached_tokens == [num_cached]
    assert (await puller.at_rest()).num_pulls == 1


async def test_choices_images_and_prompt_logprobs(start):
    lone, prefill, decode = await start(kv_transport="off"), await start(), await start()
    pixels = bytes(range(256)) * 56
    image = media_pb2.MediaItem(
        digest=b"d", pixels=pixels[: 56 * 84 * 3], num_frames=1, height=56, width=84, run_starts=[125], run_length=6
    )
    whole = request([*PROMPT[:125], *[513] * 6, *PROMPT[:170]], media=[image], forks=[{"id": 2, "seed": 9}])
    reply = await hand_off(prefill, decode, whole)
    assert reply.answers == (await lone.run(whole)).answers and len(reply.answers) == 2
    assert sum(decode.computed) == 2 * (45 + 3)
    scored = request(PROMPT[:300], sampling={"num_prompt_logprobs": 1})
    assert (await hand_off(prefill, decode, scored)).answers == (await lone.run(scored)).answers
    assert ((await decode.at_rest()).num_pulls, (await prefill.at_rest()).num_expired_leases) == (1, 0)


async def test_the_drafts_cache_moves_too(start, tmp_path, caplog):
    save_draft(tmp_path)
    drafting = {"speculative_config": eagle3(tmp_path)}
    prefill, decode, plain = await start(**drafting), await start(**drafting), await start()
    expected = await hand_off(prefill, plain, request(PROMPT[:300]))
    assert (await hand_off(prefill, decode, request(PROMPT[:300]))).answers == expected.answers
    assert [(await it.at_rest()).num_pulled_blocks for it in (plain, decode)] == [2, 2]
    theirs, ours = (it.engine.runner.executor.draft.cache for it in (prefill, decode))
    assert ours.keys[:2].equal(theirs.keys[:2]) and ours.values[:2].equal(theirs.values[:2])
    await hand_off(plain, decode, request(PROMPT[300:]))
    assert "does not have the draft" in caplog.text and (await decode.at_rest()).num_pulled_blocks == 2


@pytest.mark.parametrize(
    "config", [RECURRENT["qwen3_5_text"], WINDOWS["window of 50"], WINDOWS["only windows, of 200"]]
)
async def test_a_hybrid_models_resume_point_moves_too(start, transport, config, tmp_path):
    folder = write_config(tmp_path / "model", config)
    lone = await start(folder, hybrid_engine, kv_transport="off")
    prefill, decode = [await start(folder, hybrid_engine, **transport) for _ in range(2)]
    for length in (300, 700):
        decode.computed.clear()
        reply = await hand_off(prefill, decode, request(PROMPT[:length]))
        assert reply.answers == (await lone.run(request(PROMPT[:length]))).answers
        assert sum(decode.computed) == length % 128 + 3
    other, decode.engine.scheduler.budget.cost_per_second = random_tokens(400, 1), 0.0
    expected = await lone.run(request([*other, *PROMPT[:200]]))
    await prefill.run(request(other))
    await prefill.until(lambda it: not prefill.engine.has_work)
    reply = await decode.run(request([*other, *PROMPT[:200]], kv_source=prefill.source()))
    assert (reply.answers, reply.num_cached_tokens) == (expected.answers, [384])
    assert (await decode.at_rest()).num_failed_pulls == (await prefill.at_rest()).num_expired_leases == 0
    assert is_at_rest(prefill.engine) and is_at_rest(decode.engine)


async def test_blocks_with_other_rounding_never_pass_for_a_workers_own(fleet, start, m3):
    engine = tiered_engine(m3, kv_transport="nixl", max_num_batched_tokens=256, enforce_eager=True)
    engine.info = replace(engine.info, arithmetic="another chip")
    prefill, decode = await fleet.serve(engine, m3), await start()
    for length, num_pulled in ((400, 3), (700, 5)):
        await hand_off(prefill, decode, request(PROMPT[:length], max_tokens=1))
        assert (await decode.at_rest()).num_pulled_blocks == num_pulled
    await prefill.run(request(PROMPT))
    assert (await decode.run(request(PROMPT[:300], kv_source=prefill.source()))).num_cached_tokens == [0]

    # What is computed on top of them, when the peer has no more, is neither the peer's nor the worker's own.
    longer = [*PROMPT[:640], *random_tokens(300, 1)]
    _, second = split(prefill, request(longer))
    await prefill.stub.ReleaseLease(second.kv_source)
    assert (await decode.run(second)).num_cached_tokens == [640]
    assert (await decode.run(request(longer))).num_cached_tokens == [256]
    await hand_off(prefill, decode, request(longer))
    assert (await decode.at_rest()).num_pulled_blocks == 7


async def test_waiting_workers_do_not_spin(start):
    prefill, decode = await start(), await start()
    await prefill.run(request(PROMPT[:200], prefill_lease_id="held"))
    waiting = [request(PROMPT[300:], number, kv_source=prefill.source("to come")) for number in (1, 2)]
    call = decode.call(*waiting)
    await decode.until(lambda it: it.num_running == 2 and it.transfers.num_pulls)
    steps, began = [], time.monotonic()
    for engine in (prefill.engine, decode.engine):
        engine.step = lambda step=engine.step: steps.append(1) or step()
    await asyncio.sleep(0.3)
    assert len(steps) < 10 + 40 * (time.monotonic() - began)
    call.cancel()
    await decode.at_rest()


@pytest.mark.parametrize("is_hybrid", [False, True])
async def test_a_request_that_shares_little_with_a_pull_does_not_wait_for_it(start, tmp_path, is_hybrid):
    model = (write_config(tmp_path, WINDOWS["window of 50"]), hybrid_engine) if is_hybrid else ()
    prefill, decode = await start(*model), await start(*model, kv_lease_timeout=60)
    first, second = split(prefill, request(PROMPT, max_tokens=1))
    pulling = asyncio.create_task(decode.run(second))
    await decode.until(lambda it: it.transfers.num_pulls)
    waiting = asyncio.create_task(decode.run(request(PROMPT[:690], max_tokens=1)))
    await decode.until(lambda it: it.num_running == 2)
    await decode.run(request([*PROMPT[:128], 7, 7], max_tokens=1))
    await prefill.run(first)
    await asyncio.gather(pulling, waiting)
    assert sum(decode.computed) == 130 + 60 + 50
