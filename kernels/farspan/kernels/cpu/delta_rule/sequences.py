"""The sequences of a delta rule call: where each one's state comes from, and which pages it writes."""

from typing import NamedTuple

from farspan.kernels.cpu.attention.batch import Batch
from farspan.kernels.cpu.runtime.intrinsics import cdiv, int32s, native
from farspan.kernels.specs import NO_PAGE, PAGE_SIZE


class Sequence(NamedTuple):
    """One sequence's queries, by their positions."""

    table: int  # the address of its page ids
    first_row: int
    start: int
    drafts_from: int
    end: int


@native
def read_sequence(batch: Batch, num_drafts: int, index: int) -> Sequence:
    first_row, end = int32s(batch.query_starts)[index] + 0, int32s(batch.seq_lens)[index] + 0
    start = end - (int32s(batch.query_starts)[index + 1] - first_row)
    return Sequence(batch.tables + index * batch.table_stride, first_row, start, end - int32s(num_drafts)[index], end)


@native
def page_of(sequence: Sequence, position: int) -> int:
    """The page of the position's block, or `NO_PAGE` before the first token."""
    page: int = int32s(sequence.table)[position // PAGE_SIZE] if position >= 0 else NO_PAGE
    return page


@native
def next_stop(sequence: Sequence, position: int) -> int:
    """The end of the tokens, from `position` on, that lie in one block and are all drafts or all not."""
    end = sequence.drafts_from if position < sequence.drafts_from else sequence.end
    return min(end, (position // PAGE_SIZE + 1) * PAGE_SIZE)


@native
def is_valid(batch: Batch, num_drafts: int, max_drafts: int) -> bool:
    """Whether every index that the delta rule reads is within its tensors and the cache."""
    if int32s(batch.query_starts)[0] != 0 or int32s(batch.query_starts)[batch.sequences] > batch.tokens:
        return False
    for index in range(batch.sequences):
        sequence = read_sequence(batch, num_drafts, index)
        _, _, start, drafts_from, end = sequence
        if start == end:
            continue
        if not 0 <= start <= drafts_from <= end <= min(drafts_from + max_drafts, batch.table_width * PAGE_SIZE):
            return False
        if start and not 0 <= page_of(sequence, start - 1) < batch.pages:
            return False
        for block in range(start // PAGE_SIZE, cdiv(end, PAGE_SIZE)):
            has_drafts = drafts_from < min(end, (block + 1) * PAGE_SIZE)
            if not (0 if has_drafts else NO_PAGE) <= int32s(sequence.table)[block] < batch.pages:
                return False
    return True
