"""Routing and experts in plain torch."""

import torch
from torch import Tensor

from farspan.kernels.interface import PackedExperts
from farspan.kernels.reference.linear import gated_mlp
from farspan.kernels.specs import NO_EXPERT, Activation, Routing


def route(logits: Tensor, bias: Tensor | None, routing: Routing, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    num_tokens, num_routed = logits.shape
    scores = logits.softmax(dim=-1) if routing.scoring == "softmax" else logits.sigmoid()
    ranked = scores if bias is None else scores + bias
    if routing.num_groups > 1:
        groups = ranked.unflatten(1, (routing.num_groups, -1))
        places = groups.topk(2).values.sum(-1).argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)
        ranked = groups.masked_fill(places[..., None] >= routing.top_groups, -torch.inf).flatten(1)
    ids = ranked.argsort(dim=-1, descending=True, stable=True)[:, : routing.top_k]
    weights = scores.gather(1, ids)
    if routing.normalize:
        weights = weights / weights.sum(dim=-1, keepdim=True)
    if scales is not None:
        weights = weights * scales[ids]
    shared = torch.arange(num_routed, num_routed + routing.num_shared, device=ids.device).expand(num_tokens, -1)
    weights = torch.cat([weights * routing.scale, torch.ones_like(shared)], dim=1)
    return torch.cat([ids, shared], dim=1).int(), weights.float()


def moe(x: Tensor, experts: PackedExperts, ids: Tensor, weights: Tensor, activation: Activation) -> Tensor:
    total = torch.zeros_like(x, dtype=torch.float64)
    for expert in ids[ids != NO_EXPERT].unique().tolist():
        rows, columns = (ids == expert).nonzero(as_tuple=True)
        out = gated_mlp(x[rows], experts, expert, activation)
        total[rows] += out * weights[rows, columns, None]
    return total
