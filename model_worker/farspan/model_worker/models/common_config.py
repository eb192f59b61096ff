"""Reads the keys of config.json that several families share."""

from dataclasses import replace

from farspan.kernels.specs import AttentionSpec, Routing
from farspan.model_worker.layers.self_attention import AttentionOptions
from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.rope_config import context_length, read_rope
from farspan.model_worker.models.spec import LayerSpec, MlpSpec, ModelSpec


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
    rope = read_rope(config, head_dim, theta, rotary_dim)
    attention = AttentionSpec(num_heads, num_kv_heads, head_dim, rope.rotary_dim, scale=head_dim**-0.5)
    layer = LayerSpec(attention, MlpSpec(config.integer("intermediate_size")))
    return ModelSpec(
        architecture="llama",
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden_size,
        max_positions=context_length(config, rope),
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


def with_options(model: ModelSpec, options: AttentionOptions) -> ModelSpec:
    return replace(model, layers=tuple(replace(layer, options=options) for layer in model.layers))
