"""Logits from the whole engine, on the tuned CPU kernels, against transformers in float32."""

import json
import shutil

import pytest
import torch

from farspan.checkpoint.files import resolve_checkpoint
from tests.support.checkpoints import CONFIGS, m3_config, save_random_checkpoint, write_config
from tests.support.engines import random_tokens, small_engine
from tests.support.parity import FLOAT32_TOLERANCE, assert_close_in_bfloat16, run, worst_error

TEXT = (
    "The lighthouse keeper counted the steps every evening, all 217 of them, and wrote the number in a book. "
    "def total(steps):\n    return sum(step.height for step in steps)\n"
) * 3


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "m3"])
def test_random_checkpoints_match_transformers(name, tmp_path):
    model = save_random_checkpoint(tmp_path, CONFIGS[name], max_shard_size="300KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    prompts = [random_tokens(length, length) for length in (1, 125, 700)]
    assert worst_error(model, run(small_engine(tmp_path, max_num_batched_tokens=300), prompts)) < FLOAT32_TOLERANCE
    assert_close_in_bfloat16(model, run(small_engine(tmp_path, dtype="bfloat16"), prompts))


@pytest.fixture(scope="module")
def m3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("m3")
    return folder, save_random_checkpoint(folder, CONFIGS["m3"])


M3_PROMPT = random_tokens(3580)  # its output crosses into the 29th block


@pytest.mark.parametrize("spelling", ["config.json", "saved_config.json"])
def test_m3_matches_transformers_far_beyond_sixteen_blocks(m3, spelling, tmp_path):
    folder, model = m3
    shutil.copy(folder / "model.safetensors", tmp_path)
    write_config(tmp_path, json.loads((folder / spelling).read_text()))
    assert worst_error(model, run(small_engine(tmp_path), [M3_PROMPT])) < FLOAT32_TOLERANCE


def test_m3_in_bfloat16_stays_close(m3):
    folder, model = m3
    assert_close_in_bfloat16(model, run(small_engine(folder, dtype="bfloat16"), [M3_PROMPT], 24))


@pytest.mark.slow
def test_m3_parity_fails_with_selection_switched_off(m3, tmp_path):
    folder, model = m3
    shutil.copy(folder / "model.safetensors", tmp_path)
    engine = small_engine(write_config(tmp_path, m3_config({"sparse_topk_blocks": 32})))
    assert worst_error(model, run(engine, [M3_PROMPT[:2000]])) < FLOAT32_TOLERANCE
    assert worst_error(model, run(engine, [M3_PROMPT])) > 100 * FLOAT32_TOLERANCE


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
@pytest.mark.slow
def test_real_models_match_transformers(name):
    import transformers

    folder = resolve_checkpoint(name, weights=True)
    prompt = transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)
    assert len(prompt) > 128
    results = {  # Greedy, so that both precisions go on alike and the oracle runs once.
        dtype: run(small_engine(folder, num_pages=2, dtype=dtype), [prompt], temperature=0)
        for dtype in ("float32", "bfloat16")
    }
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert worst_error(model, results["float32"]) < FLOAT32_TOLERANCE
    assert_close_in_bfloat16(model, results["bfloat16"])
