"""What other families launch and M3 does not, at their real sizes, on meta tensors, for the compile check."""

import torch

from farspan.kernels.formats.matrix import MXFP4
from farspan.kernels.interface import ExpertBiases
from farspan.kernels.recurrent import DeltaRuleSpec, DeltaRuleWeights
from farspan.kernels.specs import GELU_TANH, AttentionBatch, AttentionSpec, HeadNorms, Routing, TokenPlacement

ATTENTION = {
    "gemma4-full": AttentionSpec(16, 2, 512, 512, 1.0, values_from_keys=True),
    "gemma4-window": AttentionSpec(16, 8, 256, 256, 1.0, window=1024),
    "mimo-window": AttentionSpec(64, 8, 192, 64, 192**-0.5, window=128, value_head_dim=128),
    "gpt-oss-window": AttentionSpec(64, 8, 64, 64, 0.125, window=128),
    "qwen3.5": AttentionSpec(32, 2, 256, 64, 256**-0.5),
    "glm4": AttentionSpec(96, 8, 128, 64, 128**-0.5),
}
QWEN_LINEAR = DeltaRuleSpec(16, 64, 128, 128)


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def empty_batch(num_seqs, query_len, context=2**20):
    ints = (empty(*shape, dtype=torch.int32) for shape in [(num_seqs + 1,), (num_seqs,), (num_seqs, context // 128)])
    return AttentionBatch(*ints, query_len, context)


def run_attention(ops, spec, num_seqs, query_len, sinks=None):
    """One sequence with several queries launches the prefill kernel alone."""
    queries = empty(num_seqs * query_len, spec.num_heads, spec.head_dim, dtype=ops.dtype)
    ops.attention(queries, spec, empty_batch(num_seqs, query_len), ops.new_cache(spec, 64), sinks)


def run_heads(ops):
    """Prefill and decode share their loops and, for wide heads, their tile, so each geometry takes one of the two."""
    widest, norms = ATTENTION["gemma4-full"], HeadNorms(1e-6, empty(512), empty(512), value=empty(512))
    placement = TokenPlacement(empty(1, dtype=torch.int64), empty(1, 512))
    projected = empty(1, sum(widest.projection_widths), dtype=ops.dtype)
    ops.rope_and_cache(projected, widest, norms, placement, ops.new_cache(widest, 64))
    run_attention(ops, widest, 1, 1)
    run_attention(ops, ATTENTION["mimo-window"], 1, 4096, empty(64))


def run_products(ops):
    """gpt-oss's experts and router, with the settings of Gemma's and of grouped routers added."""
    x = empty(1, 2880, dtype=ops.dtype)
    router = ops.pack_linear(empty(128, 2880), torch.float32, empty(128))
    choice = ops.route(x, router, empty(128), Routing(4, "softmax", num_groups=8, top_groups=4), empty(128))
    biases = ExpertBiases(*[empty(128, 2880)] * 3)
    ops.moe(x, ops.new_experts(128, 2880, 2880, MXFP4, MXFP4, biases), *choice, GELU_TANH)


def run_rows(ops):
    x, projected = empty(1, 2816, dtype=ops.dtype), empty(1, 8192, dtype=ops.dtype)
    ops.add(empty(1, 2816), ops.sigmoid_gate(x, x), 0.5)
    ops.soft_cap(empty(1, 262_144), 30.0)
    ops.normalize(x, empty(2816), 1e-6)
    ops.normalize(empty(8, 1, 2816, dtype=ops.dtype), empty(2816), 1e-6)
    ops.normalize_columns(projected, (6144, 1024), ops.mean_squares(projected, (6144, 1024)), empty(7168), 1e-6)


def run_delta_rule(ops, spec=QWEN_LINEAR):
    heads = empty(spec.num_value_heads)
    weights = DeltaRuleWeights(empty(spec.conv_width, spec.conv_channels), heads, heads, empty(spec.value_dim), 1e-6)
    projected, num_drafts = empty(4, sum(spec.projection_widths), dtype=ops.dtype), empty(1, dtype=torch.int32)
    ops.gated_delta_rule(projected, spec, weights, empty_batch(1, 4), num_drafts, ops.new_state_cache(spec, 64, 3))


def run_families(ops):
    for run in (run_heads, run_products, run_rows, run_delta_rule):
        run(ops)
