import math

import pytest
import torch

from farspan.common.errors import StartupError
from farspan.kernels.formats.row_major import RowMajorSizes
from farspan.kernels.reference.backend import ReferenceOps
from farspan.model_worker.layers.base import Loader
from farspan.model_worker.loading.sources import RandomWeights
from farspan.model_worker.loading.tensor_table import check_shapes
from farspan.model_worker.models.registry import build_model, model_spec
from tests.support.checkpoints import CONFIGS, FULL_M3


def published_text_shapes():
    wide, tall = (3072, 6144), (6144, 3072)
    shapes = {"model.embed_tokens": (200064, 6144), "lm_head": (200064, 6144), "model.norm": (6144,)}
    for number in range(60):
        layer = {"input_layernorm": (6144,), "post_attention_layernorm": (6144,)}
        attention = {"q_proj": (8192, 6144), "k_proj": (512, 6144), "v_proj": (512, 6144), "o_proj": (6144, 8192)}
        attention |= {"q_norm": (128,), "k_norm": (128,)}
        if number < 3:
            layer |= {"mlp.gate_proj": (12288, 6144), "mlp.up_proj": (12288, 6144), "mlp.down_proj": (6144, 12288)}
        else:
            attention |= {"index_q_proj": (512, 6144), "index_k_proj": (128, 6144)}
            attention |= {"index_q_norm": (128,), "index_k_norm": (128,)}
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
    assert check_shapes(model, text | vision) == list(vision)
    assert model.tensors().keys() == text.keys()
    assert round(sum(it.weight_bytes(RowMajorSizes(torch.bfloat16)) for it in model.shapes()) / 1e9) == 852
    assert sum(cache.values_per_token for cache in model.cache_specs()) * 2 == 137_472


def test_only_known_extras_are_skipped():
    model = build_model(model_spec(CONFIGS["m3"]))
    shapes = {name: entry.shape for name, entry in model.tensors().items()}
    draft = "language_model.model.mtp.layers.0.norm.weight"
    assert check_shapes(model, shapes | {draft: (128,)}) == [draft]
    with pytest.raises(StartupError, match=r"layers\.0\.self_attn\.q_proj\.bias"):
        check_shapes(model, shapes | {"language_model.model.layers.0.self_attn.q_proj.bias": (512,)})


@pytest.mark.parametrize("name", CONFIGS)
def test_the_loader_reads_each_tensor_of_the_table_once(name):
    model, cpu, names = build_model(model_spec(CONFIGS[name])), torch.device("cpu"), []
    source = RandomWeights(model.tensors(), cpu)
    model.load(Loader(ReferenceOps(cpu, torch.bfloat16), lambda it: names.append(it) or source.read(it)))
    assert sorted(names) == sorted(model.tensors())
    assert (model.embedding.head is model.embedding.table) == model.spec.tied_embeddings
