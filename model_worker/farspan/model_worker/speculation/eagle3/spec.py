"""A draft's config.json, in the layout of SpecForge, TorchSpec or speculators, checked against its target."""

from dataclasses import dataclass
from typing import Any

from farspan.common.errors import StartupError
from farspan.kernels.specs import AttentionSpec
from farspan.model_worker.layers.rotary import RopeSpec
from farspan.model_worker.models.hf_config import ConfigFile
from farspan.model_worker.models.llama import llama
from farspan.model_worker.models.spec import ModelSpec

AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
LAYER = "layers.0."
EMBEDDING, HEAD, OFFSETS = "embed_tokens.weight", "lm_head.weight", "d2t"


@dataclass(frozen=True, slots=True)
class DraftSpec:
    hidden_size: int
    target_hidden_size: int
    vocab_size: int  # the target's
    draft_vocab_size: int
    attention: AttentionSpec
    mlp_width: int
    rope: RopeSpec
    norm_eps: float
    aux_layers: tuple[int, ...]  # the target's layers whose inputs it reads
    fc_norm: bool = False  # a norm on each aux hidden state
    norm_before_fc: bool = False  # one norm over them all
    norm_before_residual: bool = False  # the residual stream starts from the normed state
    norm_output: bool = False  # the next step reads the state after the final norm


def default_aux_layers(num_layers: int) -> tuple[int, ...]:
    return tuple(sorted(min(max(number, 0), num_layers - 1) for number in (2, num_layers // 2, num_layers - 3)))


def check_not_dspark(values: dict[str, Any]) -> None:
    if "dspark" in str([values.get(key) for key in ("architectures", "speculators_model_type")]).lower():
        raise StartupError("it is a DSpark draft, and those are not supported: use an EAGLE3 draft or n-gram lookup")


def draft_spec(values: dict[str, Any], target: ModelSpec, aux_layers: tuple[int, ...] | None = None) -> DraftSpec:
    """`aux_layers` overrides the config's. Raises `StartupError`, with both values where the two models disagree."""
    top = ConfigFile(values)
    is_speculators = "speculators_model_type" in top
    top.require("speculators_model_type", "eagle3")
    if (
        not is_speculators
        and "draft_vocab_size" not in top
        and "eagle3" not in str(values.get("architectures")).lower()
    ):
        raise StartupError(f"config.json does not describe an EAGLE3 draft: it has {values.get('architectures')}")
    layer = top.section("transformer_layer_config") if is_speculators else top
    layer.require("model_type", "llama")
    layer.require("num_hidden_layers", 1)
    nested = top.section("eagle_config")
    nested.require("use_aux_hidden_state", True)
    layer.require("attention_bias", False)
    layer.require("mlp_bias", False)
    body = llama(layer)

    def option(key: str, default: bool = False) -> bool:
        return (nested if key in nested else top).flag(key, default)

    spec = DraftSpec(
        hidden_size=body.hidden_size,
        target_hidden_size=top.integer("target_hidden_size", body.hidden_size),
        vocab_size=body.vocab_size,
        draft_vocab_size=top.integer("draft_vocab_size", body.vocab_size),
        attention=body.layers[0].attention,
        mlp_width=body.layers[0].mlp.width,
        rope=body.rope,
        norm_eps=body.norm_eps,
        aux_layers=aux_layers
        or _aux_layers(nested if AUX_LAYERS_KEY in nested else top, is_speculators, len(target.layers)),
        fc_norm=option("fc_norm"),
        norm_before_fc=option("norm_before_fc"),
        norm_before_residual=option("norm_before_residual", is_speculators),
        norm_output=option("norm_output"),
    )
    _check_fits(spec, target)
    return spec


def _aux_layers(config: ConfigFile, is_speculators: bool, num_layers: int) -> tuple[int, ...]:
    if AUX_LAYERS_KEY not in config:
        return default_aux_layers(num_layers)
    aux_layers = config.get(AUX_LAYERS_KEY)
    if not isinstance(aux_layers, list) or not aux_layers or any(type(number) is not int for number in aux_layers):
        config.refuse(AUX_LAYERS_KEY, "it must be a list of layer numbers")
    # Some trainers give the layer whose output is read. Their lists begin with 1 where the others' begin with 2.
    return tuple(number + (aux_layers[0] == 1 and not is_speculators) for number in aux_layers)


def _check_fits(spec: DraftSpec, target: ModelSpec) -> None:
    aux_layers, num_layers = spec.aux_layers, len(target.layers)
    if spec.target_hidden_size != target.hidden_size:
        raise StartupError(
            f"it reads hidden states of width {spec.target_hidden_size}; the model's is {target.hidden_size}"
        )
    if spec.vocab_size != target.vocab_size:
        raise StartupError(f"it is for a vocabulary of {spec.vocab_size} tokens; the model has {target.vocab_size}")
    if spec.draft_vocab_size > target.vocab_size:
        raise StartupError(f"its draft_vocab_size is {spec.draft_vocab_size}; the model has {target.vocab_size} tokens")
    if list(aux_layers) != sorted(aux_layers) or not 0 <= aux_layers[0] <= aux_layers[-1] < num_layers:
        raise StartupError(
            f"it reads the inputs of layers {list(aux_layers)}; "
            f"the model has {num_layers} layers, counted in order from 0"
        )
