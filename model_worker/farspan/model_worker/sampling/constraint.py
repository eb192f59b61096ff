"""Grammars: a row can sample only the tokens that its grammar allows next."""

import logging
import math
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor, Future

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from farspan.common.errors import one_line
from farspan.kernels.specs import cdiv
from farspan.kernels.transfer import Download, upload
from farspan.model_worker.sampling.params import Matcher

logger = logging.getLogger(__name__)

# A mask takes about 50 µs, but an ambiguous pattern, or thousands of optional keys, can make it a thousand times
# that. Time beyond a mask's allowance adds up, and while the excess is large, masks are computed on a thread.
_ALLOWANCE_S = 1e-3
_LARGE_EXCESS_S = 5e-3
_MAX_EXCESS_S = 50e-3


class Constraint:
    """One request's place in its grammar.

    A token is read back only when the next mask is needed. By then the next forward pass is queued, so the device has
    work while the host waits and fills the mask.
    """

    def __init__(self, matcher: Matcher, output_ids: Iterable[int], vocab_size: int, threads: Executor) -> None:
        self._matcher = matcher
        self._num_words = cdiv(vocab_size, 32)
        self._threads = threads
        self._can_go_on = all(map(matcher.accept, output_ids))
        self._sampled: tuple[Download, int] | None = None
        self.is_dead_end = False  # the grammar has allowed no token, though the output fits it so far
        self._excess_s = 0.0
        self._ahead: Future[NDArray[np.int32]] | None = None

    @property
    def is_costly(self) -> bool:
        return self._matcher.is_slow or self._ahead is not None or self._excess_s > _LARGE_EXCESS_S

    def is_busy(self) -> bool:
        """Whether the request should sit out a step, while its next mask is made on a thread."""
        if self._ahead is None and self.is_costly:
            self._ahead = self._threads.submit(self._make_mask)
        return self._ahead is not None and not self._ahead.done()

    def record(self, tokens: Download, row: int) -> None:
        self._sampled = tokens, row

    def take_mask(self) -> NDArray[np.int32]:
        """The bits of the allowed tokens. Output that has left the grammar allows none, which fails the row."""
        ahead, self._ahead = self._ahead, None
        return ahead.result() if ahead else self._make_mask()

    def _make_mask(self) -> NDArray[np.int32]:
        bits = np.zeros(self._num_words, "<i4")
        sampled, self._sampled = self._sampled, None
        token_id = int(sampled[0].wait()[0][sampled[1]]) if sampled else None
        began_s = time.thread_time()
        self._can_go_on = self._can_go_on and (token_id is None or self._matcher.accept(token_id))
        if self._can_go_on:
            try:
                self._matcher.fill(bits)
                self.is_dead_end = not bits.any()
            except RuntimeError as error:
                logger.error("a grammar failed: %s", one_line(error))
                bits[:] = 0
        self._excess_s = min(max(0.0, self._excess_s + time.thread_time() - began_s - _ALLOWANCE_S), _MAX_EXCESS_S)
        return bits


def mask_rows(logits: Tensor, constraints: Sequence[tuple[int, Constraint]]) -> None:
    """Apply each (row, constraint) in place."""
    vocab_size, device = logits.shape[1], logits.device
    bits = np.stack([constraint.take_mask() for _, constraint in constraints])
    shifts = torch.arange(8, dtype=torch.uint8, device=device)
    banned = ((upload(bits.view(np.uint8), device)[:, :, None] >> shifts) & 1).flatten(1)[:, :vocab_size] == 0
    rows = upload(np.array([row for row, _ in constraints], np.int64), device)
    logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(banned, -math.inf))
