"""Llama, SmolLM2 included."""

from dataclasses import replace

from farspan.model_worker.layers.self_attention import AttentionOptions
from farspan.model_worker.models.common_config import (
    dense_decoder,
)
from farspan.model_worker.models.decoder import Architecture
from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.pre_norm import StandardLayer
from farspan.model_worker.models.spec import MlpSpec, ModelSpec

LLAMA = Architecture(StandardLayer())


def llama(config: ConfigFile) -> ModelSpec:
    config.require("hidden_act", "silu", "swish")
    base, has_bias = dense_decoder(config, handled=("attention_bias", "mlp_bias")), config.flag("attention_bias", False)
    mlp = MlpSpec(base.layers[0].mlp.width, config.flag("mlp_bias", False))
    layer = replace(base.layers[0], mlp=mlp, options=AttentionOptions(qkv_bias=has_bias, output_bias=has_bias))
    return replace(base, layers=(layer,) * len(base.layers))
