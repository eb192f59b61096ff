"""The rule, through the public function and through each back end."""

import math

import pytest
import torch

from farspan.kernels.sampling import keep_mask
from tests.support.sampling import BACKENDS, assert_matches_sort, device_of, kernels_of, make_batch, mask_with

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, under Triton's interpreter

INF, NAN = math.inf, math.nan
LARGEST = torch.finfo(torch.float32).max
SHARES = [math.log(share) for share in (0.1, 0.4, 0.2, 0.2, 0.1)]

# logits, top_k, top_p, min_p, the tokens kept
CASES = [
    (SHARES, 0, 1.0, 0.0, [0, 1, 2, 3, 4]),
    (SHARES, 2, 1.0, 0.0, [1, 2]),
    (SHARES, 4, 1.0, 0.0, [0, 1, 2, 3]),
    (SHARES, 99, 1.0, 0.0, [0, 1, 2, 3, 4]),
    (SHARES, 0, 0.0, 0.0, [1]),
    (SHARES, 0, 0.55, 0.0, [1, 2]),
    (SHARES, 0, 0.85, 0.0, [0, 1, 2, 3]),
    (SHARES, 3, 0.7, 0.0, [1, 2]),  # 0.6 of the 0.8 that top-k leaves
    (SHARES, 0, 1.0, 0.3, [1, 2, 3]),
    (SHARES, 0, 0.7, 0.3, [1, 2, 3]),  # min-p first would leave two
    (SHARES, 0, 0.85, 0.6, [1]),
    ([1, 3, 3, 0, 3], 0, 1.0, 1.0, [1, 2, 4]),
    ([2, 2, 2, 2, -INF], 0, 0.5, 0.0, [0, 1]),  # reaching p is enough
    ([-0.0, 0.0, -0.0, 0.0, -1], 3, 1.0, 0.0, [0, 1, 2]),
    ([-INF, 1, -INF, 0, -INF], 3, 1.0, 0.0, [0, 1, 3]),
    ([-INF, 1, -INF, 0, -INF], 3, 0.999, 0.0, [1, 3]),
    ([-LARGEST, LARGEST, 0, LARGEST, -1e30], 4, 0.9, 0.0, [1, 3]),
    ([-LARGEST, LARGEST, 0, LARGEST, -1e30], 4, 1.0, 0.0, [1, 2, 3, 4]),
    ([-LARGEST] * 5, 0, 0.5, 0.0, [0, 1, 2]),
    ([1e-45, 3e-45, 0, -1e-45, 3e-45], 3, 1.0, 0.0, [0, 1, 4]),
    ([0, NAN, 1, 2, 3], 0, 0.9, 0.0, []),
    ([0, 1, 2, 3, -NAN], 0, 1.0, 0.0, []),
    ([0, INF, 1, 2, 3], 2, 1.0, 0.0, []),
    ([-INF] * 5, 0, 0.9, 0.0, []),
]


@pytest.mark.parametrize("backend", BACKENDS)
def test_worked_examples_in_one_batch(backend):
    logits, top_k, top_p, min_p, expected = zip(*CASES, strict=True)
    filters = {"top_k": torch.tensor(top_k), "top_p": torch.tensor(top_p), "min_p": torch.tensor(min_p)}
    mask = mask_with(kernels_of(backend), torch.tensor(logits), device_of(backend), **filters)
    assert [row.nonzero()[:, 0].tolist() for row in mask] == list(expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_kernels_read_16_bit_logits(backend, dtype):
    logits, filters = make_batch(3, 8193, seed=1)
    logits = logits.to(dtype)
    assert_matches_sort(mask_with(kernels_of(backend), logits, device_of(backend), **filters), logits, **filters)


@pytest.mark.parametrize("vocab_size", [1, 2, 8191, 49_155])
def test_reference_equals_a_float64_sort(vocab_size):
    logits, filters = make_batch(18, vocab_size, seed=vocab_size)
    assert_matches_sort(mask_with(kernels_of("reference"), logits, "cpu", **filters), logits, **filters)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e5m2])
def test_any_float_type_and_strides(dtype):
    base = torch.randn(1200, 6, generator=torch.Generator().manual_seed(0)).to(dtype)
    for logits in (base.T, base.T[::2, 1::3], base[:, 0].expand(3, -1)):
        before = logits.double().clone()
        assert_matches_sort(keep_mask(logits, 300, 0.8, 0.01), logits, top_k=300, top_p=0.8, min_p=0.01)
        assert torch.equal(logits.double(), before)


def test_float64_logits_keep_their_precision():
    assert keep_mask(torch.tensor([[1, 1 + 1e-12]], dtype=torch.float64), top_k=1).tolist() == [[False, True]]


def test_options_may_be_absent_numbers_or_tensors():
    logits = torch.tensor([SHARES, SHARES], requires_grad=True)
    assert keep_mask(logits).all()
    assert keep_mask(logits, top_k=10**400, top_p=1, min_p=0).all()
    assert keep_mask(logits, top_k=torch.tensor(2)).sum(1).tolist() == [2, 2]
    assert keep_mask(logits, top_k=torch.tensor([3, 0], dtype=torch.int32), top_p=0.7).sum(1).tolist() == [2, 3]
    assert keep_mask(logits[:0], top_p=torch.empty(0)).shape == (0, 5)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("logits", [[0.0]], TypeError),
        ("logits", torch.zeros(2, 3, dtype=torch.int64), TypeError),
        ("logits", torch.zeros(3), ValueError),
        ("logits", torch.zeros(2, 0), ValueError),
        ("top_k", -1, ValueError),
        ("top_k", 1.5, TypeError),
        ("top_k", True, TypeError),
        ("top_k", torch.tensor([1.0, 2.0]), TypeError),
        ("top_k", torch.tensor([1, 2, 3]), ValueError),
        ("top_p", NAN, ValueError),
        ("top_p", 1.01, ValueError),
        ("top_p", "0.5", TypeError),
        ("top_p", torch.tensor([0.5, NAN]), ValueError),
        ("top_p", torch.full((2, 1), 0.5), ValueError),
        ("min_p", -0.1, ValueError),
        ("min_p", [0.1, 0.2], TypeError),
    ],
)
def test_bad_arguments_are_refused_by_name(name, value, error):
    with pytest.raises(error, match=f"^{name} must"):
        keep_mask(**{"logits": torch.zeros(2, 3), name: value})
