"""A step's chunks laid out as columns of integers."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from farspan.kernels.specs import PAGE_SIZE
from farspan.kernels.transfer import upload
from farspan.model_worker.scheduling.sequence import Chunk

Column = TypeVar("Column", list[int], Tensor)


@dataclass(frozen=True, slots=True)
class StepInputs(Generic[Column]):
    token_ids: Column  # [tokens]
    positions: Column  # [tokens]
    slots: Column  # [tokens]
    rows: Column  # [sequences] each one's row in the device's tables
    seq_lens: Column  # [sequences]
    query_starts: Column  # [sequences + 1]
    output_starts: Column  # [sequences + 1] as `query_starts`, counting only the tokens whose logits are needed
    output_tokens: Column  # [outputs] those tokens' places in `token_ids`
    output_rows: Column  # [outputs]
    sampled_outputs: Column  # places among the outputs, without those that are only for prompt logprobs
    placeholder_indices: Column  # places in `token_ids` to fill with what the previous step sampled for...
    prev_sampled_rows: Column  # ...these rows
    table_cells: Column  # places in the flattened block tables to fill with...
    table_pages: Column  # ...these pages
    num_drafts: Column  # [sequences] each one's last tokens that are drafts
    bounded_slots: Column  # of a hybrid model: as `slots`, in its second block table
    bounded_pages: Column  # likewise, as `table_pages`
    media_tokens: Column  # places in `token_ids` whose embeddings are given

    def select_sampled(self: "StepInputs[Tensor]", outputs: Tensor) -> Tensor:
        return outputs if len(outputs) == len(self.sampled_outputs) else outputs.index_select(0, self.sampled_outputs)


NUM_COLUMNS = len(fields(StepInputs))


@dataclass(frozen=True, slots=True)
class DeviceStep:
    """All that a device needs to run a step: a few integers and at most two tensors."""

    columns: Tensor  # int64: the fields of `StepInputs`, end to end
    lengths: Sequence[int]  # of each field
    max_query_len: int
    max_output_len: int  # the most tokens of one sequence whose logits are needed
    max_seq_len: int
    media_embeddings: Tensor | None = None  # [len(media_tokens), hidden] float32

    def inputs(self) -> StepInputs[Tensor]:
        """Views of `columns`."""
        return StepInputs(*self.columns.split_with_sizes(self.lengths))


class StepBuilder:
    """Builds a `DeviceStep`, in time proportional to its tokens and new pages, however long the sequences are."""

    def __init__(self, table_width: int) -> None:
        self._table_width = table_width
        self._columns: list[list[int]] = [[] for _ in range(NUM_COLUMNS)]
        self._host = StepInputs(*self._columns)
        self._host.query_starts.append(0)
        self._host.output_starts.append(0)
        self._embeddings: list[Tensor] = []
        self._max_query_len = self._max_output_len = 0
        self.scored: list[tuple[Chunk, int]] = []  # the chunks that have prompt logprobs, each with its first output

    def add_chunk(self, chunk: Chunk, draft: Sequence[int] = ()) -> None:
        """The chunk's tokens, and after them any drafted ones, whose logits are needed too."""
        host, sequence = self._host, chunk.sequence
        token_ids = sequence.token_ids[chunk.start : chunk.end].tolist()
        if chunk.end > len(sequence.token_ids):
            host.placeholder_indices.append(len(host.token_ids) + len(token_ids))
            host.prev_sampled_rows.append(chunk.row)
            token_ids.append(0)
        for position, rows in sequence.media.embeddings(chunk.start, chunk.end):
            place = len(host.token_ids) + position - chunk.start
            host.media_tokens.extend(range(place, place + len(rows)))
            self._embeddings.append(rows)
        if chunk.scored:
            self.scored.append((chunk, len(host.output_tokens)))
        self.add(chunk, chunk.start, [*token_ids, *draft], chunk.samples + len(draft), len(chunk.scored))
        host.num_drafts[-1] = len(draft)

    def add(self, chunk: Chunk, start: int, token_ids: Sequence[int], num_sampled: int, num_scored: int = 0) -> None:
        """Any tokens that fall in the chunk's pages. The outputs are the last ones: the scored, then the sampled."""
        host, end, num_outputs = self._host, start + len(token_ids), num_scored + num_sampled
        host.token_ids.extend(token_ids)
        host.positions.extend(range(start, end))
        _add_slots(host.slots, chunk.pages, chunk.first_block, start, end)
        if chunk.bounded_pages:
            _add_slots(host.bounded_slots, chunk.bounded_pages, chunk.first_block, start, end)
            host.bounded_pages.extend(chunk.bounded_pages)
        host.num_drafts.append(0)
        host.rows.append(chunk.row)
        host.seq_lens.append(end)
        host.query_starts.append(len(host.token_ids))
        host.output_tokens.extend(range(len(host.token_ids) - num_outputs, len(host.token_ids)))
        host.output_rows.extend([chunk.row] * num_outputs)
        host.output_starts.append(len(host.output_tokens))
        host.sampled_outputs.extend(range(len(host.output_tokens) - num_sampled, len(host.output_tokens)))
        first_cell = chunk.row * self._table_width + chunk.first_block
        host.table_cells.extend(range(first_cell, first_cell + len(chunk.pages)))
        host.table_pages.extend(chunk.pages)
        self._max_query_len = max(self._max_query_len, len(token_ids))
        self._max_output_len = max(self._max_output_len, num_outputs)

    def upload(self, device: torch.device) -> DeviceStep:
        packed = array("q")
        for column in self._columns:
            packed.fromlist(column)
        return DeviceStep(
            upload(np.frombuffer(packed, np.int64), device),
            [len(column) for column in self._columns],
            self._max_query_len,
            self._max_output_len,
            max(self._host.seq_lens),
            torch.cat(self._embeddings) if self._embeddings else None,
        )


def _add_slots(slots: list[int], pages: list[int], first_block: int, start: int, end: int) -> None:
    for block in range(start // PAGE_SIZE, (end - 1) // PAGE_SIZE + 1):
        shift = (pages[block - first_block] - block) * PAGE_SIZE
        slots.extend(range(max(start, block * PAGE_SIZE) + shift, min(end, (block + 1) * PAGE_SIZE) + shift))
