"""Each family against transformers, on one rank and on two, and in the layouts and formats of its releases."""

import functools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from farspan.common.errors import StartupError
from farspan.model_worker.loading.shard_reader import ShardReader, read_whole
from farspan.model_worker.models.registry import build_model, model_spec
from farspan.model_worker.startup.checkpoint import open_checkpoint
from tests.support.checkpoints import write_config
from tests.support.drafts import LAYOUTS, eagle3, save_draft
from tests.support.engines import answers, random_tokens, seeded, small_engine
from tests.support.families import FAMILIES, YARN, copy_with_config, save_family
from tests.support.parity import FLOAT32_TOLERANCE, assert_close_in_bfloat16, run, worst_error
from tests.support.quantized_checkpoints import SPELLINGS, edit_tensors, save_spelled
from tests.support.ranks import config_of, run_case, start_group

PROMPT = random_tokens(380)  # past every window and original context, and its reply starts a fourth page


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, save_family(folder, name)

    return save


def logits_of(folder, **settings):
    return run(small_engine(folder, **settings), [PROMPT[:140]], 2)[0][1]


def assert_close(logits, expected):
    assert (logits - expected).abs().max() < FLOAT32_TOLERANCE * expected.std()


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_transformers(saved, name, monkeypatch):
    (folder, oracle), names, read = saved(name), [], ShardReader.read
    monkeypatch.setattr(ShardReader, "read", lambda self, name: names.append(name) or read(self, name))
    engine = small_engine(folder, max_num_batched_tokens=300)
    assert names == list(engine.runner.executor.model.tensors())
    assert worst_error(oracle, run(engine, [PROMPT[:1], PROMPT])) < FLOAT32_TOLERANCE
    assert_close_in_bfloat16(oracle, run(small_engine(folder, dtype="bfloat16"), [PROMPT]))
    respelled = model_spec(json.loads((folder / "saved_config.json").read_text()))
    assert respelled == model_spec(FAMILIES[name])


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4_moe", "minimax_m2", "mimo_v2"])
def test_a_reply_does_not_depend_on_batch_chunks_graphs_or_drafts(saved, name, tmp_path):
    folder, requests = saved(name)[0], [seeded(0, PROMPT), seeded(1, PROMPT[200:])]
    plain = small_engine(folder, enforce_eager=True, max_num_seqs=1).generate(requests)
    save_draft(tmp_path, **LAYOUTS["specforge"])
    engine = small_engine(folder, max_num_batched_tokens=77, speculative_config=eagle3(tmp_path))
    assert answers(engine.generate(requests)) == answers(plain)


def as_mxfp4_release(original, folder):
    """gpt-oss's experts in blocks and scales. Returns a folder with the same values in the BF16 layout."""
    write, quantization = SPELLINGS["gpt-oss-mxfp4"]
    stored, config = load_file(original / "model.safetensors"), FAMILIES["gpt_oss"]
    plain = dict(stored)
    for name in [it for it in stored if it.endswith(("gate_up_proj", "down_proj"))]:
        each, values = zip(*(write(matrix.T.float().contiguous()) for matrix in stored.pop(name)), strict=True)
        stored |= {name + suffix: torch.stack([it[suffix] for it in each]) for suffix in each[0]}
        plain[name] = torch.stack(values).mT.contiguous()
    save_file(stored, write_config(folder, config | {"quantization_config": quantization}) / "model.safetensors")
    save_file(plain, write_config(folder / "plain", config) / "model.safetensors")
    return folder / "plain"


def test_gpt_oss_loads_from_its_mxfp4_release(saved, tmp_path):
    plain = as_mxfp4_release(saved("gpt_oss")[0], tmp_path)
    assert_close(logits_of(tmp_path), logits_of(plain))
    assert str(small_engine(tmp_path).runner.executor.model.layers[0].mlp.experts.down_format) == "MXFP4"


def unstack_experts(tensors):
    for name in [it for it in tensors if ".experts." in it]:
        parent, _, part = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if part == "gate_up_proj" else (part,)
        for number, matrix in enumerate(tensors.pop(name)):
            both = zip(parts, matrix.chunk(len(parts)), strict=True)
            tensors |= {f"{parent}.{number}.{key}.weight": it.clone() for key, it in both}


def test_experts_load_stacked_or_one_by_one(saved, tmp_path):
    stacked = saved("gemma4_moe")[0]
    assert "model.language_model.layers.0.experts.gate_up_proj" in load_file(stacked / "model.safetensors")
    assert torch.equal(logits_of(edit_tensors(stacked, tmp_path, unstack_experts)), logits_of(stacked))


@pytest.mark.parametrize(
    ("name", "spelling", "modules"),
    [
        ("minimax_m2", "makers-fp8", r".*(_proj|\.w[123])"),
        ("glm4_moe", "fp8-channel", r".*_proj"),
        ("gemma4_moe", "modelopt-nvfp4", r".*\.experts\..*"),
    ],
)
def test_a_quantized_release_loads(saved, name, spelling, modules, tmp_path):
    plain = save_spelled(saved(name)[0], tmp_path, spelling, modules)
    assert_close(logits_of(tmp_path), logits_of(plain))


def test_mimos_fp8_blocks_run_from_a_heads_keys_into_its_values(tmp_path):
    write, quantization = SPELLINGS["makers-fp8"]
    config = FAMILIES["mimo_v2"] | {"head_dim": 192, "v_head_dim": 128, "num_key_value_heads": 2}
    tensors = {name: torch.zeros(entry.shape) for name, entry in build_model(model_spec(config)).tensors().items()}
    magnitudes = torch.tensor([1.0, 3, 9, 27, 81])[:, None].repeat_interleave(64, 0)
    heads = [write(torch.randn(320, 128) * magnitudes * (1 + head)) for head in range(2)]
    expected, attention = {}, "model.layers.0.self_attn."
    for part, rows, blocks in (("k_proj", slice(192), slice(2)), ("v_proj", slice(192, None), slice(2, None))):
        name = f"{attention}{part}.weight"
        tensors[name] = torch.cat([stored["weight"][rows] for stored, _ in heads])
        tensors[name + "_scale_inv"] = torch.cat([stored["weight_scale_inv"][blocks] for stored, _ in heads])
        expected[name] = torch.cat([values[rows] for _, values in heads])
    save_file(tensors, write_config(tmp_path, config | {"quantization_config": quantization}) / "model.safetensors")
    checkpoint = open_checkpoint(config_of(tmp_path), weights=True)
    for name, values in expected.items():
        read = read_whole(checkpoint.source("auto", torch.device("cpu")), checkpoint.model.tensors(), name)
        torch.testing.assert_close(read, values)


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        (
            "gpt_oss",
            {"model.layers.0.mlp.experts.down_proj": (7, 96, 128)},
            r"down_proj has shape .* implies 8 experts",
        ),
        ("gpt_oss", {"model.layers.0.mlp.experts.0.up_proj.bias": (96,)}, r"experts\.0\.up_proj\.bias twice"),
        ("gpt_oss", {"model.layers.0.mlp.experts.gate_up_proj_bias": (8, 191)}, "cannot be cut into gate and up"),
        ("glm4_moe", {"model.layers.3.enorm.weight": (128,)}, r"no place for .*layers\.3\.enorm"),
        (
            "mimo_v2",
            {"model.layers.0.self_attn.q_proj.weight": None, "model.layers.0.self_attn.qkv_proj.weight": (544, 128)},
            r"qkv_proj\.weight, and the order",
        ),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(saved, name, edit, message, tmp_path):
    def change(tensors):
        for key, shape in edit.items():
            tensors.update({key: torch.zeros(shape)}) if shape else tensors.pop(key)

    with pytest.raises(StartupError, match=message):
        small_engine(edit_tensors(saved(name)[0], tmp_path, change))


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("glm4_moe", "model.layers.2.eh_proj.weight"),
        ("hy3", "model.layers.2.mlp.experts.0.up_proj.weight"),
        ("mimo_v2", "model.mtp.layers.0.eh_proj.weight"),
        ("qwen2", "model.mtp_layers.0.input_proj.weight"),
    ],
)
def test_an_mtp_head_is_skipped(saved, name, tensor, tmp_path):
    folder = edit_tensors(saved(name)[0], tmp_path, lambda tensors: tensors.update({tensor: torch.zeros(4, 4)}))
    assert small_engine(folder).info.model_identity == small_engine(saved(name)[0]).info.model_identity


def test_mistral3_loads_under_either_prefix(saved, tmp_path):
    def rename(tensors):
        for name in list(tensors):
            new = name.replace("language_model.model.", "model.language_model.").removeprefix("language_model.")
            tensors[new] = tensors.pop(name)

    folder = saved("mistral3")[0]
    assert "language_model.model.norm.weight" in load_file(folder / "model.safetensors")
    assert torch.equal(logits_of(edit_tensors(folder, tmp_path, rename)), logits_of(folder))


def test_overrides_turn_yarn_on(saved, tmp_path):
    folder, oracle = saved("qwen2")
    copy_with_config(folder, tmp_path, rope_scaling=None, max_position_embeddings=256)
    plain, engine = small_engine(tmp_path), small_engine(tmp_path, hf_overrides=json.dumps({"rope_scaling": YARN}))
    assert (plain.info.max_model_len, engine.info.max_model_len) == (256, 1024)
    assert engine.info.model_identity != plain.info.model_identity
    assert worst_error(oracle, run(engine, [PROMPT])) < FLOAT32_TOLERANCE


@pytest.mark.slow
def test_two_ranks_match_one(saved, tmp_path):
    as_mxfp4_release(saved("gpt_oss")[0], tmp_path / "mxfp4")
    skipped = ("ministral", "mistral3", "gemma4_text")  # other families have all of their layers
    cases = [(saved(name)[0], False) for name in FAMILIES if name not in skipped] + [(tmp_path / "mxfp4", False)]
    cases += [(saved(name)[0], True) for name in ("gpt_oss", "gemma4_moe", "glm4_moe")]
    with start_group(2, tmp_path) as group:
        for folder, expert_parallel in cases:
            reply = group.run(folder, [[210]], enable_expert_parallel=expert_parallel)["batches"][0][0]
            expected = run_case(config_of(folder), [[210]])["batches"][0][0]
            logits, expected_logits = torch.tensor(reply["logits"]), torch.tensor(expected["logits"])
            assert (logits - expected_logits).abs().max() < FLOAT32_TOLERANCE * expected_logits.std(), folder.name
