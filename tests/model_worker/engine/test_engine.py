import random
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from farspan.kernels.reference.backend import ReferenceOps
from farspan.kv_store.block_hash import hash_blocks, root_hash
from farspan.model_worker.engine.request import FinishReason, Request
from farspan.model_worker.runner.dummy_run import profile_runs
from farspan.model_worker.sampling import SamplingParams
from tests.support import invariance
from tests.support.checkpoints import CONFIGS, save_random_checkpoint, write_config
from tests.support.engines import (
    answers,
    generate_with_logits,
    pad_as_cuda_graphs_do,
    random_tokens,
    seeded,
    small_engine,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("model"), CONFIGS["m3_short"])


@pytest.fixture(params=[False, True], ids=["in-turn", "overlapped"])
def engine(request, folder):
    return small_engine(folder, num_pages=8, overlap=request.param)


def with_params(request, **changes):
    return replace(request, params=replace(request.params, **changes))


def is_empty(engine):
    return not engine.has_work and engine.scheduler.cache.pool.num_free == engine.scheduler.cache.pool.num_pages


def test_a_stop_token_is_sent_and_nothing_after_it(engine):
    request = seeded(0, random_tokens(20), max_tokens=10)
    tokens = engine.generate([request])[0].token_ids
    stopped = engine.generate([with_params(request, stop_token_ids=(tokens[4],))])[0]
    assert (len(tokens), stopped.token_ids, stopped.finish_reason) == (10, tokens[:5], FinishReason.STOP)
    assert is_empty(engine)


def test_a_token_computed_after_a_stop_is_not_cached(engine, folder):
    request = seeded(0, random_tokens(123), max_tokens=10)
    tokens = small_engine(folder).generate([request])[0].token_ids
    engine.generate([with_params(request, stop_token_ids=(tokens[4],))])  # the stop token completes the block
    assert engine.generate([seeded(1, request.prompt_ids + tokens)])[1].num_cached_tokens == 0


def test_max_tokens_is_clamped_to_the_context(engine):
    output = engine.generate([seeded(0, random_tokens(1020), max_tokens=10**9)])[0]
    assert (engine.info.max_model_len, len(output.token_ids), output.finish_reason) == (1024, 4, FinishReason.LENGTH)


def test_a_resumed_request_goes_on_as_it_would_have(engine):
    request = seeded(0, random_tokens(120), max_tokens=20, frequency_penalty=1.5, repetition_penalty=1.5)
    whole = engine.generate([request])[0]
    for count in (1, 8, 9, 19, 20):
        rest = engine.generate([replace(request, generated_ids=whole.token_ids[:count])])[0]
        assert (rest.token_ids, rest.logprobs) == (whole.token_ids[count:], whole.logprobs[count:])
        assert rest.finish_reason is FinishReason.LENGTH and rest.num_cached_tokens <= 120
    stopped = replace(with_params(request, stop_token_ids=(9,)), generated_ids=[5, 9])
    assert answers(engine.generate([stopped])) == {0: ([], [], FinishReason.STOP)}


def test_hashes_from_the_preprocessor_name_the_same_blocks(engine):
    prompt = random_tokens(300)
    engine.generate([replace(seeded(0, prompt), cache_salt="tenant")])
    for salt, cached in (("tenant", 256), ("stranger", 0)):
        hashes = hash_blocks(root_hash(engine.info.model_identity, salt), prompt)
        assert (
            engine.generate([Request(0, prompt, block_hashes=hashes, cache_salt=salt)])[0].num_cached_tokens == cached
        )


@pytest.mark.parametrize(
    ("bad", "named"),
    [
        (Request(1, []), "prompt_token_ids is empty"),
        (Request(1, [3, 515]), "prompt_token_ids holds token 515"),
        (Request(1, [-1]), "prompt_token_ids holds token -1"),
        (Request(1, [0.5]), "prompt_token_ids must be"),
        (Request(1, [3], generated_ids=[2**32 + 3]), "generated_token_ids"),
        (Request(1, [3] * 1024), "maximum context length is 1024 tokens"),
        (Request(1, [3] * 256, block_hashes=[bytes(32)]), "block_hashes"),
        (Request(1, [3], SamplingParams(max_tokens=0)), "max_tokens"),
        (Request(1, [3], SamplingParams(temperature=float("nan"))), "temperature"),
        (Request(0, [3]), "id belongs"),
    ],
)
def test_a_bad_request_is_refused_and_disturbs_nothing(folder, bad, named):
    engine = small_engine(folder, num_pages=8)
    engine.add(seeded(0, [4, 5]))
    with pytest.raises(ValueError, match=named):
        engine.add(bad)
    assert {key: len(output.token_ids) for key, output in engine.generate([]).items()} == {0: 6}
    assert is_empty(engine)


@pytest.mark.parametrize("overlap", [False, True])
def test_nan_fails_one_request_and_its_pages_poison_no_other(tmp_path, overlap):
    save_random_checkpoint(tmp_path, CONFIGS["m3_short"])
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    tensors["language_model.model.embed_tokens.weight"][1] = torch.nan
    save_file(tensors, tmp_path / "model.safetensors")
    engine, healthy = small_engine(tmp_path, overlap=overlap), seeded(0, random_tokens(125))
    expected = answers(engine.generate([healthy]))
    outputs = engine.generate([healthy, seeded(1, [1, *random_tokens(500)])])
    assert answers(outputs) == expected | {1: ([], [], FinishReason.SAMPLING_FAILED)}
    assert answers(engine.generate([healthy])) == expected and is_empty(engine)


@pytest.mark.parametrize("seed", range(4))
def test_overlap_and_padded_decodes_give_the_answers_of_the_plain_loop(folder, seed):
    rng = random.Random(seed)
    stops = tuple(range(0, 515, 25))
    requests = invariance.workload(rng.choices([1, 100, 120, 125, 128, 250, 380], k=24))
    requests = [with_params(request, max_tokens=rng.randint(1, 40), stop_token_ids=stops) for request in requests]
    expected = invariance.solo_answers(small_engine(folder), requests)
    assert {ending for _, _, ending in expected.values()} == {FinishReason.STOP, FinishReason.LENGTH}

    engine = small_engine(folder, num_pages=7, max_num_seqs=7, max_num_batched_tokens=200, overlap=True)
    pad_as_cuda_graphs_do(engine, 7)
    queue, got, cancelled = list(requests), {request.id: ([], [], None) for request in requests}, set()
    while queue or engine.has_work:
        if queue and rng.random() < 0.5:
            engine.add(queue.pop())
        if rng.random() < 0.03 and (victim := rng.randrange(len(requests))) >= len(queue):
            engine.cancel(victim)
            cancelled.add(victim)
        for output in engine.step():
            tokens, logprobs, ending = got[output.request_id]
            assert ending is None and output.request_id not in cancelled
            got[output.request_id] = (tokens + output.token_ids, logprobs + output.logprobs, output.finish_reason)
    for key, answer in got.items():
        assert answer[0] == expected[key][0][: len(answer[0])] if key in cancelled else answer == expected[key]
    assert engine.scheduler.num_preemptions > 0 and is_empty(engine)


def test_prefill_steps_are_timed_and_decode_steps_are_not(engine):
    engine.scheduler.budget.cost_per_second = 0.0
    engine.generate([seeded(0, [5])])
    assert engine.scheduler.budget.cost_per_second == 0
    engine.generate([seeded(0, random_tokens(600))])
    assert engine.scheduler.budget.cost_per_second > 0


def test_the_largest_step_can_be_profiled_in_one_page(folder):
    engine, requests = small_engine(folder, num_pages=1), [seeded(0, random_tokens(100))]
    expected = answers(engine.generate(requests))
    for run in profile_runs(engine.runner, 500, 8, 0):
        run()
    assert answers(engine.generate(requests)) == expected


def test_the_reference_ops_run_the_same_model(folder):
    requests = [seeded(0, random_tokens(600))]
    _, logits = generate_with_logits(small_engine(folder), requests)
    _, expected = generate_with_logits(small_engine(folder, ReferenceOps(torch.device("cpu"), torch.float32)), requests)
    torch.testing.assert_close(logits[0], expected[0], rtol=0, atol=1e-4)


def test_the_engine_imports_neither_grpc_nor_transformers():
    code = "import sys, farspan.model_worker.startup.build_engine; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "farspan.model_worker.engine.core" in modules
    assert not {"grpc", "google.protobuf", "transformers"} & set(modules)
