"""MiniMax M2.x: a norm over all query heads and one over all key heads, and biased sigmoid routing in every layer."""

from dataclasses import replace

from farspan.model_worker.layers.moe import MoeNames, MoeSpec
from farspan.model_worker.layers.self_attention import AttentionOptions
from farspan.model_worker.models.common_config import (
    dense_decoder,
    top_k_routing,
    with_experts,
    with_options,
)
from farspan.model_worker.models.decoder import Architecture
from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.pre_norm import StandardLayer
from farspan.model_worker.models.spec import ModelSpec

MINIMAX_M2 = Architecture(StandardLayer("block_sparse_moe", MoeNames(expert_parts=("w1", "w3", "w2"))))


def minimax_m2(config: ConfigFile) -> ModelSpec:
    config.require("hidden_act", "silu", "swish")
    config.require("use_qk_norm", True)
    config.require("qk_norm_type", "per_layer")
    config.require("scoring_func", "sigmoid")
    config.require("shared_intermediate_size", 0)
    config.require("layernorm_full_attention_beta", 1)
    config.require("layernorm_mlp_beta", 1)
    config.ignore("layernorm_linear_attention_beta", "mlp_intermediate_size")  # of layers that M2 does not have
    rotary_dim = config.integer("rotary_dim") if "rotary_dim" in config else None
    base = with_options(dense_decoder(config, 128, 5e6, rotary_dim), AttentionOptions(qk_norm="projection"))
    if "attn_type_list" in config:
        config.per_layer("attn_type_list", len(base.layers), (1,))
    count = config.integer("num_local_experts")
    routing = replace(top_k_routing(config, count), scoring="sigmoid")
    moe = MoeSpec(
        config.integer("intermediate_size"), count, routing, has_router_bias=config.flag("use_routing_bias", True)
    )
    mtp_layers = config.integer("num_mtp_modules", 0, minimum=0)
    return replace(with_experts(base, moe), architecture="minimax_m2", num_mtp_layers=mtp_layers)
