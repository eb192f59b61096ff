"""Inputs for testing any back end's gated delta rule."""

import itertools

import torch

from farspan.kernels.recurrent import DeltaRuleWeights
from farspan.kernels.specs import AttentionBatch
from tests.support.kernels import randn


class RecurrentLayer:
    """A random layer, the projections of one sequence, and state pages that are full of NaN."""

    def __init__(self, ops, spec, length, pages=4, max_drafts=0, like=None):
        self.ops, self.spec, self.cache = ops, spec, ops.new_state_cache(spec, pages, max_drafts)
        for tensor in self.tensors:
            tensor.fill_(torch.nan)
        heads = spec.num_value_heads
        conv, rate, bias, norm = (
            torch.randn(size, device=ops.device)
            for size in ((spec.conv_width, spec.conv_channels), heads, heads, spec.value_dim)
        )
        self.weights = like.weights if like else DeltaRuleWeights(conv / 2, rate.exp() / 16, bias, norm, 1e-6)
        self.projected = like.projected if like else randn(ops, length, sum(spec.projection_widths))

    @property
    def tensors(self):
        return self.cache.states, self.cache.conv, self.cache.drafts

    def arguments(self, *runs, padding=0):
        """Each run is (block table, first position, end) and perhaps a number of drafts."""

        def ints(values):
            return torch.tensor(values, dtype=torch.int32, device=self.ops.device)

        tables, firsts, ends, drafts = zip(*((*run, 0)[:4] for run in runs), strict=True)
        parts = [self.projected[first:end] for first, end in zip(firsts, ends, strict=True)]
        starts = [0, *itertools.accumulate(map(len, parts))]
        batch = AttentionBatch(ints(starts), ints(ends), ints(tables), max(map(len, parts)), max(ends))
        rows = torch.cat([*parts, torch.full_like(self.projected[:padding], torch.nan)])
        return rows, self.spec, self.weights, batch, ints(drafts), self.cache

    def run(self, *runs, padding=0):
        results = self.ops.gated_delta_rule(*self.arguments(*runs, padding=padding))
        return results[: len(results) - padding]
