import pytest
import torch

from tests.support.kernels import assert_close, randn


@pytest.mark.parametrize(("rows", "width"), [(0, 16), (17, 1031)])
def test_sums_and_gates_match_the_reference_in_any_batch(ops, reference, rows, width):
    x, y = randn(ops, rows, width), randn(ops, rows, width, scale=40)
    for op in (lambda backend, x, y: backend.add(x, y, 0.3), lambda backend, x, y: backend.sigmoid_gate(x, y)):
        got = op(ops, x, y)
        assert_close(ops, got, op(reference, x, y))
        assert torch.equal(op(ops, x[-1:].clone(), y[-1:].clone()), got[-1:])


def test_the_soft_cap_is_accurate_for_logits_of_any_size(ops, reference):
    sizes = torch.cat([torch.logspace(-2, 4, 300), torch.tensor([0, torch.inf, torch.nan])])
    logits = torch.stack([sizes, -sizes]).to(ops.device)
    got = ops.soft_cap(logits.clone(), 30.0)
    torch.testing.assert_close(got, reference.soft_cap(logits, 30.0), rtol=2e-6, atol=5e-6, equal_nan=True)
