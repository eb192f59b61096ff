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
