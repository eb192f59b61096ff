"""The ways to change rotary frequencies. Each starts from `periods`, the positions per radian of each channel pair."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class LinearScaling:
    """Slows every frequency by `factor`. Only the first `turning_share` of the pairs turn, as in proportional RoPE."""

    factor: float
    turning_share: float = 1.0

    def frequencies(self, periods: Tensor, theta: float) -> Tensor:
        frequencies = 1.0 / periods / self.factor
        frequencies[int(self.turning_share * len(periods)) :] = 0
        return frequencies


@dataclass(frozen=True, slots=True)
class Llama3Scaling:
    """Slows the low rotary frequencies by `factor`, keeps the high ones, and blends those between."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_positions: int

    def frequencies(self, periods: Tensor, theta: float) -> Tensor:
        plain = 1.0 / periods
        turns_in_context = self.original_max_positions / (2 * math.pi / plain)
        band = self.high_freq_factor - self.low_freq_factor
        kept = ((turns_in_context - self.low_freq_factor) / band).clamp(0, 1)
        return (1 - kept) * plain / self.factor + kept * plain


@dataclass(frozen=True, slots=True)
class YarnScaling:
    """Likewise, with a blend that is linear in the pair's number. `attention_factor` multiplies cosines and sines."""

    factor: float
    original_max_positions: int
    attention_factor: float
    beta_fast: float = 32.0  # a pair that turns more often than this in the original context is kept
    beta_slow: float = 1.0  # and one that turns less often than this is slowed in full
    truncate: bool = True  # the blend starts and ends at whole pairs

    def frequencies(self, periods: Tensor, theta: float) -> Tensor:
        pairs, radians = len(periods), self.original_max_positions / (2 * math.pi)
        start, end = (pairs * math.log(radians / turns, theta) for turns in (self.beta_fast, self.beta_slow))
        if self.truncate:
            start, end = math.floor(start), math.ceil(end)
        start, end = max(start, 0), min(end, 2 * pairs - 1)
        kept = 1 - ((torch.arange(pairs, dtype=torch.float32) - start) / (end - start or 0.001)).clamp(0, 1)
        return 1.0 / (self.factor * periods) * (1 - kept) + 1.0 / periods * kept


RopeScaling = LinearScaling | Llama3Scaling | YarnScaling
