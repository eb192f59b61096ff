"""Batch-invariant collectives. torch.distributed only moves them here: its own sums would depend on the batch.

A ring all-reduce starts each part of a tensor at a different rank, and libraries change algorithm with the size. The
order in which a token's values were added would then follow from its place in the step.
"""

import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from farspan.model_worker.distributed.control import JOIN_TIMEOUT_S
from farspan.model_worker.distributed.rank_info import RankInfo

GATHER_UP_TO_BYTES = 256 << 10  # below this, one exchange of everything is quicker than two of a slice
_WAIT_FOR_CAUSE_S = 3.0


class RankGroup:
    """Ranks that exchange tensors. Each must make the same calls, with tensors of the same shapes."""

    def __init__(self, size: int, group: dist.ProcessGroup | None = None) -> None:
        self.size, self._group = size, group
        self._all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its older name

    def all_gather(self, part: Tensor) -> Tensor:
        """Every rank's `part`, stacked in their order."""
        if part.is_cpu:  # gloo gathers around a ring, which takes a hop for each rank; this takes one
            return self.all_to_all(part.expand(self.size, *part.shape))
        parts = part.new_empty(self.size, *part.shape)
        _run(self._all_gather, parts.view(-1), part.reshape(-1), group=self._group)
        return parts

    def all_to_all(self, parts: Tensor) -> Tensor:
        """Send `parts[n]` to the group's rank n. Returns what each has sent to this one, stacked in their order."""
        received = parts.new_empty(parts.shape)
        _run(dist.all_to_all_single, received.view(-1), parts.contiguous().view(-1), group=self._group)
        return received


class Collectives(RankGroup):
    """The group of all ranks."""

    def __init__(self, placement: RankInfo) -> None:
        super().__init__(placement.size)
        self.rank = placement.rank
        self._neighbours: dict[int, RankGroup] = {self.size: self}

    def neighbours(self, size: int) -> RankGroup:
        """The run of `size` consecutive ranks that this one is in. Every rank must ask for a new size together."""
        if size not in self._neighbours:
            own, _ = dist.new_subgroups(size, timeout=timedelta(seconds=JOIN_TIMEOUT_S))
            self._neighbours[size] = RankGroup(size, own)
        return self._neighbours[size]

    def all_reduce(self, part: Tensor, add: Callable[[Tensor], Tensor]) -> Tensor:
        """Partial results [n, *part.shape] whose `add` is the sum of every rank's `part`, the same on every rank.

        `add` is `Ops.sum_partials`. The next norm's kernel adds small ones, and large ones are added here.
        """
        count = part.numel()
        if count == 0:
            return part[None]
        flat = part.reshape(-1)
        if self.size == 2 or flat.nbytes <= GATHER_UP_TO_BYTES:
            return self.all_gather(part)
        # Each rank adds up one slice of the values, which moves as many bytes as a ring does.
        if count % self.size:
            flat = pad(flat, (0, -count % self.size))
        shares = self.all_to_all(flat.view(self.size, -1))
        return self.all_gather(add(shares)).view(-1)[:count].view(1, *part.shape)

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


def _run(collective: Callable[..., object], *arguments: object, **options: object) -> None:
    try:
        collective(*arguments, **options)
    except RuntimeError:
        time.sleep(_WAIT_FOR_CAUSE_S)  # if a rank has died, the links name it and end this process meanwhile
        raise
