"""The engine on a GPU, with random weights: no network, gRPC or transformers."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks.gpu.sizes import sized
from farspan.kernels.reference.backend import ReferenceOps
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.startup.build_engine import start_engine
from tests.support import invariance
from tests.support.checkpoints import CONFIGS, write_config
from tests.support.engines import answers, generate_with_logits, random_tokens, relative_errors, seeded, small_engine

pytestmark = pytest.mark.gpu

gpu_engine = partial(small_engine, device="cuda", dtype="bfloat16")


@pytest.fixture(scope="module", params=["granitemoe", "m3_short"])
def case(request, tmp_path_factory):
    """The expected answers come from single requests, with neither graphs nor overlap."""
    new_engine = partial(gpu_engine, write_config(tmp_path_factory.mktemp("model"), CONFIGS[request.param]))
    requests = invariance.workload()
    return new_engine, requests, invariance.solo_answers(new_engine(enforce_eager=True, overlap=False), requests)


def test_graphs_and_overlap_give_the_bits_of_eager_steps(case):
    new_engine, requests, expected = case
    engine = new_engine(max_num_seqs=14, enable_prefix_caching=False)
    for count in (1, 3, 8, 14):
        assert answers(engine.generate(requests[-count:])) == {it.id: expected[it.id] for it in requests[-count:]}


def test_batch_mates_and_chunk_sizes_change_nothing(case):
    invariance.check_batches_and_chunks(*case)


def test_prefix_hits_change_nothing(case):
    invariance.check_prefix_hits(*case)


def test_preemption_changes_nothing(case):
    invariance.check_preemption(case[0])


@pytest.mark.parametrize("enforce_eager", [False, True])
def test_a_step_never_waits_for_the_device(case, enforce_eager):
    """The engine waits only on the event of the step before, which this mode does not count."""
    new_engine, requests, expected = case
    engine = new_engine(enforce_eager=enforce_eager, max_num_batched_tokens=300, enable_prefix_caching=False)
    engine.generate(requests)  # compiles
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = engine.generate(requests)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert answers(outputs) == expected


@pytest.mark.parametrize("name", ["llama3", "granitemoe", "qwen3", "qwen3_moe", "m3_short", "m3"])
def test_logits_agree_with_the_reference_ops(name, tmp_path):
    folder = write_config(tmp_path, CONFIGS[name])
    prompts = [random_tokens(length, length) for length in ((2600, 3000) if name == "m3" else (5, 126, 700))]
    # The bias makes both engines draw token 7, so that they decode the same sequence.
    requests = [seeded(n, prompt, max_tokens=8, logit_bias={7: 100.0}) for n, prompt in enumerate(prompts)]
    reference = ReferenceOps(torch.device("cuda", 0), torch.bfloat16)
    _, logits = generate_with_logits(gpu_engine(folder), requests)
    _, expected = generate_with_logits(gpu_engine(folder, reference, enforce_eager=True), requests)
    errors = torch.cat([relative_errors(logits[seed], expected[seed]) for seed in expected])
    assert errors.median() < 0.03  # rounding flips a close choice of expert or block at a few positions


@pytest.mark.whole_gpu
def test_the_cache_is_sized_from_the_memory_utilization(tmp_path):
    total = torch.cuda.mem_get_info()[1]
    folder, share = write_config(tmp_path, CONFIGS["m3_short"]), 0.5
    engine = start_engine(WorkerConfig(str(folder), "cuda", load_format="dummy", gpu_memory_utilization=share))
    assert len(engine.generate([seeded(0, random_tokens(20_000))])[0].token_ids) == 6
    assert share * total - sized(4 << 30, 1 << 30) < torch.cuda.memory_reserved() <= share * total


class Counting:
    """A grammar, and its matcher, in which each token is 37 more than the last."""

    is_slow = False

    def __init__(self):
        self.next = 3

    def start(self, stop_token_ids):
        return Counting()

    def accept(self, token_id):
        self.next = token_id + 37
        return True

    def fill(self, bits):
        bits.view("u4")[self.next // 32] = 1 << self.next % 32


def test_a_grammar_sees_each_token_before_the_next_mask_and_disturbs_no_other_row(case):
    new_engine, requests, expected = case
    outputs = new_engine().generate([*requests, seeded(999, random_tokens(125), grammar=Counting())])
    assert outputs.pop(999).token_ids == list(range(3, 200, 37))
    assert answers(outputs) == expected


def test_a_prompts_logprobs_are_those_of_its_generation(case):
    engine, start = case[0](max_num_batched_tokens=150), random_tokens(100)
    reply = engine.generate([seeded(0, start, max_tokens=70)])[0]
    scores = engine.generate([seeded(1, start + reply.token_ids, num_prompt_logprobs=5)])[1].prompt_logprobs
    assert [replace(it, rank=0) for it in scores[99:]] == reply.logprobs
