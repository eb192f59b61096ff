"""What one device does in a step: it keeps the cache and the block tables, and runs the forward pass."""

from dataclasses import dataclass
from functools import partial
from typing import Protocol

from torch import Tensor

from farspan.kernels.interface import GraphCapture
from farspan.model_worker.models.decoder import CausalLM, ModelOutput
from farspan.model_worker.runner.block_tables import BlockTables
from farspan.model_worker.runner.cpu_graphs import CpuGraphRunner
from farspan.model_worker.runner.cuda_graphs import CudaGraphRunner
from farspan.model_worker.runner.input_batch import DeviceStep, StepInputs


@dataclass(frozen=True, slots=True)
class StepResult:
    """A forward pass's results, valid until the next step."""

    logits: Tensor | None  # [sampled outputs, vocabulary] float32; None if there are none
    aux_hidden_states: tuple[Tensor, ...]


class Executor(Protocol):
    """Runs steps, on one rank or on all."""

    model: CausalLM
    max_num_seqs: int
    max_model_len: int

    def run(self, step: DeviceStep) -> StepResult:
        """Queue a step on the device."""

    def logits(self, start: int, stop: int) -> Tensor:
        """Those of a run of the last step's outputs, if it had any for prompt logprobs."""

    def accept_drafts(self, step: DeviceStep) -> None:
        """Advance the recurrent states over these draft tokens of the last step."""


class GraphRunner(Protocol):
    """Replays the kernels of small steps in which every token has logits."""

    max_num_tokens: int

    def run(self, step: DeviceStep, inputs: StepInputs[Tensor]) -> ModelOutput:
        """The result is valid until the next call."""


class DeviceExecutor:
    """One rank's `Executor`."""

    def __init__(
        self,
        model: CausalLM,
        num_pages: int,
        max_num_seqs: int,
        max_model_len: int,
        num_bounded_pages: int | None = None,
        max_drafts: int = 0,
    ) -> None:
        self.model = model
        self.max_num_seqs = max_num_seqs
        self.max_model_len = max_model_len
        self.caches = model.new_caches(num_pages, num_bounded_pages, max_drafts)
        self._tables = BlockTables(max_num_seqs, max_model_len, model.ops.device, model.bounded_spec is not None)
        self._graphs: GraphRunner | None = None
        self._hidden_states: Tensor | None = None

    def capture_graphs(self, capture: GraphCapture, max_num_tokens: int) -> None:
        """From now on, replay graphs for steps of up to `max_num_tokens` that only decode or check drafts."""
        model, caches, tables = self.model, self.caches, self._tables
        if capture.replays_torch_ops:
            forward = partial(model.forward, caches=caches)
            self._graphs = CudaGraphRunner(forward, tables, max_num_tokens, capture, model.is_recurrent)
        else:
            self._graphs = CpuGraphRunner(model, caches, tables, capture)

    def run(self, step: DeviceStep) -> StepResult:
        self.model.ops.platform.activate()
        inputs = step.inputs()
        self._tables.update(inputs)
        num_outputs = len(inputs.output_tokens)
        only_decodes = num_outputs == len(inputs.token_ids) and step.media_embeddings is None
        if only_decodes and self._graphs is not None and num_outputs <= self._graphs.max_num_tokens:
            output = self._graphs.run(step, inputs)
        else:
            output = self.model.forward(self._tables.batch(step, inputs), self.caches)
        sampled = inputs.select_sampled(output.hidden_states)
        self._hidden_states = output.hidden_states if len(sampled) < num_outputs else None
        return StepResult(self.model.logits(sampled) if len(sampled) else None, output.aux_hidden_states)

    def logits(self, start: int, stop: int) -> Tensor:
        assert self._hidden_states is not None
        return self.model.logits(self._hidden_states[start:stop])

    def accept_drafts(self, step: DeviceStep) -> None:
        self.model.accept_drafts(self._tables.batch(step, step.inputs()), self.caches)
