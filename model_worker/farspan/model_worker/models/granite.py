"""Granite: Llama with four scale factors, and with an MLP, experts, or experts and a shared MLP."""

from dataclasses import replace

from farspan.model_worker.layers.moe import MoeNames, MoeSpec
from farspan.model_worker.models.common_config import (
    top_k_routing,
    with_experts,
)
from farspan.model_worker.models.decoder import Architecture
from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.llama import llama
from farspan.model_worker.models.pre_norm import StandardLayer
from farspan.model_worker.models.spec import MlpSpec, ModelSpec

_MOE_NAMES = MoeNames(
    router="block_sparse_moe.router.layer.weight",
    stacked=("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
    shared_expert="shared_mlp",
)
GRANITE = Architecture(StandardLayer("", _MOE_NAMES))
GRANITE_SHARED = Architecture(StandardLayer("", _MOE_NAMES, mlp="shared_mlp"))


def granite(config: ConfigFile) -> ModelSpec:
    base = llama(config)
    attention = replace(base.layers[0].attention, scale=config.number("attention_multiplier", 1.0))
    return replace(
        base,
        architecture="granite",
        layers=(replace(base.layers[0], attention=attention),) * len(base.layers),
        embedding_scale=config.number("embedding_multiplier", 1.0),
        residual_multiplier=config.number("residual_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )


def granite_moe(config: ConfigFile, shared_width: int = 0) -> ModelSpec:
    config.require("mlp_bias", False)
    base, count = granite(config), config.integer("num_local_experts")
    moe = MoeSpec(config.integer("intermediate_size"), count, top_k_routing(config, count), shared_width)
    return replace(with_experts(base, moe), architecture="granitemoe")


def granite_moe_shared(config: ConfigFile) -> ModelSpec:
    model = granite_moe(config, config.integer("shared_intermediate_size", 0, minimum=0))
    return replace(model, architecture="granitemoeshared")


def granite_moe_hybrid(config: ConfigFile) -> ModelSpec:
    """Those Granite 4 models that have no Mamba layers."""
    config.per_layer("layer_types", config.integer("num_hidden_layers"), ("attention", "full_attention"))
    config.ignore("time_step_limit", *(key for key in config if key.startswith("mamba_")))
    config.get("position_embedding_type")
    config.require("position_embedding_type", "rope")
    config.require("normalization_function", "rmsnorm")
    config.require("mlp_bias", False)
    width = config.integer("shared_intermediate_size")
    if config.integer("num_local_experts", minimum=0):
        return replace(granite_moe(config, width), architecture="granitemoehybrid")
    config.ignore("num_experts_per_tok")
    base = granite(config)
    layers = tuple(replace(layer, mlp=MlpSpec(width)) for layer in base.layers)
    return replace(base, architecture="granitemoehybrid", layers=layers)
