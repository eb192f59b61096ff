"""The prefilter: an int8 upper bound on a block's score, which skips blocks that cannot enter a row's top-k.

Queries and keys are scaled and rounded to bytes, which multiply several times as fast as floats. With `q = Q + dq` and
`k = K + dk` after scaling, `q.k = Q.K + dq.k + Q.dk <= Q.K + |dq| |k| + |Q| |dk|`. A row is dropped only when that
bound is below its lowest score, so the selection is the one made without the filter, and the filter's instructions can
follow the processor without changing a bit.
"""

import functools
import math
from functools import partial
from typing import NamedTuple

from farspan.kernels.cpu.gemm.description import BFLOAT16_PAIRS, CACHE_LINE, Gemm
from farspan.kernels.cpu.gemm.matmul import Operand
from farspan.kernels.cpu.msa import prefilter_routines as routines
from farspan.kernels.cpu.msa.prefilter_routines import KEY_OFFSET, MAX_TILE_ROWS
from farspan.kernels.cpu.msa.topk import lowest_score, ranking_bytes
from farspan.kernels.cpu.runtime.emitter import routine_address
from farspan.kernels.cpu.runtime.intrinsics import (
    cdiv,
    float32s,
    float64s,
    int32s,
    int64s,
    invoke,
    native,
    read_record,
    uint8s,
)
from farspan.kernels.cpu.runtime.isa import host_processor
from farspan.kernels.cpu.runtime.memory import permanent_words
from farspan.kernels.specs import PAGE_SIZE

_LARGEST_LEVEL = 127
# With 16-bit sums, the norms keep `Q.K` in range, and a pair of products with bytes up to 255 never saturates.
_NARROW_NORM, _NARROW_QUERY_LEVEL = 180.9, 63
_FLOAT32_ERROR = 2.0**-21  # of `|q| |k|`, for each channel: more than rounding adds to a score
_BFLOAT16_ERROR = 2.0**-8  # likewise, where the exact score is that of the query rounded to BF16
_SMALLEST, _LARGEST = 1e-24, 1e24  # squared norms between which nothing overflows or underflows


class _Code(NamedTuple):
    measure: int
    quantize: int
    estimate: int
    narrow: int  # whether its sums have 16 bits
    rounds_queries: int


class Prefilter(NamedTuple):
    """One run's routines and memory."""

    code: _Code
    rows: int
    head_dim: int
    keys: int  # bytes, in panels of four channels a word
    key_stats: int  # float32: each key's squared norm, then its largest squared channel, then `|dk|` squared
    queries: int  # bytes, a row after another, each padded with zeros to whole cache lines
    offsets: int  # int32: what cancels the keys' offset in each row's sums
    estimates: int  # int32: each row's largest `Q.K`
    query_stats: int  # float64: each row's scale, `|dq|` with a margin for rounding, and `|Q|`


@functools.cache
def prefilter_address(keys: Gemm) -> int:
    """The address of the routines' record for keys that the GEMM `keys` scores, or 0 if int8 cannot be used."""
    isa, processor = keys.isa, host_processor()
    if isa.bf16_product == "amx" and keys.rows == BFLOAT16_PAIRS:
        estimate, narrow = partial(routines.estimate_on_amx), False
    elif isa.lanes == 8 or (isa.lanes == 16 and processor.has("avx512bw")):
        narrow = not (isa.lanes == 16 and processor.has("avx512vnni"))
        estimate = partial(routines.estimate, narrow=narrow)
    else:
        return 0
    on_keys = (routines.measure, routines.quantize)
    emitters = [*(partial(it, value_bytes=keys.dtype.itemsize, width=keys.width) for it in on_keys), estimate]
    return permanent_words([*(routine_address(isa, it) for it in emitters), narrow, keys.rows == BFLOAT16_PAIRS])


@native
def _query_stride(head_dim: int) -> int:
    return cdiv(head_dim, CACHE_LINE) * CACHE_LINE


@native
def prefilter_bytes(rows: int, head_dim: int) -> int:
    size = PAGE_SIZE * (head_dim + 12) + (rows + MAX_TILE_ROWS) * (_query_stride(head_dim) + 32)
    return cdiv(size, CACHE_LINE) * CACHE_LINE


@native
def lay_out_prefilter(address: int, memory: int, rows: int, head_dim: int) -> Prefilter:
    code, padded = read_record(_Code, address) if address else _Code(0, 0, 0, 0, 0), rows + MAX_TILE_ROWS
    key_stats = memory + PAGE_SIZE * head_dim
    queries = key_stats + PAGE_SIZE * 12
    offsets = queries + padded * _query_stride(head_dim)
    estimates, query_stats = offsets + 4 * padded, offsets + 8 * padded
    return Prefilter(code, rows, head_dim, memory, key_stats, queries, offsets, estimates, query_stats)


@native
def _norm_scale(prefilter: Prefilter, squares: float) -> float:
    """The largest scale at which the integer sums cannot overflow, after rounding."""
    limit = max(1.0, _NARROW_NORM - 0.5 * math.sqrt(prefilter.head_dim))
    return limit / math.sqrt(squares) if prefilter.code.narrow else math.inf


@native
def quantize_queries(prefilter: Prefilter, source: int) -> None:
    head_dim, stride = prefilter.head_dim, _query_stride(prefilter.head_dim)
    limit = _NARROW_QUERY_LEVEL if prefilter.code.narrow else _LARGEST_LEVEL
    margin = head_dim * _FLOAT32_ERROR + (_BFLOAT16_ERROR if prefilter.code.rounds_queries else 0.0)
    for row in range(prefilter.rows):
        query, stats = float32s(source + row * head_dim * 4), float64s(prefilter.query_stats + row * 24)
        squares = peak = 0.0
        for i in range(head_dim):
            squares, peak = squares + query[i] * query[i], max(peak, abs(query[i]))
        if not _SMALLEST < squares < _LARGEST:
            stats[0] = math.nan  # fails every comparison, so the row is never dropped
            continue
        scale, total, norm, error = min(_norm_scale(prefilter, squares), _LARGEST_LEVEL / peak), 0, 0, 0.0
        levels = uint8s(prefilter.queries + row * stride)
        for i in range(head_dim):
            level = max(-limit, min(limit, math.floor(query[i] * scale + 0.5)))
            levels[i] = level & 0xFF
            total, norm, error = total + level, norm + level * level, error + (query[i] * scale - level) ** 2
        for i in range(head_dim, stride):
            levels[i] = 0
        int32s(prefilter.offsets)[row] = -KEY_OFFSET * total
        stats[0], stats[1], stats[2] = scale, math.sqrt(error) + margin * scale * math.sqrt(squares), math.sqrt(norm)


@native
def filter_block(prefilter: Prefilter, keys: int, prefetch_ptr: Operand, rankings: int, top_k: int, out: int) -> int:
    """List at `out` the rows whose rankings the block might enter, and return their count. Prefetches one page."""
    stats, head_dim = float32s(prefilter.key_stats), prefilter.head_dim
    invoke(prefilter.code.measure, (keys, head_dim, prefilter.key_stats))
    squares, peak, finite = stats[0], stats[PAGE_SIZE], True
    for key in range(PAGE_SIZE):
        squares, peak = max(squares, stats[key]), max(peak, stats[PAGE_SIZE + key])
        finite &= stats[key] < _LARGEST
    scale = error = math.nan
    if finite and squares > _SMALLEST:
        scale, error = min(_norm_scale(prefilter, squares), _LARGEST_LEVEL / math.sqrt(peak)), 0.0
        invoke(prefilter.code.quantize, (keys, head_dim, scale, prefilter.keys, prefilter.key_stats + 8 * PAGE_SIZE))
        for key in range(PAGE_SIZE):
            error = max(error, stats[2 * PAGE_SIZE + key])
        error = math.sqrt(error)
        operands = (prefilter.queries, _query_stride(head_dim), prefilter.offsets, prefilter.rows)
        others = (prefilter.keys, head_dim, prefilter.estimates, prefetch_ptr.start, prefetch_ptr.stride)
        invoke(prefilter.code.estimate, operands + others)

    count, norm = 0, scale * math.sqrt(squares)
    for row in range(prefilter.rows):
        query = float64s(prefilter.query_stats + row * 24)
        bound = int32s(prefilter.estimates)[row] + query[1] * norm + query[2] * error
        int64s(out)[count] = row
        count += not bound < lowest_score(rankings + row * ranking_bytes(top_k), top_k) * query[0] * scale
    return count
