"""What a config alone decides: the formats to plan for, and what is refused before any weight is downloaded."""

import json

import pytest

from farspan.common.errors import StartupError
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.startup.checkpoint import open_checkpoint, rank_parts
from tests.support.checkpoints import CONFIGS, MXFP8_CONFIG, write_config
from tests.support.drafts import eagle3
from tests.support.fake_hub import fake_hub
from tests.support.quantized_checkpoints import M31_CONFIG, SPELLINGS

LLAMA, NAME = CONFIGS["llama3"], "maker/model"
AWQ, GPTQ, INT4, FP8, QUARK = (SPELLINGS[it][1] for it in ("awq", "gptq", "int4", "makers-fp8", "quark-mxfp4"))


def int4_with(**weights):
    group = INT4["config_groups"]["group_0"]
    return INT4 | {"config_groups": {"group_0": group | {"weights": group["weights"] | weights}}}


def opened(model, weights=False, **settings):
    return open_checkpoint(WorkerConfig(str(model), **settings), weights=weights)


def first_layer(folder):
    formats = opened(folder).declared_formats
    return {name.split(".")[-2]: str(form) for name, form in formats.items() if "layers.1." not in name}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with fake_hub(monkeypatch, tmp_path) as server:
        yield server


def weight_requests(hub):
    return [file for _, _, _, file in hub.requests if "safetensors" in file]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 'quant_method to "bitsandbytes"'),
        ({"quant_method": ["fp8"]}, "quant_method"),
        ({"bits": 4}, "lacks quantization_config.quant_method"),
        ("fp8", "it must be an object"),
        (GPTQ | {"desc_act": True}, "desc_act"),
        (GPTQ | {"bits": 3}, "bits to 3"),
        (GPTQ | {"dynamic": {"+:.*down": {"bits": 2}}}, "bits to 2"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "pattern"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (AWQ | {"group_size": 8}, "group_size"),
        (AWQ | {"modules_to_not_convert": "gate"}, "modules_to_not_convert"),
        (int4_with(num_bits=2), "num_bits"),
        (int4_with(actorder="group"), "actorder"),
        (int4_with(type="float", group_size=64), "group_size"),
        (INT4 | {"format": "marlin-24"}, "marlin-24"),
        (INT4 | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        (INT4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        (FP8 | {"weight_block_size": [128, 0]}, "weight_block_size"),
        (MXFP8_CONFIG | {"weight_block_size": [128, 128]}, "weight_block_size"),
        (M31_CONFIG | {"moe_quant_algo": "INT2"}, "moe_quant_algo"),
        ({"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"q_proj": {"quant_algo": "INT8_SQ"}}}, "INT8_SQ"),
        (QUARK | {"global_quant_config": {"weight": {"dtype": "fp6_e2m3"}}}, "fp6_e2m3"),
    ],
)
def test_what_is_not_served_is_refused_by_name(tmp_path, settings, cause):
    with pytest.raises(StartupError, match=cause):
        opened(write_config(tmp_path, LLAMA | {"quantization_config": settings}))


@pytest.mark.parametrize(
    ("file", "values", "cause"),
    [
        ("config.json", LLAMA | {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ("config.json", LLAMA | {"quantization": {"bits": 4, "group_size": 64}}, "MLX"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "INT4_AWQ"}}, "hf_quant_config.json sets .*INT4_AWQ"),
        ("quantize_config.json", {"bits": 4, "desc_act": True}, "quantize_config.json sets desc_act"),
    ],
)
def test_it_is_refused_before_any_weight_is_asked_for(hub, file, values, cause):
    hub.push(NAME, {"config.json": json.dumps(LLAMA), "model.safetensors": "weights", file: json.dumps(values)})
    with pytest.raises(StartupError, match=cause):
        opened(NAME, weights=True)
    assert not weight_requests(hub)


def test_gguf_is_refused_as_a_repository_a_file_or_a_folder(hub, tmp_path):
    (write_config(tmp_path / "model", LLAMA) / "q4.gguf").touch()
    for model in ("maker/model-GGUF", "maker/model-GGUF:Q4_K_M", tmp_path / "model" / "q4.gguf", tmp_path / "model"):
        with pytest.raises(StartupError, match="is GGUF, which is not supported"):
            opened(model)
    assert not hub.requests


def test_a_dspark_draft_is_neither_downloaded_nor_accepted(hub):
    draft = {"config.json": json.dumps({"architectures": ["DSparkMiniMaxDraftModel"]}), "model.safetensors": "draft"}
    files = {"config.json": json.dumps(CONFIGS["m3"] | {"quantization_config": M31_CONFIG}), "model.safetensors": "m"}
    hub.push(NAME, files | {f"dspark/{file}": text for file, text in draft.items()})
    hub.push("maker/draft", draft)
    with pytest.raises(StartupError, match="it is a DSpark draft"):
        opened(NAME, weights=True, speculative_config=eagle3("maker/draft"))
    assert not weight_requests(hub)
    opened(NAME, weights=True)
    assert weight_requests(hub) and not [request for request in hub.requests if "dspark" in request[3]]


@pytest.mark.parametrize("ignored", ["model.layers.0.mlp", "mlp", "layers.*.mlp*", r"re:.*\.(gate|up|down)_proj$"])
def test_ignored_modules_are_names_suffixes_globs_or_patterns(tmp_path, ignored):
    write_config(tmp_path, LLAMA | {"quantization_config": INT4 | {"ignore": ["lm_head", "proj", ignored]}})
    assert list(first_layer(tmp_path)) == ["q_proj", "k_proj", "v_proj", "o_proj"]


def test_modules_may_have_settings_of_their_own(tmp_path):
    dynamic = {"-:.*attn.*": {}, r"+:.*\.down_proj": {"bits": 8, "sym": False}}
    formats = first_layer(write_config(tmp_path, LLAMA | {"quantization_config": GPTQ | {"dynamic": dynamic}}))
    assert formats.pop("down_proj") == "int8 with float16 scales and zeros for 64"
    assert formats == dict.fromkeys(["gate_proj", "up_proj"], "int4 with float16 scales for 64")


@pytest.mark.parametrize(
    ("flag", "vocabulary"), [("int8", "int8"), ("int4", "int8"), ("nvfp4", "int8"), ("fp8", None), ("mxfp8", None)]
)
def test_the_flag_leaves_routers_towers_and_stored_formats_alone(tmp_path, flag, vocabulary):
    settings = AWQ | {"modules_to_not_convert": ["self_attn"]}
    checkpoint = opened(write_config(tmp_path, CONFIGS["m3"] | {"quantization_config": settings}))
    formats = rank_parts(checkpoint, WorkerConfig("", quantization=flag)).kept.formats
    assert formats.items() > checkpoint.declared_formats.items()
    added = {name.split(".")[-2]: form for name, form in formats.items() if name not in checkpoint.declared_formats}
    assert [added.pop(it).code if it in added else None for it in ("embed_tokens", "lm_head")] == [vocabulary] * 2
    assert added.keys() == {f"{it}_proj" for it in ("q", "k", "v", "o", "index_q", "index_k")}
