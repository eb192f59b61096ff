"""CUDA graphs for steps that only decode or check drafts, whose time would otherwise go to launching."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from farspan.kernels.specs import AttentionBatch, LayerCache
from farspan.model_worker.models.decoder import Decoder, ForwardBatch, Hidden
from farspan.model_worker.runner.input_batch import DeviceStep, StepInputs

Forward = Callable[[], Hidden]
Recorder = Callable[[Forward], Forward]

_MAX_BATCH_SIZE = 512  # beyond this, kernels outlast their launches


def batch_sizes(max_num_tokens: int) -> list[int]:
    largest = min(max_num_tokens, _MAX_BATCH_SIZE)
    sizes = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384)
    return [size for size in sizes if size < largest] + [largest]


class CudaRecorder:
    """Turns a function into a replay of its kernels. The graphs share their memory, so only one may run at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, forward: Forward) -> Forward:
        forward()  # compiles whatever this size needs, which cannot happen during capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool):
            result = forward()

        def replay() -> Hidden:
            graph.replay()
            return result

        return replay


class DecodeGraphs:
    """One recording for each of a few batch sizes. A step is padded to the next size.

    Each token counts as a sequence of its own. That holds for a run of drafted tokens too, since a layer caches every
    key before it attends.

    Padding is token 0 at position 0 of the block tables' last row, which no sequence uses and which names page 0. It
    writes nothing to the cache.
    """

    def __init__(
        self,
        decoder: Decoder,
        caches: list[LayerCache],
        block_tables: Tensor,
        max_model_len: int,
        max_num_tokens: int,
        record: Recorder,
    ) -> None:
        self._decoder = decoder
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
        self._replays = {size: record(partial(self._forward, size)) for size in reversed(self._sizes)}

    def run(self, step: DeviceStep, inputs: StepInputs[Tensor]) -> Hidden:
        count = len(inputs.token_ids)
        size = self._sizes[bisect_left(self._sizes, count)]
        self._inputs[:, :count] = torch.stack([inputs.token_ids, inputs.positions, inputs.slots, inputs.output_rows])
        if size > count:
            self._inputs[:, count:size] = self._padding
        hidden = self._replays[size]()
        return Hidden(hidden.final[:count], tuple(tap[:count] for tap in hidden.taps))

    def _forward(self, size: int) -> Hidden:
        token_ids, positions, slots, rows = self._inputs[:, :size]
        tables = self._block_tables.index_select(0, rows)
        attention = AttentionBatch(self._query_starts[: size + 1], positions.int() + 1, tables, 1, self._max_model_len)
        return self._decoder.forward(ForwardBatch(token_ids, positions, slots, attention), self._caches)
