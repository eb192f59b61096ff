"""The self-check of a group's collectives. It runs at every start, since it tests the links and not the kernels."""

import torch

from farspan.common.errors import StartupError
from farspan.kernels.interface import Ops
from farspan.kernels.ordered_sum import ordered_sum
from farspan.model_worker.distributed.collectives import GATHER_UP_TO_BYTES
from farspan.model_worker.distributed.group import Ranks

_WIDTH = 1001  # so that the ranks do not divide it


def check_collectives(ranks: Ranks, ops: Ops, context_parallel_size: int = 1) -> None:
    """Every rank must call it. All raise `StartupError` if any gets a wrong result."""
    collectives, size, wrong = ranks.collectives, ranks.placement.size, []
    for name, rows in (("a small all-reduce", 3), ("a large all-reduce", GATHER_UP_TO_BYTES // _WIDTH)):
        parts = torch.arange(size * rows * _WIDTH).mul(40_503).remainder(65_521).sub(32_760).div(4096)
        parts = parts.view(size, rows, _WIDTH).to(ops.activation_dtype)
        own = parts[collectives.rank].to(ops.device, copy=True)
        total = ops.sum_partials(collectives.all_reduce(own, ops.sum_partials))
        wrong += [] if torch.equal(total.cpu(), ordered_sum(parts)) else [name]
    gathered = collectives.gather_columns(own, size * _WIDTH).cpu()
    wrong += ["a gather"] if ranks.placement.leads and not torch.equal(gathered, torch.cat(list(parts), 1)) else []
    collectives.broadcast(own)
    wrong += [] if torch.equal(own.cpu(), parts[0]) else ["a broadcast"]
    if (count := context_parallel_size) > 1:
        group, (run, place) = collectives.neighbours(count), divmod(collectives.rank, count)
        sent = torch.arange(size * count * _WIDTH).view(-1, count, count, _WIDTH)[run]
        own = sent[place].to(ops.device)
        is_right = [
            torch.equal(group.all_gather(own).cpu(), sent),
            torch.equal(group.all_to_all(own).cpu(), sent[:, place]),
        ]
        wrong += [] if all(is_right) else [f"an exchange among {count} ranks"]
    for rank, names in enumerate(ranks.exchange(wrong)):
        if names:
            library = ops.platform.collectives
            raise StartupError(f"the self-check failed: {names[0]} over {library} gave rank {rank} a wrong result")
