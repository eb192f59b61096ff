"""Batch-invariant collectives. torch.distributed only moves them here: its own sums would depend on the batch.

A ring all-reduce starts each part of a tensor at a different rank, and libraries change algorithm with the size. The
order in which a token's values were added would then follow from its place in the step.
"""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from farspan.model_worker.distributed.rank_info import RankInfo

GATHER_UP_TO_BYTES = 256 << 10  # below this, one exchange of everything is quicker than two of a slice
_WAIT_FOR_CAUSE_S = 3.0


class Collectives:
    """Collectives over the default group. Every rank must make the same calls, with tensors of the same shapes."""

    def __init__(self, placement: RankInfo) -> None:
        self.rank = placement.rank
        self.size = placement.size
        self._all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its older name

    def all_reduce(self, part: Tensor, add: Callable[[Tensor], Tensor]) -> Tensor:
        """Partial results [n, *part.shape] whose `add` is the sum of every rank's `part`, the same on every rank.

        `add` is `Ops.sum_partials`. The next norm's kernel adds small ones, and large ones are added here.
        """
        count = part.numel()
        if count == 0:
            return part[None]
        flat = part.reshape(-1)
        if self.size == 2 or flat.nbytes <= GATHER_UP_TO_BYTES:
            return self._gather_everywhere(flat).view(self.size, *part.shape)
        # Each rank adds up one slice of the values, which moves as many bytes as a ring does.
        if count % self.size:
            flat = pad(flat, (0, -count % self.size))
        shares = torch.empty_like(flat)
        _run(dist.all_to_all_single, shares, flat)
        return self._gather_everywhere(add(shares.view(self.size, -1)))[:count].view(1, *part.shape)

    def gather_columns(self, own: Tensor, count: int) -> Tensor:
        """On the leader, the first `count` of all ranks' columns, side by side. A follower gets its `own` back."""
        parts = [torch.empty_like(own) for _ in range(self.size)] if self.rank == 0 else []
        if own.numel():
            _run(dist.gather, own, parts or None, 0)
        real = [part[:, : max(0, count - rank * own.shape[1])] for rank, part in enumerate(parts)]
        return torch.cat(real, dim=1) if parts else own

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite the followers' `tensor` with the leader's."""
        if tensor.numel():
            _run(dist.broadcast, tensor, 0)

    def _gather_everywhere(self, flat: Tensor) -> Tensor:
        parts = flat.new_empty(self.size * len(flat))
        if flat.is_cpu:  # gloo gathers around a ring, which takes a hop for each rank; this takes one
            _run(dist.all_to_all_single, parts, flat.repeat(self.size))
        else:
            _run(self._all_gather, parts, flat)
        return parts


def _run(collective: Callable[..., object], *arguments: object) -> None:
    try:
        collective(*arguments)
    except RuntimeError:
        time.sleep(_WAIT_FOR_CAUSE_S)  # if a rank has died, the links name it and end this process meanwhile
        raise
