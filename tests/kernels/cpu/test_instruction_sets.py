"""Every instruction set that runs here, at the edges of its tiles. Those that do not run are at least compiled."""

from dataclasses import replace

import pytest
import torch

from farspan.kernels.cpu.backend import CpuOps, available_instruction_sets
from farspan.kernels.cpu.gemm.select import WeightLayouts, exact_gemm
from farspan.kernels.cpu.runtime.isa import INSTRUCTION_SETS, Processor, instruction_set
from farspan.kernels.formats.matrix import MXFP8
from farspan.kernels.reference.backend import ReferenceOps
from farspan.kernels.specs import FP8, GELU_TANH, Activation, AttentionSpec, IndexerSpec, UnsupportedError
from tests.support.assembly import assembly_of
from tests.support.kernels import PagedSequences, assert_close, randn, random_biases, random_experts, random_projections

# In float32, the sets of one vector width run the same code.
IN_FLOAT32 = {
    instruction_set(name).panel_width * instruction_set(name).lanes: name for name in available_instruction_sets()[::-1]
}


@pytest.fixture(
    params=[
        *((isa, "bfloat16") for isa in available_instruction_sets()),
        *((isa, "float32") for isa in IN_FLOAT32.values()),
    ],
    ids="-".join,
)
def ops(request):
    isa, dtype = request.param
    torch.manual_seed(0)
    return CpuOps(getattr(torch, dtype), isa)


@pytest.mark.parametrize(("k", "columns"), [(1, 1), (33, 129), (1024, 64), (1025, 200), (2050, 520)])
def test_linear_is_the_same_in_every_tile_shape(ops, reference, k, columns):
    x, weight = randn(ops, 200, k), randn(ops, columns, k)
    packed = ops.pack_linear(weight)
    whole = ops.linear(x, packed)
    assert_close(ops, whole, reference.linear(x, reference.pack_linear(weight)))
    for rows in (*range(1, 14), 16, 17, 32, 33, 49, 192, 193):
        assert torch.equal(ops.linear(x[-rows:], packed), whole[-rows:])
    assert torch.equal(ops.embed(torch.arange(columns), ops.pack_linear(weight, ops.dtype)), weight)


def test_a_row_of_nan_spoils_no_other(ops):
    packed = ops.pack_linear(randn(ops, 20, 33))
    x = randn(ops, 7, 33)
    clean = ops.linear(x, packed)
    ops.linear(torch.full((7, 64), torch.nan), ops.pack_linear(randn(ops, 20, 64)))  # stays in the workspace
    x[3] = torch.nan
    got = ops.linear(x, packed)
    assert got[3].isnan().all()
    assert torch.equal(got[:3], clean[:3]) and torch.equal(got[4:], clean[4:])


@pytest.mark.parametrize(("hidden", "width"), [(37, 71), (1030, 160)])
def test_experts_are_the_same_alone_as_in_a_batch(ops, reference, hidden, width):
    experts, plain = random_experts([ops, reference], 3, hidden, width)
    x, weights, activation = randn(ops, 300, hidden), torch.rand(300, 2), Activation(1.702, 7.0, 1.0)
    ids = torch.rand(300, 3).topk(2).indices.int()
    whole = ops.moe(x, experts, ids, weights, activation)
    assert_close(ops, whole, reference.moe(x, plain, ids, weights, activation))
    for rows in (slice(0, 1), slice(5, 12), slice(299, 300)):
        assert torch.equal(ops.moe(x[rows], experts, ids[rows], weights[rows], activation), whole[rows])


@pytest.mark.parametrize(("group", "head_dim"), [(3, 48), (16, 128)])
@pytest.mark.slow
def test_attention_is_the_same_in_decode_as_in_prefill(ops, reference, group, head_dim):
    spec = AttentionSpec(group, 1, head_dim, 16, head_dim**-0.5, IndexerSpec(32, 3))
    projections = random_projections(ops, spec, [2201])
    got, want = PagedSequences(ops, spec, projections), PagedSequences(reference, spec, projections)
    prefill = [(0, 2040, 2201)]
    assert torch.equal(got.select_blocks(prefill), want.select_blocks(prefill))
    for op in (PagedSequences.attention, PagedSequences.sparse_attention):
        whole = op(got, prefill)
        assert_close(ops, whole, op(want, prefill))
        for position in (2047, 2048, 2049, 2175, 2176, 2200):
            assert torch.equal(op(got, [(0, position, position + 1)])[0], whole[position - 2040])


@pytest.mark.parametrize("own_heads", [8, 16])
def test_partial_attention_reads_pages_that_were_laid_out_for_one_ranks_heads(ops, reference, own_heads):
    """Twelve heads take the int16 pages, whose panels may be narrower."""
    spec = AttentionSpec(own_heads, 1, 128, 16, 128**-0.5)
    projections, queries, merged = random_projections(ops, spec, [258]), randn(ops, 258, 16, 128), []
    for backend in (ops, reference):
        paged = PagedSequences(backend, spec, projections)
        paged.spec, paged.queries = replace(spec, num_heads=16), [queries]
        merged.append(backend.merge_attention(paged.partial_attention([(0, 254, 258)], 2)))
    assert_close(ops, *merged)


@pytest.mark.parametrize(("head_dim", "value_dim", "fp8"), [(512, 512, False), (192, 128, False), (192, 128, True)])
def test_a_window_that_leaves_a_span_is_the_same_in_decode_as_in_prefill(ops, head_dim, value_dim, fp8):
    """Twelve heads take the int16 pages. The window of position 2,117 begins with the second span."""
    ops = CpuOps(ops.dtype, ops.isa.name, cache_dtype=FP8 if fp8 else None)
    spec, sinks = AttentionSpec(12, 1, head_dim, 16, 0.05, window=70, value_head_dim=value_dim), torch.randn(12) + 3
    projections = [torch.zeros(2120, sum(spec.projection_widths))]
    projections[0][2040:] = randn(ops, 80, sum(spec.projection_widths))
    got, want = (
        PagedSequences(backend, spec, projections, sinks=sinks)
        for backend in (ops, ReferenceOps(ops.device, ops.dtype, ops.cache_dtype))
    )
    whole = got.attention([(0, 2113, 2120)])
    assert_close(ops, whole, want.attention([(0, 2113, 2120)]))
    assert torch.equal(got.attention([(0, position, position + 1) for position in range(2113, 2120)]), whole)


def test_gelu_biases_gates_and_caps_match_the_reference(ops, reference):
    experts, plain = random_experts([ops, reference], 1, 37, 71, random_biases(ops, 1, 37, 71))
    x, gate = randn(ops, 2, 3, 37)
    assert_close(ops, ops.mlp(x, experts, GELU_TANH), reference.mlp(x, plain, GELU_TANH))
    torch.testing.assert_close(ops.sigmoid_gate(x, gate), reference.sigmoid_gate(x, gate))
    torch.testing.assert_close(ops.soft_cap(x.clone(), 2.0), reference.soft_cap(x, 2.0))


@pytest.mark.skipif("avx512-bf16" not in available_instruction_sets(), reason="needs AVX-512 BF16")
def test_the_emulation_stands_for_the_real_instruction():
    x, weight = torch.randn(7, 301), torch.randn(130, 301)
    real, emulated = (CpuOps(torch.bfloat16, isa) for isa in ("avx512-bf16", "avx512-bf16-emulated"))
    got, want = (ops.linear(x, ops.pack_linear(weight)) for ops in (emulated, real))
    torch.testing.assert_close(got, want, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "processor", "instruction"),
    [
        ("avx512-bf16", "znver4", "vdpbf16ps\t%zmm"),
        ("avx512-bf16", "sapphirerapids", "vdpbf16ps\t%zmm"),
        ("avx512-int16", "cascadelake", "vpdpwssd\t%zmm"),
        ("avx512", "skylake-avx512", "ps\t%zmm"),
        ("neon", "neoverse-n1", "fmla\tv"),
    ],
)
def test_tiles_compile_to_the_instructions_of_other_processors(name, processor, instruction):
    gemm = WeightLayouts(instruction_set(name), torch.bfloat16).gemm()
    assert assembly_of(name, gemm.tiles[-1], processor).count(instruction) >= 24


@pytest.mark.parametrize(
    ("name", "processor", "widening", "product"),
    [
        ("avx512", "skylake-avx512", "vcvtph2ps", "ps\t%zmm"),
        ("avx512-bf16", "znver4", "vcvtph2ps", "ps\t%zmm"),
        ("neon", "neoverse-n1", "fcvtl", "fmla\tv"),
        ("portable", "x86-64", "pslld", "mulps"),
    ],
)
def test_fp8_tiles_compile_for_other_processors_without_a_float16_library(name, processor, widening, product):
    isa = instruction_set(name)
    for gemm in (exact_gemm(isa, FP8), WeightLayouts(isa, torch.bfloat16).gemm(MXFP8)):
        assembly = assembly_of(name, gemm.tiles[-1], processor)
        assert widening in assembly and assembly.count(product) >= 24
        assert "__extendhfsf2" not in assembly


AVX2 = "avx2 fma f16c"
SKYLAKE = f"{AVX2} avx512f avx512bw"


@pytest.mark.parametrize(
    ("features", "default"),
    [
        pytest.param(f"{SKYLAKE} avx512vnni avx512bf16 amx-tile amx-bf16 amx-int8", "amx-bf16", id="Sapphire Rapids"),
        pytest.param(f"{SKYLAKE} avx512vnni avx512bf16", "avx512-int16", id="Cooper Lake, or AMX refused"),
        pytest.param(f"{SKYLAKE} avx512vnni", "avx512-int16", id="Ice Lake"),
        pytest.param(SKYLAKE, "avx512", id="Skylake"),
        pytest.param(f"{SKYLAKE} avx512vnni avx512bf16 sse4a", "avx512-bf16", id="Zen 4"),
        pytest.param(f"{AVX2} sse4a", "avx2-int16", id="Zen 3"),
        pytest.param("neon", "neon", id="Arm"),
        pytest.param("sse2", "portable", id="x86-64"),
    ],
)
def test_each_kind_of_processor_has_a_default_by_its_features(features, default):
    flags = ",".join(f"+{feature}" for feature in features.split())
    assert available_instruction_sets(Processor("", "generic", flags))[0] == default


def test_an_instruction_set_that_does_not_run_here_is_refused():
    absent = next(isa.name for isa in INSTRUCTION_SETS if isa.name not in available_instruction_sets())
    with pytest.raises(UnsupportedError, match=absent):
        CpuOps(torch.float32, absent)
