"""A step's chunks laid out as columns of integers."""

from dataclasses import dataclass, fields
from typing import Generic, TypeVar

import torch
from torch import Tensor

from farspan.kernels.specs import PAGE_SIZE
from farspan.model_worker.running.transfer import upload
from farspan.model_worker.scheduling.sequence import Chunk

Column = TypeVar("Column", list[int], Tensor)


@dataclass(frozen=True, slots=True)
class StepInputs(Generic[Column]):
    token_ids: Column  # [tokens]
    positions: Column  # [tokens]
    slots: Column  # [tokens]
    rows: Column  # [sequences] each one's row in the runner's tables
    seq_lens: Column  # [sequences]
    query_starts: Column  # [sequences + 1]
    output_starts: Column  # [sequences + 1] as `query_starts`, counting only the tokens whose logits are needed
    output_tokens: Column  # [draws] those tokens' places in `token_ids`
    output_rows: Column  # [draws]
    unseen_tokens: Column  # places in `token_ids` to fill with what the previous step drew for...
    unseen_rows: Column  # ...these rows
    table_cells: Column  # places in the flattened block tables to fill with...
    table_pages: Column  # ...these pages


def step_inputs(chunks: list[Chunk], table_width: int, device: torch.device) -> StepInputs[Tensor]:
    """The work is proportional to the step's tokens and new pages, whatever the length of the sequences."""
    columns: list[list[int]] = [[] for _ in fields(StepInputs)]
    host = StepInputs(*columns)
    host.query_starts.append(0)
    host.output_starts.append(0)
    for chunk in chunks:
        _add_tokens(host, chunk)
        host.rows.append(chunk.row)
        host.seq_lens.append(chunk.end)
        host.query_starts.append(len(host.token_ids))
        if chunk.samples:
            host.output_tokens.append(len(host.token_ids) - 1)
            host.output_rows.append(chunk.row)
        host.output_starts.append(len(host.output_tokens))
        first_cell = chunk.row * table_width + chunk.first_block
        host.table_cells.extend(range(first_cell, first_cell + len(chunk.pages)))
        host.table_pages.extend(chunk.pages)
    return StepInputs(*upload(columns, device))


def _add_tokens(host: StepInputs[list[int]], chunk: Chunk) -> None:
    known = chunk.sequence.token_ids
    host.token_ids.extend(known[chunk.start : chunk.end])
    if chunk.end > len(known):
        host.unseen_tokens.append(len(host.token_ids))
        host.unseen_rows.append(chunk.row)
        host.token_ids.append(0)
    host.positions.extend(range(chunk.start, chunk.end))
    for block in range(chunk.start // PAGE_SIZE, (chunk.end - 1) // PAGE_SIZE + 1):
        shift = (chunk.pages[block - chunk.first_block] - block) * PAGE_SIZE
        start, end = max(chunk.start, block * PAGE_SIZE), min(chunk.end, (block + 1) * PAGE_SIZE)
        host.slots.extend(range(start + shift, end + shift))
