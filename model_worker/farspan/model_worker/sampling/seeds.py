"""The random key of one sampled token, from which the kernels derive one random number for each token id."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def draw_keys(seeds: Sequence[int], positions: Sequence[int]) -> NDArray[np.uint32]:
    """[rows, 2]: output number `position` of a SplitMix64 stream, as two words.

    The seed is mixed first, or streams whose seeds differ by a multiple of the increment would overlap.
    """
    streams = _mix(np.array(seeds, np.uint64) + _GOLDEN_RATIO)
    keys = _mix(streams + np.array(positions, np.uint64) * _GOLDEN_RATIO)
    return keys.view(np.uint32).reshape(-1, 2)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
