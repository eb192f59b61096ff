import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from farspan.common.errors import StartupError
from farspan.model_worker.loading.quantization.kept import KeptFormats
from farspan.model_worker.models.registry import build_model, model_spec
from tests.support.checkpoints import (
    CONFIGS,
    MXFP8_CONFIG,
    held_weight_bytes,
    save_as_mxfp8,
    save_random_checkpoint,
    write_config,
)
from tests.support.engines import generate_with_logits, random_tokens, relative_errors, seeded, small_engine
from tests.support.quantized_checkpoints import edit_tensors

WEIGHT = "language_model.model.layers.1.block_sparse_moe.experts.3.w2.weight"
SCALES = WEIGHT + "_scale_inv"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("m3")
    save_random_checkpoint(folder, CONFIGS["m3"])
    return folder


@pytest.fixture(scope="module")
def published(original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mxfp8")
    save_as_mxfp8(original, folder)
    return folder


def reply(engine, length=150):
    """The tokens that the model saw, and its logits for the last few."""
    prompt = random_tokens(length)
    outputs, logits = generate_with_logits(engine, [seeded(0, prompt)])
    return [*prompt, *outputs[0].token_ids[:-1]], logits[0]


def weight_bytes(engine):
    return held_weight_bytes(engine.runner.executor.model)


def test_the_published_layout_matches_transformers_on_the_dequantized_weights(published):
    import transformers

    model_class = getattr(transformers, CONFIGS["m3"]["architectures"][0])
    model = model_class.from_pretrained(published / "dequantized", dtype=torch.float32)
    token_ids, logits = reply(small_engine(published), 2400)
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([token_ids]), logits_to_keep=len(logits)).logits[0]
    assert (logits - expected).abs().max() < 1e-4 * expected.std()


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("m3_short", r"language_model.*(_proj|\.w[123])\.weight"),  # its shared expert is cut and padded
        ("m3", r"language_model.*(q_proj|o_proj|w1|embed_tokens|lm_head|moe\.gate)\.weight"),  # parts of packs
        ("granitemoe", r".*(_proj|_linear|embed_tokens)\.weight"),  # stacks of experts, and a tied head
    ],
)
def test_any_choice_of_quantized_tensors_loads(name, pattern, tmp_path):
    save_random_checkpoint(tmp_path / "original", CONFIGS[name])
    plain = small_engine(save_as_mxfp8(tmp_path / "original", tmp_path / "mxfp8", re.compile(pattern)))
    quantized = small_engine(tmp_path / "mxfp8")
    (_, logits), (_, expected) = reply(quantized), reply(plain)
    assert (logits - expected).abs().max() < 1e-4 * expected.std()
    assert weight_bytes(quantized) < weight_bytes(plain)


def test_quantizing_at_load_keeps_the_tensors_of_the_release_in_eight_bits(original, published):
    plain, quantized = (small_engine(original, dtype="bfloat16", quantization=it) for it in (None, "mxfp8"))
    assert weight_bytes(quantized) == weight_bytes(small_engine(published, dtype="bfloat16"))
    assert weight_bytes(quantized) < 0.6 * weight_bytes(plain)
    (_, logits), (_, expected) = reply(quantized), reply(plain)
    assert 0.005 < relative_errors(logits, expected)[0] < 0.3


def test_values_that_are_already_mxfp8_survive_quantizing(published):
    _, logits = reply(small_engine(published / "dequantized", quantization="mxfp8"))
    _, expected = reply(small_engine(published, quantization="mxfp8"))
    assert (logits - expected).abs().max() < 1e-4 * expected.std()


def test_a_matrix_whose_rows_are_not_whole_blocks_is_left_unquantized(tmp_path):
    config = CONFIGS["llama3"] | {"intermediate_size": 200}
    names = KeptFormats.choose(build_model(model_spec(config)), {}, None, "mxfp8").formats
    assert len(names) == 8 and all("self_attn" in name for name in names)
    assert reply(small_engine(write_config(tmp_path, config), quantization="mxfp8"))[1].isfinite().all()


def test_an_fp8_cache_holds_twice_the_tokens_and_stays_close(original):
    plain, fp8 = (small_engine(original, dtype="bfloat16", kv_cache_dtype=it) for it in ("auto", "fp8"))
    assert fp8.scheduler.cache.pool.num_pages == 2 * plain.scheduler.cache.pool.num_pages
    assert 0.001 < relative_errors(reply(fp8)[1], reply(plain)[1])[0] < 0.3


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda t: t.pop(SCALES), f"lacks tensor {SCALES}"),
        (lambda t: t.update({SCALES: t[SCALES].T.contiguous()}), f"{SCALES} is U8 of shape [2, 128]; its module"),
        (lambda t: t.update({SCALES: t[SCALES].float()}), f"{SCALES} is F32"),
        (lambda t: t.update({WEIGHT: t[WEIGHT].bfloat16()}), f"{WEIGHT} is BF16, which is not quantized"),
        (lambda t: t.update({WEIGHT: t[WEIGHT].view(torch.float8_e5m2)}), f"{WEIGHT} is F8_E5M2"),
        (lambda t: t.pop(WEIGHT), f"lacks tensor {WEIGHT}"),
    ],
)
def test_bad_scales_name_their_tensor(published, tmp_path, edit, cause):
    with pytest.raises(StartupError, match=re.escape(cause)):
        small_engine(edit_tensors(published, tmp_path, edit))


def test_scales_need_a_config_that_says_what_they_mean(published, tmp_path):
    shutil.copy(published / "model.safetensors", write_config(tmp_path, CONFIGS["m3"]))
    with pytest.raises(StartupError, match=r"is F8_E4M3, but config\.json has no quantization_config"):
        small_engine(tmp_path)


def test_the_identity_follows_every_byte_and_every_precision(original, published, tmp_path):
    def flip(name):
        def edit(tensors):
            tensors[name] = tensors[name].clone()
            tensors[name].view(torch.uint8)[77, 1] ^= 1

        return edit

    engines = [
        small_engine(original),
        small_engine(original, quantization="mxfp8"),
        small_engine(original, kv_cache_dtype="fp8"),
        small_engine(published),
        small_engine(edit_tensors(published, tmp_path / "code", flip(WEIGHT))),
        small_engine(edit_tensors(published, tmp_path / "scale", flip(SCALES))),
    ]
    assert len({engine.info.model_identity for engine in engines}) == len(engines)


def test_the_identity_does_not_follow_the_files_or_flags_that_change_nothing(published, tmp_path):
    tensors = load_file(published / "model.safetensors")
    files = {name: f"{number % 3}.safetensors" for number, name in enumerate(tensors)}
    write_config(tmp_path, {"quantization_config": MXFP8_CONFIG} | CONFIGS["m3"])
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, tmp_path / file)
    resharded = small_engine(tmp_path, quantization="mxfp8", enable_expert_parallel=True, max_num_seqs=2)
    assert resharded.info.model_identity == small_engine(published).info.model_identity
