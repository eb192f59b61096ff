"""Qwen3, which is Llama with a norm on each query and key head, and Qwen3-MoE."""

from dataclasses import replace

from farspan.model_worker.layers.moe import MoeSpec
from farspan.model_worker.layers.self_attention import AttentionOptions
from farspan.model_worker.models.common_config import dense_decoder, top_k_routing, with_experts, with_options
from farspan.model_worker.models.decoder import Architecture
from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.pre_norm import StandardLayer
from farspan.model_worker.models.spec import ModelSpec

QWEN3 = Architecture(StandardLayer())


def qwen3(config: ConfigFile, head_dim: int | None = 128) -> ModelSpec:
    config.require("hidden_act", "silu", "swish")
    base = with_options(dense_decoder(config, head_dim), AttentionOptions(qk_norm="head"))
    if "layer_types" in config:
        config.per_layer("layer_types", len(base.layers), ("full_attention",))
    return replace(base, architecture="qwen3")


def qwen3_moe(config: ConfigFile) -> ModelSpec:
    base = qwen3(config, head_dim=None)
    num_experts = config.integer("num_local_experts" if "num_local_experts" in config else "num_experts")
    routing = replace(top_k_routing(config, num_experts), normalize=config.flag("norm_topk_prob", False))
    moe = MoeSpec(config.integer("moe_intermediate_size"), num_experts, routing)
    return replace(with_experts(base, moe, layers_with_experts(config, len(base.layers))), architecture="qwen3_moe")


def layers_with_experts(config: ConfigFile, num_layers: int) -> list[bool]:
    period, dense_layers = config.integer("decoder_sparse_step", 1), config.get("mlp_only_layers", [])
    if not isinstance(dense_layers, list):
        config.refuse("mlp_only_layers", "it must be a list of layer numbers")
    return [number not in dense_layers and (number + 1) % period == 0 for number in range(num_layers)]
