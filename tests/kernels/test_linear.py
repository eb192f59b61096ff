import pytest
import torch

from farspan.kernels.specs import GELU_TANH, Activation
from tests.support.kernels import assert_close, randn, random_biases, random_experts

CLAMPED = Activation(alpha=1.702, limit=1.5, up_offset=1.0)


@pytest.mark.parametrize(
    ("rows", "out_features", "in_features"),
    [(0, 16, 16), (1, 1, 8), (1, 515, 576), (7, 64, 33), (17, 129, 1030), (65, 200, 128), (263, 272, 192)],
)
def test_linear_matches_the_reference(ops, reference, rows, out_features, in_features):
    x, weight = randn(ops, rows, in_features), randn(ops, out_features, in_features)
    packed, want = ops.pack_linear(weight), reference.linear(x, reference.pack_linear(weight))
    got = ops.linear(x, packed)
    assert got.dtype == ops.activation_dtype
    assert_close(ops, got, want)
    exact = ops.pack_linear(weight, ops.dtype)
    torch.testing.assert_close(ops.linear(x, exact, torch.float32), want, rtol=1e-4, atol=1e-3)


def test_linear_gives_a_row_the_same_bits_in_any_batch(ops):
    x, packed = randn(ops, 300, 1100), ops.pack_linear(randn(ops, 136, 1100))
    whole = ops.linear(x, packed, torch.float32)
    for first, end in [(0, 1), (299, 300), (5, 7), (3, 19), (1, 34), (100, 165), (7, 140)]:
        assert torch.equal(ops.linear(x[first:end].clone(), packed, torch.float32), whole[first:end])


@pytest.mark.parametrize("activation", [Activation(), CLAMPED])
@pytest.mark.parametrize(("rows", "hidden_size", "width"), [(0, 32, 32), (1, 72, 40), (19, 128, 272), (131, 96, 136)])
def test_mlp_matches_the_reference(ops, reference, activation, rows, hidden_size, width):
    ours, theirs = random_experts([ops, reference], 1, hidden_size, width)
    x = randn(ops, rows, hidden_size)
    got = ops.mlp(x, ours, activation)
    assert_close(ops, got, reference.mlp(x, theirs, activation))
    assert torch.equal(ops.mlp(x[-1:].clone(), ours, activation), got[-1:])


@pytest.mark.parametrize(("rows", "out_features", "in_features"), [(1, 1, 8), (17, 200, 1030)])
def test_a_bias_is_added_once(ops, rows, out_features, in_features):
    x, weight = randn(ops, rows, in_features), randn(ops, out_features, in_features)
    bias = torch.randn(out_features, device=ops.device)
    plain, biased = (ops.linear(x, ops.pack_linear(weight, bias=it), torch.float32) for it in (None, bias))
    assert torch.equal(biased, plain + bias)


@pytest.mark.parametrize("scale", [1, 25])
def test_an_mlp_with_gelu_and_biases_matches_the_reference(ops, reference, scale):
    ours, theirs = random_experts([ops, reference], 1, 72, 136, random_biases(ops, 1, 72, 136))
    x = randn(ops, 7, 72, scale=scale)
    assert_close(ops, ops.mlp(x, ours, GELU_TANH), reference.mlp(x, theirs, GELU_TANH))


def test_mlp_survives_gates_that_overflow_exp(ops, reference):
    ours, theirs = random_experts([ops, reference], 1, 32, 32)
    x = randn(ops, 3, 32, scale=25)
    assert_close(ops, ops.mlp(x, ours, Activation(alpha=9.0)), reference.mlp(x, theirs, Activation(alpha=9.0)))


def test_embed_reads_rows_of_the_packed_head(ops):
    table = randn(ops, 131, 1100)
    ids = torch.tensor([130, 0, 64, 63, 64, 17], device=ops.device)
    assert torch.equal(ops.embed(ids, ops.pack_linear(table, ops.dtype), 12.0), table[ids].float() * 12.0)
