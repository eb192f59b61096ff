"""MiniMax M3's text model: sparse attention, sigmoid routing, a shared expert and a clamped gate.

The published config and the one that transformers saves spell several settings differently. Both are read.
"""

import re
from dataclasses import replace

from farspan.kernels.specs import PAGE_SIZE, Activation, AttentionSpec, IndexerSpec, cdiv
from farspan.model_worker.layers.moe import MoeNames, MoeSpec
from farspan.model_worker.layers.self_attention import AttentionOptions
from farspan.model_worker.models.common_config import dense_decoder, moe_layers, top_k_routing
from farspan.model_worker.models.decoder import Architecture
from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.pre_norm import StandardLayer
from farspan.model_worker.models.spec import LayerSpec, MlpSpec, ModelSpec

_MOE_NAMES = MoeNames(expert_parts=("w1", "w3", "w2"))
_NORM_OFFSET = 1.0  # a norm's weight is 1 + what is stored
MINIMAX_M3 = Architecture(
    StandardLayer("block_sparse_moe", _MOE_NAMES, _NORM_OFFSET),
    body="language_model.model",
    head="language_model.lm_head",
    norm_offset=_NORM_OFFSET,
    unused=re.compile(r"(vision_tower|multi_modal_projector|patch_merge_mlp|(.*\.)?mtp)\..*"),
)


def minimax_m3(top: ConfigFile) -> ModelSpec:
    config = top.section("text_config")
    config.require("hidden_act", "swigluoai", "silu")  # transformers saves "silu" and computes the clamped gate
    config.require("use_gemma_norm", True)
    config.require("use_qk_norm", True)
    config.require("qk_norm_type", "per_head")
    config.require("attention_output_gate", False)
    base = dense_decoder(config, head_dim=128, theta=5e6, rotary_dim=config.integer("rotary_dim", 64))
    full = base.layers[0].attention
    layers = tuple(
        LayerSpec(
            replace(full, indexer=_indexer(config, full)) if is_sparse else full,
            _moe(config) if is_moe else MlpSpec(config.integer("dense_intermediate_size", 12288)),
            options=AttentionOptions(qk_norm="head"),
        )
        for is_sparse, is_moe in zip(
            _sparse_layers(config, len(base.layers)), moe_layers(config, len(base.layers)), strict=True
        )
    )
    return replace(
        base,
        architecture="minimax_m3",
        layers=layers,
        tied_embeddings=base.tied_embeddings or top.flag("tie_word_embeddings", False),
        activation=Activation(config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0), up_offset=1.0),
    )


def _sparse_layers(config: ConfigFile, num_layers: int) -> list[bool]:
    if "layer_types" in config:
        config.section("sparse_attention_config").ignore("sparse_attention_freq", "use_sparse_attention")
        kinds = ("full_attention", "indexed_attention", "minimax_m3_sparse")
        return [kind != "full_attention" for kind in config.per_layer("layer_types", num_layers, kinds)]
    sparse = config.section("sparse_attention_config")
    if "sparse_attention_freq" not in sparse or not sparse.flag("use_sparse_attention", True):
        return [False] * num_layers
    return [bool(flag) for flag in sparse.per_layer("sparse_attention_freq", num_layers, (0, 1))]


def _indexer(config: ConfigFile, attention: AttentionSpec) -> IndexerSpec:
    sparse = config.section("sparse_attention_config")
    sparse.require("sparse_score_type", "max")

    def setting(published: str, saved: str, default: int, low: int, high: int | None, rule: str) -> int:
        config.ignore(saved)
        place, key = (sparse, published) if published in sparse else (config, saved)
        value = place.integer(key, default, minimum=0)
        if value < low or (high is not None and value > high):
            place.refuse(key, rule)
        return value

    heads, rotary_dim = attention.num_kv_heads, attention.rotary_dim
    setting("sparse_block_size", "index_block_size", 128, PAGE_SIZE, PAGE_SIZE, f"only {PAGE_SIZE} is supported")
    setting("sparse_num_index_heads", "index_n_heads", 4, heads, heads, f"it must equal the {heads} KV heads")
    head_dim = setting(
        "sparse_index_dim", "index_head_dim", 128, rotary_dim, None, f"it must cover the {rotary_dim} rotary channels"
    )
    top_k = setting("sparse_topk_blocks", "index_topk_blocks", 16, 1, None, "it must be at least 1")
    local = setting(
        "sparse_local_block", "index_local_blocks", 1, 0, top_k, f"a query attends to only {top_k} blocks in all"
    )
    initial = sparse.integer("sparse_init_block", 0, minimum=0)
    if local + initial > top_k:
        sparse.refuse("sparse_init_block", f"a query attends to only {top_k} blocks, {local} of them local")
    if "sparse_disable_index_value" in sparse:
        num_layers = config.integer("num_hidden_layers")
        disabled = sparse.per_layer("sparse_disable_index_value", num_layers, (0, 1))
        if any(on and not off for on, off in zip(_sparse_layers(config, num_layers), disabled, strict=True)):
            sparse.refuse("sparse_disable_index_value", "an indexer with values is not supported")
    return IndexerSpec(head_dim, top_k, local, initial)


def _moe(config: ConfigFile) -> MoeSpec:
    config.require("scoring_func", "sigmoid")
    width, num_experts = config.integer("intermediate_size"), config.integer("num_local_experts")
    num_shared = config.integer("n_shared_experts", 1, minimum=0)
    shared_width = config.integer("shared_intermediate_size", width * num_shared) if num_shared else 0
    routing = replace(
        top_k_routing(config, num_experts),
        scoring="sigmoid",
        scale=config.number("routed_scaling_factor", 2.0),
        num_shared=cdiv(shared_width, width),
    )
    return MoeSpec(width, num_experts, routing, shared_width, config.flag("use_routing_bias", True))
