"""Qwen2 and Qwen2.5: Llama with biases on q, k and v, and perhaps windows. MiMo-7B is one with an MTP head."""

import re
from dataclasses import replace

from farspan.model_worker.layers.self_attention import AttentionOptions
from farspan.model_worker.models.common_config import (
    dense_decoder,
    with_options,
    with_windows,
)
from farspan.model_worker.models.decoder import Architecture
from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.pre_norm import StandardLayer
from farspan.model_worker.models.spec import ModelSpec

QWEN2 = Architecture(StandardLayer(), unused=re.compile(r"model\.mtp_layers\..*|.*\.rotary_emb\.inv_freq"))


def qwen2(config: ConfigFile) -> ModelSpec:
    config.require("hidden_act", "silu", "swish")
    config.require("attention_bias", True)
    base = dense_decoder(config, handled=("attention_bias", "use_sliding_window", "sliding_window"))
    config, count = config.with_defaults(sliding_window=4096), len(base.layers)
    if config.flag("use_sliding_window", False) and "sliding_window" in config:
        first = config.integer("max_window_layers", 28, minimum=0)
        base = with_windows(base, config, (number >= first for number in range(count)))
    elif "layer_types" in config:
        config.per_layer("layer_types", count, ("full_attention",))
    return replace(with_options(base, AttentionOptions(qkv_bias=True)), architecture="qwen2")
