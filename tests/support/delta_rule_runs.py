"""One sequence through `gated_delta_rule`, cut into steps that are padded as a CUDA graph's are."""

from itertools import pairwise

import torch

from farspan.kernels.recurrent import DeltaRuleWeights
from farspan.kernels.specs import PAGE_SIZE, AttentionBatch, cdiv


def random_weights(spec, device):
    conv, heads = torch.randn(spec.conv_width, spec.conv_channels) / 2, spec.num_value_heads
    tensors = conv, torch.rand(heads) / 4, torch.randn(heads), torch.randn(spec.value_dim)
    return DeltaRuleWeights(*(it.to(device) for it in tensors), 1e-6)


def run_in_steps(ops, spec, weights, projected, cuts, first_page=0, drafts=0):
    """The results and the cache. Each step has empty sequences on both sides, and a row of padding.

    A step ends in up to `drafts` drafts, which the next one runs again.
    """

    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=ops.device)

    pages = list(range(first_page, first_page + cdiv(len(projected), PAGE_SIZE)))
    cache, results = ops.new_state_cache(spec, pages[-1] + 1, drafts), []
    for tensor in (cache.states, cache.conv, cache.drafts):
        tensor[first_page:] = torch.nan
    for start, end in pairwise([0, *cuts, len(projected)]):
        length = min(end + drafts, len(projected), cdiv(end, PAGE_SIZE) * PAGE_SIZE)
        count = length - start
        batch = AttentionBatch(ints([0, 0, count, count]), ints([0, length, 0]), ints([pages] * 3), count, length)
        rows = torch.cat([projected[start:length], projected[:1]]).to(ops.activation_dtype)
        results.append(
            ops.gated_delta_rule(rows, spec, weights, batch, ints([0, length - end, 0]), cache)[: end - start]
        )
    return torch.cat(results), cache
