"""GraniteMoE: Llama with a mixture of experts in every layer, and four scale factors."""

from dataclasses import replace

from farspan.model_worker.layers.moe import MoeNames, MoeSpec
from farspan.model_worker.models.common_config import top_k_routing
from farspan.model_worker.models.decoder import Architecture
from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.llama import llama
from farspan.model_worker.models.pre_norm import StandardLayer
from farspan.model_worker.models.spec import LayerSpec, ModelSpec

_MOE_NAMES = MoeNames(router="router.layer.weight", stacked=("input_linear.weight", "output_linear.weight"))
GRANITE_MOE = Architecture(StandardLayer("block_sparse_moe", _MOE_NAMES))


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
        embedding_scale=config.number("embedding_multiplier", 1.0),
        residual_multiplier=config.number("residual_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )
