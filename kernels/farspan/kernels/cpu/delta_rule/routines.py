"""The vector routines of the gated delta rule. Each takes a chunk of one head's tokens, and treats all alike."""

import functools
import operator
from functools import partial
from typing import NamedTuple

from farspan.kernels.cpu.gates import times_sigmoid
from farspan.kernels.cpu.gemm.description import CACHE_LINE
from farspan.kernels.cpu.gemm.matmul import LOG2_E
from farspan.kernels.cpu.runtime.emitter import F32, I64, POINTER, Emitter, Value, Variable, routine_address
from farspan.kernels.cpu.runtime.isa import InstructionSet
from farspan.kernels.recurrent import UNIT_LENGTH_EPS, DeltaRuleSpec

_TILE_VECTORS = 2  # with 128 key channels a tile is at most 16 KiB, half of a small L1 cache
_CHAINS = 2  # even and odd key channels are summed separately, to hide the latency of FMA
_STATE_FLOOR = 2.0**-64  # added with each decay, so that an idle state never reaches slow subnormal values
_ROWS_AHEAD = 4  # a head's columns in successive rows are too far apart for the hardware to prefetch
_ATANH_SERIES = [2 / power for power in range(15, 0, -2)]  # Taylor's for 2 atanh(s) / s, in powers of s ** 2


class Routines(NamedTuple):
    convolve: int
    gates: int
    advance: int
    finish: int


@functools.cache
def load_routines(isa: InstructionSet, spec: DeltaRuleSpec) -> Routines:
    vectors = 1 if spec.value_dim % (_TILE_VECTORS * isa.lanes) else _TILE_VECTORS
    routines = partial(_convolve, width=spec.conv_width), _gates, partial(_advance, vectors=vectors), _finish
    return Routines(*(routine_address(isa, routine) for routine in routines))


def _root_of_sum(e: Emitter, squares: Value, factor: Value | float, eps: Value | float) -> Value:
    return e.call(f"llvm.sqrt.v{e.isa.lanes}f32", e.floats, e.across_lanes(squares, operator.add) * factor + eps)


def _convolve(e: Emitter, width: int) -> None:
    """Write the convolution and SiLU of `channels` columns to `out`, scaled to `length` unless that is 0.

    `rows` has the address of each token's inputs, after those of the `width - 1` tokens before the first.
    """
    out, rows, row_bytes, column, channels, tokens, weights, weight_bytes, length = e.parameters(
        POINTER, POINTER, I64, I64, I64, I64, POINTER, I64, F32
    )
    vectors = channels / e.isa.lanes
    for token in e.loop(tokens):
        inputs = [e.load(rows + (token + tap) * 8, POINTER) + column * 4 for tap in range(width)]
        target, squares = out + token * channels * 4, Variable(e.constant(0.0))
        for vector in e.loop(vectors):
            offset, total = vector * e.vector_bytes, e.constant(0.0)
            e.prefetch(inputs[-1] + row_bytes * _ROWS_AHEAD + offset, level=2)
            for tap, start in enumerate(inputs):
                total = e.fma(e.load(start + offset), e.load(weights + weight_bytes * tap + column * 4 + offset), total)
            result = times_sigmoid(e, total, total)
            e.store(target + offset, result)
            squares.value = e.fma(result, result, squares.value)
        with e.when(length.compare("!=", 0.0)):
            factor = e.broadcast(length) / _root_of_sum(e, squares.value, 1.0, UNIT_LENGTH_EPS)
            for vector in e.loop(vectors):
                e.store(target + vector * e.vector_bytes, e.load(target + vector * e.vector_bytes) * factor)


def _softplus(e: Emitter, x: Value) -> Value:
    """`max(x, 0) + log(1 + t)` with t = exp(-|x|), where the logarithm is 2 atanh(t / (t + 2))."""
    t = e.exp2((x.bits_as(e.words) & 0x7FFFFFFF).bits_as(e.floats) * -LOG2_E)
    s, series = t / (t + 2.0), x.like(_ATANH_SERIES[0])
    for coefficient in _ATANH_SERIES[1:]:
        series = e.fma(series, s * s, coefficient)
    return e.fma(series, s, x.at_least(0.0))


def _gates(e: Emitter) -> None:
    """Turn each token's a into its decay and its b into its beta, in place and in whole vectors."""
    decays, betas, tokens, rate, bias = e.parameters(POINTER, POINTER, I64, F32, F32)
    for vector in e.loop((tokens + (e.isa.lanes - 1)) / e.isa.lanes):
        a, b = (start + vector * e.vector_bytes for start in (decays, betas))
        e.store(a, e.exp2(_softplus(e, e.load(a) + e.broadcast(bias)) * e.broadcast(rate * -LOG2_E)))
        e.store(b, times_sigmoid(e, e.constant(1.0), e.load(b)))


def _advance(e: Emitter, vectors: int) -> None:
    """Take the state at `source` through the tokens into `target`, which may be the same. Results replace `values`.

    The state's columns are independent, so a tile of them stays in L1 for all tokens. One pass over it decays and
    updates it, and multiplies it by this token's query and the next token's key. The first token's product with its
    key is a pass of its own with the same order of sums, so a result does not depend on where a chunk begins.
    """
    source, target, queries, keys, values, decays, betas, tokens, key_dim, value_dim = e.parameters(
        *[POINTER] * 7, I64, I64, I64
    )
    offsets, row_bytes = range(0, vectors * e.vector_bytes, e.vector_bytes), vectors * e.vector_bytes
    tiles, tile_bytes = value_dim / (vectors * e.isa.lanes), key_dim * row_bytes

    def scalar(start: Value, index: Value) -> Value:
        return e.broadcast(e.load(start + index * 4, F32))

    def sweep(
        old: Value, new: Value, by: list[Value], update: tuple[Value, Value, list[Value]] | None, ahead: Value | None
    ) -> list[list[Value]]:
        """Copy a tile with an `update` of (decay, key, deltas), and return its products with the vectors `by`."""
        sums = [[[Variable(e.constant(0.0)) for _ in range(_CHAINS)] for _ in offsets] for _ in by]
        for turn in e.loop(key_dim / _CHAINS):
            if ahead:
                for line in range(0, _CHAINS * row_bytes, CACHE_LINE):
                    e.prefetch(ahead + turn * (_CHAINS * row_bytes) + line)
            for chain in range(_CHAINS):
                row = turn * _CHAINS + chain
                state = [e.load(old + row * row_bytes + offset) for offset in offsets]
                if update:
                    decay, key, deltas = update[0], scalar(update[1], row), update[2]
                    state = [e.fma(key, d, e.fma(s, decay, _STATE_FLOOR)) for s, d in zip(state, deltas, strict=True)]
                for offset, part in zip(offsets, state, strict=True):
                    e.store(new + row * row_bytes + offset, part)
                for factor, totals in zip([scalar(it, row) for it in by], sums, strict=True):
                    for part, chains in zip(state, totals, strict=True):
                        chains[chain].value = e.fma(part, factor, chains[chain].value)
        return [[functools.reduce(operator.add, (it.value for it in chains)) for chains in totals] for totals in sums]

    def advance_tile(tile: Value) -> None:
        old, state = source + tile * tile_bytes, target + tile * tile_bytes
        recalled = [Variable(part) for part in sweep(old, state, [keys], None, None)[0]]

        def step(token: Value, is_last: bool) -> None:
            query, key = (start + token * key_dim * 4 for start in (queries, keys))
            decay, beta = scalar(decays, token), scalar(betas, token)
            places = [values + token * value_dim * 4 + tile * row_bytes + offset for offset in offsets]
            deltas = [
                beta * e.fma(decay * -1.0, part.value, e.load(place))
                for part, place in zip(recalled, places, strict=True)
            ]
            if is_last:
                next_tile = source + (tile + 1).at_most(tiles - 1) * tile_bytes
                (results,) = sweep(state, state, [query], (decay, key, deltas), next_tile)
            else:
                results, products = sweep(state, state, [query, key + key_dim * 4], (decay, key, deltas), None)
                for part, product in zip(recalled, products, strict=True):
                    part.value = product
            for place, result in zip(places, results, strict=True):
                e.store(place, result)

        for token in e.loop(tokens - 1):
            step(token, is_last=False)
        step(tokens - 1, is_last=True)

    for tile in e.loop(tiles):
        advance_tile(tile)


def _finish(e: Emitter) -> None:
    """Write the RMSNorm of each token's `results`, times the SiLU of its `gates`, to `out`."""
    out, out_bytes, results, gates, row_bytes, weight, channels, tokens, eps = e.parameters(
        POINTER, I64, POINTER, POINTER, I64, POINTER, I64, I64, F32
    )
    vectors, share = channels / e.isa.lanes, e.constant(1.0) / e.broadcast(channels.converted(F32))
    for token in e.loop(tokens):
        source, squares = results + token * channels * 4, Variable(e.constant(0.0))
        for vector in e.loop(vectors):
            result = e.load(source + vector * e.vector_bytes)
            squares.value = e.fma(result, result, squares.value)
        factor = e.constant(1.0) / _root_of_sum(e, squares.value, share, e.broadcast(eps))
        for vector in e.loop(vectors):
            offset = vector * e.vector_bytes
            e.prefetch(gates + (token + _ROWS_AHEAD) * row_bytes + offset, level=2)
            gate, normed = e.load(gates + token * row_bytes + offset), e.load(source + offset) * factor
            e.store(out + token * out_bytes + offset, times_sigmoid(e, normed * e.load(weight + offset) * gate, gate))
