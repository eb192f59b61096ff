"""The decoder layer that most families have."""

from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from farspan.model_worker.layers.batch import AttentionMetadata
from farspan.model_worker.layers.cached import Cache
from farspan.model_worker.layers.mlp import Mlp
from farspan.model_worker.layers.moe import Moe, MoeNames, MoeSpec
from farspan.model_worker.layers.norm import RMSNorm
from farspan.model_worker.layers.self_attention import SelfAttention, self_attention
from farspan.model_worker.layers.sharding import Shard
from farspan.model_worker.models.decoder import DecoderLayer
from farspan.model_worker.models.spec import LayerSpec, ModelSpec


class PreNormLayer(DecoderLayer):
    """Attention of any kind, then an MLP or a mixture of experts, each after an RMSNorm."""

    def __init__(
        self, name: str, model: ModelSpec, self_attn: SelfAttention, mlp: Mlp | Moe, norm_offset: float = 0.0
    ) -> None:
        norm = partial(RMSNorm, width=model.hidden_size, eps=model.norm_eps, offset=norm_offset)
        self.input_norm = norm(f"{name}.input_layernorm", residual_multiplier=model.residual_multiplier)
        self.self_attn = self_attn
        self.post_attention_norm = norm(
            f"{name}.post_attention_layernorm", residual_multiplier=model.residual_multiplier * model.value_scale
        )
        self.mlp = mlp

    def forward(
        self, hidden_states: Tensor | None, residual: Tensor, metadata: AttentionMetadata, cache: Cache
    ) -> tuple[Tensor, Tensor]:
        hidden_states = self.self_attn(self.input_norm(residual, hidden_states), metadata, cache)
        residual = metadata.select_outputs(residual)
        return self.mlp(self.post_attention_norm(residual, hidden_states)), residual


@dataclass(frozen=True, slots=True)
class StandardLayer:
    """Makes a family's `PreNormLayer`s from their specs, under its checkpoints' names."""

    moe: str = "mlp"  # empty if `moe_names` follow the layer's own name
    moe_names: MoeNames = field(default_factory=MoeNames)
    norm_offset: float = 0.0  # a norm's weight is this plus what is stored
    mlp: str = "mlp"

    def __call__(self, name: str, model: ModelSpec, spec: LayerSpec, shard: Shard) -> PreNormLayer:
        attention = self_attention(
            f"{name}.self_attn",
            model.hidden_size,
            spec.attention,
            spec.options,
            shard,
            model.norm_eps,
            self.norm_offset,
        )
        return PreNormLayer(name, model, attention, self.feed_forward(name, model, spec, shard), self.norm_offset)

    def feed_forward(self, name: str, model: ModelSpec, spec: LayerSpec, shard: Shard) -> Mlp | Moe:
        """The MLP or the experts of the layer called `name`."""
        if isinstance(spec.mlp, MoeSpec):
            return Moe(
                f"{name}.{self.moe}".rstrip("."), self.moe_names, model.hidden_size, spec.mlp, model.activation, shard
            )
        return Mlp(
            f"{name}.{self.mlp}", model.hidden_size, spec.mlp.width, model.activation, shard, spec.mlp.has_biases
        )
