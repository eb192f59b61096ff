"""An `AttentionBatch` as raw addresses, and its queries split into runs, the unit of work of a task."""

from typing import NamedTuple

import torch
from torch import Tensor

from farspan.kernels.cpu.runtime.intrinsics import cdiv, int32s, native, read_record, write_record
from farspan.kernels.cpu.runtime.memory import address
from farspan.kernels.specs import PAGE_SIZE, AttentionBatch


class Batch(NamedTuple):
    query_starts: int
    seq_lens: int
    sequences: int
    tables: int
    table_stride: int  # bytes
    table_width: int
    tokens: int
    pages: int  # in the cache
    window: int
    stride: int
    offset: int


class Run(NamedTuple):
    """Consecutive queries of one sequence."""

    table: int  # the address of the sequence's page ids
    token: int  # the first query's row
    queries: int
    position: int  # of the first query
    entries: int  # of the table, up to the last query's block
    stride: int
    offset: int


NO_WINDOW = 1 << 40
RUN_BYTES = 8 * len(Run._fields)
BAD_BATCH = "the batch's query starts, sequence lengths or block tables are out of range"


def describe_batch(batch: AttentionBatch, queries: Tensor, pages: Tensor, window: int = NO_WINDOW) -> Batch:
    """`pages` is the tensor of the cache that the tables point into."""
    tables, tokens = batch.block_tables, queries.shape[0]
    (sequences, width), (row_stride, stride) = tables.shape, tables.stride()
    if tables.dtype is not torch.int32 or not tables.is_cpu or (stride != 1 and width > 1):
        raise ValueError("block tables must be int32 on the CPU, with contiguous rows")
    starts = address(batch.query_starts, (sequences + 1,), torch.int32)
    lengths = address(batch.seq_lens, (sequences,), torch.int32)
    sizes = 4 * row_stride, width, tokens, pages.shape[0], window
    return Batch(starts, lengths, sequences, tables.data_ptr(), *sizes, batch.stride, batch.offset)


@native
def _entry_count(batch: Batch, length: int) -> int:
    return cdiv(cdiv(length, PAGE_SIZE) - batch.offset, batch.stride)


@native
def is_valid(batch: Batch) -> bool:
    """Whether every index that attention reads is within its tensors and the cache."""
    starts = int32s(batch.query_starts)
    if starts[0] != 0 or starts[batch.sequences] != batch.tokens:
        return False
    for sequence in range(batch.sequences):
        queries, length = starts[sequence + 1] - starts[sequence], int32s(batch.seq_lens)[sequence]
        pages = _entry_count(batch, length) if queries else 0
        if not 0 <= queries <= length or pages > batch.table_width:
            return False
        table = int32s(batch.tables + sequence * batch.table_stride)
        for entry in range(first_block(length - queries, batch.window), pages):
            if not 0 <= table[entry] < batch.pages:
                return False
    return True


@native
def split_runs(batch: Batch, max_queries: int, out: int, in_one_page: bool) -> int:
    """Write the runs to `out`, which has space for one per token, and return their count.

    A sequence's last queries come first: they take longest, and a job ends sooner if its short tasks are last.
    """
    runs, starts = 0, int32s(batch.query_starts)
    for sequence in range(batch.sequences):
        table = batch.tables + sequence * batch.table_stride
        token, position = starts[sequence + 1] + 0, int32s(batch.seq_lens)[sequence] + 0
        while token > starts[sequence]:
            left = min(token - starts[sequence], (position - 1) % PAGE_SIZE + 1 if in_one_page else position)
            count, entries = cdiv(left, cdiv(left, max_queries)), _entry_count(batch, position)
            token, position = token - count, position - count
            run = Run(table, token, count, position, entries, batch.stride, batch.offset)
            write_record(out + runs * RUN_BYTES, run)
            runs += 1
    return runs


@native
def read_run(runs: int, index: int) -> Run:
    run: Run = read_record(Run, runs + index * RUN_BYTES)
    return run


@native
def block_at(run: Run, entry: int) -> int:
    """The block that an entry of the run's table holds. With a window, which has no stride, the two are equal."""
    return entry * run.stride + run.offset


@native
def first_block(position: int, window: int) -> int:
    """The first block that the query at `position` attends to."""
    return max(0, position + 1 - window) // PAGE_SIZE


@native
def queries_reaching(run: Run, window: int, block: int) -> int:
    """How many of the run's queries, from its first on, have a window that begins in `block` or before it."""
    return min(run.queries, (block + 1) * PAGE_SIZE + window - 1 - run.position)
