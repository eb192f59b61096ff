"""What one device does in a step: it keeps the cache and the block tables, and runs the forward pass."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from farspan.kernels.cpu.backend import CpuOps
from farspan.kernels.specs import LayerCache
from farspan.model_worker.models.decoder import Decoder, Hidden
from farspan.model_worker.runner.block_tables import BlockTables
from farspan.model_worker.runner.cpu_graphs import DecodeTapes
from farspan.model_worker.runner.cuda_graphs import CudaRecorder, DecodeGraphs, Recorder
from farspan.model_worker.runner.input_batch import DeviceStep, StepInputs


@dataclass(frozen=True, slots=True)
class StepResult:
    """Valid until the next step."""

    logits: Tensor | None  # [outputs, vocabulary] float32; None if there are no outputs
    taps: tuple[Tensor, ...]  # as in `Hidden`


class Executor(Protocol):
    @property
    def decoder(self) -> Decoder: ...

    @property
    def caches(self) -> list[LayerCache]: ...

    @property
    def max_num_seqs(self) -> int: ...

    @property
    def max_model_len(self) -> int: ...

    def record(self, max_num_tokens: int, recorder: Recorder | None = None) -> None:
        """From now on, replay recordings for steps of up to `max_num_tokens` in which every token has logits."""

    def run(self, step: DeviceStep) -> StepResult:
        """Queue a step on the device."""


class Recordings(Protocol):
    """Replays of steps in which every token has logits: CUDA graphs on a GPU, and tapes on the CPU."""

    max_num_tokens: int

    def run(self, step: DeviceStep, inputs: StepInputs[Tensor]) -> Hidden:
        """The result is valid until the next call."""


class DeviceExecutor:
    def __init__(self, decoder: Decoder, num_pages: int, max_num_seqs: int, max_model_len: int) -> None:
        self.decoder = decoder
        self.max_num_seqs = max_num_seqs
        self.max_model_len = max_model_len
        self.caches = decoder.new_caches(num_pages)
        self._tables = BlockTables(max_num_seqs, max_model_len, decoder.ops.device)
        self._recordings: Recordings | None = None

    def record(self, max_num_tokens: int, recorder: Recorder | None = None) -> None:
        decoder, caches, tables = self.decoder, self.caches, self._tables
        if recorder or decoder.ops.device.type == "cuda":
            sizes = self.max_model_len, max_num_tokens
            self._recordings = DecodeGraphs(decoder, caches, tables.pages, *sizes, recorder or CudaRecorder())
        elif isinstance(decoder.ops, CpuOps):
            self._recordings = DecodeTapes(decoder, caches, tables)

    def run(self, step: DeviceStep) -> StepResult:
        if self.decoder.ops.device.type == "cuda":
            torch.cuda.set_device(self.decoder.ops.device)  # the choice is per thread, and Triton launches on it
        inputs = step.inputs()
        self._tables.update(inputs)
        num_outputs = len(inputs.output_tokens)
        only_decodes = num_outputs == len(inputs.token_ids) and step.media_embeddings is None
        if only_decodes and self._recordings is not None and num_outputs <= self._recordings.max_num_tokens:
            hidden = self._recordings.run(step, inputs)
        else:
            hidden = self.decoder.forward(self._tables.batch(step, inputs), self.caches)
        return StepResult(self.decoder.logits(hidden.final) if num_outputs else None, hidden.taps)
