"""Results do not depend on how many threads there are, or on who calls."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from farspan.kernels.cpu.attention.dense import SPAN_PAGES
from farspan.kernels.cpu.backend import CpuOps
from farspan.kernels.host import usable_cores
from farspan.kernels.reference.backend import ReferenceOps
from farspan.kernels.specs import PAGE_SIZE, Activation, AttentionSpec, IndexerSpec
from tests.support.kernels import PagedSequences, assert_close, randn, random_experts, random_projections

SPAN = SPAN_PAGES * PAGE_SIZE


@pytest.fixture
def backends():
    torch.manual_seed(0)
    return [CpuOps(torch.bfloat16, threads=threads) for threads in (1, 2, 3, 16)]


def assert_all_equal(results):
    assert all(torch.equal(result, results[0]) for result in results[1:])


@pytest.mark.parametrize("tokens", [1, 17, 400])
def test_products_are_the_same_on_any_number_of_threads(backends, tokens):
    first = backends[0]
    (experts,), packed = random_experts([first], 4, 200, 300), first.pack_linear(randn(first, 1001, 200))
    x, ids, weights = randn(first, tokens, 200), torch.rand(tokens, 4).topk(2).indices.int(), torch.rand(tokens, 2)
    assert_all_equal([ops.linear(x, packed) for ops in backends])
    assert_all_equal([ops.moe(x, experts, ids, weights, Activation()) for ops in backends])


def test_rows_that_overflow_the_workspace_are_done_in_rounds(backends):
    ops = backends[1]
    (experts,), packed = random_experts([ops], 2, 4096, 16), ops.pack_linear(randn(ops, 16, 4096))
    x, ids, weights = randn(ops, 2500, 4096), torch.rand(2500, 2).argsort().int(), torch.rand(2500, 2)
    pieces = [slice(start, start + 250) for start in range(0, 2500, 250)]
    for op in (
        lambda rows: ops.linear(x[rows], packed),
        lambda rows: ops.mlp(x[rows], experts, Activation()),
        lambda rows: ops.moe(x[rows], experts, ids[rows], weights[rows], Activation()),
    ):
        assert torch.equal(op(slice(None)), torch.cat([op(rows) for rows in pieces]))


@pytest.mark.parametrize(
    "runs",
    [
        [(0, SPAN - 1, SPAN)],
        [(0, SPAN, SPAN + 1)],
        [(0, 2 * SPAN - 3, 2 * SPAN + 3)],
        [(1, 0, 130), (0, 64 * SPAN, 64 * SPAN + 1), (1, 130, 130)],  # more spans than are held at once
        [(0, 65 * SPAN + 1, 65 * SPAN + 40)],
    ],
)
def test_attention_is_the_same_split_or_whole(backends, runs):
    spec = AttentionSpec(2, 1, 16, 16, 1.0, IndexerSpec(16, 4))
    projections = random_projections(backends[0], spec, [max(end for _, _, end in runs), 130])
    got = PagedSequences(backends[0], spec, projections)
    want = PagedSequences(ReferenceOps(torch.device("cpu"), torch.bfloat16), spec, projections)
    for op in (PagedSequences.attention, PagedSequences.select_blocks, PagedSequences.sparse_attention):
        results = []
        for got.ops in backends:
            results.append(op(got, runs))
        assert_all_equal(results)
        assert_close(got.ops, results[0], op(want, runs))


def test_a_long_window_is_the_same_split_or_whole(backends):
    """The last two queries see nothing of the first span that their run reads."""
    spec = AttentionSpec(2, 1, 16, 16, 1.0, window=SPAN + 200)
    projections, runs = random_projections(backends[0], spec, [3 * SPAN + 201]), [(0, 3 * SPAN + 197, 3 * SPAN + 201)]
    got, want = (
        PagedSequences(ops, spec, projections, sinks=torch.tensor([12.0, 14.0]))
        for ops in (backends[0], ReferenceOps(torch.device("cpu"), torch.bfloat16))
    )
    results = []
    for got.ops in backends:
        results.append(got.attention(runs))
    assert_all_equal(results)
    assert_close(got.ops, results[0], want.attention(runs))


def test_several_python_threads_may_call_at_once(backends):
    ops = backends[2]
    packed, inputs = ops.pack_linear(randn(ops, 512, 256)), [randn(ops, rows, 256) for rows in range(1, 41)]
    want = [ops.linear(x, packed) for x in inputs]
    with ThreadPoolExecutor(4) as callers:
        got = list(callers.map(lambda x: ops.linear(x, packed), inputs * 20))
    assert all(map(torch.equal, got, want * 20))


@pytest.mark.slow
def test_a_process_exits_cleanly_while_pool_threads_spin():
    script = (
        "import torch; from farspan.kernels.cpu.backend import CpuOps\n"
        "CpuOps(torch.bfloat16, threads=4).rms_norm(torch.ones(999, 999), torch.ones(999), 0.0)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ({"cpu.max": "max 100000\n", "job/cpu.max": "400000 100000\n"}, 4),
        ({"cpu.max": "6400000 100000\n"}, 8),
    ],
)
def test_the_thread_count_follows_affinity_and_quota(tmp_path, monkeypatch, files, limit):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    (tmp_path / "cpu").mkdir()
    (tmp_path / "job").mkdir()
    (tmp_path / "membership").write_text("2:memory:/job\n1:cpu,cpuacct:/job\n0::/job\n")
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path / "membership", tmp_path) == limit
