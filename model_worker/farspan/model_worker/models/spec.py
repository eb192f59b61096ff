"""A model's hyperparameters, as read from its config.json."""

from dataclasses import dataclass, field

from farspan.kernels.recurrent import DeltaRuleSpec
from farspan.kernels.specs import Activation, AttentionSpec
from farspan.model_worker.layers.moe import MoeSpec
from farspan.model_worker.layers.rotary import RopeSpec
from farspan.model_worker.layers.self_attention import AttentionOptions


@dataclass(frozen=True, slots=True)
class MlpSpec:
    width: int
    has_biases: bool = False


@dataclass(frozen=True, slots=True)
class LayerSpec:
    attention: AttentionSpec
    mlp: MlpSpec | MoeSpec
    rope: RopeSpec | None = None  # if it is not the model's
    options: AttentionOptions = field(default_factory=AttentionOptions)
    delta_rule: DeltaRuleSpec | None = None  # in place of `attention`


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
    activation: Activation = field(default_factory=Activation)
    embedding_scale: float = 1.0
    residual_multiplier: float = 1.0  # on what attention and the MLP add to the residual stream
    value_scale: float = 1.0  # on attention's values, and so on its result
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits become `cap * tanh(logits / cap)`
    num_mtp_layers: int = 0  # draft layers that the checkpoint may have after the model's, and that are skipped
