"""The CPU's counterpart of CUDA graphs: small steps that only decode or check drafts replay their kernel calls."""

from functools import partial

import torch
from torch import Tensor

from farspan.kernels.interface import GraphCapture
from farspan.kernels.specs import PAGE_SIZE, AttentionBatch
from farspan.model_worker.layers.batch import BoundedBatch, ForwardBatch
from farspan.model_worker.layers.cached import Cache
from farspan.model_worker.models.decoder import CausalLM, ModelOutput
from farspan.model_worker.runner.block_tables import BlockTables
from farspan.model_worker.runner.input_batch import DeviceStep, StepInputs


class CpuGraphRunner:
    """One graph of the model's layers for each shape of step, captured when that shape first comes."""

    max_num_tokens = 8  # a larger step hides the Python, and a graph keeps all of its step's activations

    def __init__(self, model: CausalLM, caches: list[Cache], tables: BlockTables, capture: GraphCapture) -> None:
        self._tables = tables
        self._new_graph = partial(_Graph, model, caches, capture, tables.pages.shape[1])
        self._graphs: dict[tuple[int, int], _Graph] = {}

    def run(self, step: DeviceStep, inputs: StepInputs[Tensor]) -> ModelOutput:
        batch = self._tables.batch(step, inputs)
        if (shape := (len(batch.token_ids), len(batch.attention.seq_lens))) not in self._graphs:
            self._graphs[shape] = self._new_graph(*shape)
        return self._graphs[shape].run(batch)


class _Graph:
    """A graph, and the fixed tensors that it reads."""

    def __init__(
        self, model: CausalLM, caches: list[Cache], capture: GraphCapture, width: int, tokens: int, sequences: int
    ) -> None:
        ints, self._model = partial(torch.zeros, dtype=torch.int32), model

        def attention() -> AttentionBatch:
            return AttentionBatch(
                ints(sequences + 1), ints(sequences), ints(sequences, width), tokens, width * PAGE_SIZE
            )

        bounded = BoundedBatch(ints(tokens).long(), attention(), ints(sequences)) if model.bounded_spec else None
        zeros = ints(tokens).long()
        self._batch = ForwardBatch(zeros, zeros, ints(tokens).long(), attention(), bounded=bounded)
        self._residual, self._cos_sin = torch.empty(tokens, model.spec.hidden_size), model.cos_sin(zeros)
        metadata = model.metadata(self._batch, self._cos_sin)
        self._replay = capture.capture(partial(model.run_layers, self._residual, metadata, caches))

    def run(self, batch: ForwardBatch) -> ModelOutput:
        self._residual.copy_(self._model.embedding(batch.token_ids))
        for rope, cos_sin in self._model.cos_sin(batch.positions).items():
            self._cos_sin[rope].copy_(cos_sin)
        _copy(batch, self._batch)
        if batch.bounded and self._batch.bounded:
            _copy(batch.bounded, self._batch.bounded)
            self._batch.bounded.num_drafts.copy_(batch.bounded.num_drafts)
        output: ModelOutput = self._replay()
        return output


def _copy(source: ForwardBatch | BoundedBatch, target: ForwardBatch | BoundedBatch) -> None:
    target.slots.copy_(source.slots)
    target.attention.query_starts.copy_(source.attention.query_starts)
    target.attention.seq_lens.copy_(source.attention.seq_lens)
    target.attention.block_tables[:, : source.attention.block_tables.shape[1]] = source.attention.block_tables
