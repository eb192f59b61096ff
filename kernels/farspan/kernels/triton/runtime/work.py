"""Finding a program's work on the device, so that no grid depends on data that only the device has."""

from collections.abc import Iterator
from dataclasses import replace

import triton
import triton.language as tl

from farspan.kernels.specs import AttentionBatch


def padded(size: int, least: int = 1) -> int:
    """The next power of two, which a Triton tensor's size must be, and at least `least`."""
    return max(least, 1 << (size - 1).bit_length())


def sequence_capacity(batch: AttentionBatch) -> int:
    """The size of a vector with one entry per sequence. The minimum avoids compiling for every batch size."""
    return padded(len(batch.seq_lens), 256)


def slices(batch: AttentionBatch, num_tokens: int, limit: int) -> Iterator[tuple[slice, AttentionBatch]]:
    """Split the queries into batches of at most `limit`, to bound a workspace."""
    if num_tokens <= limit:
        yield slice(None), batch
        return
    for first in range(0, num_tokens, limit):
        end = min(first + limit, num_tokens)
        starts = (batch.query_starts - first).clamp(0, end - first)
        seq_lens = (batch.seq_lens - (batch.query_starts[1:] - end).clamp(min=0)).clamp(min=0)
        longest = min(batch.max_query_len, limit)
        yield slice(first, end), replace(batch, query_starts=starts, seq_lens=seq_lens, max_query_len=longest)


@triton.jit
def locate(counts: tl.tensor, ends: tl.tensor, item: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Owners hold `counts` consecutive items, `ends` being the running sum. Returns (owner, index within it)."""
    passed = ends <= item
    return tl.sum(passed.to(tl.int32), 0), item - tl.sum(tl.where(passed, counts, 0), 0)


@triton.jit
def load_lengths(
    query_starts: tl.tensor, seq_lens: tl.tensor, num_seqs: tl.tensor, SEQS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Every sequence's number of queries and of tokens, zero past the last."""
    seq = tl.arange(0, SEQS)
    real = seq < num_seqs
    query_lens = tl.load(query_starts + seq + 1, real, 0) - tl.load(query_starts + seq, real, 0)
    return query_lens, tl.load(seq_lens + seq, real, 0)


@triton.jit
def place_tokens(
    token: tl.tensor, query_starts: tl.tensor, seq_lens: tl.tensor, num_seqs: tl.tensor, SEQS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The sequence and the position of each query row in the vector `token`."""
    lane = tl.arange(0, SEQS)
    ends = tl.load(query_starts + lane + 1, lane < num_seqs, 2**31 - 1)
    seq = tl.sum((ends[None, :] <= token[:, None]).to(tl.int32), 1)
    return seq, tl.load(seq_lens + seq) - tl.load(query_starts + seq + 1) + token
