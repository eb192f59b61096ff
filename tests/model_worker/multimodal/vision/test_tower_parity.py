"""Logits from the whole engine for prompts with pictures, on the tuned CPU kernels, against transformers in float32."""

import shutil

import pytest
import torch

from farspan.checkpoint.files import read_json, resolve_checkpoint
from farspan.kernels.cpu.backend import CpuOps
from farspan.model_worker.models.registry import model_spec
from farspan.model_worker.multimodal.vision import load_tower, tower, tower_spec
from tests.support.engines import generate_with_logits, relative_errors, small_engine
from tests.support.vision_prompts import Picture, idefics3_inputs, m3_inputs, media_request, tile

FLOAT32_TOLERANCE = 1e-4  # on every logit, as a share of the logits' spread
BFLOAT16_TOLERANCE = 0.03  # on the RMS error of the median position

M3_PROMPTS = {
    "images": [5, Picture(28, 28), Picture(84, 140, seed=1), 9, Picture(280, 196, seed=2), 3],
    "video of three segments and an odd length": [4, Picture(56, 84, frames=19), 6],
    "video and image": [Picture(84, 56, frames=8), 100, Picture(112, 112, seed=1), Picture(28, 56, 3, seed=2), 1],
}


def logits_of_both(checkpoint, parts, oracle_inputs, **settings):
    folder, model = checkpoint
    request = media_request(0, parts, max_tokens=4, temperature=0.0)
    outputs, logits = generate_with_logits(small_engine(folder, **settings), [request])
    pictures = [part for part in parts if isinstance(part, Picture)]
    inputs = oracle_inputs(pictures, read_json(folder / "preprocessor_config.json"))
    with torch.no_grad():
        token_ids = torch.tensor([[*request.prompt_ids, *outputs[0].token_ids[:-1]]])
        return logits[0], model(input_ids=token_ids, **inputs).logits[0, -4:]


def worst_error(got, want):
    return ((got - want).abs().max() / want.std()).item()


@pytest.mark.parametrize("name", M3_PROMPTS)
def test_m3_matches_transformers(m3, name):
    assert worst_error(*logits_of_both(m3, M3_PROMPTS[name], m3_inputs)) < FLOAT32_TOLERANCE


def test_m3_matches_under_the_config_that_transformers_saves(m3, tmp_path):
    folder = shutil.copytree(m3[0], tmp_path / "saved")
    (folder / "saved_config.json").replace(folder / "config.json")
    assert worst_error(*logits_of_both((folder, m3[1]), M3_PROMPTS["video and image"], m3_inputs)) < FLOAT32_TOLERANCE


def test_m3_matches_when_its_mlps_take_several_rounds(m3, monkeypatch):
    monkeypatch.setattr(tower, "ROUND_PATCHES", 50)  # not a whole number of tokens
    assert worst_error(*logits_of_both(m3, M3_PROMPTS["images"], m3_inputs)) < FLOAT32_TOLERANCE


def test_idefics3_matches_transformers(idefics3):
    parts = [3, tile(0), tile(1), 7, tile(2), 2]
    assert worst_error(*logits_of_both(idefics3, parts, idefics3_inputs)) < FLOAT32_TOLERANCE


def test_bfloat16_stays_close(m3, idefics3):
    for case in ((m3, M3_PROMPTS["images"], m3_inputs), (idefics3, [3, tile(0), 2], idefics3_inputs)):
        assert relative_errors(*logits_of_both(*case, dtype="bfloat16")).median() < BFLOAT16_TOLERANCE


@pytest.mark.slow
def test_smolvlm_sees_a_tile_as_transformers_does():
    """Real weights have outliers, which random ones do not."""
    from safetensors import safe_open
    from transformers import Idefics3ForConditionalGeneration

    folder, picture = resolve_checkpoint("HuggingFaceTB/SmolVLM-256M-Instruct", weights=True), Picture(512, 512)
    config = read_json(folder / "config.json")
    spec, weights = tower_spec(folder, config, model_spec(config)), safe_open(folder / "model.safetensors", "pt")
    got = load_tower(spec, CpuOps(torch.float32), weights.get_tensor).forward(picture.pixels)
    model = Idefics3ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32).model
    (pixels,) = idefics3_inputs([picture], read_json(folder / "preprocessor_config.json"))["pixel_values"]
    with torch.no_grad():
        want = model.connector(model.vision_model(pixels).last_hidden_state)[0]
    assert relative_errors(got, want).max() < FLOAT32_TOLERANCE
