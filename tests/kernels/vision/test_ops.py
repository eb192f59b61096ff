"""Each op of the towers against its reference, on every back end, on both sides of its tiles' edges."""

import pytest
import torch

from farspan.kernels.interface.vision import Affine, Gelu, LayerNorm
from tests.support.kernels import assert_close, randn


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "gelu"),
    [
        (1, 7, 5, Gelu.ERF),
        (65, 129, 70, Gelu.TANH),
        (130, 72, 200, Gelu.ERF),
        (193, 128, 256, Gelu.TANH),
        (200, 64, 256, None),
    ],
)
def test_affine_adds_the_bias_and_activates(ops, reference, rows, depth, columns, gelu):
    x, weight = randn(ops, rows, depth), randn(ops, columns, depth, scale=2 * depth**-0.5)
    bias = torch.randn(columns, device=ops.device)
    got, want = (it.vision.affine(x, Affine(it.pack_linear(weight), bias), gelu) for it in (ops, reference))
    assert got.dtype == ops.activation_dtype
    assert_close(ops, got, want)


@pytest.mark.parametrize("gelu", Gelu)
def test_gelu_is_precise_from_end_to_end(ops, reference, gelu):
    """The two kinds differ by 5e-4 at most, which a tolerance for 16-bit activations would hide."""
    bias = torch.cat([torch.linspace(-12, 12, 997), torch.tensor([0.0, -1e4, 1e4, -1e15, 1e15])]).to(ops.device)
    x, weight = randn(ops, 1, 16), torch.zeros(len(bias), 16)
    got, want = (
        it.vision.affine(x, Affine(it.pack_linear(weight), bias), gelu, torch.float32) for it in (ops, reference)
    )
    torch.testing.assert_close(got, want, rtol=2e-6, atol=2e-6)


def test_float32_weights_keep_their_precision_on_bytes(ops, reference):
    x = torch.randint(256, (33, 147), device=ops.device).to(ops.activation_dtype)
    weight, bias = torch.randn(40, 147), torch.randn(40, device=ops.device)
    got, want = (
        it.vision.affine(x, Affine(it.pack_linear(weight, torch.float32), bias), None, torch.float32)
        for it in (ops, reference)
    )
    torch.testing.assert_close(got, want, rtol=0, atol=2e-5 * want.std().item())


@pytest.mark.parametrize("has_hidden_states", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(1, 7), (45, 768), (257, 160)])
def test_layer_norm_updates_the_residual_and_norms_it(ops, reference, rows, width, has_hidden_states):
    start = torch.randn(rows, width, device=ops.device) + 30  # a mean that a one-pass variance would not survive
    norm = LayerNorm(*torch.randn(2, width, device=ops.device), eps=0.1)
    hidden_states, ours, theirs = randn(ops, rows, width) if has_hidden_states else None, start.clone(), start.clone()
    out_dtype = None if has_hidden_states else torch.float32
    got = ops.vision.layer_norm(ours, norm, hidden_states, out_dtype)
    assert got.dtype == (out_dtype or ops.activation_dtype)
    assert_close(ops, got, reference.vision.layer_norm(theirs, norm, hidden_states))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("rows", "heads", "head_dim", "pairs"),
    [
        (1, 2, 64, 0),
        (4, 3, 12, 6),
        (60, 1, 72, 0),
        (61, 2, 80, 39),
        (128, 1, 128, 0),
        (129, 2, 64, 0),
        (301, 1, 80, 39),
    ],
)
def test_every_row_attends_to_every_row(ops, reference, rows, heads, head_dim, pairs):
    projected, angles = randn(ops, rows, 3 * heads * head_dim, scale=1.3), 7 * torch.rand(rows, pairs)
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1).to(ops.device) if pairs else None
    got, want = (it.vision.attention(projected.clone(), heads, cos_sin) for it in (ops, reference))
    assert got.dtype == ops.activation_dtype
    assert_close(ops, got, want)


@pytest.mark.parametrize("offset", [-600.0, 0.0, 600.0])
def test_attention_follows_a_peak_in_any_block(ops, offset):
    """Query i picks key i by a margin of 150, with all its scores far below zero, or far above."""
    rows, picks = 131, [0, 59, 60, 63, 64, 119, 120, 127, 128, 130]
    queries, keys, values = torch.zeros(rows, 16), torch.zeros(rows, 16), randn(ops, rows, 16).cpu()
    queries[:, 15], keys[:, 15] = 4.0, offset
    for channel, row in enumerate(picks):
        queries[row, channel], keys[row, channel] = 30.0, 20.0
    got = ops.vision.attention(torch.cat([queries, keys, values], dim=1).to(ops.device, ops.activation_dtype), 1)
    assert_close(ops, got[picks].cpu(), values[picks])
    assert_close(ops, got[1].cpu(), values.float().mean(dim=0))
