"""A layer's attention from its input projection to its output projection."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from farspan.kernels.specs import AttentionSpec
from farspan.model_worker.layers.base import Layer
from farspan.model_worker.layers.batch import AttentionMetadata
from farspan.model_worker.layers.cached import Cache, CachedLayer
from farspan.model_worker.layers.context_parallel import attention_class
from farspan.model_worker.layers.linear import ColumnParallelLinear, Linear, RowParallelLinear
from farspan.model_worker.layers.norm import ProjectionNorm, RMSNorm
from farspan.model_worker.layers.sharding import Shard


@dataclass(frozen=True, slots=True)
class AttentionOptions:
    """What a layer's attention has beside its matrices."""

    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["head", "projection"] | None = None  # an RMSNorm of each head, or of all heads at once
    value_norm: bool = False  # of each head, with no weight
    sinks: str | None = None  # the tensor's name


class SelfAttention(Layer):
    """Any cached layer between two projections. It returns a rank's part of the result, for the next norm to add."""

    def __init__(
        self, attention: CachedLayer, qkv_proj: Linear, o_proj: Linear, qk_norm: ProjectionNorm | None = None
    ) -> None:
        self.attention, self.qkv_proj, self.qk_norm, self.o_proj = attention, qkv_proj, qk_norm, o_proj

    def __call__(self, x: Tensor, metadata: AttentionMetadata, cache: Cache) -> Tensor:
        projected = self.qkv_proj(x)
        if self.qk_norm is not None:
            self.qk_norm(projected)
        return self.o_proj(self.attention(projected, metadata, cache))


def self_attention(
    name: str,
    hidden_size: int,
    spec: AttentionSpec,
    options: AttentionOptions,
    shard: Shard,
    eps: float,
    norm_offset: float = 0.0,
) -> SelfAttention:
    """Softmax attention under the usual names: `q_proj`, `q_norm`, `o_proj` and so on."""

    def head_norm(key: str, width: int) -> RMSNorm:
        return RMSNorm(f"{name}.{key}_norm", width, eps, norm_offset)

    attention = attention_class(spec, shard)(
        spec,
        shard,
        head_norm if options.qk_norm == "head" else None,
        options.value_norm,
        options.sinks and f"{name}.{options.sinks}",
    )
    normed = {f"{name}.{key}_norm": attention.projections[key] for key in "qk"}
    return SelfAttention(
        attention,
        ColumnParallelLinear(f"{name}.{{}}_proj", hidden_size, attention.projections, options.qkv_bias),
        RowParallelLinear(f"{name}.o_proj", attention.output_channels, hidden_size, options.output_bias),
        ProjectionNorm(normed, sum(attention.spec.projection_widths), eps, shard)
        if options.qk_norm == "projection"
        else None,
    )
