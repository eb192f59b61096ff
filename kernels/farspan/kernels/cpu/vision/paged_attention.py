"""Bidirectional attention on the decoder's kernels, for instruction sets that multiply BF16 faster than float32.

Keys and values go into the pages of a temporary cache. Each group of queries is then treated as heads of one token at
the last position, where causal attention sees every key.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from farspan.kernels.cpu.attention.routines import INT16_FROM_GROUP
from farspan.kernels.cpu.runtime.intrinsics import cdiv
from farspan.kernels.interface import Ops
from farspan.kernels.specs import PAGE_SIZE, AttentionBatch, AttentionSpec, TokenPlacement

_GROUP_ROWS = 192  # they share each page while it is in the processor's cache


def paged_attention(ops: Ops, projected: Tensor, num_heads: int, cos_sin: Tensor | None) -> Tensor:
    rows, head_dim = len(projected), projected.shape[1] // (3 * num_heads)
    cos_sin = torch.empty(rows, 0) if cos_sin is None else cos_sin
    spec = AttentionSpec(num_heads, num_heads, head_dim, cos_sin.shape[1], head_dim**-0.5)
    pages, groups = cdiv(rows, PAGE_SIZE), cdiv(rows, _GROUP_ROWS)
    group_rows = max(cdiv(rows, groups), INT16_FROM_GROUP)
    grouped = replace(spec, num_heads=num_heads * group_rows)
    cache = ops.new_cache(grouped, pages)
    queries, _ = ops.rope_and_cache(projected, spec, None, TokenPlacement(torch.arange(rows), cos_sin), cache)

    queries = pad(queries, (0, 0, 0, 0, 0, groups * group_rows - rows)).view(groups, group_rows, num_heads, head_dim)
    queries = queries.transpose(1, 2).reshape(groups, num_heads * group_rows, head_dim)
    starts, table = torch.arange(groups + 1, dtype=torch.int32), torch.arange(pages, dtype=torch.int32)
    batch = AttentionBatch(starts, torch.full((groups,), rows, dtype=torch.int32), table.expand(groups, pages), 1, rows)
    out = ops.attention(queries, grouped, batch, cache)
    return out.view(groups, num_heads, group_rows, head_dim).transpose(1, 2).reshape(-1, num_heads * head_dim)[:rows]
