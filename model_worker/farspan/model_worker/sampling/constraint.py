"""Grammars: a row can draw only the tokens that its grammar allows next."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from farspan.kernels.transfer import Download, upload
from farspan.model_worker.sampling.params import Matcher


class Constraint:
    """One request's place in its grammar.

    A token is read back only when the next mask is needed. By then the next forward pass is queued, so the device has
    work while the host waits and fills the mask.
    """

    def __init__(self, matcher: Matcher, output_ids: Iterable[int]) -> None:
        self._matcher = matcher
        self._can_go_on = all(map(matcher.accept, output_ids))
        self._drawn: tuple[Download, int] | None = None

    def record(self, tokens: Download, row: int) -> None:
        self._drawn = tokens, row

    def fill(self, bits: NDArray[np.int32]) -> None:
        """Set the bits of the allowed tokens. Output that has left the grammar allows none, which fails the row."""
        if self._drawn is not None:
            (tokens, row), self._drawn = self._drawn, None
            self._can_go_on = self._can_go_on and self._matcher.accept(int(tokens.wait()[0][row]))
        if self._can_go_on:
            self._matcher.fill(bits)


def mask_rows(logits: Tensor, constraints: Sequence[tuple[int, Constraint]]) -> None:
    """Apply each (row, constraint) in place."""
    vocab_size, device = logits.shape[1], logits.device
    bits = np.zeros((len(constraints), -(-vocab_size // 32)), "<i4")
    for row_bits, (_, constraint) in zip(bits, constraints, strict=True):
        constraint.fill(row_bits)
    shifts = torch.arange(8, dtype=torch.uint8, device=device)
    banned = ((upload(bits.view(np.uint8), device)[:, :, None] >> shifts) & 1).flatten(1)[:, :vocab_size] == 0
    rows = upload(np.array([row for row, _ in constraints], np.int64), device)
    logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(banned, -math.inf))
