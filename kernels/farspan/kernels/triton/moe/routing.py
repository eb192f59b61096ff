"""Choosing each token's experts on a GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from farspan.kernels.formats.row_major import matrix_of
from farspan.kernels.interface import PackedLinear
from farspan.kernels.specs import Routing, cdiv
from farspan.kernels.triton.gemm.linear import partial_products
from farspan.kernels.triton.runtime import tiles
from farspan.kernels.triton.runtime.chip import Chip
from farspan.kernels.triton.runtime.work import padded


@triton.jit
def _in_best_groups(rank: tl.tensor, SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Whether each expert of `rank` [tokens, experts] is in a chosen group. `LANES` is at least the groups' number."""
    group = tl.arange(0, LANES)
    member = (tl.arange(0, rank.shape[1]) // SIZE)[None, None, :] == group[None, :, None]
    ranks = tl.where(member, rank[:, None, :], -float("inf"))
    best = tl.max(ranks, 2)
    is_best = ranks == best[:, :, None]
    second = tl.where(tl.sum(is_best.to(tl.int32), 2) > 1, best, tl.max(tl.where(is_best, -float("inf"), ranks), 2))
    own, other = (best + second)[:, :, None], (best + second)[:, None, :]
    ahead = (other > own) | ((other == own) & (group[None, None, :] < group[None, :, None]))
    chosen = tl.sum(ahead.to(tl.int32), 2) < TOP_GROUPS
    return tl.max((member & chosen[:, :, None]).to(tl.int32), 1) != 0


@triton.jit(do_not_specialize=["num_tokens"])
def _route_kernel(
    partial_logits: tl.tensor,
    logit_bias: tl.tensor | None,
    bias: tl.tensor | None,
    scales: tl.tensor | None,
    ids: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    num_tokens: tl.tensor,
    PARTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SHARED: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SOFTMAX: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    token = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    expert, slot = tl.arange(0, LANES)[None, :], tl.arange(0, SLOTS)[None, :]
    real = expert < EXPERTS
    logits = tl.zeros((ROWS, LANES), tl.float32)
    for part in tl.static_range(PARTS):
        place = (part * num_tokens + token) * EXPERTS + expert
        logits += tl.load(partial_logits + place, real & (token < num_tokens), 0.0)
    if logit_bias is not None:
        logits += tl.load(logit_bias + expert, real, 0.0)
    if SOFTMAX:
        logits = tl.where(real, logits, -float("inf"))
        scores = tl.exp(logits - tl.max(logits, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    else:
        scores = tl.sigmoid(logits)
    rank = scores if bias is None else scores + tl.load(bias + expert, real, 0.0)
    rank = tl.where(real, tl.where(rank > -1e38, rank, -1e38), -float("inf"))  # NaN ranks last, but can be chosen
    if GROUPS > 1:
        allowed = _in_best_groups(rank, EXPERTS // GROUPS, TOP_GROUPS, GROUP_LANES)
        rank = tl.where(allowed, rank, tl.minimum(rank, -2e38))  # behind NaN, and ahead of the padding

    chosen = tl.broadcast_to(EXPERTS - TOP_K + slot, (ROWS, SLOTS))  # the shared experts, in the slots past TOP_K
    chosen_scores = tl.zeros((ROWS, SLOTS), tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    for turn in tl.static_range(TOP_K):
        best = tl.min(tl.where(rank == tl.max(rank, 1)[:, None], expert, LANES), 1)[:, None]
        score = tl.sum(tl.where(expert == best, scores, 0.0), 1)[:, None]
        rank = tl.where(expert == best, -float("inf"), rank)
        chosen = tl.where(slot == turn, best, chosen)
        chosen_scores = tl.where(slot == turn, score, chosen_scores)
        total += score
    if NORMALIZE:
        chosen_scores /= total
    if scales is not None:
        chosen_scores *= tl.load(scales + chosen, chosen < EXPERTS, 1.0)
    place, inside = token * (TOP_K + SHARED) + slot, (token < num_tokens) & (slot < TOP_K + SHARED)
    tl.store(ids + place, chosen, inside)
    tl.store(weights + place, tl.where(slot < TOP_K, chosen_scores * scale, 1.0), inside)


def route(
    chip: Chip, x: Tensor, router: PackedLinear, bias: Tensor | None, routing: Routing, scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    matrix = matrix_of(router)
    assert isinstance(matrix, Tensor)
    num_tokens, num_slots = len(x), routing.top_k + routing.num_shared
    partial_logits = partial_products(chip, x, matrix)
    ids = x.new_empty(num_tokens, num_slots, dtype=torch.int32)
    weights = x.new_empty(num_tokens, num_slots, dtype=torch.float32)
    rows = tiles.rows_per_program(x, 1)
    _route_kernel[(cdiv(num_tokens, rows),)](
        partial_logits, router.bias, bias, scales, ids, weights, float(routing.scale), num_tokens,
        PARTS=len(partial_logits), EXPERTS=len(matrix), TOP_K=routing.top_k, SHARED=routing.num_shared,
        GROUPS=routing.num_groups, TOP_GROUPS=routing.top_groups, GROUP_LANES=padded(routing.num_groups),
        SOFTMAX=routing.scoring == "softmax", NORMALIZE=routing.normalize,
        ROWS=rows, LANES=padded(len(matrix)), SLOTS=padded(num_slots), num_warps=1, enable_fp_fusion=False,
    )  # fmt: skip
    return ids, weights
