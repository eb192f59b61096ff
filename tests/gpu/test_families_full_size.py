"""Windows, wide heads, biases and the delta rule at real models' sizes, in every tile and past 32-bit offsets."""

from dataclasses import replace

import pytest
import torch

from benchmarks.gpu.sizes import sized
from farspan.kernels.formats.matrix import MXFP4
from farspan.kernels.interface import ExpertBiases
from farspan.kernels.recurrent import DeltaRuleSpec
from farspan.kernels.reference.backend import ReferenceOps
from farspan.kernels.self_check.random_weights import random_matrix
from farspan.kernels.specs import FP8, GELU_TANH, NO_PAGE, PAGE_SIZE, AttentionBatch, Routing
from tests.support.delta_rule_runs import random_weights, run_in_steps
from tests.support.families_compile import ATTENTION, QWEN_LINEAR
from tests.support.kernels import assert_close, randn

pytestmark = pytest.mark.gpu

CONTEXT, CHUNK = sized((131_072 + 37, 1500), (300, 3))
TOKENS, HIDDEN, EXPERTS = sized((8192, 2880, 32), (20, 64, 8))
COUNTS = sized((1, 17, 64, 256, 1000, 3000), (1,))


def triton_ops(device, cache_dtype=None):
    from farspan.kernels.triton.backend import TritonOps

    torch.manual_seed(0)
    return TritonOps(device, torch.bfloat16, cache_dtype=cache_dtype)


@pytest.fixture
def ops(triton_device):
    ops = triton_ops(triton_device)
    yield ops
    ops.platform.release_memory()


@pytest.fixture
def reference(ops):
    return ReferenceOps(ops.device, ops.dtype)


@pytest.mark.parametrize("cache_dtype", [None, FP8], ids=["bf16", "fp8"])
@pytest.mark.parametrize("spec", ATTENTION.values(), ids=ATTENTION)
def test_attention_gives_the_same_bits_in_prefill_and_decode(triton_device, reference, spec, cache_dtype):
    ops, num_pages = triton_ops(triton_device, cache_dtype), -(-CONTEXT // PAGE_SIZE)
    spec = sized(spec, replace(spec, num_heads=spec.group_size, num_kv_heads=1))
    cache = ops.new_cache(spec, num_pages)
    for pages in (cache.keys, cache.values):
        pages.copy_(randn(ops, *pages.shape))
    table = torch.randperm(num_pages, dtype=torch.int32, device=ops.device)
    queries = randn(ops, CHUNK, spec.num_heads, spec.head_dim, scale=2 * spec.head_dim**-0.5 / spec.scale)
    sinks = torch.randn(spec.num_heads, device=ops.device)

    def attend(ops, first, end):
        length, own = CONTEXT - CHUNK + end, table.clone()
        if spec.window:
            own[: max(0, CONTEXT - CHUNK + first + 1 - spec.window) // PAGE_SIZE] = NO_PAGE
        batch = AttentionBatch(table.new_tensor([0, end - first]), table.new_tensor([length]), own[None], CHUNK, 2**20)
        return ops.attention(queries[first:end], spec, batch, cache, sinks)

    whole = attend(ops, 0, CHUNK)
    assert_close(ops, whole[-2:], attend(reference, CHUNK - 2, CHUNK))
    for first, end in (0, 1), (CHUNK // 3, CHUNK), (CHUNK - 1, CHUNK):
        assert torch.equal(attend(ops, first, end), whole[first:end])


@pytest.mark.parametrize("form", [None, MXFP4], ids=["bf16", "mxfp4"])
def test_biases_and_groups_give_the_same_bits_under_every_tile(ops, reference, form):
    def matrix():
        if form:
            return random_matrix(form, HIDDEN, HIDDEN, generator)
        return randn(ops, HIDDEN, HIDDEN, scale=HIDDEN**-0.5)

    generator, vectors = torch.Generator(ops.device), torch.rand(3, EXPERTS, device=ops.device)
    biases = torch.randn(3, EXPERTS, HIDDEN, device=ops.device)
    experts = ops.new_experts(EXPERTS, HIDDEN, HIDDEN, form, form, ExpertBiases(*biases))
    for index in range(EXPERTS):
        ops.set_expert(experts, index, matrix(), matrix(), matrix())
    projection, x = ops.pack_linear(matrix(), bias=biases[0, 0]), randn(ops, TOKENS, HIDDEN)
    router = ops.pack_linear(randn(ops, EXPERTS, HIDDEN, scale=HIDDEN**-0.5), torch.float32, vectors[0])

    def run(ops, count):
        choice = ops.route(x[:count], router, vectors[1], Routing(4, "sigmoid", num_groups=4, top_groups=2), vectors[2])
        return *choice, ops.moe(x[:count], experts, *choice, GELU_TANH), ops.linear(x[:count], projection)

    whole, bound = run(ops, TOKENS), 0.08 if form and ops.quantizes_activations(form) else 0.01
    for got, want in zip(whole, run(reference, 8), strict=True):
        assert (got[:8] - want).float().norm() < bound * want.float().norm()
    for count in COUNTS:
        assert all(torch.equal(part, full[:count]) for part, full in zip(run(ops, count), whole, strict=True))


@pytest.mark.whole_gpu
def test_the_delta_rule_gives_the_same_bits_wherever_it_is_cut(ops, reference):
    spec, first_page = sized((QWEN_LINEAR, 2**31 // (64 * 128 * 128)), (DeltaRuleSpec(1, 3, 16, 24), 1))
    length, cuts = sized((1100, [1, 2, 127, 129, 130, 256, 700, 1023, 1024, 1025]), (132, [2, 127, 129]))
    weights, projected = random_weights(spec, ops.device), randn(ops, length, sum(spec.projection_widths))
    whole, cache = run_in_steps(ops, spec, weights, projected, [])
    cut, cut_cache = run_in_steps(ops, spec, weights, projected, cuts, first_page, drafts=3)
    assert_close(ops, whole, run_in_steps(reference, spec, weights, projected, [])[0])
    assert torch.equal(cut, whole)
    assert torch.equal(cut_cache.states[first_page:], cache.states)
    assert torch.equal(cut_cache.conv[first_page:], cache.conv)
