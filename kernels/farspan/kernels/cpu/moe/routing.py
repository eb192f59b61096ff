"""Top-k expert routing on the CPU."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from farspan.kernels.cpu.runtime.intrinsics import cdiv, float32s, float64s, int32s, native
from farspan.kernels.cpu.runtime.kernel import Kernel, ThreadPool
from farspan.kernels.cpu.runtime.memory import new_result, optional_address
from farspan.kernels.cpu.runtime.thread_pool import out_of_workspace, parallel, reserve, thread_count
from farspan.kernels.specs import Routing

_TOKENS_PER_TASK = 32


class _Route(NamedTuple):
    logits: int
    bias: int  # or 0
    scales: int  # or 0
    tokens: int
    experts: int
    top_k: int
    groups: int
    top_groups: int
    shared: int
    softmax: int
    normalize: int
    scale: float
    ids: int
    weights: int


def route(
    pool: ThreadPool, logits: Tensor, bias: Tensor | None, routing: Routing, scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    groups, top_groups = routing.num_groups, min(routing.top_groups, routing.num_groups)
    if groups != 1 and (not 1 < groups <= experts // 2 or experts % groups):
        raise ValueError(f"{experts} experts cannot form {groups} equal groups of at least two")
    if routing.top_k > (candidates := experts // groups * top_groups):
        raise ValueError(f"top_k {routing.top_k} exceeds the number of experts to choose from, {candidates}")
    choices = routing.top_k + routing.num_shared
    ids, weights = new_result(tokens, choices, dtype=torch.int32), new_result(tokens, choices)
    arguments = _Route(
        logits=logits.data_ptr(),
        bias=optional_address(bias, (experts,)),
        scales=optional_address(scales, (experts,)),
        tokens=tokens,
        experts=experts,
        top_k=routing.top_k,
        groups=groups,
        top_groups=top_groups,
        shared=routing.num_shared,
        softmax=routing.scoring == "softmax",
        normalize=routing.normalize,
        scale=routing.scale,
        ids=ids.data_ptr(),
        weights=weights.data_ptr(),
    )
    _route(pool, arguments)
    return ids, weights


@Kernel
def _route(context: int, a: _Route) -> int:
    stride = 16 * a.experts + 8 * a.groups + 64
    scratch = reserve(context, thread_count(context) * stride)
    if not out_of_workspace(context):
        parallel(context, _route_tokens, cdiv(a.tokens, _TOKENS_PER_TASK), (a, scratch, stride))
    return 0


@native
def _route_tokens(task: int, thread: int, a: _Route, scratch: int, stride: int) -> None:
    own = scratch + thread * stride
    scores, ranks = float64s(own), float64s(own + 8 * a.experts)
    for token in range(task * _TOKENS_PER_TASK, min(a.tokens, (task + 1) * _TOKENS_PER_TASK)):
        _score(a, a.logits + token * a.experts * 4, own)
        for expert in range(a.experts):
            rank = scores[expert] + (float32s(a.bias)[expert] if a.bias else 0.0)
            ranks[expert] = rank if rank > -1e300 else -1e300  # NaN ranks last, but above the experts already taken
        if a.top_groups < a.groups:
            _keep_best_groups(a, own + 8 * a.experts, own + 16 * a.experts)

        offset = token * (a.top_k + a.shared) * 4
        ids, weights = int32s(a.ids + offset), float32s(a.weights + offset)
        total = 0.0
        for choice in range(a.top_k):
            best, best_rank = 0, -math.inf
            for expert in range(a.experts):
                if ranks[expert] > best_rank:
                    best, best_rank = expert, ranks[expert]
            ids[choice], ranks[best] = best, -math.inf
            total += scores[best]
        for choice in range(a.top_k):
            weight = scores[ids[choice]] / (total if a.normalize else 1.0) * a.scale
            weights[choice] = weight * float32s(a.scales)[ids[choice]] if a.scales else weight
        for extra in range(a.shared):
            ids[a.top_k + extra], weights[a.top_k + extra] = a.experts + extra, 1.0


@native
def _score(a: _Route, row: int, out: int) -> None:
    logits, scores = float32s(row), float64s(out)
    largest, total = -math.inf, 0.0
    for expert in range(a.experts):
        largest = max(largest, logits[expert])
    for expert in range(a.experts):
        scores[expert] = math.exp(logits[expert] - largest if a.softmax else -logits[expert])
        total += scores[expert]
    for expert in range(a.experts):
        scores[expert] = scores[expert] / total if a.softmax else 1.0 / (1.0 + scores[expert])


@native
def _keep_best_groups(a: _Route, expert_ranks: int, scratch: int) -> None:
    """Give the experts of all other groups a rank of -inf."""
    ranks, sums, size = float64s(expert_ranks), float64s(scratch), a.experts // a.groups
    for group in range(a.groups):
        best = second = -math.inf
        for expert in range(group * size, (group + 1) * size):
            best, second = max(best, ranks[expert]), max(second, min(best, ranks[expert]))
        sums[group] = best + second
    for group in range(a.groups):
        better = 0
        for other in range(a.groups):
            better += sums[other] > sums[group] or (sums[other] == sums[group] and other < group)
        for expert in range(group * size, (group + 1) * size if better >= a.top_groups else 0):
            ranks[expert] = -math.inf
