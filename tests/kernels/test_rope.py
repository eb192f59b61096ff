import pytest
import torch

from farspan.kernels.specs import PAGE_SIZE, AttentionBatch, AttentionSpec, HeadNorms, IndexerSpec, TokenPlacement
from tests.support.kernels import assert_close, randn

SPECS = {
    "full-rotation": AttentionSpec(9, 3, 64, 64, 0.125),
    "uneven-head": AttentionSpec(2, 1, 96, 48, 0.1),
    "indexed": AttentionSpec(8, 2, 128, 64, 0.09, IndexerSpec(128, 2)),
    "narrow-indexer": AttentionSpec(4, 2, 64, 16, 0.125, IndexerSpec(32, 2)),
}
TOKENS = 9


def write_and_attend(ops, spec, norms, projected, cos_sin, slots):
    """The layout of a page is private, so keys and values are read back through attention."""
    cache = ops.new_cache(spec, 2)
    placement = TokenPlacement(slots, cos_sin)
    queries, index_queries = ops.rope_and_cache(projected.to(ops.activation_dtype), spec, norms, placement, cache)
    starts, lens, table = (
        torch.tensor(x, dtype=torch.int32, device=ops.device) for x in ([0, TOKENS], [TOKENS], [[1]])
    )
    out = ops.attention(queries[:TOKENS], spec, AttentionBatch(starts, lens, table, TOKENS, TOKENS), cache)
    return queries, index_queries, out


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_heads_are_normed_rotated_and_cached_but_padding_is_not(ops, reference, spec, normed):
    widths = [spec.head_dim] * 2 + ([spec.indexer.head_dim] * 2 if spec.indexer else [])
    norms = HeadNorms(0.1, *(torch.randn(width, device=ops.device) for width in widths)) if normed else None
    projected = randn(ops, TOKENS + 1, sum(spec.projection_widths))
    angles = torch.rand(TOKENS + 1, spec.rotary_dim // 2, device=ops.device) * 6
    slots = torch.tensor([*range(PAGE_SIZE, PAGE_SIZE + TOKENS), -1], device=ops.device)
    arguments = (spec, norms, projected, torch.cat([angles.cos(), angles.sin()], dim=1), slots)
    for got, want in zip(write_and_attend(ops, *arguments), write_and_attend(reference, *arguments), strict=True):
        assert (got is None) == (want is None)
        if want is not None:
            assert_close(ops, got, want)


def test_padding_leaves_the_cache_untouched(ops):
    spec = SPECS["indexed"]
    cache = ops.new_cache(spec, 2)
    tensors = [pages.zero_() for pages in (cache.keys, cache.values, cache.index_keys)]
    placement = TokenPlacement(torch.tensor([-1], device=ops.device), torch.ones(1, 64, device=ops.device))
    ops.rope_and_cache(randn(ops, 1, sum(spec.projection_widths)), spec, None, placement, cache)
    assert not any(pages.any() for pages in tensors)
