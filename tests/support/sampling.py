"""A float64 sort as the oracle of the sampling kernels, and rows that are hard for them."""

from functools import cache

import numpy as np
import pytest
import torch

from farspan.kernels.backend import load_backend
from farspan.kernels.reference.backend import ReferenceOps
from farspan.kernels.sampling.mask import filter_settings

TOLERANCE = 1e-6
VOCAB_SIZES = (8191, 8193, 49_155, 151_936, 200_064)
BACKENDS = ["reference", "cpu", pytest.param("triton", marks=pytest.mark.triton)]
KINDS = ("peaked", "bfloat16", "normal", "flat", "ties", "masked")


def device_of(backend):
    return torch.device("cuda", 0) if backend == "triton" and torch.cuda.is_available() else torch.device("cpu")


@cache
def ops_of(backend):
    if backend == "triton" and not torch.cuda.is_available():
        from farspan.kernels.triton.backend import TritonOps

        return TritonOps(device_of(backend), torch.float32)
    return (ReferenceOps if backend == "reference" else load_backend)(device_of(backend), torch.float32)


def kernels_of(backend):
    return ops_of(backend).sampling


def make_row(kind, vocab_size, rng):
    x = rng.standard_normal(vocab_size)
    if kind in ("peaked", "bfloat16", "masked"):
        x *= 2.5
        head = rng.choice(vocab_size, min(vocab_size, 100), replace=False)
        x[head] = 18 - rng.uniform(1, 2.5) * np.log1p(np.arange(len(head))) + 0.3 * rng.standard_normal(len(head))
    if kind == "flat":
        x = 7 + 0.01 * x
    if kind == "ties":
        x = np.round(2 * x) / 2
    if kind == "masked":
        x[1:][rng.random(vocab_size - 1) < 0.97] = -np.inf
    row = torch.from_numpy(x).float()
    return row.bfloat16().float() if kind == "bfloat16" else row


def make_batch(rows, vocab_size, seed):
    """Logits of every kind, and a different mix of filters for each row."""
    rng = np.random.default_rng(seed)
    logits = torch.stack([make_row(KINDS[(seed + row) % len(KINDS)], vocab_size, rng) for row in range(rows)])
    top_k = rng.choice([0, 0, 0, 0, 0, 1, 20, 700, 3000, vocab_size // 2, vocab_size - 1, vocab_size + 5], rows)
    top_p = rng.choice([0.0, 0.1, 0.5, 0.8, 0.9, 0.9, 0.95, 0.99, 0.9999, 1.0, 1.0], rows)
    min_p = rng.choice([0.0, 0.0, 0.0, 0.0, 1e-4, 0.05], rows)
    return logits, {"top_k": torch.tensor(top_k), "top_p": torch.tensor(top_p), "min_p": torch.tensor(min_p)}


def mask_with(kernels, logits, device, **filters):
    logits = logits.to(device)
    return kernels.keep_mask(logits, filter_settings(logits, **filters)).cpu()


def sorted_prefix(row, top_k=0, top_p=1.0, min_p=0.0, tolerance=TOLERANCE):
    """The tokens in order, and the least and the most of them that may be kept."""
    x = row.double().numpy()
    order = np.argsort(-x, kind="stable")
    weights = np.exp(x[order] - x.max())[: top_k or None]
    least = most = len(weights)
    if top_p < 1:
        shares = np.cumsum(weights) / weights.sum()
        least, most = (min(int(np.searchsorted(shares, top_p + d)) + 1, most) for d in (-tolerance, tolerance))
    likely = int((weights >= min_p).sum())
    return order, min(least, likely), min(most, likely)


def assert_matches_sort(mask, logits, **filters):
    assert mask.shape == logits.shape and mask.dtype == torch.bool
    for index, row in enumerate(logits):
        options = {name: value[index].item() if torch.is_tensor(value) else value for name, value in filters.items()}
        order, least, most = sorted_prefix(row, **options)
        kept = mask[index].numpy()
        count = int(kept.sum())
        assert least <= count <= most, f"row {index}, {options}: kept {count}, not {least} to {most}"
        assert kept[order[:count]].all(), f"row {index}, {options}: the kept tokens are not the first {count}"


def scattered_ties(vocab_size):
    """Rows with 4,160 ties at the cut, all along the row, of which top-p or top-k keeps 1,913; and the right mask."""
    rng = np.random.default_rng(vocab_size)
    row = torch.from_numpy(rng.uniform(-9, -3, vocab_size)).float()
    chosen = rng.choice(vocab_size, 4160 + 50, replace=False)
    ties, head = np.sort(chosen[:4160]), chosen[4160:]
    row[ties], row[head] = 1.0, 5.0
    expected = torch.zeros(vocab_size, dtype=torch.bool)
    expected[head] = expected[ties[:1913]] = True
    weights = row.double().exp()
    top_p = float((weights[expected].sum() - np.e / 2) / weights.sum())
    filters = {"top_k": torch.tensor([0, 1913 + 50]), "top_p": torch.tensor([top_p, 1.0], dtype=torch.float64)}
    return row.repeat(2, 1), filters, expected.repeat(2, 1)
