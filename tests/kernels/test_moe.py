import pytest
import torch

from farspan.kernels.specs import NO_EXPERT, Activation, Routing
from tests.support.kernels import assert_close, randn, random_biases, random_experts

ROUTINGS = {
    "granite": Routing(8),
    "unnormalized": Routing(3, normalize=False),
    "m3": Routing(4, "sigmoid", scale=2.0, num_shared=1),
}


@pytest.mark.parametrize(("rows", "num_experts"), [(0, 8), (1, 32), (37, 12), (5, 128)])
@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_route_matches_the_reference(ops, reference, routing, rows, num_experts):
    x, router = randn(ops, rows, 1100), torch.randn(num_experts, 1100) * 0.03
    bias = torch.randn(num_experts, device=ops.device) * 0.3 if routing.scoring == "sigmoid" else None
    packed = ops.pack_linear(router, torch.float32)
    ids, weights = ops.route(x, packed, bias, routing)
    want_ids, want_weights = reference.route(x, reference.pack_linear(router, torch.float32), bias, routing)
    torch.testing.assert_close(ids, want_ids)
    torch.testing.assert_close(weights, want_weights, rtol=2e-5, atol=1e-6)
    assert torch.equal(ops.route(x[-1:].clone(), packed, bias, routing)[1], weights[-1:])


@pytest.mark.parametrize(
    ("routing", "num_experts"),
    [(Routing(5, "sigmoid", scale=2.5, num_groups=4, top_groups=2), 12), (Routing(1, "sigmoid", normalize=False), 1)],
    ids=["grouped", "one-expert"],
)
def test_groups_biases_and_scales_match_the_reference(ops, reference, routing, num_experts):
    x, router = randn(ops, 37, 64), torch.randn(num_experts, 64) * 0.1
    logit_bias, bias, scales = (torch.randn(num_experts, device=ops.device) * 0.3 for _ in range(3))
    got, want = (
        backend.route(x, backend.pack_linear(router, torch.float32, logit_bias), bias, routing, scales)
        for backend in (ops, reference)
    )
    torch.testing.assert_close(got, want, rtol=2e-5, atol=1e-6)


def test_tied_groups_go_to_the_lowest_and_nan_still_gets_distinct_experts(ops):
    router, x = torch.zeros(12, 16), torch.ones(2, 16, dtype=ops.activation_dtype, device=ops.device)
    router[[4, 7, 10]], x[1] = 0.1, torch.nan
    ids, _ = ops.route(x, ops.pack_linear(router, torch.float32), None, Routing(6, num_groups=4, top_groups=2))
    assert ids[0].tolist() == [4, 7, 3, 5, 6, 8]
    assert len(set(ids[1].tolist()) & set(range(12))) == 6


def test_tied_experts_go_to_the_lowest_id(ops):
    router = torch.zeros(40, 16)
    router[[38, 3, 17, 20, 33]] = 0.1
    x = torch.ones(1, 16, dtype=ops.activation_dtype, device=ops.device)
    ids, _ = ops.route(x, ops.pack_linear(router, torch.float32), None, Routing(7))
    assert ids.tolist() == [[3, 17, 20, 33, 38, 0, 1]]


@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_a_row_of_nan_still_gets_distinct_experts(ops, routing):
    x = randn(ops, 1, 16).fill_(torch.nan)
    ids, _ = ops.route(x, ops.pack_linear(torch.randn(12, 16), torch.float32), None, routing)
    chosen = set(ids[0, : routing.top_k].tolist())
    assert len(chosen) == routing.top_k and chosen <= set(range(12))


def random_choice(ops, rows, count, top_k):
    """Expert 0 is never chosen and the last always is."""
    ids = torch.rand(rows, count - 2).argsort(dim=1)[:, : top_k - 1] + 1
    ids = torch.cat([ids, torch.full((rows, 1), count - 1)], dim=1)
    return ids.int().to(ops.device), torch.rand(rows, top_k, device=ops.device)


@pytest.mark.parametrize("rows", [0, 1, 16, 17, 150])
def test_moe_matches_the_reference(ops, reference, rows):
    ours, theirs = random_experts([ops, reference], 7, 136, 72)
    x, choice, activation = randn(ops, rows, 136), random_choice(ops, rows, 7, 3), Activation(1.702, 1.5, 1.0)
    assert_close(ops, ops.moe(x, ours, *choice, activation), reference.moe(x, theirs, *choice, activation))


def test_each_expert_adds_its_own_biases(ops, reference):
    ours, theirs = random_experts([ops, reference], 4, 136, 72, random_biases(ops, 4, 136, 72))
    x, (ids, weights), activation = randn(ops, 9, 136), random_choice(ops, 9, 4, 2), Activation(1.702, 1.5, 1.0)
    whole = ops.moe(x, ours, ids, weights, activation)
    assert_close(ops, whole, reference.moe(x, theirs, ids, weights, activation))
    assert torch.equal(ops.moe(x[-1:].clone(), ours, ids[-1:].clone(), weights[-1:].clone(), activation), whole[-1:])


@pytest.mark.parametrize("rows", [1, 40])
def test_the_parts_of_a_split_stack_add_up_to_the_whole(ops, reference, rows):
    ours, theirs = random_experts([ops, reference], 7, 64, 32)
    x, (ids, weights) = randn(ops, rows, 64), random_choice(ops, rows, 7, 3)
    parts = []
    for held in (ids == 0, (ids > 0) & (ids < 4), ids >= 4):
        choice = (ids.where(held, NO_EXPERT), weights.where(held, torch.nan), Activation(), torch.float32)
        parts.append(ops.moe(x, ours, *choice, total_experts=64))
        assert parts[-1].dtype == torch.float32 and not parts[-1][~held.any(dim=1)].any()
        assert_close(ops, parts[-1], reference.moe(x, theirs, *choice, total_experts=64))
    assert_close(ops, sum(parts), ops.moe(x, ours, ids, weights, Activation()))


def test_a_row_may_have_more_slots_than_the_stack_has_experts(ops):
    (experts,) = random_experts([ops], 1, 32, 32)
    x, ids = randn(ops, 20, 32), torch.full((20, 5), NO_EXPERT, dtype=torch.int32, device=ops.device)
    ids[:, 3] = 0
    got = ops.moe(x, experts, ids, torch.ones_like(ids).float(), Activation(), total_experts=64)
    assert torch.equal(got, ops.mlp(x, experts, Activation()))
    assert ops.mlp(x, experts, Activation(), torch.float32).dtype == torch.float32


def test_moe_gives_a_row_the_same_bits_in_any_batch(ops):
    (experts,) = random_experts([ops], 6, 128, 64)
    x, (ids, weights) = randn(ops, 290, 128), random_choice(ops, 290, 6, 4)
    whole = ops.moe(x, experts, ids, weights, Activation())
    for rows in [slice(0, 1), slice(289, 290), slice(3, 19), slice(100, 165)]:
        part = ops.moe(x[rows].clone(), experts, ids[rows].clone(), weights[rows].clone(), Activation())
        assert torch.equal(part, whole[rows])
