"""Wherever a block has been, the reply is the same bits."""

import json
import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from farspan.kernels.reference.backend import ReferenceOps
from farspan.model_worker.multimodal.item import MediaItem
from tests.support import invariance, vision_checkpoints
from tests.support.checkpoints import CONFIGS, m3_config, write_config
from tests.support.drafts import eagle3, save_draft
from tests.support.engines import (
    answers,
    generate_with_logits,
    pad_as_cuda_graphs_do,
    random_tokens,
    relative_errors,
    seeded,
    small_engine,
)
from tests.support.tiers import block_files, count_computed, is_at_rest, tiered_engine

FEW_TOKENS = {3: 100.0, 4: 100.0, 5: 100.0}  # so that a random draft is often right


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def on(request):
    return {"device": request.param, "dtype": "bfloat16"}


@pytest.fixture
def folder(tmp_path):
    return write_config(tmp_path / "model", CONFIGS["m3_short"])


def cached(outputs):
    return [output.num_cached_tokens for _, output in sorted(outputs.items())]


def test_m3_past_2048_tokens_resident_paged_and_after_restarts(tmp_path, on):
    folder, disk = write_config(tmp_path / "model", CONFIGS["m3"]), tmp_path / "kv"
    first = seeded(0, random_tokens(4600), max_tokens=10)  # its reply completes a block
    resident = small_engine(folder, **on)
    expected = answers(resident.generate([first]))
    later = [seeded(1, [*first.prompt_ids, *expected[0][0], 7]), seeded(2, first.prompt_ids[:2700] + [9] * 200)]
    expected_later = answers(resident.generate(later))

    engine = tiered_engine(folder, disk=disk, share=0.01, **on)
    assert engine.scheduler.connector.tiers.own.slots.capacity == 32  # what one query selects
    assert answers(engine.generate([first])) == expected
    assert engine.scheduler.connector.stats().num_resident_misses > 0 and len(block_files(disk)) == 36
    for share in (0.01, 1.0):
        engine = tiered_engine(folder, disk=disk, share=share, **on)
        outputs = engine.generate(later)
        assert answers(outputs) == expected_later and is_at_rest(engine)
        assert cached(outputs) == [4608, 2688 if share < 1 else 2816]


@pytest.mark.parametrize("name", ["granitemoe", "m3_short"])
@pytest.mark.parametrize("tier", ["host", "disk"])
def test_evicted_prefixes_come_back(tmp_path, on, name, tier):
    folder = write_config(tmp_path / "model", CONFIGS[name])
    requests = invariance.workload([700, 641, 640])
    expected = invariance.solo_answers(small_engine(folder, **on), requests)
    below = {"host_blocks": 15} if tier == "host" else {"disk": tmp_path / "kv"}
    engine = tiered_engine(folder, num_pages=6, **below, **on)
    for hits in ([0, 0, 0], [640, 640, 512]):
        outputs = {it.id: engine.generate([it])[it.id] for it in requests}
        assert answers(outputs) == expected and cached(outputs) == hits
    stats = engine.scheduler.connector.stats()
    assert (
        getattr(stats, f"num_restored_from_{tier}") == 14 == stats.num_restored_from_host + stats.num_restored_from_disk
    )


def test_a_host_tier_smaller_than_the_device_adds_to_it(folder):
    engine, requests = tiered_engine(folder, num_pages=6, host_blocks=3), invariance.workload([700, 700])
    assert [engine.generate([it])[it.id].num_cached_tokens for it in [*requests, requests[0]]] == [0, 0, 384]


@pytest.mark.parametrize(
    "tiers",
    [
        {"num_pages": 9, "host_blocks": 6},
        {"num_pages": 9, "disk": True},
        {"num_pages": 12, "host_blocks": 12, "share": 0.1},
        {"num_pages": 12, "host_blocks": 3, "disk": True, "share": 0.3},
    ],
    ids=["host", "disk", "paged-host", "paged-both"],
)
def test_a_crowd_with_overlap_graphs_preemption_and_cancelling(tmp_path, folder, on, tiers):
    rng, stems = random.Random(len(str(tiers))), [random_tokens(900, seed) for seed in range(3)]
    requests = [
        seeded(n, rng.choice(stems)[: rng.choice([1, 125, 256, 380, 636, 890])], max_tokens=rng.randint(1, 12))
        for n in range(24)
    ]
    expected = answers(small_engine(folder, **on).generate(requests))
    tiers = tiers | {"disk": tmp_path / "kv" if "disk" in tiers else None}
    engine = tiered_engine(folder, max_num_batched_tokens=200, overlap=True, **tiers, **on)
    if on["device"] == "cpu" and "share" not in tiers:  # partial residency has no graphs
        pad_as_cuda_graphs_do(engine, 8)
    queue, got, cancelled = list(requests), {it.id: ([], [], None) for it in requests}, set()
    while queue or engine.has_work:
        if queue and rng.random() < 0.5:
            engine.add(queue.pop())
        if rng.random() < 0.05 and (victim := rng.randrange(len(requests))) >= len(queue):
            engine.cancel(victim)
            cancelled.add(victim)
        for output in engine.step():
            tokens, logprobs, _ = got[output.request_id]
            got[output.request_id] = (tokens + output.token_ids, logprobs + output.logprobs, output.finish_reason)
    for key, answer in got.items():
        assert answer[0] == expected[key][0][: len(answer[0])] if key in cancelled else answer == expected[key]
    stats = engine.scheduler.connector.stats()
    assert stats.num_restored_from_host + stats.num_restored_from_disk > 0 and is_at_rest(engine)


@pytest.mark.parametrize("share", [1.0, 0.05])
def test_mxfp8_weights_an_fp8_cache_and_ngram_drafts(tmp_path, folder, on, share):
    settings = {"quantization": "mxfp8", "kv_cache_dtype": "fp8", **on}
    request = seeded(0, random_tokens(1015), max_tokens=20, logit_bias=FEW_TOKENS)
    expected = answers(small_engine(folder, **settings).generate([request]))
    settings["speculative_config"] = json.dumps({"method": "ngram", "num_speculative_tokens": 6, "adaptive": False})
    for hits in (0, 896):
        outputs = tiered_engine(folder, disk=tmp_path / "kv", share=share, **settings).generate([request])
        assert answers(outputs) == expected and cached(outputs) == [hits] and outputs[0].num_draft_tokens


@pytest.mark.parametrize("share", [1.0, 0.05])
def test_the_drafts_state_moves_with_its_blocks(tmp_path, folder, share):
    save_draft(tmp_path / "draft")
    new_engine = partial(tiered_engine, folder, disk=tmp_path / "kv", share=share)
    request = seeded(0, random_tokens(900), max_tokens=12, logit_bias=FEW_TOKENS)
    plain = answers(new_engine().generate([request]))
    engines = [new_engine(speculative_config=eagle3(tmp_path / "draft")) for _ in range(2)]
    cold, warm = (engine.generate([request]) for engine in engines)
    assert answers(cold) == answers(warm) == plain and cached(cold) + cached(warm) == [0, 896]
    computed, restored = (engine.runner.executor.draft.cache for engine in engines)
    assert torch.equal(computed.keys[:7], restored.keys[:7]) and torch.equal(computed.values[:7], restored.values[:7])


def test_a_restored_picture_is_not_encoded_again_and_another_picture_is_a_miss(tmp_path):
    folder = write_config(tmp_path / "model", vision_checkpoints.M3)

    def shown(seed):
        pixels = np.random.default_rng(seed).integers(256, size=(1, 56, 84, 3), dtype=np.uint8)
        return replace(seeded(0, random_tokens(400)), media=(MediaItem(bytes([seed]), pixels, (200,), 6),))

    expected = answers(tiered_engine(folder, disk=tmp_path / "kv", share=0.1).generate([shown(0)]))
    engine = tiered_engine(folder, disk=tmp_path / "kv", share=0.1)
    engine.media.output, encode = None, engine.media.output
    assert answers(engine.generate([shown(0)])) == expected
    engine.media.output = encode
    assert cached(engine.generate([shown(1)])) == [128]


def test_a_chunk_that_outnumbers_the_slots_fetches_each_block_once(tmp_path, folder):
    request = seeded(0, random_tokens(3072), max_tokens=1)
    engine = tiered_engine(folder, host_blocks=64, share=0.05)
    slots, fetched, steps = engine.scheduler.connector.tiers.own.slots, [], count_computed(engine)
    source = slots.source

    def recording(layer, hashes, targets):
        fetched.extend((len(steps), layer, block_hash) for block_hash in hashes)
        return source(layer, hashes, targets)

    slots.source = recording
    assert answers(engine.generate([request])) == answers(small_engine(folder).generate([request]))
    assert len(set(fetched)) == len(fetched)
    assert sum(entry[:2] == (len(steps), 0) for entry in fetched) > 2 * slots.capacity


@pytest.fixture
def tiny(tmp_path):
    """Two slots are enough for it."""
    sparse = {"sparse_topk_blocks": 2, "sparse_num_index_heads": 1, "sparse_index_dim": 32}
    sparse |= {"sparse_attention_freq": [1, 1], "sparse_disable_index_value": [1, 1]}
    sizes = {"hidden_size": 32, "head_dim": 32, "rotary_dim": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    return write_config(tmp_path, m3_config(sparse, **sizes, num_hidden_layers=2, moe_layer_freq=[0, 0]))


def test_a_back_end_without_waves_takes_the_queries_in_runs(tiny):
    ops, requests = ReferenceOps(torch.device("cpu"), torch.float32), invariance.workload([400, 3])
    _, expected = generate_with_logits(small_engine(tiny, ops), requests)
    _, logits = generate_with_logits(tiered_engine(tiny, ops, num_pages=8, host_blocks=8, share=0.2), requests)
    for seed in expected:  # the reference's bits depend on the batch
        assert relative_errors(logits[seed], expected[seed]).max() < 1e-5


@pytest.mark.triton
def test_the_triton_kernels_read_slots_and_fetch_a_block_once_a_run(tiny, triton_device, monkeypatch):
    from farspan.kernels.triton.backend import TritonOps

    monkeypatch.setattr("farspan.model_worker.offload.sparse_pager._QUERIES_IN_WAVES", 370)
    ops, request = TritonOps(triton_device, torch.float32), seeded(0, random_tokens(380), max_tokens=2)
    engine = tiered_engine(tiny, ops, num_pages=4, host_blocks=4, share=0.1)
    assert answers(engine.generate([request])) == answers(small_engine(tiny, ops).generate([request]))
    assert engine.scheduler.connector.tiers.own.slots.capacity == 2
    assert engine.scheduler.connector.tiers.own.slots.num_misses < 12


def test_a_worker_takes_over_from_another_through_their_folder(folder, tmp_path):
    first, second = (tiered_engine(folder, disk=tmp_path / "kv") for _ in range(2))
    second.generate([])  # it has found the folder empty
    request = seeded(0, random_tokens(635), max_tokens=12)
    token_ids = first.generate([request])[0].token_ids
    steps = count_computed(second)
    assert second.generate([replace(request, generated_ids=token_ids[:8])])[0].token_ids == token_ids[8:]
    assert steps[0] == 3
