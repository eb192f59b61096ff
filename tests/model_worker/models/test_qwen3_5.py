"""Qwen3.5 and Qwen3-Next against transformers, on one rank and on two, and in their releases' formats."""

import functools
import json

import pytest
import torch

from farspan.common.errors import StartupError
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.models.registry import model_spec
from farspan.model_worker.startup.build_engine import start_engine
from farspan.model_worker.tools.plan import make_plan
from tests.support.checkpoints import held_weight_bytes, write_config
from tests.support.engines import random_tokens
from tests.support.hybrid import RECURRENT, hybrid_engine, save_recurrent
from tests.support.parity import FLOAT32_TOLERANCE, assert_close_in_bfloat16, run, worst_error
from tests.support.quantized_checkpoints import save_spelled
from tests.support.ranks import config_of, run_case, start_group

PROMPT = random_tokens(380)
LARGE_MATRICES = r".*layers\.\d+\..*(_proj|in_proj_(qkv|z|qkvz))"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, save_recurrent(folder, name)

    return save


@pytest.mark.parametrize("name", RECURRENT)
def test_a_random_checkpoint_matches_transformers(saved, name):
    folder, oracle = saved(name)
    engine = hybrid_engine(folder, max_num_batched_tokens=300)
    assert worst_error(oracle, run(engine, [PROMPT[:1], PROMPT])) < FLOAT32_TOLERANCE
    assert_close_in_bfloat16(oracle, run(hybrid_engine(folder, dtype="bfloat16"), [PROMPT]))
    respelled = model_spec(json.loads((folder / "saved_config.json").read_text()))
    assert respelled == model_spec(RECURRENT[name])
    planned = make_plan(WorkerConfig(str(folder), "cpu", dtype="float32")).layout(1).footprint
    model = engine.runner.executor.model
    assert planned.weight_bytes == held_weight_bytes(model)
    assert planned.page_bytes + planned.bounded.page_bytes == held_weight_bytes(model.new_caches(1))


@pytest.mark.parametrize(
    ("name", "spelling"), [("qwen3_5", "makers-fp8"), ("qwen3_5_moe", "modelopt-nvfp4"), ("qwen3_next", "makers-fp8")]
)
def test_a_quantized_release_loads(saved, name, spelling, tmp_path):
    plain = save_spelled(saved(name)[0], tmp_path, spelling, LARGE_MATRICES)
    logits, expected = (run(hybrid_engine(folder), [PROMPT[:140]], 2)[0][1] for folder in (tmp_path, plain))
    assert (logits - expected).abs().max() < FLOAT32_TOLERANCE * expected.std()


@pytest.mark.slow
def test_two_ranks_match_one(saved, tmp_path):
    save_spelled(saved("qwen3_5")[0], tmp_path / "fp8", "makers-fp8", LARGE_MATRICES)
    cases = [(saved("qwen3_5_moe")[0], True), (saved("qwen3_next")[0], False), (tmp_path / "fp8", False)]
    with start_group(2, tmp_path) as group:
        for folder, expert_parallel in cases:
            report = group.run(folder, [[210], [210]], enable_expert_parallel=expert_parallel)
            (cold,), (cached,) = report["batches"]
            assert cold == cached and report["cached_tokens"] == [0, 128]
            expected = torch.tensor(run_case(config_of(folder), [[210]])["batches"][0][0]["logits"])
            assert (torch.tensor(cold["logits"]) - expected).abs().max() < FLOAT32_TOLERANCE * expected.std()


def test_plan_counts_the_parameters_and_the_state_of_the_27b_model(tmp_path):
    sizes = {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64, "vocab_size": 248320}
    sizes |= {"num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256, "layer_types": None}
    sizes |= {"linear_num_key_heads": 16, "linear_num_value_heads": 48}
    sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    plan = make_plan(WorkerConfig(str(write_config(tmp_path, RECURRENT["qwen3_5_text"] | sizes))), 80 << 30)
    assert "26.90 billion parameters" in plan.describe() and plan.rank_counts == [1, 2, 4, 8]
    assert plan.layout(1).footprint.bounded.page_bytes == 48 * 4 * (48 * 128 * 128 + 3 * 10240)


def test_states_that_do_not_fit_are_refused_with_the_number_that_does(tmp_path):
    folder, state_bytes = write_config(tmp_path, RECURRENT["qwen3_5_text"]), 2 * 4 * (6 * 64 * 32 + 3 * 448)
    settings = {"load_format": "dummy", "kv_cache_memory_bytes": 25 * state_bytes, "max_model_len": 128}

    def start(**more):
        return start_engine(WorkerConfig(str(folder), "cpu", **settings, **more), warm_up=False)

    with pytest.raises(StartupError, match=r"recurrent states: --max-num-seqs 11 needs .* holds 10$"):
        start(max_num_seqs=11)
    assert start(max_num_seqs=10).scheduler.cache.bounded_pool.num_pages == 24
    assert start().scheduler.cache.bounded_pool.num_pages == 12


@pytest.mark.parametrize(
    "setting",
    [{"attn_output_gate": False}, {"output_gate_type": "sigmoid"}, {"linear_num_value_heads": 5}, {"attn_softcap": 5}],
)
def test_a_setting_that_changes_the_maths_is_refused_by_name(setting):
    with pytest.raises(StartupError, match=next(iter(setting))):
        model_spec(RECURRENT["qwen3_5_text"] | setting)
