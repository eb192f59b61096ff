"""Kernels work on raw addresses, so whatever would take them outside a tensor is refused first."""

from dataclasses import replace

import psutil
import pytest
import torch

from farspan.kernels.cpu.backend import CpuOps
from farspan.kernels.specs import (
    NO_PAGE,
    Activation,
    AttentionSpec,
    IndexerSpec,
    Routing,
    TokenPlacement,
    UnsupportedError,
)
from tests.support.kernels import PagedSequences, random_experts, random_projections

SPEC = AttentionSpec(2, 1, 16, 16, 1.0, IndexerSpec(16, 2))


@pytest.fixture
def ops():
    return CpuOps(torch.bfloat16)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"head_dim": 72}, "head_dim 72"),
        ({"indexer": IndexerSpec(24, 2)}, "index head_dim 24"),
        ({"rotary_dim": 32}, "rotary_dim 32"),
        ({"num_heads": 3, "num_kv_heads": 2}, "num_heads 3"),
        ({"indexer": IndexerSpec(16, 0)}, "top_k"),
        ({"window": 8}, "sparse layer"),
        ({"indexer": None, "window": 0}, "sliding window"),
        ({"indexer": None, "value_head_dim": 8}, "value_head_dim 8"),
        ({"indexer": None, "head_dim": 32, "value_head_dim": 16, "values_from_keys": True}, "from keys of 32"),
    ],
)
def test_a_geometry_that_cannot_run_is_named(ops, change, named):
    with pytest.raises(UnsupportedError, match=named):
        ops.new_cache(replace(SPEC, **change), 1)


@pytest.mark.parametrize("x", [torch.ones(2, 9), torch.ones(2, 8).bfloat16(), torch.ones(8, 2).T])
def test_rows_of_the_wrong_shape_type_or_stride_are_refused(ops, x):
    with pytest.raises(ValueError, match=r"contiguous torch.float32 CPU tensor of shape \(2, 8\)"):
        ops.linear(x, ops.pack_linear(torch.ones(4, 8)))


@pytest.mark.parametrize("index", [-1, 4])
def test_ids_out_of_range_are_refused(ops, index):
    with pytest.raises(IndexError, match="token id"):
        ops.embed(torch.tensor([0, index]), ops.pack_linear(torch.ones(4, 8), ops.dtype))
    (experts,) = random_experts([ops], 4, 8, 8)
    with pytest.raises(IndexError, match="expert id"):
        ops.moe(torch.ones(1, 8), experts, torch.tensor([[index]]).int(), torch.ones(1, 1), Activation())


@pytest.mark.parametrize(("slot", "index_slot"), [(256, 0), (128, 128)])
def test_a_slot_past_the_cache_is_refused(ops, slot, index_slot):
    placement = TokenPlacement(torch.tensor([slot]), torch.ones(1, 16), torch.tensor([index_slot]))
    with pytest.raises(IndexError, match="slot"):
        ops.rope_and_cache(torch.ones(1, sum(SPEC.projection_widths)), SPEC, None, placement, ops.new_cache(SPEC, 2, 1))


@pytest.mark.parametrize(
    "change",
    [
        {"block_tables": torch.tensor([[1, 3]]).int()},
        {"block_tables": torch.tensor([[1]]).int()},
        {"seq_lens": torch.tensor([0]).int()},
        {"query_starts": torch.tensor([0, 2]).int()},
    ],
)
def test_a_batch_that_leads_outside_its_tensors_is_refused(ops, change):
    sequence, runs = PagedSequences(ops, SPEC, random_projections(ops, SPEC, [200])), [(0, 199, 200)]
    context = (SPEC, replace(sequence.batch(runs), **change), sequence.cache)
    with pytest.raises(IndexError, match="batch"):
        ops.attention(torch.ones(1, 2, 16), *context)
    with pytest.raises(IndexError, match="batch"):
        ops.select_blocks(torch.ones(1, 1, 16), *context)
    with pytest.raises(IndexError, match="batch"):
        ops.sparse_attention(torch.ones(1, 2, 16), sequence.select_blocks(runs), *context)


def test_a_missing_page_is_refused_only_inside_the_window(ops):
    spec = replace(SPEC, indexer=None, window=73)
    sequence = PagedSequences(ops, spec, random_projections(ops, spec, [201]))
    batch, queries = sequence.batch([(0, 200, 201)]), torch.ones(1, 2, 16)
    assert batch.block_tables[0, 0] == NO_PAGE and ops.attention(queries, spec, batch, sequence.cache).isfinite().all()
    with pytest.raises(IndexError, match="batch"):
        ops.attention(queries, replace(spec, window=74), batch, sequence.cache)


@pytest.mark.parametrize(
    ("routing", "named"), [(Routing(2, num_groups=5), "5 equal groups"), (Routing(4, num_groups=4), "top_k 4")]
)
def test_groups_that_do_not_fit_the_experts_are_refused(ops, routing, named):
    with pytest.raises(ValueError, match=named):
        ops.route(torch.ones(1, 8), ops.pack_linear(torch.ones(12, 8), torch.float32), None, routing)


def test_a_new_cache_takes_no_memory_yet(ops):
    before = psutil.Process().memory_info().rss
    cache = ops.new_cache(SPEC, 1 << 17)
    assert psutil.Process().memory_info().rss - before < cache.keys.nbytes // 16
