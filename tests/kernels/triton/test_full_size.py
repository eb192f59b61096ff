"""M3's real sizes, where other tiles are chosen and offsets pass 32 bits."""

from dataclasses import replace

import pytest
import torch

from benchmarks.gpu.sizes import sized
from farspan.kernels.candidates import merge_candidates
from farspan.kernels.formats.row_major import stacks_of
from farspan.kernels.specs import PAGE_SIZE, Activation, AttentionBatch, AttentionSpec, IndexerSpec, TokenPlacement
from tests.support.kernels import assert_close, randn

pytestmark = [pytest.mark.gpu, pytest.mark.whole_gpu]

SPEC = AttentionSpec(64, 4, 128, 64, 128**-0.5, IndexerSpec(128, 16))
ACTIVATION = Activation(1.702, 7.0, 1.0)
TOKENS, HIDDEN, PROJECTED, WIDTH, EXPERTS = sized((8192, 6144, 9856, 3072, 128), (70, 64, 96, 32, 8))
COUNTS = sized((1, 16, 17, 64, 100, 256, 400, 1000, 3000), (1, 17))
CONTEXT, CHUNK, DENSE_CHUNK = sized((2**20, 8500, 300), (2304, 5, 3))
FIRST_PAGE = sized(2**31 // (PAGE_SIZE * 128), 1)  # from here on even the index keys lie past 2^31 values


def test_products_give_the_same_bits_under_every_tile(ops, reference):
    x, weight = randn(ops, TOKENS, HIDDEN), ops.pack_linear(randn(ops, PROJECTED, HIDDEN, scale=0.02))
    whole = ops.linear(x, weight, torch.float32)
    assert_close(ops, whole[-64:], reference.linear(x[-64:], weight))
    for count in COUNTS:
        assert torch.equal(ops.linear(x[-count:], weight, torch.float32), whole[-count:])


def test_experts_give_the_same_bits_under_every_tile(ops, reference):
    experts = ops.new_experts(EXPERTS + 1, HIDDEN, WIDTH)
    for stack in stacks_of(experts):
        stack.normal_(std=0.02)
    x, weights = randn(ops, TOKENS, HIDDEN), torch.rand(TOKENS, 5, device=ops.device)
    ids = torch.rand(TOKENS, EXPERTS, device=ops.device).argsort(dim=1)[:, :5].int()
    ids[:, -1] = EXPERTS
    whole = ops.moe(x, experts, ids, weights, ACTIVATION)
    assert_close(ops, whole[-8:], reference.moe(x[-8:], experts, ids[-8:], weights[-8:], ACTIVATION))
    for count in COUNTS:
        assert torch.equal(ops.moe(x[:count], experts, ids[:count], weights[:count], ACTIVATION), whole[:count])


def test_a_million_tokens_far_into_the_cache(ops, reference):
    cache = ops.new_cache(SPEC, FIRST_PAGE + CONTEXT // PAGE_SIZE)
    for pages in (cache.keys, cache.values, cache.index_keys):
        pages[FIRST_PAGE:].normal_()
    table = FIRST_PAGE + torch.randperm(CONTEXT // PAGE_SIZE, dtype=torch.int32, device=ops.device)

    def last(count):
        starts, lengths = table.new_tensor([0, count]), table.new_tensor([CONTEXT])
        return AttentionBatch(starts, lengths, table[None], count, CONTEXT)

    # Keys that match the first index head of every query, written through the kernel at the seams of the scan.
    planted = table.new_tensor(
        [0, 127, 128, 2047, 2048, *sized([524_287, 524_288, 777_777, CONTEXT - 9000], [])]
    ).long()
    projected = randn(ops, len(planted), sum(SPEC.projection_widths))
    projected[:, -128:] = 2
    slots = table[planted // PAGE_SIZE].long() * PAGE_SIZE + planted % PAGE_SIZE
    unrotated = (torch.arange(64, device=ops.device) < 32).float().repeat(len(planted), 1)
    ops.rope_and_cache(projected, SPEC, None, TokenPlacement(slots, unrotated), cache)
    queries, index_queries = randn(ops, CHUNK, 64, 128, scale=3), randn(ops, CHUNK, 4, 128)
    index_queries[:, 0] = 1

    blocks = ops.select_blocks(index_queries, SPEC, last(CHUNK), cache)
    assert (blocks[:, 0, :, None] == planted // PAGE_SIZE).any(dim=1).all()
    assert torch.equal(blocks[-1:], ops.select_blocks(index_queries[-1:], SPEC, last(1), cache))
    assert torch.equal(blocks[-2:], reference.select_blocks(index_queries[-2:], SPEC, last(2), cache))

    sparse = ops.sparse_attention(queries, blocks, SPEC, last(CHUNK), cache)
    assert torch.equal(sparse[-1:], ops.sparse_attention(queries[-1:], blocks[-1:].clone(), SPEC, last(1), cache))
    assert_close(ops, sparse[-2:], reference.sparse_attention(queries[-2:], blocks[-2:], SPEC, last(2), cache))

    dense = ops.attention(queries[-DENSE_CHUNK:], SPEC, last(DENSE_CHUNK), cache)
    assert torch.equal(dense[-1:], ops.attention(queries[-1:], SPEC, last(1), cache))
    assert_close(ops, dense[-2:], reference.attention(queries[-2:], SPEC, last(2), cache))

    def divided(count, stride):
        tables = (table[None, offset::stride].contiguous() for offset in range(stride))
        return [replace(last(count), block_tables=it, stride=stride, offset=at) for at, it in enumerate(tables)]

    candidates = torch.stack([ops.block_candidates(index_queries, SPEC, batch, cache) for batch in divided(CHUNK, 8)])
    captured = torch.zeros_like(candidates)
    replay = ops.graph_capture().capture(lambda: merge_candidates(captured))
    captured.copy_(candidates)
    assert torch.equal(replay(), blocks)
    for selection, whole in (None, dense), (blocks[-2:].clone(), sparse):
        partials = [ops.partial_attention(queries[-2:], SPEC, batch, cache, selection) for batch in divided(2, 2)]
        assert_close(ops, ops.merge_attention(torch.stack(partials)), whole[-2:])
