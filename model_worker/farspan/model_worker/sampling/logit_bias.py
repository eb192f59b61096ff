"""`logit_bias`: fixed amounts added to chosen tokens' logits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from farspan.kernels.transfer import upload


@dataclass(frozen=True, slots=True)
class Bias:
    token_ids: NDArray[np.int64]  # distinct
    amounts: NDArray[np.float32]


def bias_of(amounts: Mapping[int, float]) -> Bias | None:
    if not amounts:
        return None
    return Bias(np.fromiter(amounts, np.int64), np.fromiter(amounts.values(), np.float32))


def add_biases(logits: Tensor, biases: Sequence[tuple[int, Bias]]) -> None:
    """Add each (row, bias) in place. A logit gets at most one finite amount, so the order cannot matter."""
    cells = np.concatenate([bias.token_ids + row * logits.shape[1] for row, bias in biases])
    amounts = np.concatenate([bias.amounts for _, bias in biases])
    logits.view(-1).index_add_(0, upload(cells, logits.device), upload(amounts, logits.device))
