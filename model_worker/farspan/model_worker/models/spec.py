"""A decoder described as data. An architecture is a function from config.json to a `ModelSpec`."""

import re
from dataclasses import dataclass, field

from farspan.kernels.specs import PAGE_SIZE, Activation, AttentionSpec, Routing


@dataclass(frozen=True, slots=True)
class Llama3Scaling:
    """Slows the low rotary frequencies by `factor`, keeps the high ones, and blends those between."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_positions: int


@dataclass(frozen=True, slots=True)
class RopeSpec:
    rotary_dim: int
    theta: float
    scaling: Llama3Scaling | None = None


@dataclass(frozen=True, slots=True)
class MlpSpec:
    width: int


@dataclass(frozen=True, slots=True)
class MoeSpec:
    """A shared expert is stored after the routed ones, cut or padded into `routing.num_shared` of their width."""

    width: int
    num_routed: int
    routing: Routing
    shared_width: int = 0
    held: range | None = None  # under expert parallelism, this rank's experts; the shared one is then stored apart

    @property
    def routed_ids(self) -> range:
        return range(self.num_routed) if self.held is None else self.held

    @property
    def num_stored(self) -> int:
        return len(self.routed_ids) + self.routing.num_shared


@dataclass(frozen=True, slots=True)
class LayerSpec:
    attention: AttentionSpec
    mlp: MlpSpec | MoeSpec


def _mlp_names(prefix: str) -> tuple[str, ...]:
    return tuple(f"{prefix}.{part}_proj.weight" for part in ("gate", "up", "down"))


@dataclass(frozen=True, slots=True)
class WeightNames:
    """The names in a checkpoint, Llama's and Qwen's by default. Those after `layer` are relative to it."""

    embedding: str = "model.embed_tokens.weight"
    final_norm: str = "model.norm.weight"
    head: str = "lm_head.weight"
    unused: re.Pattern[str] = re.compile(r".*\.rotary_emb\.inv_freq")  # tensors that are known and not needed
    layer: str = "model.layers.{}."
    attention_norm: str = "input_layernorm.weight"
    mlp_norm: str = "post_attention_layernorm.weight"
    projections: tuple[str, ...] = tuple(f"self_attn.{x}_proj.weight" for x in ("q", "k", "v", "index_q", "index_k"))
    head_norms: tuple[str, ...] = tuple(f"self_attn.{x}_norm.weight" for x in ("q", "k", "index_q", "index_k"))
    output: str = "self_attn.o_proj.weight"
    mlp: tuple[str, ...] = _mlp_names("mlp")  # gate, up and down, like `expert` and `shared_expert`
    router: str = "mlp.gate.weight"
    router_bias: str | None = None
    expert: tuple[str, ...] = _mlp_names("mlp.experts.{}")
    shared_expert: tuple[str, ...] = ()
    # In place of `expert`: [experts, gate rows then up rows, hidden] and [experts, hidden, width].
    stacked_experts: tuple[str, str] | None = None


@dataclass(frozen=True, slots=True)
class ModelSpec:
    architecture: str
    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[LayerSpec, ...]
    rope: RopeSpec
    norm_eps: float
    tied_embeddings: bool
    names: WeightNames = field(default_factory=WeightNames)
    activation: Activation = field(default_factory=Activation)
    head_norms: bool = False
    norm_offset: float = 0.0  # added to every stored norm weight
    embedding_scale: float = 1.0
    branch_scale: float = 1.0  # on what attention and the MLP add to the residual stream
    logit_scale: float = 1.0
    stored_as_mxfp8: bool = False

    @property
    def cached_values_per_token(self) -> int:
        return sum(layer.attention.cached_values_per_token for layer in self.layers)

    @property
    def multiplications_per_token(self) -> int:
        """For a prompt token near the start."""
        total = 0
        for layer in self.layers:
            attention, mlp = layer.attention, layer.mlp
            query_width = attention.num_heads * attention.head_dim
            num_active = mlp.routing.top_k + mlp.routing.num_shared if isinstance(mlp, MoeSpec) else 1
            total += self.hidden_size * (sum(attention.projection_widths) + query_width + 3 * num_active * mlp.width)
            if attention.indexer is not None:
                total += 2 * query_width * attention.indexer.top_k * PAGE_SIZE
        return total

    @property
    def doubling_depth(self) -> float:
        """The position at which a prompt token takes twice the multiplications of one near the start."""
        per_position = sum(
            2 * it.num_heads * it.head_dim if it.indexer is None else it.num_kv_heads * it.indexer.head_dim
            for it in (layer.attention for layer in self.layers)
        )
        return self.multiplications_per_token / per_position
