import torch

from farspan.kernels.cpu.backend import CpuOps
from farspan.kernels.cpu.runtime.graph import CpuGraph
from farspan.kernels.specs import GELU_TANH, AttentionSpec, Routing
from tests.support.kernels import PagedSequences, random_biases, random_experts, random_projections


def test_ops_with_every_option_replay_on_new_inputs():
    torch.manual_seed(0)
    ops, spec = CpuOps(torch.bfloat16), AttentionSpec(2, 1, 16, 16, 0.25, window=50)
    paged = PagedSequences(ops, spec, random_projections(ops, spec, [300]))
    batch, x, sinks = paged.batch([(0, 98, 100)]), torch.randn(2, 32), torch.randn(2)
    weight, scales = torch.randn(32), torch.randn(8)
    matrix = ops.pack_linear(torch.randn(32, 32), bias=torch.randn(32))
    router = ops.pack_linear(torch.randn(8, 32), torch.float32, torch.randn(8))
    (experts,) = random_experts([ops], 8, 32, 16, random_biases(ops, 8, 32, 16))

    def forward():
        hidden = ops.linear(x, matrix)
        ops.normalize_columns(hidden, (16, 16), ops.mean_squares(hidden, (16, 16)), weight, 1e-6)
        hidden = ops.attention(hidden.view(2, 2, 16), spec, batch, paged.cache, sinks)
        hidden = ops.normalize(ops.sigmoid_gate(hidden, x), weight, 1e-6)
        choice = ops.route(hidden, router, None, Routing(2, "sigmoid", num_groups=2), scales)
        return ops.soft_cap(ops.add(ops.moe(hidden, experts, *choice, GELU_TANH), x, 0.5), 2.0)

    graph = CpuGraph(forward)
    first = graph().clone()
    later = paged.batch([(0, 298, 300)])
    x[:], batch.seq_lens[:], batch.block_tables[:] = torch.randn(2, 32), later.seq_lens, later.block_tables
    assert torch.equal(graph(), forward()) and not torch.equal(graph(), first)
