"""What is read from a checkpoint's config files, and what is refused there and in an item."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from farspan.common.errors import StartupError
from farspan.kernels.formats.row_major import RowMajorSizes
from farspan.model_worker.models.registry import model_spec
from farspan.model_worker.multimodal.vision import tower_shapes, tower_spec, tower_table
from farspan.model_worker.multimodal.vision.patches import patch_grid
from tests.support.checkpoints import CONFIGS, m3_config, write_config
from tests.support.engines import answers, small_engine
from tests.support.vision_checkpoints import IDEFICS3, M3
from tests.support.vision_prompts import Picture, media_request, tile


def spec_of(folder, config, **vision):
    config = {**config, "vision_config": {**config["vision_config"], **vision}} if vision else config
    return tower_spec(folder, config, model_spec(config))


def test_a_text_model_has_no_tower(tmp_path):
    assert spec_of(tmp_path, CONFIGS["llama3"]) is None
    assert spec_of(tmp_path, {**M3, "vision_config": None}) is None


def test_the_defaults_are_the_published_m3(tmp_path):
    spec = spec_of(tmp_path, {**m3_config(hidden_size=6144), "vision_config": {}, "projector_hidden_size": None})
    table = tower_table(spec)
    assert table["vision_tower.vision_model.embeddings.patch_embedding.weight"].shape == (1280, 3, 2, 14, 14)
    assert table["vision_tower.vision_model.encoder.layers.31.mlp.fc2.weight"].shape == (1280, 5120)
    assert table["patch_merge_mlp.linear_1.weight"].shape == (6144, 24576)
    assert 1.73e9 < sum(it.weight_bytes(RowMajorSizes(torch.bfloat16)) for it in tower_shapes(spec)) < 1.74e9
    assert patch_grid(spec, (8, 2016, 2016, 3)) == (4, 144, 144)


def test_multiplications_count_every_product(tmp_path):
    spec, patches = spec_of(tmp_path, IDEFICS3), 64
    layer = 4 * 128 * 128 + 2 * 128 * 200 + 2 * patches * 128
    assert spec.multiplications(patches) == patches * (768 * 128 + 2 * layer) + 4 * (16 * 128) * 128


@pytest.mark.parametrize(
    ("config", "vision", "named"),
    [
        (M3, {"hidden_act": "quick_gelu"}, "vision_config.hidden_act"),
        (M3, {"num_attention_heads": 3}, "vision_config.num_attention_heads"),
        (M3, {"num_attention_heads": 1}, "heads of at most 128"),
        (M3, {"num_channels": 1}, "vision_config.num_channels"),
        (M3, {"patch_size": "14"}, "vision_config.patch_size"),
        (IDEFICS3, {"image_size": 96}, "vision_config.image_size"),
    ],
)
def test_a_tower_that_cannot_run_is_refused_by_name(tmp_path, config, vision, named):
    with pytest.raises(StartupError, match=named):
        spec_of(tmp_path, config, **vision)


@pytest.mark.parametrize(
    ("file", "settings", "mean", "std"),
    [
        ("preprocessor_config.json", {}, (0.5,) * 3, (0.5,) * 3),
        ("preprocessor_config.json", {"image_mean": 0.25, "image_std": [1, 2, 3]}, (0.25,) * 3, (1, 2, 3)),
        ("preprocessor_config.json", {"do_normalize": False, "image_mean": 0.25}, (0,) * 3, (1,) * 3),
        ("processor_config.json", {"image_processor": {"image_mean": [0, 0.5, 1]}}, (0, 0.5, 1), (0.5,) * 3),
    ],
)
def test_pixel_statistics_come_from_the_image_processor(tmp_path, file, settings, mean, std):
    (tmp_path / file).write_text(json.dumps(settings))
    spec = spec_of(tmp_path, IDEFICS3)
    assert (spec.mean, spec.std) == (mean, std)


@pytest.mark.parametrize("settings", [{"image_std": [1, 0, 1]}, {"image_mean": [0.5]}, {"image_mean": "grey"}])
def test_bad_pixel_statistics_are_refused(tmp_path, settings):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(StartupError, match=f"preprocessor_config.json must set {next(iter(settings))}"):
        spec_of(tmp_path, IDEFICS3)


@pytest.mark.parametrize(
    ("config", "shape", "reason"),
    [
        (M3, (9, 28, 28, 3), "1 to 8 frames"),
        (M3, (0, 28, 28, 3), "1 to 8 frames"),
        (M3, (1, 28, 42, 3), "multiples of 28 pixels, not 42 x 28"),
        (M3, (1, 0, 28, 3), "multiples of 28"),
        (M3, (7, 2016, 2044, 3), "up to 82,944 patches"),
        (M3, (1, 28, 28, 4), "[frames, height, width, 3]"),
        (IDEFICS3, (2, 128, 128, 3), "one frame"),
        (IDEFICS3, (1, 128, 64, 3), "tiles of 128 pixels"),
    ],
)
def test_a_shape_that_the_tower_cannot_take_is_refused(tmp_path, config, shape, reason):
    with pytest.raises(ValueError, match=re.escape(reason)):
        patch_grid(spec_of(tmp_path, config), shape)


@pytest.mark.parametrize(("config", "picture"), [(M3, Picture(56, 56)), (IDEFICS3, tile(0))], ids=["m3", "idefics3"])
def test_random_weights_see_the_picture(tmp_path, config, picture):
    engine = small_engine(write_config(tmp_path, config))
    other = Picture(picture.height, picture.width, seed=1, token_side=picture.token_side)
    first, second = (answers(engine.generate([media_request(0, [2, it, 1])])) for it in (picture, other))
    assert len(first[0][0]) == 6 and first != second


def test_the_towers_tensors_count_in_the_identity_and_may_all_be_absent(m3, tmp_path):
    folder = shutil.copytree(m3[0], tmp_path / "changed")
    tensors, name = load_file(m3[0] / "model.safetensors"), "patch_merge_mlp.linear_2.bias"
    save_file({**tensors, name: tensors[name] + 1}, folder / "model.safetensors")
    assert small_engine(folder).info.model_identity != small_engine(m3[0]).info.model_identity

    save_file({key: value for key, value in tensors.items() if key != name}, folder / "model.safetensors")
    with pytest.raises(StartupError, match=name):
        small_engine(folder)
    save_file({key: value for key, value in tensors.items() if "language_model" in key}, folder / "model.safetensors")
    assert not small_engine(folder).info.accepts_media
