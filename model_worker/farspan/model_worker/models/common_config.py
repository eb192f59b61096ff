"""Reads the keys of config.json that several families share."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from farspan.kernels.specs import AttentionSpec, Routing
from farspan.model_worker.layers.moe import MoeSpec
from farspan.model_worker.layers.self_attention import AttentionOptions
from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.rope_config import context_length, read_rope
from farspan.model_worker.models.spec import LayerSpec, MlpSpec, ModelSpec


def dense_decoder(
    config: ConfigFile,
    head_dim: int | None = None,
    theta: float = 10_000.0,
    rotary_dim: int | None = None,
    handled: Collection[str] = (),
    layer_type: str | None = None,
) -> ModelSpec:
    """The keys that all architectures share. The numbers are defaults for keys that are absent.

    Biases and windows are refused, but for the keys that the caller has `handled`. `layer_type` is as for `read_rope`.
    """
    for key in ("attention_bias", "mlp_bias", "use_sliding_window", "rope_interleaved"):
        if key not in handled:
            config.require(key, False)
    if "use_sliding_window" not in config and "sliding_window" not in handled:
        config.require("sliding_window")
    config.ignore("sliding_window", "max_window_layers")

    hidden_size, num_heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    num_kv_heads = kv_heads(config, "num_key_value_heads", num_heads, num_heads)
    head_dim = config.integer("head_dim", head_dim or hidden_size // num_heads)
    rope = read_rope(config, head_dim, theta, rotary_dim, layer_type)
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


def kv_heads(config: ConfigFile, key: str, default: int, num_heads: int) -> int:
    if num_heads % (count := config.integer(key, default)):
        config.refuse(key, f"it must divide the {num_heads} attention heads")
    return count


def top_k_routing(config: ConfigFile, num_experts: int, key: str = "num_experts_per_tok") -> Routing:
    top_k = config.integer(key)
    if top_k > num_experts:
        config.refuse(key, f"there are only {num_experts} experts")
    return Routing(top_k)


def with_options(model: ModelSpec, options: AttentionOptions) -> ModelSpec:
    return replace(model, layers=tuple(replace(layer, options=options) for layer in model.layers))


def sliding_layers(config: ConfigFile, default: Iterable[bool]) -> list[bool]:
    """Which layers have a window, by `layer_types`."""
    usual = list(default)
    if "layer_types" not in config:
        return usual
    kinds = config.per_layer("layer_types", len(usual), ("full_attention", "sliding_attention"))
    return [kind == "sliding_attention" for kind in kinds]


def with_windows(model: ModelSpec, config: ConfigFile, default: Iterable[bool]) -> ModelSpec:
    layers = (
        replace(layer, attention=replace(layer.attention, window=config.integer("sliding_window", minimum=2)))
        if slides
        else layer
        for layer, slides in zip(model.layers, sliding_layers(config, default), strict=True)
    )
    return replace(model, layers=tuple(layers))


def moe_layers(config: ConfigFile, num_layers: int, num_dense: int = 0) -> list[bool]:
    """Which layers have experts. By default, all but the first `num_dense`."""
    if "mlp_layer_types" in config:
        config.ignore("moe_layer_freq")
        return [kind == "sparse" for kind in config.per_layer("mlp_layer_types", num_layers, ("dense", "sparse"))]
    if "moe_layer_freq" in config:
        return [bool(flag) for flag in config.per_layer("moe_layer_freq", num_layers, (0, 1))]
    return [number >= num_dense for number in range(num_layers)]


def with_experts(model: ModelSpec, moe: MoeSpec, where: Iterable[bool] | None = None) -> ModelSpec:
    both = zip(model.layers, [True] * len(model.layers) if where is None else where, strict=True)
    return replace(model, layers=tuple(replace(layer, mlp=moe) if has else layer for layer, has in both))


def grouped_sigmoid_experts(config: ConfigFile) -> MoeSpec:
    """Biased sigmoid routing within the best groups of experts, under the keys that DeepSeek-V3 introduced."""
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    width, count = config.integer("moe_intermediate_size"), config.integer("n_routed_experts")
    routing = replace(
        top_k_routing(config, count),
        scoring="sigmoid",
        normalize=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 1.0),
        num_shared=config.integer("n_shared_experts", 0, minimum=0),
        num_groups=config.integer("n_group", 1),
        top_groups=config.integer("topk_group", 1),
    )
    if count % routing.num_groups or count < 2 * routing.num_groups:
        config.refuse("n_group", f"it must divide the {count} experts into groups of two or more")
    if not routing.top_k <= routing.top_groups * count // routing.num_groups <= count:
        config.refuse("topk_group", f"it must be at most n_group, and leave {routing.top_k} experts to choose")
    return MoeSpec(width, count, routing, width * routing.num_shared, has_router_bias=True)
