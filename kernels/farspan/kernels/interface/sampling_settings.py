"""Each row's settings, in one float64 table so that a step uploads once, and the constants all kernels share."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from farspan.kernels.transfer import upload

TEMPERATURE = 0  # 0: greedy, whatever the filters
TOP_K = 1  # off at 0 and from the size of the vocabulary up
TOP_P = 2  # off at 1
LOG_MIN_P = 3  # off at -inf
KEY = 4  # two 32-bit words, the key of the row's random numbers
NUM_LOGPROBS = 6  # -1: none
HISTORY_SLOT = 7  # the row of token counts that the penalties read; 0: no penalties
REPETITION = 8
PRESENCE = 9
FREQUENCY = 10
NUM_COLUMNS = 11

MAX_VOCAB_SIZE = 2**24
"""Token ids are exact in float32 up to here."""

LOWEST_LOGPROB = -9999.0
"""Stands in for anything lower, -inf included, which JSON cannot carry."""

MIX_FIRST = 0x7FEB352D
MIX_SECOND = 0x846CA68B
"""Multipliers of the 32-bit mixer behind the random numbers."""


def mass_bits(vocab_size: int) -> int:
    """The fixed-point precision: a row's likeliest token has mass 2**mass_bits, and the row's sum fits an int64."""
    return min(62 - vocab_size.bit_length(), 50)


def settings_row(
    temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0
) -> NDArray[np.float64]:
    """A row without penalties or logprobs."""
    return np.array(
        [temperature, top_k, top_p, math.log(min_p) if min_p else -math.inf, 0, 0, -1, 0, 1, 0, 0], np.float64
    )


@dataclass(frozen=True, slots=True)
class Settings:
    """A batch's sampling settings. The two flags only save launches: True is always correct."""

    table: Tensor  # [rows, NUM_COLUMNS] float64, on the logits' device
    any_random: bool = True  # some row is not greedy
    any_ranked: bool = True  # one of those has top-k or top-p

    @staticmethod
    def from_host(table: NDArray[np.float64], vocab_size: int, device: torch.device) -> "Settings":
        random = table[:, TEMPERATURE] > 0
        ranked = (table[:, TOP_P] < 1) | ((table[:, TOP_K] > 0) & (table[:, TOP_K] < vocab_size))
        return Settings(upload(table, device), bool(random.any()), bool((random & ranked).any()))
