"""The CPU's delta rule over long sequences, on every vector width and thread count."""

from dataclasses import replace

import psutil
import pytest
import torch

from farspan.kernels.cpu.backend import CpuOps, available_instruction_sets
from farspan.kernels.cpu.runtime.graph import CpuGraph
from farspan.kernels.cpu.runtime.isa import instruction_set
from farspan.kernels.recurrent import DeltaRuleSpec
from farspan.kernels.reference.backend import ReferenceOps
from farspan.kernels.specs import NO_PAGE, UnsupportedError
from tests.support.kernels import assert_close, assert_same
from tests.support.recurrent import RecurrentLayer

SPEC = DeltaRuleSpec(4, 8, 16, 32)
REFERENCE = ReferenceOps(torch.device("cpu"), torch.float32)
BY_WIDTH = {instruction_set(name).lanes: name for name in available_instruction_sets()[::-1]}


@pytest.fixture
def ops():
    torch.manual_seed(0)
    return CpuOps(torch.float32)


@pytest.mark.parametrize("isa", BY_WIDTH.values())
@pytest.mark.parametrize("spec", [DeltaRuleSpec(1, 2, 128, 128), DeltaRuleSpec(4, 8, 32, 48, conv_width=1)])
def test_prefill_matches_the_reference_and_has_the_bits_of_decode(ops, isa, spec):
    ops, table = CpuOps(torch.float32, isa), [NO_PAGE, 1, 0]
    layer = RecurrentLayer(ops, spec, 260)
    whole, decoded = layer.run((table, 0, 260)), RecurrentLayer(ops, spec, 260, like=layer)
    assert_close(ops, whole, RecurrentLayer(REFERENCE, spec, 260, like=layer).run((table, 0, 260)))
    assert torch.equal(torch.cat([decoded.run(([2, 1, 0], end - 1, end)) for end in range(1, 261)]), whole)
    assert_same([it[:2] for it in decoded.tensors], [it[:2] for it in layer.tensors])
    assert layer.cache.states[2:].isnan().all()


def test_results_and_pages_are_the_same_on_any_number_of_threads(ops):
    """One thread takes a key head's value heads together. The rows are wider than one task stores."""
    first, spec = None, DeltaRuleSpec(4, 128, 16, 32)
    for threads in (1, 2, 3, 16):
        layer = RecurrentLayer(CpuOps(torch.float32, threads=threads), spec, 140, max_drafts=2, like=first)
        layer.results = layer.run(([NO_PAGE, 0], 0, 140, 2), ([1, 2], 0, 129), ([3, 3], 0, 2))
        first = first or layer
        assert_same((layer.results, *layer.tensors), (first.results, *first.tensors))
    assert torch.equal(first.cache.drafts[0], first.projected[138:])
    assert torch.equal(first.cache.conv[0], first.projected[135:138, : spec.conv_channels])


def test_gates_of_any_size_match_the_reference(ops):
    layer = RecurrentLayer(ops, SPEC, 40)
    layer.projected[:, -2 * SPEC.num_value_heads :] *= torch.logspace(-1, 3, 40)[:, None]
    assert_close(ops, layer.run(([0], 0, 40)), RecurrentLayer(REFERENCE, SPEC, 40, like=layer).run(([0], 0, 40)))


def test_an_idle_state_never_decays_into_subnormal_values(ops):
    layer = RecurrentLayer(ops, SPEC, 256)
    layer.projected[4:], layer.weights.decay_rate[:], layer.weights.dt_bias[:] = 0, 0.55, 0
    layer.run(([0, 1], 0, 256))
    sizes = layer.cache.states[1].abs()
    assert torch.finfo(torch.float32).tiny < sizes.min() and sizes.max() < 1e-15


def test_a_graph_replays_with_new_positions_and_drafts(ops):
    eager = RecurrentLayer(ops, SPEC, 6, max_drafts=2)
    layer = RecurrentLayer(ops, SPEC, 6, max_drafts=2, like=eager)
    rows, _, _, batch, drafts, _ = arguments = layer.arguments(([1], 0, 3))
    graph = CpuGraph(lambda: ops.gated_delta_rule(*arguments))
    assert torch.equal(graph(), eager.run(([1], 0, 3)))
    rows[:], batch.seq_lens[0], drafts[0] = layer.projected[3:], 6, 2
    assert torch.equal(graph(), eager.run(([1], 3, 6, 2)))
    assert_same(layer.tensors, eager.tensors)


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(([NO_PAGE, 1], 128, 129), id="no state to start from"),
        pytest.param(([0, 4], 127, 129), id="past the cache"),
        pytest.param(([0, -2], 127, 129), id="before the cache"),
        pytest.param(([0], 127, 129), id="past the table"),
        pytest.param(([0], 0, 4, 3), id="more drafts than are kept"),
        pytest.param(([0], 3, 4, 2), id="more drafts than queries"),
        pytest.param(([0], 3, 4, -1), id="negative drafts"),
        pytest.param(([NO_PAGE], 0, 2, 1), id="drafts without a page"),
    ],
)
def test_a_batch_that_leads_outside_its_tensors_is_refused(ops, run):
    with pytest.raises(IndexError, match="batch"):
        RecurrentLayer(ops, SPEC, 129, max_drafts=2).run(run)


@pytest.mark.parametrize("change", [{"value_dim": 24}, {"num_value_heads": 6}, {"conv_width": 0}], ids=str)
def test_a_geometry_that_cannot_run_is_named(ops, change):
    with pytest.raises(UnsupportedError, match=next(iter(change))):
        ops.new_state_cache(replace(SPEC, **change), 1)


def test_a_new_cache_takes_no_memory_yet(ops):
    before = psutil.Process().memory_info().rss
    cache = ops.new_state_cache(SPEC, 1 << 16, 2)
    assert psutil.Process().memory_info().rss - before < cache.states.nbytes // 16
