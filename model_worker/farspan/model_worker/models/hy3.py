"""Tencent's Hy3: Qwen3's attention, and biased sigmoid routing with a shared expert."""

from dataclasses import replace

from farspan.model_worker.layers.moe import MoeNames, MoeSpec
from farspan.model_worker.layers.self_attention import AttentionOptions
from farspan.model_worker.models.common_config import (
    dense_decoder,
    moe_layers,
    top_k_routing,
    with_experts,
    with_options,
)
from farspan.model_worker.models.decoder import Architecture
from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.pre_norm import StandardLayer
from farspan.model_worker.models.spec import ModelSpec

HY3 = Architecture(
    StandardLayer(
        moe_names=MoeNames(router="router.gate.weight", router_bias="expert_bias", shared_expert="shared_mlp")
    )
)


def hy3(config: ConfigFile) -> ModelSpec:
    config = config.with_defaults(rms_norm_eps=1e-5)
    config.require("hidden_act", "silu", "swish")
    for key in ("qk_norm", "moe_router_use_sigmoid", "moe_router_enable_expert_bias"):
        config.require(key, True)
    base = with_options(dense_decoder(config, 128, 11_158_840.0), AttentionOptions(qk_norm="head"))
    config.ignore("moe_intermediate_size")  # in a config that has both, it may be a stale default
    width = config.integer("expert_hidden_dim" if "expert_hidden_dim" in config else "moe_intermediate_size")
    count = config.integer("num_experts")
    routing = replace(
        top_k_routing(config, count),
        scoring="sigmoid",
        normalize=config.flag("route_norm", True),
        scale=config.number("router_scaling_factor", 2.826),
        num_shared=config.integer("num_shared_experts", 1, minimum=0),
    )
    moe = MoeSpec(width, count, routing, width * routing.num_shared, has_router_bias=True)
    where = moe_layers(config, len(base.layers), config.integer("first_k_dense_replace", 1, minimum=0))
    mtp_layers = config.integer("num_nextn_predict_layers", 1, minimum=0)
    return replace(with_experts(base, moe, where), architecture="hy3", num_mtp_layers=mtp_layers)
