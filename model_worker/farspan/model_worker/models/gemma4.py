"""Gemma 4's text model: norms around each sublayer, two kinds of attention, and perhaps experts beside the MLP."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor

from farspan.kernels.shapes import ElementwiseShape, Shape
from farspan.kernels.specs import GELU_TANH, AttentionSpec
from farspan.model_worker.layers.base import UNQUANTIZED, Formats, Layer, Loader, Role, TensorEntry, TensorTable
from farspan.model_worker.layers.batch import AttentionMetadata
from farspan.model_worker.layers.cached import Cache
from farspan.model_worker.layers.mlp import Mlp
from farspan.model_worker.layers.moe import Moe, MoeNames, MoeSpec
from farspan.model_worker.layers.norm import RMSNorm
from farspan.model_worker.layers.self_attention import AttentionOptions, self_attention
from farspan.model_worker.layers.sharding import Shard
from farspan.model_worker.models.common_config import (
    dense_decoder,
    kv_heads,
    sliding_layers,
    top_k_routing,
    with_experts,
)
from farspan.model_worker.models.decoder import Architecture, DecoderLayer
from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.rope_config import context_length, read_rope
from farspan.model_worker.models.spec import LayerSpec, ModelSpec

_MOE_NAMES = MoeNames(router="router.proj.weight")


class ExpertsBesideMlp(Layer):
    """Experts that read the residual stream through their own norms, and whose result joins the MLP's."""

    def __init__(self, name: str, model: ModelSpec, spec: MoeSpec, shard: Shard) -> None:
        self._hidden_size = hidden = model.hidden_size
        norm = partial(RMSNorm, width=hidden, eps=model.norm_eps)
        self.router_norm = norm(f"{name}.router", scale=hidden**-0.5, parameter="scale")
        self.input_norm = norm(f"{name}.pre_feedforward_layernorm_2")
        self.moe = Moe(name, _MOE_NAMES, hidden, spec, model.activation, shard)
        self.mlp_norm = norm(f"{name}.post_feedforward_layernorm_1")
        self.moe_norm = norm(f"{name}.post_feedforward_layernorm_2")

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self._ops = loader.ops

    def __call__(self, residual: Tensor, from_mlp: Tensor) -> Tensor:
        routed = self.moe(self.input_norm(residual), self.router_norm(residual))
        return self._ops.add(self.mlp_norm.normalize(from_mlp), self.moe_norm.normalize(routed))


class Gemma4Layer(DecoderLayer):
    """Attention and an MLP, each with a norm before and after it. The layer ends by scaling the residual stream."""

    def __init__(self, name: str, model: ModelSpec, spec: LayerSpec, shard: Shard) -> None:
        self._hidden_size, self._scalar_name = model.hidden_size, f"{name}.layer_scalar"
        hidden, mlp, norm = model.hidden_size, spec.mlp, partial(RMSNorm, width=model.hidden_size, eps=model.norm_eps)
        self.input_norm = norm(f"{name}.input_layernorm")
        self.self_attn = self_attention(
            f"{name}.self_attn", hidden, spec.attention, spec.options, shard, model.norm_eps
        )
        self.post_attention_norm = norm(f"{name}.post_attention_layernorm")
        self.pre_mlp_norm = norm(f"{name}.pre_feedforward_layernorm")
        width = mlp.shared_width if isinstance(mlp, MoeSpec) else mlp.width
        self.mlp = Mlp(f"{name}.mlp", hidden, width, model.activation, shard)
        self.experts = (
            ExpertsBesideMlp(name, model, replace(mlp, shared_width=0), shard) if isinstance(mlp, MoeSpec) else None
        )
        self.post_mlp_norm = norm(f"{name}.post_feedforward_layernorm")

    def tensors(self) -> TensorTable:
        return super().tensors() | {self._scalar_name: TensorEntry((1,), Role.NORM)}

    def shapes(self, formats: Formats = UNQUANTIZED) -> Iterator[Shape]:
        yield from super().shapes(formats)
        yield ElementwiseShape("add", self._hidden_size)

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self._ops, self._scalar = loader.ops, float(loader.read_float32(self._scalar_name))

    def forward(
        self, hidden_states: Tensor | None, residual: Tensor, metadata: AttentionMetadata, cache: Cache
    ) -> tuple[None, Tensor]:
        attended = self.self_attn(self.input_norm(residual, hidden_states), metadata, cache)
        residual = metadata.select_outputs(residual)
        result = self.mlp(self.pre_mlp_norm(residual, self.post_attention_norm.normalize(attended)))
        if self.experts is not None:
            result = self.experts(residual, result)
        return None, self._ops.add(residual, self.post_mlp_norm.normalize(result), self._scalar)


GEMMA4_TEXT = Architecture(Gemma4Layer, other_prefixes={"model.language_model.": "model."})
GEMMA4 = Architecture(
    Gemma4Layer,
    body="model.language_model",
    unused=re.compile(r"model\.(vision_tower|embed_vision|audio_tower|embed_audio)\..*"),
)


def gemma4(top: ConfigFile) -> ModelSpec:
    text = gemma4_text(top.section("text_config"))
    return replace(text, architecture="gemma4", tied_embeddings=top.flag("tie_word_embeddings", True))


def gemma4_text(config: ConfigFile) -> ModelSpec:
    config = config.with_defaults(hidden_size_per_layer_input=256, tie_word_embeddings=True, sliding_window=512)
    config.require("hidden_size_per_layer_input", 0)
    config.require("num_kv_shared_layers", 0)
    config.ignore("vocab_size_per_layer_input", "use_double_wide_mlp")  # they belong to those two
    config.require("hidden_activation", "gelu_pytorch_tanh")
    config.require("use_bidirectional_attention", "vision")
    base = dense_decoder(config, 256, handled=("sliding_window",), layer_type="full_attention")
    count = len(base.layers)
    pattern = sliding_layers(config, (number % 6 != 5 and number < count - 1 for number in range(count)))
    if pattern[-1]:
        config.refuse("layer_types", "the last layer must have full attention")
    layers = tuple(_layer(config, base.layers[0], number, slides) for number, slides in enumerate(pattern))
    assert layers[-1].rope is not None
    base = replace(
        base,
        architecture="gemma4_text",
        layers=layers,
        rope=layers[-1].rope,
        max_positions=context_length(config, layers[-1].rope),
        activation=GELU_TANH,
        embedding_scale=base.hidden_size**0.5,
        logit_cap=config.number("final_logit_softcapping") if "final_logit_softcapping" in config else None,
    )
    if not config.flag("enable_moe_block", False):
        config.ignore("num_experts", "top_k_experts", "moe_intermediate_size")
        return base
    num_experts, width = config.integer("num_experts"), config.integer("moe_intermediate_size")
    routing = top_k_routing(config, num_experts, "top_k_experts")
    return with_experts(base, MoeSpec(width, num_experts, routing, layers[0].mlp.width, has_expert_scales=True))


def _layer(config: ConfigFile, usual: LayerSpec, number: int, slides: bool) -> LayerSpec:
    """Releases give the full layers' heads once, and transformers saves them for each layer."""
    heads, head_dim, num_kv_heads = usual.attention.num_heads, usual.attention.head_dim, usual.attention.num_kv_heads
    values_from_keys = config.flag("attention_k_eq_v", False) and not slides
    config.ignore("global_head_dim", "num_global_key_value_heads")
    if "per_layer_config" in config:
        each = config.section("per_layer_config")
        own = each.section(next((key for key in each if key.isdecimal() and int(key) == number), str(number)))
        head_dim, num_kv_heads = (
            own.integer("head_dim", head_dim),
            kv_heads(own, "num_key_value_heads", num_kv_heads, heads),
        )
    elif not slides:
        head_dim = config.integer("global_head_dim", 512)
        if values_from_keys:
            num_kv_heads = kv_heads(config, "num_global_key_value_heads", num_kv_heads, heads)
    rope = read_rope(config, head_dim, 1e4, None, "sliding_attention" if slides else "full_attention")
    window = config.integer("sliding_window", minimum=2) if slides else None
    attention = AttentionSpec(
        heads, num_kv_heads, head_dim, rope.rotary_dim, 1.0, window=window, values_from_keys=values_from_keys
    )
    return LayerSpec(attention, usual.mlp, rope, AttentionOptions(qk_norm="head", value_norm=True))
