"""What each rank reads of each spelling, against the values that compressed-tensors gives."""

import functools
import math
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from farspan.common.errors import StartupError
from farspan.kernels.formats.matrix import format_of
from farspan.kernels.reference.backend import ReferenceOps
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.loading.shard_reader import ShardReader
from farspan.model_worker.loading.sources import RandomWeights
from farspan.model_worker.models.registry import build_model, model_spec
from farspan.model_worker.startup.checkpoint import open_checkpoint, rank_parts
from tests.support.checkpoints import CONFIGS, write_config
from tests.support.quantized_checkpoints import SPELLINGS, edit_tensors, save_spelled

CPU = torch.device("cpu")
# A width of 192 ends in half a block of 128. On four ranks it is 48, and the inputs of o_proj are 48 too.
LLAMA = CONFIGS["llama3"] | {"num_hidden_layers": 1, "head_dim": 48, "vocab_size": 520}
DOWN = "model.layers.0.mlp.down_proj"


def save_plain(folder, config):
    table = build_model(model_spec(config)).tensors()
    tensors = {name: RandomWeights(table, CPU).read(name) for name in table}
    if f"{DOWN}.weight" in tensors:
        tensors[f"{DOWN}.weight"][3].abs_()  # its zero points are 0, which GPTQ stores as -1
    save_file(tensors, write_config(folder, config) / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def spelled(tmp_path_factory):
    original = save_plain(tmp_path_factory.mktemp("llama"), LLAMA)

    @functools.cache
    def spelled(name):
        return save_spelled(original, tmp_path_factory.mktemp(name), name).parent

    return spelled


def read_rank(folder, rank=0, size=1, **settings):
    config = WorkerConfig(str(folder), tensor_parallel_size=size, **settings)
    checkpoint = open_checkpoint(config, weights=True)
    source = checkpoint.source(config.load_format, CPU)
    parts = rank_parts(checkpoint, config, rank, source.formats)
    with ShardReader(source, parts.tensors(), ReferenceOps(CPU, torch.float32), parts.kept.formats) as reader:
        return parts, {name: reader.read(name) for name in parts.tensors()}


def check_values(folder, size, **settings):
    expected = load_file(folder / "dequantized" / "model.safetensors")
    for rank in range(size):
        parts, weights = read_rank(folder, rank, size, **settings)
        for name, entry in parts.tensors().items():
            weight, whole = weights[name], expected[name].float()
            assert format_of(weight) == parts.kept.formats.get(name)
            values = (weight.dequantize() if format_of(weight) else weight.float()).reshape(entry.own_shape)
            if cut := entry.slice:
                length = entry.shape[cut.axis] // cut.groups
                indices = torch.tensor([it for it in cut.own if it < length], dtype=torch.long)
                whole = whole.unflatten(cut.axis, (cut.groups, -1)).index_select(cut.axis + 1, indices)
                values = values.unflatten(cut.axis, (cut.groups, -1))
                values, padding = values.tensor_split([len(indices)], cut.axis + 1)
                assert padding.isfinite().all() if cut.axis == len(entry.shape) - 1 else not padding.any()
            torch.testing.assert_close(values, whole, rtol=3e-7, atol=0, msg=name)
    return parts


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_rank_gets_the_librarys_values_still_packed(spelled, name):
    for size in (1, 2):
        assert len(check_values(spelled(name), size).kept.formats) == 7
    kept = check_values(spelled(name), 4).kept
    assert len(kept.formats) == 6
    assert "inputs are not a multiple of 32: model.layers.0.self_attn.o_proj.weight" in "".join(kept.notes())


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_config_alone_gives_the_formats_and_dummy_weights_have_them(spelled, name):
    found, (declared, weights) = read_rank(spelled(name))[0], read_rank(spelled(name), load_format="dummy")
    is_only_for_experts = name in ("m3.1-nvfp4", "deepseek-mxfp4")
    assert (declared.kept.formats == found.kept.formats) != is_only_for_experts
    assert 0.3 < weights[f"{DOWN}.weight"].dequantize().std() * math.sqrt(192) < 3


@pytest.mark.parametrize("name", ["nvfp4", "fp8-block", "fp8-tensor", "int8-zeros", "mxfp4"])
def test_stacked_experts_keep_their_own_scales(tmp_path, name):
    original = save_plain(tmp_path / "plain", CONFIGS["granitemoe"] | {"intermediate_size": 96, "num_hidden_layers": 1})
    save_spelled(original, tmp_path, name)
    for size, expert_parallel in ((1, False), (2, False), (2, True)):
        assert len(check_values(tmp_path, size, enable_expert_parallel=expert_parallel).kept.formats) == 6


@pytest.mark.parametrize("name", ["awq", "gptq-zeros", "int4-zeros", "makers-fp8"])
def test_a_vocabulary_is_cut_inside_words_and_blocks(tmp_path, name):
    save_spelled(save_plain(tmp_path / "plain", LLAMA), tmp_path, name, "lm_head|.*embed_tokens")
    assert len(check_values(tmp_path, 4).kept.formats) == 2


@pytest.mark.parametrize("name", ["nvfp4", "makers-fp8", "int8-channel", "int4-16"])
def test_a_width_that_is_no_multiple_of_32_is_padded(tmp_path, name):
    save_spelled(save_plain(tmp_path / "plain", LLAMA | {"intermediate_size": 144}), tmp_path, name)
    assert len(check_values(tmp_path, 1).kept.formats) == 7


def test_a_slice_that_cuts_a_block_is_regrouped_and_says_so(spelled):
    notes = list(read_rank(spelled("makers-fp8"), 1, 2)[0].kept.notes())
    assert notes == ["Kept in groups of 32 inputs, not 128: model.layers.0.self_attn.o_proj.weight and 1 more"]


def set_one(value):
    def change(tensor):
        (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).view(-1)[-1] = value
        return tensor

    return change


SCALES = {
    "nvfp4": ["weight_scale", "weight_global_scale"],
    "modelopt-nvfp4": ["weight_scale", "weight_scale_2"],
    "mxfp4": ["weight_scale"],
    "minimax-mxfp8": ["weight_scale_inv"],
    "makers-fp8": ["weight_scale_inv"],
    "fp8-channel": ["weight_scale"],
    "modelopt-fp8": ["weight_scale"],
    "int8-zeros": ["weight_scale", "weight_zero_point"],
    "int4-zeros": ["weight_scale", "weight_zero_point"],
    "awq": ["scales", "qzeros"],
    "gptq": ["scales", "qzeros"],
}


def check_refused(source, folder, name, change):
    def edit(tensors):
        if (changed := change(tensors.pop(name))) is not None:
            tensors[name] = changed.contiguous()

    with pytest.raises(StartupError, match=rf"tensor {re.escape(name)}\b") as refusal:
        read_rank(edit_tensors(source, folder, edit))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(("name", "suffix"), [(name, it) for name, suffixes in SCALES.items() for it in suffixes])
def test_a_missing_misshapen_or_damaged_scale_or_zero_is_named(spelled, tmp_path, name, suffix):
    stored = load_file(spelled(name) / "model.safetensors")[f"{DOWN}.{suffix}"]
    changes = [lambda it: None, lambda it: torch.stack([it, it]), lambda it: torch.zeros(it.shape, dtype=torch.int16)]
    if stored.ndim == 2 and stored.shape[1] > 1:
        changes += [lambda it: it[:, :1], lambda it: it.T]
    if "scale" in suffix:
        changes += [set_one(255)] if stored.itemsize == 1 else [set_one(math.nan), set_one(math.inf)]
    for number, change in enumerate(changes):
        check_refused(spelled(name), tmp_path / str(number), f"{DOWN}.{suffix}", change)


@pytest.mark.parametrize(
    ("name", "suffix", "change"),
    [
        ("nvfp4", "weight_global_scale", set_one(0)),
        ("nvfp4", "weight_global_scale", set_one(-1)),
        ("nvfp4", "weight_scale", set_one(0x90)),
        ("nvfp4", "weight_packed", lambda it: it[:, 1:]),
        ("int4", "weight_shape", set_one(191)),
        ("int4", "weight_packed", lambda it: it[:, 1:]),
        ("gptq", "g_idx", lambda it: it.flip(0)),
        ("gptq", "g_idx", lambda it: it[1:]),
        ("gptq", "qzeros", set_one(0)),
        ("gptq", "bias", set_one(1)),
        ("awq", "qweight", lambda it: it.T),
    ],
)
def test_whatever_else_would_change_the_values_is_named(spelled, tmp_path, name, suffix, change):
    check_refused(spelled(name), tmp_path, f"{DOWN}.{suffix}", change)


def test_scales_for_activations_and_the_cache_are_ignored_but_no_others(spelled, tmp_path):
    def add(*suffixes):
        return lambda tensors: tensors.update({f"model.layers.0.self_attn.{it}": torch.ones(1) for it in suffixes})

    read_rank(edit_tensors(spelled("modelopt-fp8"), tmp_path / "known", add("k_proj.k_scale", "v_scale")))
    with pytest.raises(StartupError, match="pre_quant_scale"):
        read_rank(edit_tensors(spelled("modelopt-fp8"), tmp_path / "other", add("o_proj.pre_quant_scale")))
