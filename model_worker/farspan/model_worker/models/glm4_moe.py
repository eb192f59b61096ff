"""GLM-4.5, 4.6 and 4.7: half of each head rotates, and after some dense layers come experts with a shared one."""

from dataclasses import replace

from farspan.model_worker.layers.moe import MoeNames
from farspan.model_worker.layers.self_attention import AttentionOptions
from farspan.model_worker.models.common_config import (
    dense_decoder,
    grouped_sigmoid_experts,
    moe_layers,
    with_experts,
    with_options,
)
from farspan.model_worker.models.decoder import Architecture
from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.pre_norm import StandardLayer
from farspan.model_worker.models.spec import ModelSpec

GLM4_MOE = Architecture(StandardLayer(moe_names=MoeNames(router_bias="gate.e_score_correction_bias")))


def glm4_moe(config: ConfigFile) -> ModelSpec:
    config = config.with_defaults(partial_rotary_factor=0.5, rms_norm_eps=1e-5, n_shared_experts=1)
    config.require("hidden_act", "silu", "swish")
    options = AttentionOptions(
        qkv_bias=config.flag("attention_bias", False), qk_norm="head" if config.flag("use_qk_norm", False) else None
    )
    base = with_options(dense_decoder(config, handled=("attention_bias",)), options)
    where = moe_layers(config, len(base.layers), config.integer("first_k_dense_replace", 1, minimum=0))
    return replace(
        with_experts(base, grouped_sigmoid_experts(config), where),
        architecture="glm4_moe",
        num_mtp_layers=config.integer("num_nextn_predict_layers", config.integer("num_mtp_layers", 1, 0), minimum=0),
    )
