"""Reads a config's rotary settings."""

import math
from collections.abc import Callable

from farspan.model_worker.layers.rope_scaling import LinearScaling, Llama3Scaling, RopeScaling, YarnScaling
from farspan.model_worker.layers.rotary import RopeSpec
from farspan.model_worker.models.hf_config import ConfigFile

_ORIGINAL_LENGTH = "original_max_position_embeddings"


def read_rope(
    config: ConfigFile, head_dim: int, theta: float, rotary_dim: int | None = None, layer_type: str | None = None
) -> RopeSpec:
    """`theta` and `rotary_dim` are defaults. `layer_type` picks among the settings of a config that has several.

    Older configs have flat keys and `rope_scaling`; newer ones put everything in `rope_parameters`.
    """
    parameters = config.section("rope_parameters")
    if layer_type is not None:
        parameters.get(layer_type)  # each kind's defaults differ, so it must be there
        rope = parameters = parameters.section(layer_type)
    else:
        rope = config.section("rope_scaling") if "rope_scaling" in config else parameters
        if rope is not parameters:
            config.ignore("rope_parameters")

    def holder(key: str) -> ConfigFile:
        config.ignore(key)
        return next((place for place in (rope, parameters) if key in place), config)

    type_key = "rope_type" if "rope_type" in rope else "type"
    rope.require(type_key, "default", "proportional", *_SCALINGS)
    kind, partial = rope.get(type_key, "default"), holder("partial_rotary_factor")
    rope.ignore("max_position_embeddings")
    if kind not in ("default", "llama3") and rope.get("type", kind) != kind:
        rope.refuse("type", f"rope_type is {kind}, and the two must agree")
    rope.ignore("type")
    theta = holder("rope_theta").number("rope_theta", theta)
    if kind == "yarn" and theta <= 1:
        holder("rope_theta").refuse("rope_theta", "YaRN needs one above 1")
    scaling = _SCALINGS[kind](rope, config) if kind in _SCALINGS else None
    if kind == "proportional":
        if (share := partial.number("partial_rotary_factor", 1.0)) > 1:
            partial.refuse("partial_rotary_factor", "it must be at most 1")
        scaling, rotary_dim = LinearScaling(rope.number("factor", 1.0), share), head_dim
    elif "partial_rotary_factor" in partial:
        rotary_dim = int(head_dim * partial.number("partial_rotary_factor"))
    elif rotary_dim is None:
        rotary_dim = head_dim
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        reason = f"{rotary_dim} of a head's {head_dim} channels cannot rotate in pairs"
        if "partial_rotary_factor" in partial:
            partial.refuse("partial_rotary_factor", reason)
        config.refuse("rotary_dim" if "rotary_dim" in config else "head_dim", reason)
    return RopeSpec(rotary_dim, theta, scaling)


def context_length(config: ConfigFile, rope: RopeSpec) -> int:
    """YaRN lengthens the context, whether or not `max_position_embeddings` was raised with it."""
    length, scaling = config.integer("max_position_embeddings", minimum=2), rope.scaling
    return (
        max(length, int(scaling.original_max_positions * scaling.factor))
        if isinstance(scaling, YarnScaling)
        else length
    )


def _llama3(rope: ConfigFile, config: ConfigFile) -> RopeScaling:
    factor, low, high = (rope.number(key) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    if high <= low:
        rope.refuse("high_freq_factor", "it must exceed low_freq_factor")
    return Llama3Scaling(factor, low, high, rope.integer(_ORIGINAL_LENGTH))


def _yarn(rope: ConfigFile, config: ConfigFile) -> RopeScaling:
    length = config.integer("max_position_embeddings", minimum=2)
    original = config.integer(_ORIGINAL_LENGTH, rope.integer(_ORIGINAL_LENGTH, length))
    if not 1 <= (factor := rope.number("factor")) <= 2**31 / original:
        rope.refuse("factor", "it must be at least 1, and give a context of at most 2**31 tokens")
    mscale, for_all = (rope.number(key) if rope.get(key, 0) else 0 for key in ("mscale", "mscale_all_dim"))
    growth = 0.1 * math.log(factor)
    magnitude = (1 + growth * mscale) / (1 + growth * for_all) if mscale and for_all else 1 + growth
    betas = rope.number("beta_fast", 32.0), rope.number("beta_slow", 1.0)
    return YarnScaling(
        factor, original, rope.number("attention_factor", magnitude), *betas, rope.flag("truncate", True)
    )


_SCALINGS: dict[str, Callable[[ConfigFile, ConfigFile], RopeScaling]] = {
    "linear": lambda rope, config: LinearScaling(rope.number("factor")),
    "llama3": _llama3,
    "yarn": _yarn,
}
