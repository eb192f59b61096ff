"""The splits that only the Triton back end makes: workspaces, jobs, divided items and chunks of a scan."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from farspan.kernels.candidates import merge_candidates
from farspan.kernels.interface import ExpertBiases
from farspan.kernels.specs import NO_PAGE, PAGE_SIZE, Activation, AttentionSpec, IndexerSpec, UnsupportedError
from tests.support.kernels import PagedSequences, assert_close, randn, random_experts, random_projections

pytestmark = pytest.mark.triton

SPEC = AttentionSpec(3, 1, 16, 16, 0.25, IndexerSpec(16, 3))


def test_a_small_workspace_changes_nothing(ops, monkeypatch):
    paged = PagedSequences(ops, SPEC, random_projections(ops, SPEC, [520, 400, 9, 700]))
    runs = [(0, 507, 520), (1, 399, 400), (2, 9, 9), (3, 695, 700)]
    blocks, out = paged.select_blocks(runs), paged.sparse_attention(runs)
    monkeypatch.setattr("farspan.kernels.triton.msa.selection.WORKSPACE_BYTES", 6 * 68)  # six tokens
    monkeypatch.setattr("farspan.kernels.triton.msa.attention.WORKSPACE_BYTES", 7 * 324)  # seven
    assert torch.equal(paged.select_blocks(runs), blocks)
    assert torch.equal(paged.sparse_attention(runs), out)
    assert torch.equal(merge_candidates(paged.block_candidates(runs, 2)), blocks)
    assert_close(ops, ops.merge_attention(paged.partial_attention(runs, 2, blocks)), out)


def test_a_block_that_many_queries_pick_is_cut_into_jobs(ops, reference):
    projections, runs = random_projections(ops, SPEC, [600]), [(0, 330, 600)]
    got = PagedSequences(ops, SPEC, projections).sparse_attention(runs)
    assert_close(ops, got, PagedSequences(reference, SPEC, projections).sparse_attention(runs))


def test_selection_crosses_segments_within_a_tile(ops, reference):
    projections, runs = random_projections(ops, SPEC, [4110]), [(0, 4085, 4110), (0, 2040, 2050), (0, 2047, 2048)]
    got = PagedSequences(ops, SPEC, projections).select_blocks(runs)
    assert torch.equal(got, PagedSequences(reference, SPEC, projections).select_blocks(runs))


def test_programs_that_take_several_items_give_the_same_bits(ops):
    paged = PagedSequences(ops, SPEC, random_projections(ops, SPEC, [2100]))
    runs = [(0, end - 1, end) for end in (2100, 1, 2049, 1153, 2050, 2048, 513)]
    dense, blocks = paged.attention(runs), paged.select_blocks(runs)
    ops.chip = replace(ops.chip, num_sms=1)
    assert torch.equal(paged.attention(runs), dense)
    assert torch.equal(paged.select_blocks(runs), blocks)


@pytest.mark.parametrize(
    ("spec", "first", "end"),
    [
        (AttentionSpec(1, 1, 16, 16, 0.25, window=5), 120, 260),  # most rows see nothing of a tile of keys
        (AttentionSpec(3, 1, 16, 16, 0.25, window=400), 640, 775),  # spans of two pages; the window leaves one
        (AttentionSpec(4, 2, 272, 16, 0.1, window=40), 250, 260),  # two programs divide the value channels
    ],
    ids=["rows", "spans", "channels"],
)
def test_a_window_gives_the_same_bits_in_any_tile(ops, reference, spec, first, end):
    projections, sinks = random_projections(ops, spec, [end]), torch.randn(spec.num_heads, device=ops.device)

    def attend(paged, runs):
        batch = paged.batch(runs, slack=2**30)
        for table, (_, start, _) in zip(batch.block_tables, runs, strict=True):
            table[: max(0, start + 1 - spec.window) // PAGE_SIZE] = NO_PAGE
        queries = torch.cat([paged.queries[0][start:stop] for _, start, stop in runs])
        return paged.ops.attention(queries, spec, batch, paged.cache, sinks)

    paged = PagedSequences(ops, spec, projections)
    whole = attend(paged, [(0, first, end)])
    assert_close(ops, whole, attend(PagedSequences(reference, spec, projections), [(0, first, end)]))
    cuts = first, first + 1, first + 7, end - 1, end
    assert torch.equal(attend(paged, [(0, *run) for run in pairwise(cuts)]), whole)


def test_a_windows_workspace_does_not_grow_with_the_context():
    from farspan.kernels.triton.attention.spans import most_spans, span_tokens

    for window in (1, 5, 128, 129, 400, 1024, 4096):
        span = span_tokens(window)
        seen = [last // span - max(0, last + 1 - window) // span + 1 for last in range(window + 2 * span)]
        assert most_spans(window, 2**20) == max(seen)
        assert all(most_spans(window, last + 1) >= count for last, count in enumerate(seen))


def test_grouping_carries_its_count_across_chunks(ops, reference):
    ours, theirs = random_experts([ops, reference], 2, 16, 16)
    x, weights = randn(ops, 2100, 16), torch.rand(2100, 2, device=ops.device)
    ids = torch.rand(2100, 2, device=ops.device).argsort(dim=1).int()
    assert_close(
        ops, ops.moe(x, ours, ids, weights, Activation()), reference.moe(x, theirs, ids, weights, Activation())
    )


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (replace(SPEC, head_dim=256), "head_dim.*256"),
        (replace(SPEC, head_dim=528, indexer=None), "head_dim.*528"),
        (replace(SPEC, value_head_dim=8, indexer=None), "value head_dim.*not 8"),
        (replace(SPEC, num_heads=33, head_dim=512, indexer=None), "query heads.*33"),
        (replace(SPEC, num_heads=65), "query heads.*65"),
        (replace(SPEC, indexer=IndexerSpec(24, 3)), "index head_dim.*24"),
        (replace(SPEC, indexer=IndexerSpec(16, 65)), "blocks.*65"),
    ],
)
def test_a_geometry_that_cannot_run_is_refused_by_name(ops, spec, cause):
    with pytest.raises(UnsupportedError, match=cause):
        ops.new_cache(spec, 1)


@pytest.mark.parametrize("width", [72, 200])
def test_wide_tiles_give_the_bits_of_narrow_ones(ops, width):
    (experts,), (mlp,) = random_experts([ops], 3, 136, width), random_experts([ops], 1, 136, width)
    if width == 200:
        biases = ExpertBiases(*(torch.randn(3, size, device=ops.device) for size in (width, width, 136)))
        experts = replace(experts, biases=biases)
    x, weights = randn(ops, 150, 136), torch.rand(150, 2, device=ops.device)
    ids, activation = torch.rand(150, 3, device=ops.device).argsort(dim=1)[:, :2].int(), Activation(1.702, 1.5, 1.0)
    narrow = ops.moe(x, experts, ids, weights, activation), ops.mlp(x, mlp, activation)
    ops.chip = replace(ops.chip, num_sms=1)  # so that even these sizes fill the chip with wide tiles
    assert torch.equal(ops.moe(x, experts, ids, weights, activation), narrow[0])
    assert torch.equal(ops.mlp(x, mlp, activation), narrow[1])


def test_a_ranks_expert_tile_is_sized_for_its_own_tokens(ops, monkeypatch):
    from farspan.kernels.triton.runtime import tiles

    rows, choose = [], tiles.product_tile
    monkeypatch.setattr(tiles, "product_tile", lambda *args: rows.append(args[2]) or choose(*args))
    ids, x = torch.rand(64, 32, device=ops.device).argsort(dim=1)[:, :4].int(), randn(ops, 64, 32)
    ops.moe(x, ops.new_experts(4, 32, 32), ids.where(ids < 4, -1), ids.float(), Activation(), total_experts=32)
    assert rows == [12, 12]  # an expert gets 8 on average
