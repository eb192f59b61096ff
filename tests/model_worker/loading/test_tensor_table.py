import copy
import math

import pytest
import torch

from farspan.common.errors import StartupError
from farspan.kernels.formats.row_major import RowMajorSizes
from farspan.kernels.platforms import platform_of
from farspan.kernels.reference.backend import ReferenceOps
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.layers.base import Loader
from farspan.model_worker.loading.quantization.stored import Header
from farspan.model_worker.loading.sources import RandomWeights
from farspan.model_worker.loading.tensor_table import check_tensors
from farspan.model_worker.models.registry import build_model, model_spec
from farspan.model_worker.multimodal.vision import tower_table
from farspan.model_worker.startup.checkpoint import open_checkpoint, rank_parts
from tests.support.checkpoints import CONFIGS, FULL_M3, write_config
from tests.support.quantized_checkpoints import M31_CONFIG


def in_bfloat16(shapes):
    return {name: Header("BF16", shape) for name, shape in shapes.items()}


def published_text_shapes(first_sparse=3):
    wide, tall = (3072, 6144), (6144, 3072)
    shapes = {"model.embed_tokens": (200064, 6144), "lm_head": (200064, 6144), "model.norm": (6144,)}
    for number in range(60):
        layer = {"input_layernorm": (6144,), "post_attention_layernorm": (6144,)}
        attention = {"q_proj": (8192, 6144), "k_proj": (512, 6144), "v_proj": (512, 6144), "o_proj": (6144, 8192)}
        attention |= {"q_norm": (128,), "k_norm": (128,)}
        if number >= first_sparse:
            attention |= {"index_q_proj": (512, 6144), "index_k_proj": (128, 6144)}
            attention |= {"index_q_norm": (128,), "index_k_norm": (128,)}
        if number < 3:
            layer |= {"mlp.gate_proj": (12288, 6144), "mlp.up_proj": (12288, 6144), "mlp.down_proj": (6144, 12288)}
        else:
            moe = {"gate": (128, 6144), "e_score_correction_bias": (128,), "shared_experts.down_proj": tall}
            moe |= {"shared_experts.gate_proj": wide, "shared_experts.up_proj": wide}
            for expert in range(128):
                moe |= {f"experts.{expert}.w1": wide, f"experts.{expert}.w3": wide, f"experts.{expert}.w2": tall}
            layer |= {f"block_sparse_moe.{name}": shape for name, shape in moe.items()}
        layer |= {f"self_attn.{name}": shape for name, shape in attention.items()}
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    return {f"language_model.{name}{'' if 'bias' in name else '.weight'}": shape for name, shape in shapes.items()}


def published_vision_shapes():
    tower = "vision_tower.vision_model."
    biased = {tower + "pre_layrnorm": (1280,)}
    biased |= {"multi_modal_projector.linear_1": (6144, 1280), "multi_modal_projector.linear_2": (6144, 6144)}
    biased |= {"patch_merge_mlp.linear_1": (6144, 24576), "patch_merge_mlp.linear_2": (6144, 6144)}
    layer = {"layer_norm1": (1280,), "layer_norm2": (1280,), "mlp.fc1": (5120, 1280), "mlp.fc2": (1280, 5120)}
    layer |= {f"self_attn.{part}_proj": (1280, 1280) for part in ("q", "k", "v", "out")}
    for number in range(32):
        biased |= {f"{tower}encoder.layers.{number}.{name}": shape for name, shape in layer.items()}
    shapes = {tower + "embeddings.patch_embedding.weight": (1280, 3, 2, 14, 14)}
    for name, shape in biased.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def test_every_tensor_of_the_full_m3_checkpoint_is_accounted_for():
    model, text, vision = build_model(model_spec(FULL_M3)), published_text_shapes(), published_vision_shapes()
    assert len(text | vision) == 23_416
    assert round(sum(map(math.prod, (text | vision).values())) / 1e9, 2) == 427.04
    assert check_tensors(model, in_bfloat16(text | vision)) == {}
    assert model.tensors().keys() == text.keys()
    assert round(sum(it.weight_bytes(RowMajorSizes(torch.bfloat16)) for it in model.shapes()) / 1e9) == 852
    assert sum(cache.values_per_token for cache in model.cache_specs()) * 2 == 137_472


def nvfp4_release_headers(is_nvidias):
    """M3.1-Flash's, or those of nvidia's M3-NVFP4."""
    headers = in_bfloat16(published_text_shapes(3 if is_nvidias else 0) | published_vision_shapes())
    codes, *scalars = ("weight_packed", "weight_global_scale", "input_global_scale")
    if is_nvidias:
        codes, *scalars = ("weight", "weight_scale_2", "input_scale")
    for name in [it for it in headers if ".experts." in it or ("language_model" in it and "_proj." in it)]:
        (rows, inputs), module = headers.pop(name).shape, name.removesuffix("weight")
        if ".experts." in name:
            own = {codes: Header("U8", (rows, inputs // 2)), "weight_scale": Header("F8_E4M3", (rows, inputs // 16))}
            own |= dict.fromkeys(scalars, Header("F32", () if is_nvidias else (1,)))
        else:
            own = {"weight": Header("F8_E4M3", (rows, inputs)), "weight_scale_inv": Header("U8", (rows, inputs // 32))}
        headers |= {module + suffix: header for suffix, header in own.items()}
    return headers


@pytest.mark.slow
@pytest.mark.parametrize("is_nvidias", [False, True])
def test_the_nvfp4_releases_pass_and_their_configs_give_their_size(tmp_path, is_nvidias):
    headers, config = nvfp4_release_headers(is_nvidias), copy.deepcopy(FULL_M3) | {"quantization_config": M31_CONFIG}
    if is_nvidias:
        modules = [name.rpartition(".")[0] for name in headers if name.endswith(("_scale_2", "_scale_inv"))]
        layers = {it: {"quant_algo": "NVFP4" if ".experts." in it else "MXFP8"} for it in modules}
        assert len(layers) == 22_422
        config["quantization_config"] = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    else:
        sparse = config["text_config"]["sparse_attention_config"]
        sparse["sparse_attention_freq"] = sparse["sparse_disable_index_value"] = [1] * 60
    worker = WorkerConfig(str(write_config(tmp_path, config)))
    checkpoint = open_checkpoint(worker, weights=False)
    stored = check_tensors(checkpoint.model, headers, checkpoint.quantization, tower_table(checkpoint.tower))
    parts = rank_parts(checkpoint, worker)
    assert {name: matrix.format for name, matrix in stored.items()} == parts.kept.formats
    footprint = parts.footprint(RowMajorSizes(torch.bfloat16), 2, platform_of(torch.device("cpu")))
    assert round(footprint.weight_bytes / 2**30) == 233


def test_only_known_extras_are_skipped():
    model = build_model(model_spec(CONFIGS["m3"]))
    shapes = {name: entry.shape for name, entry in model.tensors().items()}
    draft = "language_model.model.mtp.layers.0.norm.weight"
    assert check_tensors(model, in_bfloat16(shapes | {draft: (128,)})) == {}
    with pytest.raises(StartupError, match=r"layers\.0\.self_attn\.q_proj\.bias"):
        check_tensors(model, in_bfloat16(shapes | {"language_model.model.layers.0.self_attn.q_proj.bias": (512,)}))


@pytest.mark.parametrize("name", CONFIGS)
def test_the_loader_reads_each_tensor_of_the_table_once(name):
    model, cpu, names = build_model(model_spec(CONFIGS[name])), torch.device("cpu"), []
    source = RandomWeights(model.tensors(), cpu)
    model.load(Loader(ReferenceOps(cpu, torch.bfloat16), lambda it: names.append(it) or source.read(it)))
    assert sorted(names) == sorted(model.tensors())
    assert (model.embedding.head is model.embedding.table) == model.spec.tied_embeddings
