"""Each running sequence's pages, in a table that stays on the device, so that a step uploads only what is new."""

from dataclasses import replace

import torch
from torch import Tensor

from farspan.kernels.specs import AttentionBatch
from farspan.kv_store.block_pool import blocks_for
from farspan.model_worker.layers.batch import BoundedBatch, ForwardBatch, MediaRows, OutputRows
from farspan.model_worker.runner.input_batch import DeviceStep, StepInputs


class BlockTables:
    """A hybrid model has a second table, whose entries behind a sequence's window or state are stale."""

    def __init__(self, max_num_seqs: int, max_model_len: int, device: torch.device, is_hybrid: bool = False) -> None:
        self.max_model_len = max_model_len
        shape = (max_num_seqs + 1, blocks_for(max_model_len))  # the extra row is for padding
        self.pages = torch.zeros(shape, dtype=torch.int32, device=device)
        self.bounded_pages = torch.zeros_like(self.pages) if is_hybrid else None

    def update(self, inputs: StepInputs[Tensor]) -> None:
        self.pages.view(-1).scatter_(0, inputs.table_cells, inputs.table_pages.int())
        if self.bounded_pages is not None:
            self.bounded_pages.view(-1).scatter_(0, inputs.table_cells, inputs.bounded_pages.int())

    def batch(self, step: DeviceStep, inputs: StepInputs[Tensor]) -> ForwardBatch:
        tables = self.pages[:, : blocks_for(step.max_seq_len)].index_select(0, inputs.rows)
        seq_lens = inputs.seq_lens.int()
        attention = AttentionBatch(inputs.query_starts.int(), seq_lens, tables, step.max_query_len, step.max_seq_len)
        outputs = None
        if len(inputs.output_tokens) < len(inputs.token_ids):
            starts, longest = inputs.output_starts.int(), max(1, step.max_output_len)
            outputs = OutputRows(
                inputs.output_tokens, AttentionBatch(starts, seq_lens, tables, longest, step.max_seq_len)
            )
        media = None if step.media_embeddings is None else MediaRows(inputs.media_tokens, step.media_embeddings)
        bounded = None
        if self.bounded_pages is not None:
            own = replace(attention, block_tables=self.bounded_pages[:, : tables.shape[1]].index_select(0, inputs.rows))
            bounded = BoundedBatch(inputs.bounded_slots, own, inputs.num_drafts.int())
        return ForwardBatch(inputs.token_ids, inputs.positions, inputs.slots, attention, outputs, media, bounded)
