"""Quantized checkpoints through the engine. transformers is the oracle, on the values that compressed-tensors gives."""

import json
import logging
from functools import partial

import pytest
import torch

from farspan.kernels.reference.backend import ReferenceOps
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.tools.plan import make_plan
from tests.support import invariance
from tests.support.checkpoints import CONFIGS, held_weight_bytes, m3_config, save_random_checkpoint, write_config
from tests.support.drafts import LAYOUTS, eagle3, save_draft
from tests.support.engines import answers, generate_with_logits, random_tokens, relative_errors, seeded, small_engine
from tests.support.quantized_checkpoints import M3_EXPERTS, M3_MIXTURE, save_as_m31, save_quantized

M31 = m3_config({"sparse_attention_freq": [1] * 3, "sparse_disable_index_value": [1] * 3}, rope_theta=1e7)


def reference():
    return ReferenceOps(torch.device("cpu"), torch.float32)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    save_random_checkpoint(folder := tmp_path_factory.mktemp("m3"), CONFIGS["m3_short"])
    return folder


@pytest.fixture(scope="module")
def mixed(original, tmp_path_factory):
    return save_quantized(original, tmp_path_factory.mktemp("mixed"), M3_MIXTURE).parent


def check_matches_transformers(engine, folder, length=40):
    import transformers

    model_class = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    model, prompt = model_class.from_pretrained(folder / "dequantized", dtype=torch.float32), random_tokens(length)
    outputs, logits = generate_with_logits(engine, [seeded(0, prompt, max_tokens=2)])
    with torch.no_grad():
        token_ids = torch.tensor([prompt + outputs[0].token_ids[:-1]])
        expected = model(input_ids=token_ids, logits_to_keep=len(logits[0])).logits[0]
    assert (logits[0] - expected).abs().max() < 1e-4 * expected.std()


@pytest.mark.slow
def test_m31_in_its_published_format_matches_transformers_past_sixteen_blocks(tmp_path):
    save_random_checkpoint(tmp_path / "original", M31)
    save_as_m31(tmp_path / "original", tmp_path)
    engine = small_engine(tmp_path, language_model_only=True)
    check_matches_transformers(engine, tmp_path, 2400)
    model = engine.runner.executor.model
    moe = model.layers[1].mlp
    assert (str(moe.experts.down_format), str(moe.shared_expert.down_format)) == ("NVFP4", "MXFP8")
    planned = make_plan(WorkerConfig(str(tmp_path), "cpu", dtype="float32", language_model_only=True)).layout(1)
    assert planned.footprint.weight_bytes == held_weight_bytes(model)


def test_formats_mix_with_nothing_widened(mixed, caplog):
    engine = small_engine(mixed)
    check_matches_transformers(engine, mixed)
    assert "Not kept quantized" not in caplog.text
    layer = engine.runner.executor.model.layers[1]
    assert [it.format and it.format.code for it in layer.self_attn.qkv_proj.weights] == ["int4", "e4m3", None]
    assert (layer.mlp.experts.gate_up_format.code, layer.mlp.experts.down_format.code) == ("e2m1", "int4")


@pytest.mark.parametrize("spelling", ["nvfp4", "int8-channel"])
def test_a_shared_expert_like_the_routed_ones_is_cut_and_padded_to_join_them(original, tmp_path, spelling):
    save_quantized(original, tmp_path, {rf"{M3_EXPERTS}|.*shared_experts.*": spelling})
    engine = small_engine(tmp_path, reference())
    check_matches_transformers(engine, tmp_path)
    assert engine.runner.executor.model.layers[1].mlp.experts.count == 10


def test_what_cannot_stay_as_stored_is_logged_and_planned(original, tmp_path, caplog):
    spellings = {r".*1.block_sparse_moe.experts.0.w1": "nvfp4", r".*experts.1.w2": "int4-16", M3_EXPERTS: "int4"}
    save_quantized(original, tmp_path, spellings | {r".*moe\.gate": "fp8-channel"})
    with caplog.at_level(logging.WARNING):
        check_matches_transformers(small_engine(tmp_path, reference()), tmp_path)
    plan = make_plan(WorkerConfig(str(tmp_path), "cpu")).describe()
    for note in ("differ in format: language_model.model.layers.1", "w1.weight and 15 more", "groups of 16 inputs"):
        assert note in caplog.text and note in plan
    assert "vision towers run unquantized" in caplog.text


@pytest.mark.slow
def test_a_mixed_checkpoint_is_invariant(mixed):
    new_engine, requests = partial(small_engine, mixed, dtype="bfloat16"), invariance.workload([1, 129, 385])
    expected = invariance.solo_answers(new_engine(), requests)
    invariance.check_batches_and_chunks(new_engine, requests, expected, budgets=(2048, 37))
    invariance.check_prefix_hits(new_engine, requests, expected)


def test_a_draft_borrows_a_quantized_embedding(mixed, tmp_path):
    save_draft(tmp_path, **LAYOUTS["specforge"])
    requests, draft = [seeded(0, random_tokens(20))], eagle3(tmp_path, eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    engine, plain = (small_engine(it, speculative_config=draft) for it in (mixed, mixed / "dequantized"))
    assert answers(engine.generate(requests)) == answers(small_engine(mixed).generate(requests))
    rows = [it.runner.executor.draft_model.embedding(torch.arange(515)) for it in (engine, plain)]
    assert torch.equal(*rows)


def test_quantizing_at_load_shrinks_the_model_keeps_it_close_and_changes_its_identity(tmp_path):
    write_config(tmp_path, CONFIGS["llama3"] | {"intermediate_size": 200, "num_hidden_layers": 1})  # which is padded
    engines = {
        it: small_engine(tmp_path, reference(), quantization=it) for it in (None, "int8", "fp8", "int4", "nvfp4")
    }
    first = {
        it: generate_with_logits(engines[it], [seeded(0, random_tokens(30), max_tokens=1)])[1][0] for it in engines
    }
    sizes = {it: held_weight_bytes(engines[it].runner.executor.model) for it in engines}
    for flag, error, size in (("int8", 0.03, 0.3), ("fp8", 0.15, 0.65), ("int4", 0.5, 0.25), ("nvfp4", 0.5, 0.25)):
        assert error / 20 < relative_errors(first[flag], first[None])[0] < error
        assert sizes[flag] < size * sizes[None]
    assert len({engine.info.model_identity for engine in engines.values()}) == len(engines)
