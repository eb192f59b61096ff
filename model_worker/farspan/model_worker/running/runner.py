"""The device's side of the engine: the cache, the block tables, and a forward pass and a draw for each step."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from farspan.kernels.specs import AttentionBatch
from farspan.kv_store.block_pool import blocks_for
from farspan.model_worker.models.decoder import Decoder, ForwardBatch, OutputRows
from farspan.model_worker.running.decode_graphs import DecodeGraphs, Forward
from farspan.model_worker.running.step_inputs import StepInputs, step_inputs
from farspan.model_worker.running.transfer import PendingDraws
from farspan.model_worker.sampling import Sampler, SamplingState
from farspan.model_worker.scheduling.sequence import Chunk


@dataclass(frozen=True, slots=True)
class LaunchedStep:
    chunks: list[Chunk]
    draws: PendingDraws  # one for each chunk that samples


class Runner:
    """Each running sequence has a row in tables that stay on the device, so a step uploads only what is new."""

    def __init__(self, decoder: Decoder, sampler: Sampler, num_pages: int, max_num_seqs: int, max_model_len: int):
        self.decoder = decoder
        self.sampler = sampler
        self.max_num_seqs = max_num_seqs
        self.max_model_len = max_model_len
        self._device = decoder.ops.device
        self._caches = decoder.new_caches(num_pages)
        shape = (max_num_seqs + 1, blocks_for(max_model_len))  # the extra row is for padding
        self._block_tables = torch.zeros(shape, dtype=torch.int32, device=self._device)
        self._last_drawn = torch.zeros(max_num_seqs, dtype=torch.int64, device=self._device)
        self._graphs: DecodeGraphs | None = None

    def record_graphs(self, record: Callable[[Forward], Forward]) -> None:
        self._graphs = DecodeGraphs(self.decoder, self._caches, self._block_tables, self.max_model_len, record)

    def launch(self, chunks: list[Chunk], states: list[SamplingState]) -> LaunchedStep:
        """Queue a step on the device. `states` are those of the chunks that sample."""
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # the choice is per thread, and Triton launches on it
        inputs = step_inputs(chunks, self._block_tables.shape[1], self._device)
        self._block_tables.view(-1).scatter_(0, inputs.table_cells, inputs.table_pages.int())
        if len(inputs.unseen_rows):
            inputs.token_ids.scatter_(0, inputs.unseen_tokens, self._last_drawn.index_select(0, inputs.unseen_rows))

        only_decodes = len(inputs.token_ids) == len(states)
        if only_decodes and self._graphs is not None and len(chunks) <= self._graphs.max_batch_size:
            hidden = self._graphs.run(inputs)
        else:
            hidden = self.decoder.forward(self._batch(chunks, inputs, only_decodes), self._caches)

        sampled = None
        if states:
            positions = [chunk.end for chunk in chunks if chunk.samples]
            sampled = self.sampler.sample(self.decoder.logits(hidden), states, positions)
            self._last_drawn.scatter_(0, inputs.output_rows, sampled.token_ids)
        return LaunchedStep(chunks, PendingDraws(sampled, self._device))

    def _batch(self, chunks: list[Chunk], inputs: StepInputs[Tensor], only_decodes: bool) -> ForwardBatch:
        max_query_len = max(chunk.end - chunk.start for chunk in chunks)
        max_seq_len = max(chunk.end for chunk in chunks)
        tables = self._block_tables[:, : blocks_for(max_seq_len)].index_select(0, inputs.rows)
        seq_lens = inputs.seq_lens.int()
        attention = AttentionBatch(inputs.query_starts.int(), seq_lens, tables, max_query_len, max_seq_len)
        outputs = None
        if not only_decodes:
            last_tokens = AttentionBatch(inputs.output_starts.int(), seq_lens, tables, 1, max_seq_len)
            outputs = OutputRows(inputs.output_tokens, last_tokens)
        return ForwardBatch(inputs.token_ids, inputs.positions, inputs.slots, attention, outputs)
