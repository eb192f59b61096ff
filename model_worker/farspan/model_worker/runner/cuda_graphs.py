"""CUDA graphs for steps that only decode or check drafts, whose time would otherwise go to launching."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

from farspan.kernels.interface import GraphCapture
from farspan.kernels.specs import AttentionBatch
from farspan.model_worker.layers.batch import BoundedBatch, ForwardBatch
from farspan.model_worker.models.decoder import ModelOutput
from farspan.model_worker.runner.block_tables import BlockTables
from farspan.model_worker.runner.input_batch import DeviceStep, StepInputs

Result = TypeVar("Result")

_MAX_BATCH_SIZE = 512  # beyond this, kernels outlast their launches


def batch_sizes(max_num_tokens: int) -> list[int]:
    largest = min(max_num_tokens, _MAX_BATCH_SIZE)
    sizes = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384)
    return [size for size in sizes if size < largest] + [largest]


class TokenGraphs(Generic[Result]):
    """Graphs of one forward pass, for each of a few batch sizes. A step is padded to the next size.

    Each token counts as a sequence of its own. That holds for a run of drafted tokens too, since a layer caches every
    key before it attends. Recurrent layers, for which it does not, are given the real sequences and then empty ones.

    Padding is token 0 at position 0 of the block tables' last row, which no sequence uses and which names page 0. It
    writes nothing to the cache.
    """

    def __init__(
        self,
        forward: Callable[[ForwardBatch], Result],
        tables: BlockTables,
        max_num_tokens: int,
        capture: GraphCapture,
        is_recurrent: bool = False,
    ) -> None:
        self._forward, self._tables, device = forward, tables, tables.pages.device
        self._sizes = batch_sizes(max_num_tokens)
        self.max_num_tokens = self._sizes[-1]
        self._padding = torch.tensor([[0], [0], [-1], [len(tables.pages) - 1], [-1]], device=device)
        self._inputs = self._padding.repeat(1, self.max_num_tokens)
        self._query_starts = torch.arange(self.max_num_tokens + 1, dtype=torch.int32, device=device)
        self._is_recurrent = is_recurrent
        self._sequences = torch.zeros(4, self.max_num_tokens + 1, dtype=torch.int32, device=device)
        # Largest first, so that the others fit in the memory that it leaves.
        self._replays = {size: capture.capture(partial(self._run_eagerly, size)) for size in reversed(self._sizes)}

    def replay(self, inputs: StepInputs[Tensor], rows: Tensor) -> Result:
        """`rows` has each token's row of the block tables. The result has the padding's rows too."""
        count = len(inputs.token_ids)
        size = self._sizes[bisect_left(self._sizes, count)]
        bounded_slots = inputs.slots if self._tables.bounded_pages is None else inputs.bounded_slots
        self._inputs[:, :count] = torch.stack([inputs.token_ids, inputs.positions, inputs.slots, rows, bounded_slots])
        if size > count:
            self._inputs[:, count:size] = self._padding
        if self._is_recurrent:
            self._sequences[0], self._sequences[1:] = count, 0
            columns = [inputs.query_starts[:-1], inputs.seq_lens, inputs.rows, inputs.num_drafts]
            self._sequences[:, : len(inputs.rows)] = torch.stack(columns)
        result: Result = self._replays[size]()
        return result

    def _run_eagerly(self, size: int) -> Result:
        token_ids, positions, slots, rows, bounded_slots = self._inputs[:, :size]
        tables, starts = self._tables.pages.index_select(0, rows), self._query_starts[: size + 1]
        attention = AttentionBatch(starts, positions.int() + 1, tables, 1, self._tables.max_model_len)
        bounded = None
        if (pages := self._tables.bounded_pages) is not None:
            own, (seq_lens, own_rows, num_drafts) = attention, self._sequences[1:, :size]
            if self._is_recurrent:
                own = replace(own, query_starts=self._sequences[0, : size + 1], seq_lens=seq_lens, max_query_len=size)
            own = replace(own, block_tables=pages.index_select(0, own_rows if self._is_recurrent else rows))
            bounded = BoundedBatch(bounded_slots, own, num_drafts)
        return self._forward(ForwardBatch(token_ids, positions, slots, attention, bounded=bounded))


class CudaGraphRunner(TokenGraphs[ModelOutput]):
    """The `GraphRunner` of a GPU."""

    def run(self, step: DeviceStep, inputs: StepInputs[Tensor]) -> ModelOutput:
        output, count = self.replay(inputs, inputs.output_rows), len(inputs.token_ids)
        return ModelOutput(output.hidden_states[:count], tuple(it[:count] for it in output.aux_hidden_states))
