"""What one device does in a step: it keeps the cache and the block tables, and runs the forward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from farspan.kernels.specs import LayerCache
from farspan.model_worker.models.decoder import Decoder, ForwardBatch, Hidden
from farspan.model_worker.running.block_tables import BlockTables
from farspan.model_worker.running.decode_graphs import DecodeGraphs, Recorder
from farspan.model_worker.running.decode_tapes import DecodeTapes
from farspan.model_worker.running.step_inputs import DeviceStep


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

    def record_graphs(self, record: Recorder, max_num_tokens: int) -> None:
        """From now on, replay recordings for steps of up to `max_num_tokens` in which every token has logits."""

    def run(self, step: DeviceStep) -> StepResult:
        """Queue a step on the device."""


class DeviceExecutor:
    def __init__(
        self, decoder: Decoder, num_pages: int, max_num_seqs: int, max_model_len: int, taped: bool = False
    ) -> None:
        self.decoder = decoder
        self.max_num_seqs = max_num_seqs
        self.max_model_len = max_model_len
        self.caches = decoder.new_caches(num_pages)
        self._tables = BlockTables(max_num_seqs, max_model_len, decoder.ops.device)
        self._graphs: DecodeGraphs | None = None
        self._forward: Callable[[ForwardBatch], Hidden] = partial(decoder.forward, caches=self.caches)
        if taped:
            self._forward = DecodeTapes(decoder, self.caches, self._tables.pages.shape[1]).forward

    def record_graphs(self, record: Recorder, max_num_tokens: int) -> None:
        tables = self._tables.pages
        self._graphs = DecodeGraphs(self.decoder, self.caches, tables, self.max_model_len, max_num_tokens, record)

    def run(self, step: DeviceStep) -> StepResult:
        if self.decoder.ops.device.type == "cuda":
            torch.cuda.set_device(self.decoder.ops.device)  # the choice is per thread, and Triton launches on it
        inputs = step.inputs()
        self._tables.update(inputs)
        num_outputs = len(inputs.output_tokens)
        only_decodes = num_outputs == len(inputs.token_ids) and step.media_embeddings is None
        if only_decodes and self._graphs is not None and num_outputs <= self._graphs.max_batch_size:
            hidden = self._graphs.run(inputs)
        else:
            hidden = self._forward(self._tables.batch(step, inputs))
        return StepResult(self.decoder.logits(hidden.final) if num_outputs else None, hidden.taps)
