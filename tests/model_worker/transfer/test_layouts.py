"""Heads and blocks find their places between any two layouts."""

import asyncio
import itertools
import os
import signal

import numpy as np
import pytest

from farspan.model_worker.layers.sharding import Shard
from farspan.model_worker.scheduling.peers import TransferError
from farspan.model_worker.transfer.layout import Part, plan_moves, staged_parts
from tests.support.checkpoints import write_config
from tests.support.engines import random_tokens
from tests.support.hybrid import RECURRENT, hybrid_engine
from tests.support.peers import hand_off, needs_nixl, request
from tests.support.ranks import start_group

PROMPT = random_tokens(700)
_SHARDINGS = [(1, 1), (2, 1), (2, 2), (4, 1), (8, 1), (8, 2), (8, 4)]


def parts_of(size, context_parallel_size):
    ranks = []
    for shard in (Shard(rank, size, context_parallel_size=context_parallel_size) for rank in range(size)):
        heads, blocks, index = shard.split_kv_heads(2).own, shard.split_blocks(2), shard.split_index_blocks()
        keys = Part("keys", "", 1, heads.start, len(heads), blocks.stride, blocks.offset)
        ranks.append([keys, Part("index keys", "", 1, 0, 1, index.stride, index.offset)])
    return ranks


def values_of(part, blocks):
    heads = np.arange(part.first_head, part.first_head + part.num_heads)
    return 1000 * len(part.name) + 10 * np.array(blocks, int)[:, None] + heads


@pytest.mark.parametrize("blocks", [range(1), range(3, 6), range(5, 24)])
def test_every_rank_gets_each_of_its_heads_and_blocks_once(blocks):
    for sender, receiver in itertools.product(_SHARDINGS, repeat=2):
        theirs, ours = parts_of(*sender), parts_of(*receiver)
        staged = [
            np.concatenate([values_of(part, held).ravel() for part, held, _ in staged_parts(parts, blocks)])
            for parts in theirs
        ]
        for rank, own in enumerate(ours):
            pages = [np.zeros((len(blocks), part.num_heads), int) for part in own]
            plan = plan_moves(own, theirs, rank * len(theirs) // len(ours), blocks)
            for source, (size, moves) in plan.items():
                assert size == len(staged[source])
                for it in moves:
                    pages[it.part][it.blocks, it.heads] += staged[source][it.staged].reshape(it.staged_shape)[
                        it.staged_index
                    ]
            for part, filled in zip(own, pages, strict=True):
                held = [block for block in blocks if block % part.stride == part.offset]
                assert np.array_equal(filled[filled.any(axis=1)], values_of(part, held))
            assert sender != receiver or set(plan) <= {rank}


def test_a_peer_without_some_heads_is_refused():
    with pytest.raises(TransferError, match="every head and block"):
        plan_moves(parts_of(1, 1)[0], parts_of(2, 1)[:1], 0, range(2))


@pytest.fixture(scope="module")
def groups(tmp_path_factory):
    with (
        start_group(2, tmp_path_factory.mktemp("ranks")) as two,
        start_group(4, tmp_path_factory.mktemp("ranks")) as four,
    ):
        yield two, four


_SETTINGS = {"load_format": "dummy", "kv_transport": "nixl", "max_num_batched_tokens": 256, "enforce_eager": True}


def assert_close(reply, expected):
    assert np.allclose(reply.answers[1], expected.answers[1], atol=2e-3)


@needs_nixl
@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"decode_context_parallel_size": 2}], ids=["heads", "blocks"])
async def test_two_ranks_and_four_hand_off_both_ways(fleet, groups, start, m3, settings):
    addresses, single = [fleet.new_address() for _ in groups], await start()
    with groups[0].serving(m3, addresses[0], **_SETTINGS), groups[1].serving(m3, addresses[1], **_SETTINGS, **settings):
        two, four = [await fleet.connect(address) for address in addresses]
        assert len({it.info.weights_identity for it in (single, two, four)}) == 1
        assert len({it.info.model_identity for it in (single, two, four)}) == 3
        assert (two.info.cache_layout, four.info.cache_layout) == ("tp2", "tp4-dcp2" if settings else "tp4")
        expected, replies = await single.run(request(PROMPT)), []
        for prefill, decode in ((two, four), (four, two), (four, single), (two, four)):
            replies.append(await hand_off(prefill, decode, request(PROMPT)))
            assert_close(replies[-1], expected)
            pulled = await decode.at_rest()
            assert (pulled.num_pulled_blocks, pulled.num_failed_pulls) == (5, 0)
        assert replies[0].answers == replies[3].answers
        assert (await single.run(request(PROMPT))).answers == expected.answers


@needs_nixl
@pytest.mark.slow
async def test_recurrent_states_and_an_mtp_heads_cache_move_between_layouts(fleet, groups, start, tmp_path):
    folder, address = write_config(tmp_path, RECURRENT["qwen3_5_text"]), fleet.new_address()
    drafting = {"speculative_config": '{"method": "mtp"}'}
    single = await start(folder, hybrid_engine, **drafting)
    with groups[0].serving(folder, address, **_SETTINGS, **drafting):
        two, expected = await fleet.connect(address), await single.run(request(PROMPT[:300]))
        for prefill, decode in ((two, single), (single, two)):
            assert_close(await hand_off(prefill, decode, request(PROMPT[:300])), expected)
            pulled = await decode.at_rest()
            assert (pulled.num_pulled_blocks, pulled.num_failed_pulls) == (2, 0)


@needs_nixl
@pytest.mark.slow
async def test_a_read_that_hangs_is_given_up_and_cannot_spoil_a_later_one(fleet, groups, start, m3):
    address, decode = fleet.new_address(), await start(kv_lease_timeout=1)
    with groups[0].serving(m3, address, **_SETTINGS) as leader:
        two, transfer = await fleet.connect(address), decode.engine.runner.executor.transfer
        await hand_off(two, decode, request(PROMPT[:130], cache_salt="to connect"))

        def stopping(*read, start_read=transfer.start):
            leader.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, leader.pid, os.WSTOPPED)
            start_read(*read)

        transfer.start = stopping
        await two.run(request(PROMPT[:300], prefill_lease_id="a"))
        try:
            reply = await decode.run(request(PROMPT[:300], kv_source=two.source("a")))
            assert (await decode.at_rest()).num_failed_pulls == 1
            await decode.until(lambda it: transfer._agent._abandoned)
        finally:
            leader.send_signal(signal.SIGCONT)
        assert reply.answers == (await decode.run(request(PROMPT[:300]))).answers
        del transfer.start
        await asyncio.sleep(0.1)
        other = await start()
        await hand_off(other, decode, request(PROMPT[300:]))
        assert (await decode.at_rest()).num_pulled_blocks == 4 and not transfer._agent._abandoned
