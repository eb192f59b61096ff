"""Llama, SmolLM2 included. The other families' configs are read as differences from its."""

from functools import partial

from torch import Tensor

from farspan.kernels.specs import AttentionSpec, Routing
from farspan.model_worker.layers.attention import Attention
from farspan.model_worker.layers.batch import AttentionMetadata
from farspan.model_worker.layers.cached import Cache
from farspan.model_worker.layers.linear import ColumnParallelLinear, RowParallelLinear
from farspan.model_worker.layers.mlp import Mlp
from farspan.model_worker.layers.norm import RMSNorm
from farspan.model_worker.layers.rotary import Llama3Scaling, RopeSpec
from farspan.model_worker.layers.sharding import Shard
from farspan.model_worker.models.decoder import Architecture, DecoderLayer
from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.spec import LayerSpec, MlpSpec, ModelSpec


class LlamaLayer(DecoderLayer):
    """Attention and a gated MLP, each after an RMSNorm."""

    attention: Attention

    def __init__(self, name: str, model: ModelSpec, spec: LayerSpec, shard: Shard) -> None:
        hidden, norm = model.hidden_size, partial(RMSNorm, eps=model.norm_eps)
        self.input_norm = norm(f"{name}.input_layernorm", hidden)
        self.attention = Attention(spec.attention, shard)
        self.qkv_proj = ColumnParallelLinear(f"{name}.self_attn.{{}}_proj", hidden, self.attention.projections)
        self.o_proj = RowParallelLinear(f"{name}.self_attn.o_proj", self.attention.output_channels, hidden)
        self.post_attention_norm = norm(f"{name}.post_attention_layernorm", hidden)
        self.mlp = Mlp(f"{name}.mlp", hidden, spec.mlp.width, model.activation, shard)

    def forward(
        self, hidden_states: Tensor | None, residual: Tensor, metadata: AttentionMetadata, cache: Cache
    ) -> tuple[Tensor, Tensor]:
        projected = self.qkv_proj(self.input_norm(residual, hidden_states))
        hidden_states = self.o_proj(self.attention(projected, metadata, cache))
        residual = metadata.select_outputs(residual)
        return self.mlp(self.post_attention_norm(residual, hidden_states)), residual


LLAMA = Architecture(LlamaLayer)


def llama(config: ConfigFile) -> ModelSpec:
    config.require("hidden_act", "silu", "swish")
    return dense_decoder(config)


def dense_decoder(
    config: ConfigFile, head_dim: int | None = None, theta: float = 10_000.0, rotary_dim: int | None = None
) -> ModelSpec:
    """The keys that all architectures share. The other arguments are defaults for keys that are absent."""
    for key in ("attention_bias", "mlp_bias", "use_sliding_window", "rope_interleaved"):
        config.require(key, False)
    if "use_sliding_window" not in config:
        config.require("sliding_window")

    hidden_size, num_heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    num_kv_heads = config.integer("num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        config.refuse("num_key_value_heads", f"it must divide the {num_heads} attention heads")
    head_dim = config.integer("head_dim", head_dim or hidden_size // num_heads)
    rope = _rope(config, head_dim, theta, rotary_dim or head_dim)
    attention = AttentionSpec(num_heads, num_kv_heads, head_dim, rope.rotary_dim, scale=head_dim**-0.5)
    layer = LayerSpec(attention, MlpSpec(config.integer("intermediate_size")))
    return ModelSpec(
        architecture="llama",
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden_size,
        max_positions=config.integer("max_position_embeddings", minimum=2),
        layers=(layer,) * config.integer("num_hidden_layers"),
        rope=rope,
        norm_eps=config.number("rms_norm_eps", 1e-6),
        tied_embeddings=config.flag("tie_word_embeddings", False),
    )


def top_k_routing(config: ConfigFile, num_experts: int) -> Routing:
    top_k = config.integer("num_experts_per_tok")
    if top_k > num_experts:
        config.refuse("num_experts_per_tok", f"there are only {num_experts} experts")
    return Routing(top_k)


def _rope(config: ConfigFile, head_dim: int, theta: float, rotary_dim: int) -> RopeSpec:
    """Older configs have flat keys and `rope_scaling`; newer ones put everything in `rope_parameters`."""
    rope = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    type_key = "rope_type" if "rope_type" in rope else "type"
    rope.require(type_key, "default", "llama3")
    scaling = None
    if rope.get(type_key, "default") == "llama3":
        factor, low, high = (rope.number(key) for key in ("factor", "low_freq_factor", "high_freq_factor"))
        if high <= low:
            rope.refuse("high_freq_factor", "it must exceed low_freq_factor")
        scaling = Llama3Scaling(factor, low, high, rope.integer("original_max_position_embeddings"))

    def holder(key: str) -> ConfigFile:
        return next((place for place in (rope, config.section("rope_parameters")) if key in place), config)

    partial = holder("partial_rotary_factor")
    if "partial_rotary_factor" in partial:
        rotary_dim = int(head_dim * partial.number("partial_rotary_factor"))
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        reason = f"{rotary_dim} of a head's {head_dim} channels cannot rotate in pairs"
        if "partial_rotary_factor" in partial:
            partial.refuse("partial_rotary_factor", reason)
        config.refuse("rotary_dim" if "rotary_dim" in config else "head_dim", reason)
    return RopeSpec(rotary_dim, holder("rope_theta").number("rope_theta", theta), scaling)
