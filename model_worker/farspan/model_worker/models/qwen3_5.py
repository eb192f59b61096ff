"""Qwen3.5 and Qwen3-Next: Gated DeltaNet in three layers of four, and gated attention in the fourth."""

import re
from dataclasses import dataclass, replace

from farspan.kernels.recurrent import DeltaRuleSpec
from farspan.model_worker.layers.delta_net import gated_delta_net
from farspan.model_worker.layers.gated_attention import GatedAttention
from farspan.model_worker.layers.moe import MoeNames, MoeSpec
from farspan.model_worker.layers.self_attention import AttentionOptions, self_attention
from farspan.model_worker.layers.sharding import Shard
from farspan.model_worker.models.common_config import dense_decoder, top_k_routing, with_experts, with_options
from farspan.model_worker.models.decoder import Architecture
from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.pre_norm import PreNormLayer, StandardLayer
from farspan.model_worker.models.qwen3 import layers_with_experts
from farspan.model_worker.models.spec import LayerSpec, ModelSpec

_NORM_OFFSET = 1.0  # a norm's weight is 1 + what is stored, but for the one inside DeltaNet
_USUAL = StandardLayer(moe_names=MoeNames(shared_expert="shared_expert"))


@dataclass(frozen=True, slots=True)
class _HybridLayer:
    grouped_by_head: bool = False  # as Qwen3-Next stores DeltaNet's projections

    def __call__(self, name: str, model: ModelSpec, spec: LayerSpec, shard: Shard) -> PreNormLayer:
        hidden, eps = model.hidden_size, model.norm_eps
        if spec.delta_rule:
            attention = gated_delta_net(
                f"{name}.linear_attn", hidden, spec.delta_rule, eps, shard, self.grouped_by_head
            )
        else:
            plain = self_attention(f"{name}.self_attn", hidden, spec.attention, spec.options, shard, eps, _NORM_OFFSET)
            attention = GatedAttention(plain, spec.attention.head_dim)
        return PreNormLayer(name, model, attention, _USUAL.feed_forward(name, model, spec, shard), _NORM_OFFSET)


QWEN3_5 = Architecture(
    _HybridLayer(),
    body="model.language_model",
    norm_offset=_NORM_OFFSET,
    unused=re.compile(r"(model\.visual|mtp)\..*"),
    mtp_head="mtp",
)
QWEN3_5_TEXT = replace(QWEN3_5, body="model", other_prefixes={"model.language_model.": "model."})
QWEN3_NEXT = replace(QWEN3_5, layer=_HybridLayer(grouped_by_head=True), body="model")


def qwen3_5(top: ConfigFile, has_experts: bool = False) -> ModelSpec:
    text = qwen3_5_text(top.section("text_config"), has_experts)
    tied = top.flag("tie_word_embeddings", text.tied_embeddings)
    return replace(text, architecture="qwen3_5_moe" if has_experts else "qwen3_5", tied_embeddings=tied)


def qwen3_5_text(config: ConfigFile, has_experts: bool = False) -> ModelSpec:
    base = _hybrid(config, normalizes=True, has_experts=has_experts)
    return replace(base, architecture="qwen3_5_moe_text" if has_experts else "qwen3_5_text")


def qwen3_next(config: ConfigFile) -> ModelSpec:
    return replace(_hybrid(config, config.flag("norm_topk_prob", True), has_experts=True), architecture="qwen3_next")


def _hybrid(config: ConfigFile, normalizes: bool, has_experts: bool) -> ModelSpec:
    config.require("hidden_act", "silu", "swish")
    config.require("output_gate_type", "silu", "swish")
    config.require("attn_output_gate", True)
    config.require("mamba_ssm_dtype", "float32")
    for key in ("rope_parameters", "rope_scaling"):
        config.section(key).ignore("mrope_section", "mrope_interleaved")  # with text alone, the three axes agree
    config = config.with_defaults(partial_rotary_factor=0.25, **({"intermediate_size": 1} if has_experts else {}))
    base = with_options(dense_decoder(config, 256), AttentionOptions(qk_norm="head"))
    count, period = len(base.layers), config.integer("full_attention_interval", 4)
    is_linear = [number % period < period - 1 for number in range(count)]
    if "layer_types" in config:
        kinds = config.per_layer("layer_types", count, ("linear_attention", "full_attention"))
        is_linear = [kind == "linear_attention" for kind in kinds]
    rule = _delta_rule(config)
    layers = (replace(it, delta_rule=rule) if linear else it for it, linear in zip(base.layers, is_linear, strict=True))
    base = replace(base, layers=tuple(layers))
    if not has_experts:
        return base
    num_experts = config.integer("num_experts")
    routing = replace(top_k_routing(config, num_experts), normalize=normalizes)
    width, shared_width = config.integer("moe_intermediate_size"), config.integer("shared_expert_intermediate_size")
    moe = MoeSpec(width, num_experts, routing, shared_width, has_shared_gate=True)
    return with_experts(base, moe, layers_with_experts(config, count))


def _delta_rule(config: ConfigFile) -> DeltaRuleSpec:
    key_heads, value_heads = config.integer("linear_num_key_heads"), config.integer("linear_num_value_heads")
    if value_heads % key_heads:
        config.refuse("linear_num_value_heads", f"it must be a multiple of the {key_heads} key heads")
    key_dim, value_dim = config.integer("linear_key_head_dim"), config.integer("linear_value_head_dim")
    return DeltaRuleSpec(key_heads, value_heads, key_dim, value_dim, config.integer("linear_conv_kernel_dim", 4, 2))
