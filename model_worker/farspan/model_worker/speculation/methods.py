"""The methods of speculation, as start-up sees them: what each one loads, and how it joins an engine."""

from dataclasses import dataclass
from typing import Protocol

from farspan.model_worker.config.speculative import SpeculativeConfig, parse_speculative_config
from farspan.model_worker.layers.base import TensorTable
from farspan.model_worker.layers.sharding import Shard
from farspan.model_worker.models.decoder import CausalLM
from farspan.model_worker.sampling import Sampler
from farspan.model_worker.speculation.draft_model import DraftModel, LoadedTarget
from farspan.model_worker.speculation.drafter import Drafter, PaddedDrafter
from farspan.model_worker.speculation.eagle3.loading import Eagle3
from farspan.model_worker.speculation.model_drafter import SpeculativeExecutor
from farspan.model_worker.speculation.mtp import Mtp
from farspan.model_worker.speculation.ngram import NgramDrafter
from farspan.model_worker.speculation.policy import StepCost
from farspan.model_worker.speculation.runner import SpeculativeRunner


class Method(Protocol):
    """A way of drafting. Its drafter runs on the leader, and its model, if it has one, on every rank."""

    @property
    def aux_layers(self) -> tuple[int, ...]:
        """The target's layers whose inputs it reads. One past the last stands for the final normed hidden state."""

    def tensors_in_target(self) -> TensorTable:
        """Its own tensors that are stored in the target's checkpoint."""

    def build(self, shard: Shard) -> DraftModel | None:
        """One rank's part of its model, not yet loaded."""

    def load(self, model: DraftModel | None, target: LoadedTarget) -> None:
        """Called after the target is loaded."""

    def identity(self) -> str:
        """A digest of all that decides its KV cache, beside the target. KV blocks on disk are found by it."""

    def new_drafter(self, executor: SpeculativeExecutor, sampler: Sampler) -> Drafter: ...


class WithoutModel:
    """The base of a `Method` that has no model."""

    aux_layers: tuple[int, ...] = ()

    def tensors_in_target(self) -> TensorTable:
        return {}

    def build(self, shard: Shard) -> None:
        return None

    def load(self, model: DraftModel | None, target: LoadedTarget) -> None:
        """There are no weights to load."""

    def identity(self) -> str:
        return ""


@dataclass
class _Ngram(WithoutModel):
    config: SpeculativeConfig

    def new_drafter(self, executor: SpeculativeExecutor, sampler: Sampler) -> Drafter:
        return NgramDrafter(self.config.prompt_lookup_min, self.config.prompt_lookup_max)


@dataclass(frozen=True, slots=True)
class Speculation:
    config: SpeculativeConfig
    target: CausalLM  # the whole model, not a rank's shard
    method: Method

    @staticmethod
    def from_flag(text: str, target: CausalLM) -> "Speculation":
        """Raises `StartupError` for bad settings, or a draft that does not fit. No weight is read."""
        config = parse_speculative_config(text)
        if config.method == "mtp":
            return Speculation(config, target, Mtp(target))
        if config.model is None:
            return Speculation(config, target, _Ngram(config))
        draft = Eagle3(config.model, target, config.eagle_aux_hidden_state_layer_ids, config.revision)
        return Speculation(config, target, draft)

    def new_runner(self, executor: SpeculativeExecutor, sampler: Sampler, dummy: bool = False) -> SpeculativeRunner:
        """A `dummy` runner, for dummy runs, checks as many draft tokens as a step has room for."""
        drafter = self.method.new_drafter(executor, sampler)
        cost = StepCost(self.target.cost(), executor.model.ops.platform.multiplications_per_read)
        if dummy:
            return SpeculativeRunner(executor, sampler, PaddedDrafter(drafter), cost, adaptive=False)
        return SpeculativeRunner(executor, sampler, drafter, cost, self.config.adaptive)
