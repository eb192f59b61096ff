"""One rank's part of running the draft model."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from farspan.kernels.interface import GraphCapture
from farspan.kernels.transfer import upload
from farspan.model_worker.config.speculative import MAX_SPECULATIVE_TOKENS
from farspan.model_worker.layers.batch import ForwardBatch
from farspan.model_worker.runner.block_tables import BlockTables
from farspan.model_worker.runner.cuda_graphs import TokenGraphs
from farspan.model_worker.runner.input_batch import DeviceStep, StepInputs
from farspan.model_worker.speculation.draft_model import DraftModel


class DraftExecutor:
    """Keeps the draft's KV cache, which has the target's page numbers, and each sequence's last output."""

    def __init__(self, model: DraftModel, num_pages: int, max_num_seqs: int, max_model_len: int) -> None:
        self.model, self._device = model, model.ops.device
        self.cache = model.new_cache(num_pages)
        self.aux_hidden_states: tuple[Tensor, ...] = ()  # of the target's last step, until `run` takes them
        self._tables = BlockTables(max_num_seqs, max_model_len, self._device)
        self._states = torch.zeros(max_num_seqs, model.hidden_size, device=self._device)
        self._finals = torch.zeros_like(self._states, dtype=model.ops.activation_dtype)
        self._graphs: TokenGraphs[tuple[Tensor, Tensor]] | None = None

    def capture_graphs(self, capture: GraphCapture, max_num_tokens: int) -> None:
        states = self._graph_states = self._states.new_zeros(max_num_tokens, self._states.shape[1])

        def forward(batch: ForwardBatch) -> tuple[Tensor, Tensor]:
            return self.model.forward(batch, states[: len(batch.token_ids)].clone(), self.cache)

        self._graphs = TokenGraphs(forward, self._tables, max_num_tokens, capture)

    def run(self, step: DeviceStep, aux_rows: Sequence[int] | None) -> None:
        """Run tokens from those rows of the aux hidden states or, without any, from their sequences' last outputs."""
        inputs = step.inputs()
        self._tables.update(inputs)
        states = self._states.index_select(0, inputs.rows) if aux_rows is None else self._fused(aux_rows)
        finals, states = self._forward(step, inputs, states)
        self._finals.index_copy_(0, inputs.output_rows, finals)
        self._states.index_copy_(0, inputs.output_rows, states)

    def logits(self, rows: Sequence[int]) -> Tensor:
        """After the last token that each of these sequences has run."""
        return self.model.logits(self._finals.index_select(0, self._index(rows)))

    def _fused(self, rows: Sequence[int]) -> Tensor:
        aux, self.aux_hidden_states = self.aux_hidden_states, ()
        if rows[-1] == len(rows) - 1:
            return self.model.fuse(tuple(state[: len(rows)] for state in aux))
        index = self._index(rows)
        return self.model.fuse(tuple(state.index_select(0, index) for state in aux))

    def _forward(self, step: DeviceStep, inputs: StepInputs[Tensor], states: Tensor) -> tuple[Tensor, Tensor]:
        graphs, count = self._graphs, len(states)
        if graphs is None or count > graphs.max_num_tokens or step.max_query_len > MAX_SPECULATIVE_TOKENS + 1:
            return self.model.forward(self._tables.batch(step, inputs), states, self.cache)
        self._graph_states[:count] = states
        rows = inputs.rows.repeat_interleave(inputs.query_starts.diff(), output_size=count)
        finals, states = graphs.replay(inputs, rows)
        return finals.index_select(0, inputs.output_tokens), states.index_select(0, inputs.output_tokens)

    def _index(self, places: Sequence[int]) -> Tensor:
        return upload(np.array(places, np.int64), self._device)
