"""GraniteMoE: Llama with a mixture of experts in every layer, and four scale factors."""

from dataclasses import replace

from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.llama import llama, top_k_routing
from farspan.model_worker.models.spec import LayerSpec, ModelSpec, MoeSpec, WeightNames

_NAMES = WeightNames(
    router="block_sparse_moe.router.layer.weight",
    stacked_experts=("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
)


def granite_moe(config: ConfigFile) -> ModelSpec:
    base = llama(config)
    num_experts = config.integer("num_local_experts")
    layer = LayerSpec(
        replace(base.layers[0].attention, scale=config.number("attention_multiplier", 1.0)),
        MoeSpec(config.integer("intermediate_size"), num_experts, top_k_routing(config, num_experts)),
    )
    return replace(
        base,
        architecture="granitemoe",
        layers=(layer,) * len(base.layers),
        names=_NAMES,
        embedding_scale=config.number("embedding_multiplier", 1.0),
        branch_scale=config.number("residual_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )
