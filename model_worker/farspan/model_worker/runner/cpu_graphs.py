"""The CPU's counterpart of CUDA graphs: small steps that only decode or check drafts replay their kernel calls."""

from functools import partial

import torch
from torch import Tensor

from farspan.kernels.interface import GraphCapture
from farspan.kernels.specs import PAGE_SIZE, AttentionBatch, LayerCache, TokenPlacement
from farspan.model_worker.layers.batch import AttentionMetadata, ForwardBatch
from farspan.model_worker.models.decoder import CausalLM, ModelOutput
from farspan.model_worker.runner.block_tables import BlockTables
from farspan.model_worker.runner.input_batch import DeviceStep, StepInputs


class CpuGraphRunner:
    """One graph of the model's layers for each shape of step, captured when that shape first comes."""

    max_num_tokens = 8  # a larger step hides the Python, and a graph keeps all of its step's activations

    def __init__(self, model: CausalLM, caches: list[LayerCache], tables: BlockTables, capture: GraphCapture) -> None:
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
        self, model: CausalLM, caches: list[LayerCache], capture: GraphCapture, width: int, tokens: int, sequences: int
    ) -> None:
        ints, spec = partial(torch.zeros, dtype=torch.int32), model.spec
        self._model = model
        self._residual = torch.empty(tokens, spec.hidden_size)
        self._placement = TokenPlacement(ints(tokens).long(), torch.empty(tokens, spec.rope.rotary_dim))
        self._attention = AttentionBatch(
            ints(sequences + 1), ints(sequences), ints(sequences, width), tokens, width * PAGE_SIZE
        )
        metadata = AttentionMetadata(self._placement, self._attention)
        self._replay = capture.capture(partial(model.run_layers, self._residual, metadata, caches))

    def run(self, batch: ForwardBatch) -> ModelOutput:
        self._residual.copy_(self._model.embedding(batch.token_ids))
        self._placement.slots.copy_(batch.slots)
        self._placement.cos_sin.copy_(self._model.rotary.cos_sin(batch.positions))
        self._attention.query_starts.copy_(batch.attention.query_starts)
        self._attention.seq_lens.copy_(batch.attention.seq_lens)
        self._attention.block_tables[:, : batch.attention.block_tables.shape[1]] = batch.attention.block_tables
        output: ModelOutput = self._replay()
        return output
