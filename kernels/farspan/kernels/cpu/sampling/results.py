"""The CPU sampling kernels' outputs for one row: a sampled token, logprobs or penalized logits."""

import math
from typing import Any

import numpy as np

from farspan.kernels.cpu.runtime.intrinsics import native
from farspan.kernels.cpu.sampling.rows import count_between, exponent_scale, relative_probability
from farspan.kernels.interface.sampling_settings import (
    FREQUENCY,
    KEY,
    LOWEST_LOGPROB,
    MIX_FIRST,
    MIX_SECOND,
    PRESENCE,
    REPETITION,
    TEMPERATURE,
)

_RUN = 128  # logits that are tested together before any is looked at alone
_DIGIT, _DIGIT_RUN = np.float32(2**22), 256  # a run of digits cannot overflow an int32
_INFINITY = np.float32(np.inf)
_LARGEST = np.finfo(np.float32).max


@native
def gumbel_max(x: Any, size: int, row: Any, peak: Any, cut: Any, last_tie: int) -> int:
    """Sample a token: the kept one with the largest probability / -log(1 - u)."""
    scale = exponent_scale(row[TEMPERATURE])
    first_key, second_key = np.uint32(row[KEY]), np.uint32(row[KEY + 1])
    best, winner = 0.0, 0
    for begin in range(0, size, _RUN):
        end = min(begin + _RUN, size)
        if not count_between(x, begin, end, cut, _INFINITY):
            continue
        # -log(1 - u) is at least u, so few runs hold a token that needs the logarithm.
        bar, candidates = np.float32(0.999 * best * 2.0**-31), np.int32(0)
        for i in range(begin, end):
            halved = np.int32(_random_bits(i, first_key, second_key) >> 1)
            beats = relative_probability(x[i], peak, scale) >= bar * np.float32(halved)
            candidates = np.int32(candidates + (beats & (x[i] >= cut)))
        if not candidates:
            continue
        for i in range(begin, end):
            if x[i] > -_INFINITY and (x[i] > cut or (x[i] == cut and i <= last_tie)):
                uniform = (_random_bits(i, first_key, second_key) + 0.5) * 2.0**-32
                probability = relative_probability(x[i], peak, scale)
                if probability > best * uniform:
                    score = probability / -math.log1p(-uniform)
                    if score > best:
                        best, winner = score, i
    return winner


@native
def _random_bits(token_id: int, first_key: Any, second_key: Any) -> Any:
    return _mix(np.uint32(_mix(np.uint32(token_id ^ first_key)) ^ second_key))


@native
def _mix(x: Any) -> Any:
    x = np.uint32((x ^ (x >> 16)) * MIX_FIRST)
    x = np.uint32((x ^ (x >> 15)) * MIX_SECOND)
    return np.uint32(x ^ (x >> 16))


@native
def log_normalizer(x: Any, size: int, peak: Any) -> float:
    """The log of the sum of the probabilities relative to the peak's. Masses are added as two 32-bit digits."""
    scale, high_total, low_total = exponent_scale(1.0), 0, 0
    for begin in range(0, size, _DIGIT_RUN):
        high_sum, low_sum = np.int32(0), np.int32(0)
        for i in range(begin, min(begin + _DIGIT_RUN, size)):
            scaled = relative_probability(x[i], peak, scale) * _DIGIT
            high = np.int32(scaled)
            high_sum = np.int32(high_sum + high)
            low_sum = np.int32(low_sum + np.int32((scaled - np.float32(high)) * _DIGIT))
        high_total, low_total = high_total + int(high_sum), low_total + int(low_sum)
    return math.log((high_total + low_total / np.float64(_DIGIT)) / np.float64(_DIGIT))


@native
def logprob_of(logit: Any, peak: Any, normalizer: float) -> float:
    return max(float(np.float64(logit) - peak - normalizer), LOWEST_LOGPROB)


@native
def top_tokens(x: Any, size: int, count: int, top_ids: Any) -> None:
    """Fill `top_ids` with the first `count` tokens in order. Later ids go behind equal logits."""
    filled = 0
    for begin in range(0, size, _RUN):
        end = min(begin + _RUN, size)
        if filled == count and not count_between(x, begin, end, x[top_ids[count - 1]], _INFINITY):
            continue
        for i in range(begin, end):
            if filled < count or x[i] > x[top_ids[count - 1]]:
                filled = min(filled + 1, count)
                rank = filled - 1
                while rank and x[top_ids[rank - 1]] < x[i]:
                    top_ids[rank] = top_ids[rank - 1]
                    rank -= 1
                top_ids[rank] = i


@native
def penalize_row(x: Any, size: int, row: Any, seen: Any, out: Any) -> None:
    repetition, presence, frequency = np.float32(row[REPETITION]), np.float32(row[PRESENCE]), np.float32(row[FREQUENCY])
    for i in range(size):
        logit, uses = x[i], np.float32(np.int32(seen[i] >> 1))
        lowered = (logit / repetition if logit > 0 else logit * repetition) - frequency * uses
        lowered -= presence if uses > 0 else np.float32(0)
        lowered = min(max(lowered, -_LARGEST), _LARGEST)
        out[i] = lowered if (seen[i] > 0) & (abs(logit) < _INFINITY) else logit
