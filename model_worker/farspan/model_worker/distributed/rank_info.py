"""A process's place among the ranks, in the variables that torchrun sets. This module does not import torch."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from farspan.common.errors import StartupError

_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


@dataclass(frozen=True, slots=True)
class RankInfo:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among the ranks on this machine
    local_size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def on_one_machine(self) -> bool:
        return self.local_size == self.size

    def variables(self) -> dict[str, str]:
        return dict(zip(_VARIABLES, map(str, (self.rank, self.size, self.local_rank, self.local_size)), strict=True))


def launched_rank_info(tensor_parallel_size: int, environ: Mapping[str, str] = os.environ) -> RankInfo | None:
    """None unless a launcher has started this process as one of several ranks."""
    if not all(environ.get(name, "").isdecimal() for name in _VARIABLES):
        return None
    placement = RankInfo(*(int(environ[name]) for name in _VARIABLES))
    if placement.size != tensor_parallel_size:
        raise StartupError(
            f"--tensor-parallel-size is {tensor_parallel_size}, but the launcher's WORLD_SIZE is {placement.size}"
        )
    return placement if placement.size > 1 else None
