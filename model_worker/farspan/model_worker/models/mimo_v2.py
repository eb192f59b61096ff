"""MiMo V2: window layers with sinks and more KV heads, keys wider than values, and biased sigmoid routing.

The published config and the one that transformers saves spell several settings differently. Both are read.
"""

import re
from dataclasses import replace

from farspan.model_worker.layers.moe import MoeNames
from farspan.model_worker.layers.self_attention import AttentionOptions
from farspan.model_worker.models.common_config import (
    dense_decoder,
    grouped_sigmoid_experts,
    kv_heads,
    moe_layers,
    sliding_layers,
    with_experts,
)
from farspan.model_worker.models.decoder import Architecture
from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.pre_norm import StandardLayer
from farspan.model_worker.models.rope_config import read_rope
from farspan.model_worker.models.spec import LayerSpec, ModelSpec

MIMO_V2 = Architecture(
    StandardLayer(moe_names=MoeNames(router_bias="gate.e_score_correction_bias")),
    unused=re.compile(r"(model\.mtp|visual|audio_encoder|speech_embeddings)\..*|.*\.rotary_emb\.inv_freq"),
    has_head_blocks=True,
)


def mimo_v2(config: ConfigFile) -> ModelSpec:
    eps = config.number("layernorm_epsilon", 1e-5)
    config = config.with_defaults(rms_norm_eps=eps, partial_rotary_factor=0.334, attention_value_scale=0.707)
    config.require("hidden_act", "silu", "swish")
    config.require("attention_projection_layout", "split")  # releases order a fused qkv_proj's rows in two ways
    config.require("n_shared_experts", 0)
    config.ignore("attention_chunk_size")  # a copy of the window
    layer_type = "full_attention" if "full_attention" in config.section("rope_parameters") else None
    base = dense_decoder(config, 192, 5e6, handled=("attention_bias", "sliding_window"), layer_type=layer_type)
    count = len(base.layers)
    pattern = [number > 0 and number % 6 != 5 for number in range(count)]
    if "hybrid_layer_pattern" in config:
        pattern = [bool(flag) for flag in config.per_layer("hybrid_layer_pattern", count, (0, 1))]
    full = _layer(config, base, slides=False)
    sliding = _layer(config, base, slides=True)
    base = replace(
        base,
        architecture="mimo_v2",
        layers=tuple(sliding if slides else full for slides in sliding_layers(config, pattern)),
        value_scale=config.number("attention_value_scale", 1.0),
    )
    return with_experts(base, grouped_sigmoid_experts(config), moe_layers(config, count, num_dense=1))


def _layer(config: ConfigFile, base: ModelSpec, slides: bool) -> LayerSpec:
    attention, rope = base.layers[0].attention, base.rope
    if (value_dim := config.integer("v_head_dim", 128)) > attention.head_dim:
        config.refuse("v_head_dim", f"it must be at most head_dim, which is {attention.head_dim}")
    if slides and "full_attention" in config.section("rope_parameters"):
        config.ignore("swa_rope_theta")
        rope = read_rope(config, attention.head_dim, rope.theta, layer_type="sliding_attention")
    elif slides:
        rope = replace(rope, theta=config.number("swa_rope_theta", 10_000.0))
    attention = replace(
        attention, rotary_dim=rope.rotary_dim, value_head_dim=value_dim if value_dim < attention.head_dim else None
    )
    if slides:
        config.require("swa_num_attention_heads", attention.num_heads)
        config.require("swa_head_dim", attention.head_dim)
        config.require("swa_v_head_dim", value_dim)
        # The query counts as one of the window's tokens, as in the makers' code. transformers adds 1 to the first key.
        window = config.integer("sliding_window_size" if "sliding_window_size" in config else "sliding_window", None, 2)
        count = kv_heads(config, "swa_num_key_value_heads", 2 * attention.num_kv_heads, attention.num_heads)
        attention = replace(attention, num_kv_heads=count, window=window)
    has_sinks = config.flag("add_swa_attention_sink_bias" if slides else "add_full_attention_sink_bias", slides)
    options = AttentionOptions(config.flag("attention_bias", False), sinks="attention_sink_bias" if has_sinks else None)
    return LayerSpec(attention, base.layers[0].mlp, rope, options)
