import json
import zlib

import pytest
import torch
from safetensors.torch import load_file, save_file

from farspan.common.errors import StartupError
from farspan.model_worker.models.registry import build_model, model_spec
from farspan.model_worker.speculation.eagle3.spec import AUX_LAYERS_KEY, draft_spec
from farspan.model_worker.speculation.methods import Speculation
from tests.support.checkpoints import CONFIGS, save_random_checkpoint
from tests.support.drafts import LAYOUTS, eagle3, plain_draft_logits, save_draft
from tests.support.engines import random_tokens, seeded, small_engine

TARGET = {**CONFIGS["granitemoe"], "num_hidden_layers": 8}  # tapped at 2, 4 and 5


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    return folder, save_random_checkpoint(folder, TARGET)


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_draft_matches_plain_torch_over_transformers_hidden_states(target, tmp_path, name):
    """Through chunked prefill, a prefix hit, a batch, and drafts accepted and rejected across a page's edge."""
    folder, oracle = target
    weights = {"embed_tokens": oracle.get_input_embeddings().weight.detach()} | save_draft(tmp_path, **LAYOUTS[name])
    engine = small_engine(
        folder, speculative_config=eagle3(tmp_path, num_speculative_tokens=3), max_num_batched_tokens=99
    )
    settings = {"max_tokens": 20, "logit_bias": {3: 100.0, 4: 100.0}, "temperature": 3.0}
    requests = [seeded(0, random_tokens(245), **settings), seeded(1, random_tokens(120, 1), **settings)]
    engine.generate([seeded(9, requests[0].prompt_ids[:140], max_tokens=1)])

    sampler, calls = engine.runner.sampler, {0: [], 1: []}
    guess = sampler.sample_draft

    def recording(logits, states, positions):
        guesses = guess(logits, states, positions)
        for row, state, position, token in zip(logits, states, positions, guesses.tolist(), strict=True):
            calls[state.seed].append((position, token, row[weights["ids"]].clone()))
        return guesses

    sampler.sample_draft = recording
    outputs = engine.generate(requests)
    assert outputs[0].num_cached_tokens == 128
    for request in requests:
        output = outputs[request.id]
        assert 0 < output.num_accepted_tokens < output.num_draft_tokens
        whole = request.prompt_ids + output.token_ids
        with torch.no_grad():
            hidden = oracle(torch.tensor([whole]), output_hidden_states=True).hidden_states
        full_drafts = [calls[request.id][start : start + 3] for start in range(0, len(calls[request.id]), 3)]
        full_drafts = [draft for draft in full_drafts if draft[0][0] + 4 <= len(whole)]
        assert len(full_drafts) > 3
        for draft in full_drafts:
            (known, *_), guesses, logits = zip(*draft, strict=True)
            taps = [hidden[layer][0, : known - 1] for layer in (2, 4, 5)]
            expected = plain_draft_logits(weights, LAYOUTS[name], taps, whole[:known], guesses)
            torch.testing.assert_close(torch.stack(logits), expected, rtol=0, atol=2e-4)


def refusal(folder, **settings):
    with pytest.raises(StartupError) as caught:
        Speculation.from_flag(eagle3(folder, **settings), build_model(model_spec(TARGET)))
    assert str(folder) in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"hidden": 64}, ["width 64", "128"]),
        ({"vocab": 600}, ["600", "515"]),
        ({AUX_LAYERS_KEY: [2, 4, 8]}, ["[2, 4, 8]", "8 layers"]),
        ({AUX_LAYERS_KEY: [2, 4]}, ["fc.weight", "[128, 384]", "2 aux hidden states", "[128, 256]"]),
        ({AUX_LAYERS_KEY: "2,4,5"}, [AUX_LAYERS_KEY]),
        ({"num_hidden_layers": 2}, ["num_hidden_layers"]),
    ],
)
def test_a_draft_that_does_not_fit_is_refused_with_both_values(tmp_path, options, words):
    save_draft(tmp_path, **options)
    message = refusal(tmp_path)
    assert all(word in message for word in words), message


def test_missing_extra_and_pickled_weights_are_named(tmp_path, target):
    assert "does not describe an EAGLE3 draft" in refusal(target[0])
    save_draft(tmp_path, draft_vocab_size=200)
    path = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file({name: tensor for name, tensor in tensors.items() if name != "d2t"}, path)
    assert "lacks tensor d2t" in refusal(tmp_path)
    save_file(tensors | {"fc_norm.0.weight": torch.ones(128)}, path)
    assert "fc_norm.0.weight" in refusal(tmp_path)
    save_file(tensors | {"d2t": tensors["d2t"] + 400}, path)
    with pytest.raises(StartupError, match=r"d2t leads to token \d+; the model has 515"):
        small_engine(target[0], speculative_config=eagle3(tmp_path))
    path.rename(tmp_path / "pytorch_model.bin")
    assert "pickled" in refusal(tmp_path)


def test_taps_are_layer_inputs_unless_the_list_begins_with_one(tmp_path):
    def taps(layout, override=None, **options):
        save_draft(tmp_path, **LAYOUTS[layout], **options)
        return draft_spec(json.loads((tmp_path / "config.json").read_text()), model_spec(TARGET), override).aux_layers

    assert taps("specforge") == (2, 4, 5)
    assert taps("specforge", eagle_config={AUX_LAYERS_KEY: [1, 3, 6]}) == (2, 4, 7)
    assert taps("torchspec", **{AUX_LAYERS_KEY: [2, 3, 6]}) == (2, 3, 6)
    assert taps("speculators", **{AUX_LAYERS_KEY: [1, 3, 6]}) == (1, 3, 6)
    assert taps("specforge", (1, 3, 6), **{AUX_LAYERS_KEY: [1, 2, 3]}) == (1, 3, 6)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("ngram", "not JSON"),
        ("[]", "JSON object"),
        ("{}", '"method"'),
        ('{"method": "medusa"}', "medusa"),
        ('{"method": ["ngram"]}', '"method"'),
        ('{"method": "eagle3"}', '"model"'),
        ('{"method": "ngram", "model": "x"}', '"model"'),
        ('{"method": "ngram", "tokens": 3}', "unknown key 'tokens'"),
        ('{"method": "ngram", "num_speculative_tokens": 33}', "1 to 32"),
        ('{"method": "ngram", "num_speculative_tokens": true}', "not true"),
        ('{"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 4}', "prompt_lookup_max"),
    ],
)
def test_bad_settings_name_the_key(text, words):
    with pytest.raises(StartupError, match="--speculative-config") as caught:
        Speculation.from_flag(text, build_model(model_spec(TARGET)))
    assert words in str(caught.value)


def identity_of(folder, **settings):
    return Speculation.from_flag(eagle3(folder, **settings), build_model(model_spec(TARGET))).method.identity()


def test_the_identity_of_a_drafts_cache_follows_its_weights_and_aux_layers_and_not_its_place(tmp_path):
    def identity(name, **settings):
        return identity_of(tmp_path / name, **settings)

    for name in "abc":
        save_draft(tmp_path / name)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "c/model.safetensors").items()}
    tensors["fc.weight"][5, 5] += 1
    save_file(tensors, tmp_path / "c/model.safetensors")
    assert identity("a") == identity("b")
    assert len({identity("a"), identity("c"), identity("a", **{AUX_LAYERS_KEY: [2, 4, 6]})}) == 3


@pytest.mark.parametrize(
    ("layout", "identity"),
    [
        ("specforge", "10cd42858e6aa7dde89b2f0b768b932d"),
        ("torchspec", "2f3066b508e17f91d0d0792edb9b6f7c"),
        ("speculators", "97d106f666ee41079d1008244bfb8d72"),
    ],
)
def test_a_drafts_identity_is_that_of_the_first_release(tmp_path, layout, identity):
    """It names the folder of KV blocks on disk."""
    save_draft(tmp_path, **LAYOUTS[layout])
    tensors = load_file(tmp_path / "model.safetensors")
    for name, tensor in tensors.items():  # random values could differ between versions of torch
        tensors[name] = torch.full(tensor.shape, zlib.crc32(name.encode()) % 251 * tensor.is_floating_point()).to(
            tensor
        )
    save_file(tensors, tmp_path / "model.safetensors")
    assert identity_of(tmp_path) == identity
