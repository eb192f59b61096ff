"""Logits from the whole engine, on the tuned CPU kernels, against transformers in float32."""

import json
import shutil
from functools import lru_cache

import pytest
import torch

from farspan.checkpoint.files import resolve_checkpoint
from tests.support.checkpoints import CONFIGS, m3_config, save_random_checkpoint, write_config
from tests.support.engines import generate_with_logits, random_tokens, relative_errors, seeded, small_engine

FLOAT32_TOLERANCE = 1e-4  # on every logit, as a share of the logits' spread
# On a position's RMS error, which is 1.4 for unrelated logits. Rounding may flip a close choice of expert, and in these
# small models one expert is a large part of a layer.
BFLOAT16_MEDIAN, BFLOAT16_WORST, BFLOAT16_WORST_WITH_EXPERTS = 0.03, 0.1, 0.7

TEXT = (
    "The lighthouse keeper counted the steps every evening, all 217 of them, and wrote the number in a book. "
    "def total(steps):\n    return sum(step.height for step in steps)\n"
) * 3


def run(engine, prompts, max_tokens=8, **sampling):
    """For each prompt, the tokens that the model saw, and our logits for the last `max_tokens` of them."""
    requests = [seeded(number, prompt, max_tokens=max_tokens, **sampling) for number, prompt in enumerate(prompts)]
    outputs, logits = generate_with_logits(engine, requests)
    return [((*prompt, *outputs[number].token_ids[:-1]), logits[number]) for number, prompt in enumerate(prompts)]


@lru_cache(maxsize=1)
@torch.no_grad()
def oracle_logits(model, token_ids, count):
    return model(input_ids=torch.tensor([token_ids]), logits_to_keep=count).logits[0]


def worst_error(model, results):
    pairs = [(logits, oracle_logits(model, token_ids, len(logits))) for token_ids, logits in results]
    return max(((logits - expected).abs().max() / expected.std()).item() for logits, expected in pairs)


def assert_close_in_bfloat16(model, results):
    errors = [relative_errors(logits, oracle_logits(model, token_ids, len(logits))) for token_ids, logits in results]
    has_experts = any("expert" in name or "moe" in name for name in model.state_dict())
    assert torch.cat(errors).median() < BFLOAT16_MEDIAN
    assert torch.cat(errors).max() < (BFLOAT16_WORST_WITH_EXPERTS if has_experts else BFLOAT16_WORST)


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
