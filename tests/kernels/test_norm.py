import pytest
import torch

from tests.support.kernels import assert_close, randn


@pytest.mark.parametrize("has_hidden_states", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(0, 16), (1, 7), (5, 576), (35, 1025)])
def test_rms_norm_updates_the_residual_and_norms_it(ops, reference, rows, width, has_hidden_states):
    start, weight = torch.randn(rows, width, device=ops.device), torch.randn(width, device=ops.device)
    hidden_states = randn(ops, rows, width) if has_hidden_states else None
    ours, theirs = start.clone(), start.clone()
    got = ops.rms_norm(ours, weight, 0.1, hidden_states, 0.22)
    assert got.dtype == ops.activation_dtype
    assert_close(ops, got, reference.rms_norm(theirs, weight, 0.1, hidden_states, 0.22))
    torch.testing.assert_close(ours, theirs)
    last_hidden_states = hidden_states[-1:].clone() if has_hidden_states else None
    assert torch.equal(ops.rms_norm(start[-1:].clone(), weight, 0.1, last_hidden_states, 0.22), got[-1:])


@pytest.mark.parametrize("ranks", [1, 2, 3, 5, 8])
def test_partial_results_are_added_in_one_order_alone_or_within_the_norm(ops, ranks):
    scales = 8.0 ** torch.randint(-3, 4, (ranks, 9, 1025), device=ops.device)  # so that the order shows
    partials = (torch.randn_like(scales) * scales).to(ops.activation_dtype)
    rows, start, weight = list(partials.float()), torch.randn_like(scales[0]), torch.randn_like(scales[0, 0])
    while len(rows) > 1:
        half = len(rows) // 2
        rows = [low + high for low, high in zip(rows[:half], rows[-half:], strict=True)] + rows[half:-half]
    total = ops.sum_partials(partials)
    assert torch.equal(total, rows[0].to(total.dtype))
    fused, apart = start.clone(), start.clone()
    assert torch.equal(ops.rms_norm(fused, weight, 0.1, partials, 0.22), ops.rms_norm(apart, weight, 0.1, total, 0.22))
    assert torch.equal(fused, apart)


@pytest.mark.parametrize("shape", [(0, 16), (5, 577), (2, 5, 64)])
def test_normalize_leaves_its_input_alone(ops, reference, shape):
    x, weight = randn(ops, *shape), torch.randn(shape[-1], device=ops.device)
    kept = x.clone()
    assert_close(ops, ops.normalize(x, weight, 0.1), reference.normalize(x, weight, 0.1))
    assert torch.equal(x, kept)


@pytest.mark.parametrize("ranks", [1, 2])
def test_two_runs_of_columns_are_normed_apart_and_the_rest_are_kept(ops, reference, ranks):
    x, widths, weight = randn(ops, 9, 150), (99, 33), torch.randn(132, device=ops.device)
    x[:, :99] *= 4
    means, want = ops.mean_squares(x, widths), x.clone()
    torch.testing.assert_close(means, reference.mean_squares(x, widths))
    means = means if ranks == 1 else torch.stack([means, means.flip(0)])
    ops.normalize_columns(x, widths, means, weight, 0.1)
    reference.normalize_columns(want, widths, means, weight, 0.1)
    assert_close(ops, x, want)
    assert torch.equal(x[:, 132:], want[:, 132:])
