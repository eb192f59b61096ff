"""Qwen3, which is Llama with a norm on each query and key head, and Qwen3-MoE."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from farspan.model_worker.layers.attention import Attention
from farspan.model_worker.layers.batch import AttentionMetadata
from farspan.model_worker.layers.cached import Cache
from farspan.model_worker.layers.linear import ColumnParallelLinear, RowParallelLinear
from farspan.model_worker.layers.mlp import Mlp
from farspan.model_worker.layers.moe import Moe, MoeNames, MoeSpec
from farspan.model_worker.layers.norm import RMSNorm
from farspan.model_worker.layers.sharding import Shard
from farspan.model_worker.models.decoder import Architecture, DecoderLayer
from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.llama import dense_decoder, top_k_routing
from farspan.model_worker.models.spec import LayerSpec, ModelSpec


class Qwen3Layer(DecoderLayer):
    """Attention with an RMSNorm on each query and key head, then an MLP or a mixture of experts."""

    attention: Attention

    def __init__(self, name: str, model: ModelSpec, spec: LayerSpec, shard: Shard) -> None:
        hidden, norm = model.hidden_size, partial(RMSNorm, eps=model.norm_eps)
        self.input_norm = norm(f"{name}.input_layernorm", hidden)
        self.attention = Attention(
            spec.attention, shard, lambda key, width: norm(f"{name}.self_attn.{key}_norm", width)
        )
        self.qkv_proj = ColumnParallelLinear(f"{name}.self_attn.{{}}_proj", hidden, self.attention.projections)
        self.o_proj = RowParallelLinear(f"{name}.self_attn.o_proj", self.attention.output_channels, hidden)
        self.post_attention_norm = norm(f"{name}.post_attention_layernorm", hidden)
        self.mlp: Mlp | Moe
        if isinstance(spec.mlp, MoeSpec):
            self.mlp = Moe(f"{name}.mlp", MoeNames(), hidden, spec.mlp, model.activation, shard)
        else:
            self.mlp = Mlp(f"{name}.mlp", hidden, spec.mlp.width, model.activation, shard)

    def forward(
        self, hidden_states: Tensor | None, residual: Tensor, metadata: AttentionMetadata, cache: Cache
    ) -> tuple[Tensor, Tensor]:
        projected = self.qkv_proj(self.input_norm(residual, hidden_states))
        hidden_states = self.o_proj(self.attention(projected, metadata, cache))
        residual = metadata.select_outputs(residual)
        return self.mlp(self.post_attention_norm(residual, hidden_states)), residual


QWEN3 = Architecture(Qwen3Layer)


def qwen3(config: ConfigFile, head_dim: int | None = 128) -> ModelSpec:
    config.require("hidden_act", "silu", "swish")
    base = dense_decoder(config, head_dim)
    if "layer_types" in config:
        config.per_layer("layer_types", len(base.layers), ("full_attention",))
    return replace(base, architecture="qwen3")


def qwen3_moe(config: ConfigFile) -> ModelSpec:
    base = qwen3(config, head_dim=None)
    num_experts = config.integer("num_local_experts" if "num_local_experts" in config else "num_experts")
    routing = replace(top_k_routing(config, num_experts), normalize=config.flag("norm_topk_prob", False))
    moe = MoeSpec(config.integer("moe_intermediate_size"), num_experts, routing)
    period, dense_layers = config.integer("decoder_sparse_step", 1), config.get("mlp_only_layers", [])
    if not isinstance(dense_layers, list):
        config.refuse("mlp_only_layers", "it must be a list of layer numbers")
    layers = tuple(
        layer if number in dense_layers or (number + 1) % period else replace(layer, mlp=moe)
        for number, layer in enumerate(base.layers)
    )
    return replace(base, architecture="qwen3_moe", layers=layers)
