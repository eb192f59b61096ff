"""GraniteMoE: Llama with a mixture of experts in every layer, and four scale factors."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from farspan.model_worker.layers.attention import Attention
from farspan.model_worker.layers.batch import AttentionMetadata
from farspan.model_worker.layers.cached import Cache
from farspan.model_worker.layers.linear import ColumnParallelLinear, RowParallelLinear
from farspan.model_worker.layers.moe import Moe, MoeNames, MoeSpec
from farspan.model_worker.layers.norm import RMSNorm
from farspan.model_worker.layers.sharding import Shard
from farspan.model_worker.models.decoder import Architecture, DecoderLayer
from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.llama import llama, top_k_routing
from farspan.model_worker.models.spec import LayerSpec, ModelSpec

_MOE_NAMES = MoeNames(router="router.layer.weight", stacked=("input_linear.weight", "output_linear.weight"))


class GraniteMoeLayer(DecoderLayer):
    """Attention and a mixture of experts, whose results are scaled as they join the residual stream."""

    attention: Attention

    def __init__(self, name: str, model: ModelSpec, spec: LayerSpec, shard: Shard) -> None:
        hidden, norm = (
            model.hidden_size,
            partial(RMSNorm, eps=model.norm_eps, residual_multiplier=model.residual_multiplier),
        )
        self.input_norm = norm(f"{name}.input_layernorm", hidden)
        self.attention = Attention(spec.attention, shard)
        self.qkv_proj = ColumnParallelLinear(f"{name}.self_attn.{{}}_proj", hidden, self.attention.projections)
        self.o_proj = RowParallelLinear(f"{name}.self_attn.o_proj", self.attention.output_channels, hidden)
        self.post_attention_norm = norm(f"{name}.post_attention_layernorm", hidden)
        assert isinstance(spec.mlp, MoeSpec)
        self.moe = Moe(f"{name}.block_sparse_moe", _MOE_NAMES, hidden, spec.mlp, model.activation, shard)

    def forward(
        self, hidden_states: Tensor | None, residual: Tensor, metadata: AttentionMetadata, cache: Cache
    ) -> tuple[Tensor, Tensor]:
        projected = self.qkv_proj(self.input_norm(residual, hidden_states))
        hidden_states = self.o_proj(self.attention(projected, metadata, cache))
        residual = metadata.select_outputs(residual)
        return self.moe(self.post_attention_norm(residual, hidden_states)), residual


GRANITE_MOE = Architecture(GraniteMoeLayer)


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
