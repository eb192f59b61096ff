"""Sliding windows and recurrent states give the bits of a cold run, however the work is cut, cached or resumed."""

import json
from dataclasses import replace

import pytest
import torch

from farspan import tracing
from farspan.model_worker.server.spans import RequestSpans
from tests.model_worker.speculation.test_same_reply import Scripted
from tests.support import invariance
from tests.support.checkpoints import write_config
from tests.support.engines import answers, pad_as_cuda_graphs_do, random_tokens, seeded
from tests.support.families import FAMILIES
from tests.support.hybrid import RECURRENT, hybrid_engine, is_at_rest, save_recurrent
from tests.support.tiers import block_files, count_computed, flip

WINDOWS = {
    "window of 50": FAMILIES["gpt_oss"] | {"sliding_window": 50},
    "window of 128": FAMILIES["gpt_oss"] | {"sliding_window": 128},
    "only windows, of 200": FAMILIES["mistral"],
}
NGRAM = json.dumps({"method": "ngram", "num_speculative_tokens": 6, "adaptive": False})
REQUESTS = invariance.workload([1, 127, 128, 129, 257, 515])
LONG = seeded(7, random_tokens(378, 7), max_tokens=14)  # its reply crosses a page edge


@pytest.fixture(scope="module", params=["state", *WINDOWS])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    if request.param in WINDOWS:
        return write_config(folder, WINDOWS[request.param])
    save_recurrent(folder, "qwen3_5_moe_text")
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    engine = hybrid_engine(folder, enable_prefix_caching=False, enforce_eager=True, max_num_batched_tokens=1024)
    return invariance.solo_answers(engine, [*REQUESTS, LONG])


def check(outputs, expected):
    assert answers(outputs) == {key: expected[key] for key in outputs}
    return outputs


def test_batches_chunks_and_prefix_hits(folder, expected):
    engine = hybrid_engine(folder, max_num_batched_tokens=37, overlap=True)
    check(engine.generate(REQUESTS), expected)
    outputs = check(engine.generate(REQUESTS[3:]), expected)
    assert [outputs[it.id].num_cached_tokens for it in REQUESTS[3:]] == [128, 256, 512] and is_at_rest(engine)


def test_a_prefill_may_be_cut_anywhere_near_a_page_edge(folder, expected):
    engine, request = hybrid_engine(folder, enable_prefix_caching=False), REQUESTS[4]
    for first in (1, 2, 3, 4, *range(124, 133)):  # and so inside the convolution's memory on either side of the edge
        engine.scheduler.budget.max_tokens = first
        engine.add(request)
        engine.step()
        engine.scheduler.budget.max_tokens = 512
        check(engine.generate([]), expected)


def test_a_stream_resumes_at_any_token_on_another_worker(folder, expected):
    engine, (token_ids, logprobs, _) = hybrid_engine(folder), expected[LONG.id]
    for count in range(2, 11):
        resumed = replace(LONG, generated_ids=token_ids[:count], cache_salt=str(count % 2))
        output = engine.generate([resumed])[LONG.id]
        assert (output.token_ids, output.logprobs) == (token_ids[count:], logprobs[count:])


@pytest.mark.parametrize("caching", [True, False])
def test_preemption_at_any_token(folder, expected, caching):
    engine = hybrid_engine(folder, max_num_seqs=1, spare_pages=4, enable_prefix_caching=caching, overlap=True)
    engine.add(LONG)
    outputs = []
    for number in range(100, 110):
        outputs += engine.step() + engine.step()
        engine.add(replace(seeded(number, [5, 6], max_tokens=1), priority=-1))
        outputs += engine.step()
    while engine.has_work:
        outputs += engine.step()
    own = [it for it in outputs if it.request_id == LONG.id]
    assert [logprobs for it in own for logprobs in it.logprobs] == expected[LONG.id][1]
    assert own[-1].num_preemptions > 4 and is_at_rest(engine)


def test_choices_share_a_prefill_and_prompt_logprobs_do_not_depend_on_chunks(folder, expected):
    fork = replace(LONG, id="fork")
    outputs = hybrid_engine(folder).generate([replace(LONG, forks=[fork])])
    assert answers(outputs) == {LONG.id: expected[LONG.id], "fork": expected[LONG.id]}
    assert outputs["fork"].num_cached_tokens == 256
    scored = seeded(0, LONG.prompt_ids[:140], max_tokens=1, num_prompt_logprobs=1)
    whole, cut = (hybrid_engine(folder, max_num_batched_tokens=size).generate([scored])[0] for size in (512, 7))
    assert len(whole.prompt_logprobs) == 139 and whole.prompt_logprobs == cut.prompt_logprobs


@pytest.mark.parametrize("graphs", ["the CPU's", "padded"])
def test_drafts_are_accepted_and_rejected_exactly(folder, expected, graphs):
    requests = [LONG, *REQUESTS[:3]]
    engine = hybrid_engine(folder, speculative_config=NGRAM, max_num_seqs=4 if graphs == "padded" else 1)
    engine.runner.drafter = Scripted(requests, expected, error_rate=0.3)
    if graphs == "padded":
        pad_as_cuda_graphs_do(engine, 28)
    for _ in range(2):
        check(engine.generate(requests), expected)
    counts = engine.speculation_counts
    assert 10 < counts.num_accepted_tokens < counts.num_draft_tokens and is_at_rest(engine)


def test_a_prefix_comes_back_from_the_host_tier(folder, expected):
    engine = hybrid_engine(folder, num_pages=6, spare_pages=0, max_num_seqs=1, host_pages=64, max_model_len=768)
    engine.generate([REQUESTS[5], *(seeded(n, random_tokens(640, n), max_tokens=1) for n in range(20, 26))])
    assert check(engine.generate([REQUESTS[5]]), expected)[5].num_cached_tokens == 512
    assert engine.scheduler.connector.stats().num_restored_from_host > 0 and is_at_rest(engine)


def test_a_prefix_comes_back_from_disk_unless_its_resume_point_is_damaged(folder, expected, tmp_path):
    hybrid_engine(folder, disk=tmp_path).generate([REQUESTS[5]])
    engine = hybrid_engine(folder, disk=tmp_path)
    counts = count_computed(engine)
    check(engine.generate([REQUESTS[5]]), expected)
    assert counts[0] == 3 and is_at_rest(engine)

    engine = hybrid_engine(folder, disk=tmp_path)
    disk = engine.runner.executor.tiers["bounded"].disk
    files = list(disk.files())
    assert 0 < len(files) < 4 and set(files) <= set(block_files(tmp_path))
    for path in files:
        flip(path, -5)
    output = check(engine.generate([REQUESTS[5]]), expected)[5]
    assert (output.num_cached_tokens, output.num_matched_tokens) == (0, 512) and is_at_rest(engine)


def test_the_prefill_span_counts_what_was_missed_for_want_of_a_snapshot(tmp_path, monkeypatch):
    recorded = []
    monkeypatch.setattr(tracing, "record", lambda name, *rest: name == "prefill" and recorded.append(rest[-1]))
    engine = hybrid_engine(write_config(tmp_path, RECURRENT["qwen3_5_text"]))
    for seed in (1, 2, 3):
        output = engine.generate([seeded(0, random_tokens(130) + random_tokens(200, seed), max_tokens=1)])[0]
        RequestSpans("", "worker", 330, 0).first_output(output)
    counts = [(it["farspan.cached_tokens"], it.get("farspan.tokens_without_snapshot")) for it in recorded]
    assert counts == [(0, None), (0, 128), (128, None)]


@pytest.mark.triton
@pytest.mark.parametrize("config", [RECURRENT["qwen3_5_text"], WINDOWS["window of 50"]], ids=["state", "window"])
def test_the_triton_kernels_serve_drafts_in_padded_graphs(config, tmp_path, triton_device):
    from farspan.kernels.triton.backend import TritonOps

    small = {"num_hidden_layers": 2, "layer_types": config["layer_types"][-2:], "hidden_size": 64}
    if "linear_num_key_heads" in config:
        small |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    folder, ops = write_config(tmp_path, config | small), TritonOps(triton_device, torch.float32)
    request = seeded(0, random_tokens(5), max_tokens=5)
    expected = answers(hybrid_engine(folder, ops, enforce_eager=True).generate([request]))
    engine = hybrid_engine(folder, ops, enforce_eager=True, speculative_config=NGRAM)
    engine.runner.drafter = Scripted([request], expected, error_rate=0.3)
    pad_as_cuda_graphs_do(engine, 8)
    check(engine.generate([request]), expected)
    assert engine.speculation_counts.num_accepted_tokens > 0
