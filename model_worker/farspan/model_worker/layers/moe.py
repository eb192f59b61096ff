"""A mixture of experts of which this rank holds only some."""

from dataclasses import dataclass

import torch
from torch import Tensor

from farspan.kernels.specs import NO_EXPERT
from farspan.model_worker.models.decoder import Mlp, Moe


@dataclass(frozen=True, slots=True)
class HeldExperts:
    """Routes among all experts, and runs those that are here.

    Every token takes the shared expert, so a rank that held it would be the slowest. Each has a slice of its hidden
    units instead, and the sum across ranks counts each unit once.
    """

    moe: Moe  # with only the held experts in its stack
    places: Tensor  # [routed experts] int32, from `stack_places`
    shared: Mlp | None

    def __call__(self, x: Tensor) -> Tensor:
        moe = self.moe
        expert_ids, expert_weights = moe.ops.route(x, moe.router, moe.bias, moe.routing)
        places = self.places.index_select(0, expert_ids.view(-1)).view_as(expert_ids)
        routed = moe.ops.moe(x, moe.experts, places, expert_weights, moe.activation, partial=True)
        return routed if self.shared is None else routed.add_(self.shared(x))


def stack_places(num_routed: int, held: range, device: torch.device) -> Tensor:
    places = [held.index(expert) if expert in held else NO_EXPERT for expert in range(num_routed)]
    return torch.tensor(places, dtype=torch.int32, device=device)
