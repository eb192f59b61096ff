"""gpt-oss: window layers between full ones, attention sinks, biases everywhere, and a clamped gate."""

from dataclasses import replace

from farspan.kernels.specs import Activation
from farspan.model_worker.layers.moe import MoeNames, MoeSpec
from farspan.model_worker.layers.self_attention import AttentionOptions
from farspan.model_worker.models.common_config import (
    dense_decoder,
    top_k_routing,
    with_experts,
    with_options,
    with_windows,
)
from farspan.model_worker.models.decoder import Architecture
from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.pre_norm import StandardLayer
from farspan.model_worker.models.spec import ModelSpec

GPT_OSS = Architecture(StandardLayer(moe_names=MoeNames(router="router.weight")), interleaves_experts=True)


def gpt_oss(config: ConfigFile) -> ModelSpec:
    config = config.with_defaults(rms_norm_eps=1e-5, sliding_window=128)
    config.require("hidden_act", "silu")  # the config says so, and the model computes the clamped gate
    if "rope_scaling" not in config:
        config.get("rope_parameters")  # without either, transformers would assume YaRN
    base = dense_decoder(config, 64, 150_000.0, handled=("attention_bias", "sliding_window"))
    has_bias, count = config.flag("attention_bias", True), config.integer("num_local_experts")
    base = with_options(base, AttentionOptions(qkv_bias=has_bias, output_bias=has_bias, sinks="sinks"))
    base = with_windows(base, config, (number % 2 == 0 for number in range(len(base.layers))))
    config.ignore("experts_per_token")  # the original release's name for num_experts_per_tok
    moe = MoeSpec(config.integer("intermediate_size"), count, top_k_routing(config, count), has_biases=True)
    activation = Activation(config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0), up_offset=1.0)
    return replace(with_experts(base, moe), architecture="gpt_oss", activation=activation)
