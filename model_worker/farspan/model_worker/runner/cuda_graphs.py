"""CUDA graphs for steps that only decode or check drafts, whose time would otherwise go to launching."""

from bisect import bisect_left
from functools import partial

import torch
from torch import Tensor

from farspan.kernels.interface import GraphCapture
from farspan.kernels.specs import AttentionBatch, LayerCache
from farspan.model_worker.layers.batch import ForwardBatch
from farspan.model_worker.models.decoder import CausalLM, ModelOutput
from farspan.model_worker.runner.input_batch import DeviceStep, StepInputs

_MAX_BATCH_SIZE = 512  # beyond this, kernels outlast their launches


def batch_sizes(max_num_tokens: int) -> list[int]:
    largest = min(max_num_tokens, _MAX_BATCH_SIZE)
    sizes = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384)
    return [size for size in sizes if size < largest] + [largest]


class CudaGraphRunner:
    """One graph for each of a few batch sizes. A step is padded to the next size.

    Each token counts as a sequence of its own. That holds for a run of drafted tokens too, since a layer caches every
    key before it attends.

    Padding is token 0 at position 0 of the block tables' last row, which no sequence uses and which names page 0. It
    writes nothing to the cache.
    """

    def __init__(
        self,
        model: CausalLM,
        caches: list[LayerCache],
        block_tables: Tensor,
        max_model_len: int,
        max_num_tokens: int,
        capture: GraphCapture,
    ) -> None:
        self._model = model
        self._caches = caches
        self._block_tables = block_tables
        self._max_model_len = max_model_len
        padding_row, device = len(block_tables) - 1, block_tables.device
        self._sizes = batch_sizes(max_num_tokens)
        self.max_num_tokens = self._sizes[-1]
        self._padding = torch.tensor([[0], [0], [-1], [padding_row]], device=device)
        self._inputs = self._padding.repeat(1, self.max_num_tokens)
        self._query_starts = torch.arange(self.max_num_tokens + 1, dtype=torch.int32, device=device)
        # Largest first, so that the others fit in the memory that it leaves.
        self._replays = {size: capture.capture(partial(self._forward, size)) for size in reversed(self._sizes)}

    def run(self, step: DeviceStep, inputs: StepInputs[Tensor]) -> ModelOutput:
        count = len(inputs.token_ids)
        size = self._sizes[bisect_left(self._sizes, count)]
        self._inputs[:, :count] = torch.stack([inputs.token_ids, inputs.positions, inputs.slots, inputs.output_rows])
        if size > count:
            self._inputs[:, count:size] = self._padding
        output = self._replays[size]()
        return ModelOutput(output.hidden_states[:count], tuple(it[:count] for it in output.aux_hidden_states))

    def _forward(self, size: int) -> ModelOutput:
        token_ids, positions, slots, rows = self._inputs[:, :size]
        tables = self._block_tables.index_select(0, rows)
        attention = AttentionBatch(self._query_starts[: size + 1], positions.int() + 1, tables, 1, self._max_model_len)
        return self._model.forward(ForwardBatch(token_ids, positions, slots, attention), self._caches)
