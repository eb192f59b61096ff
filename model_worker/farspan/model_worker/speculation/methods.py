"""The methods of speculation, as start-up sees them: what each one loads, and how it joins an engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from farspan.kernels.interface import Ops
from farspan.model_worker.config.speculative import SpeculativeConfig, parse_speculative_config
from farspan.model_worker.layers.base import Layer
from farspan.model_worker.models.decoder import CausalLM
from farspan.model_worker.runner.executor import Executor
from farspan.model_worker.sampling import Sampler
from farspan.model_worker.speculation.drafter import Drafter
from farspan.model_worker.speculation.eagle3.loading import Eagle3
from farspan.model_worker.speculation.ngram import NgramDrafter
from farspan.model_worker.speculation.policy import StepCost
from farspan.model_worker.speculation.runner import SpeculativeRunner


class Method(Protocol):
    """A way of drafting. It lives on the leading rank alone."""

    @property
    def model(self) -> Layer:
        """The draft's layers, if it has any."""

    @property
    def aux_layers(self) -> tuple[int, ...]:
        """The target's layers whose inputs it reads."""

    def load(self, ops: Ops, read_target: Callable[[str], Tensor]) -> None:
        """`read_target` gives one of the target's tensors whole, as floats."""

    def new_drafter(self, executor: Executor, sampler: Sampler, num_pages: int) -> Drafter: ...


@dataclass(slots=True)
class _Ngram:
    config: SpeculativeConfig
    model = Layer()
    aux_layers = ()

    def load(self, ops: Ops, read_target: Callable[[str], Tensor]) -> None:
        """There are no weights to load."""

    def new_drafter(self, executor: Executor, sampler: Sampler, num_pages: int) -> Drafter:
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
        if config.model is None:
            return Speculation(config, target, _Ngram(config))
        draft = Eagle3(config.model, target, config.eagle_aux_hidden_state_layer_ids, config.revision)
        return Speculation(config, target, draft)

    def new_runner(self, executor: Executor, sampler: Sampler, num_pages: int) -> SpeculativeRunner:
        """The method must be loaded, and the executor's model must have its `aux_layers`."""
        drafter = self.method.new_drafter(executor, sampler, num_pages)
        cost = StepCost(self.target.cost(), executor.model.ops.platform.multiplications_per_read)
        return SpeculativeRunner(executor, sampler, drafter, cost, self.config.adaptive)
