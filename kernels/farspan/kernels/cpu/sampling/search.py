"""Finds a row's cut on the CPU: a histogram of integer weights picks one narrow bucket, which is then bisected."""

import math
from typing import Any

import numpy as np

from farspan.kernels.cpu.runtime.intrinsics import float32s, int32s, int64s, native
from farspan.kernels.cpu.sampling.rows import count_between, exponent_scale, mass_of, nth_tie, relative_probability
from farspan.kernels.interface.sampling_settings import LOG_MIN_P, TEMPERATURE, TOP_K, TOP_P

_BUCKETS = 2048
_TOP_K_SPAN = np.float32(128)  # logits further under the peak share the last bucket
_TOP_P_SPAN = np.float32(48)  # the same, in log2 of probability
_RUN = 64  # logits that are tested together before any is looked at alone
_INFINITY = np.float32(np.inf)


@native
def scratch_bytes(size: int) -> int:
    """The size of a thread's histogram, and of a weight and a 32-bit word per token. Most rows touch little of it."""
    return (8 * _BUCKETS + 12 * (size + 1) + 63) & -64


@native
def find_cut(
    x: Any, size: int, row: Any, least: Any, peak: Any, unit: Any, block: int, scratch: int
) -> tuple[Any, int]:
    """The cut and its last tie under the settings in `row`, given the `extremes` of `x`."""
    top_k, top_p = int(row[TOP_K]), row[TOP_P]
    counted = 0 < top_k < size
    floor = _round_up(peak + row[LOG_MIN_P] * row[TEMPERATURE])
    if not counted and top_p == 1:
        return floor, size
    scale = exponent_scale(row[TEMPERATURE])
    histogram, weights = int64s(scratch), int64s(scratch + 8 * _BUCKETS)
    words = scratch + 8 * _BUCKETS + 8 * (size + 1)
    listed = float32s(words)

    span = min(peak - least, _TOP_K_SPAN if counted else _TOP_P_SPAN / scale)
    per_logit = np.float32(_BUCKETS / max(span, 1e-30))
    for bucket in range(_BUCKETS):
        histogram[bucket] = 0
    buckets, unrounded = int32s(words), float32s(scratch + 8 * _BUCKETS)
    for begin in range(0, size, block):
        length = min(block, size - begin)
        for i in range(length):
            buckets[i] = _bucket(x[begin + i], peak, per_logit)
        if counted:
            for i in range(length):
                histogram[buckets[i]] += 1
        else:
            # `mass_of` in two loops, since 64-bit values would halve the width of the first one's vectors.
            for i in range(length):
                unrounded[i] = relative_probability(x[begin + i], peak, scale) * unit
            for i in range(length):
                histogram[buckets[i]] += np.int64(unrounded[i])

    needed = top_k if counted else _top_p_mass(_sum(histogram, _BUCKETS), top_p)
    bucket = 0
    while histogram[bucket] < needed:
        needed -= histogram[bucket]
        bucket += 1
    count = _list_bucket(x, size, bucket, peak, per_logit, listed)
    for i in range(count):
        weights[i] = 1 if counted else mass_of(listed[i], peak, scale, unit)
    cut, ties = _narrow(listed, weights, count, needed)

    if counted and top_p < 1:
        count = _list_above(x, size, cut, listed)
        for i in range(count, top_k):
            listed[i] = cut
        for i in range(top_k):
            weights[i] = mass_of(listed[i], peak, scale, unit)
        cut, ties = _narrow(listed, weights, top_k, _top_p_mass(_sum(weights, top_k), top_p))
    if cut < floor:
        return floor, size
    return cut, nth_tie(x, size, cut, ties, block)


@native
def _bucket(logit: Any, peak: Any, per_logit: Any) -> Any:
    """A logit's histogram bucket. Lower logits never get a lower bucket."""
    distance, last = (peak - logit) * per_logit, np.float32(_BUCKETS - 1)
    return np.int32(distance if distance < last else last)


@native
def _list_bucket(x: Any, size: int, bucket: int, peak: Any, per_logit: Any, listed: Any) -> int:
    count, wanted = 0, np.int32(bucket)
    for begin in range(0, size, _RUN):
        end, hits = min(begin + _RUN, size), np.int32(0)
        for i in range(begin, end):
            hits = np.int32(hits + (_bucket(x[i], peak, per_logit) == wanted))
        if hits:
            for i in range(begin, end):
                listed[count] = x[i]
                count += _bucket(x[i], peak, per_logit) == wanted
    return count


@native
def _list_above(x: Any, size: int, cut: Any, listed: Any) -> int:
    count = 0
    for begin in range(0, size, _RUN):
        end = min(begin + _RUN, size)
        if count_between(x, begin, end, cut, _INFINITY):
            for i in range(begin, end):
                listed[count] = x[i]
                count += x[i] > cut
    return count


@native
def _narrow(listed: Any, weights: Any, count: int, needed: int) -> tuple[Any, int]:
    """The logit at which the weights, from the top, reach `needed`, and how many of its ties that takes."""
    while True:
        low, high = listed[0], listed[0]
        for i in range(count):
            low, high = min(low, listed[i]), max(high, listed[i])
        if low == high:
            return low, (needed + weights[0] - 1) // weights[0]
        pivot = np.float32(low / 2 + high / 2)
        pivot = pivot if pivot < high else low
        weight = 0
        for i in range(count):
            weight += weights[i] * (listed[i] > pivot)
        go_up = weight >= needed
        if not go_up:
            needed -= weight
        kept = 0
        for i in range(count):
            listed[kept], weights[kept] = listed[i], weights[i]
            kept += (listed[i] > pivot) == go_up
        count = kept


@native
def _sum(values: Any, count: int) -> int:
    total = 0
    for i in range(count):
        total += values[i]
    return total


@native
def _top_p_mass(mass: int, fraction: float) -> int:
    """The least mass that reaches `fraction` of `mass`, and at least 1."""
    return max(min(math.ceil(fraction * mass), mass), 1)


@native
def _round_up(value: float) -> Any:
    """The least float32 that is no less than `value`."""
    rounded = np.float32(value)
    bits = rounded.view(np.int32)
    return np.int32(bits - 1 if bits < 0 else bits + 1).view(np.float32) if rounded < value else rounded
