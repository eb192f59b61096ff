"""The check of the gated delta rule."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from farspan.kernels.interface import Ops
from farspan.kernels.recurrent import DeltaRuleWeights
from farspan.kernels.self_check.comparison import Bench, Finding, check
from farspan.kernels.shapes import DeltaRuleShape
from farspan.kernels.specs import PAGE_SIZE, AttentionBatch

_LENGTH = PAGE_SIZE + 7
_DRAFTS = 2
_CUTS = (1, PAGE_SIZE - 1, PAGE_SIZE, PAGE_SIZE + 2)  # within the convolution's memory, and around a page's edge


def check_delta_rule(bench: Bench, shape: DeltaRuleShape) -> Iterator[Finding]:
    """Run a sequence whole, and in two steps. The second ends in drafts, which a third runs again from their page."""
    spec, heads = shape.spec, shape.spec.num_value_heads
    conv, decay_rate = bench.randn(spec.conv_width, spec.conv_channels, scale=0.5), bench.randn(heads).exp() / 16
    weights = DeltaRuleWeights(conv, decay_rate, bench.randn(heads), bench.randn(spec.value_dim), 1e-6)
    projected = bench.activations(_LENGTH, sum(spec.projection_widths))
    ints = partial(torch.tensor, dtype=torch.int32, device=bench.device)

    def run(ops: Ops, rows: slice) -> Tensor:
        cache = ops.new_state_cache(spec, 2, _DRAFTS)
        for pages in (cache.states, cache.conv, cache.drafts):
            pages.fill_(torch.nan)

        def step(inputs: Tensor, end: int, drafts: int = 0) -> Tensor:
            batch = AttentionBatch(ints([0, len(inputs)]), ints([end]), ints([[1, 0]]), len(inputs), end)
            return ops.gated_delta_rule(inputs.clone(), spec, weights, batch, ints([drafts]), cache)

        if not rows.start:
            return step(projected, _LENGTH)
        step(projected[: rows.start], rows.start)
        results = step(projected[rows], _LENGTH, _DRAFTS)
        again = step(cache.drafts[0, bench.arange(_LENGTH - _DRAFTS, _LENGTH) % _DRAFTS], _LENGTH)
        return torch.cat([results[:-_DRAFTS], again.where(again == results[-_DRAFTS:], torch.nan)])

    sizes = f"{spec.num_key_heads} key heads of {spec.key_dim}, {heads} value heads of {spec.value_dim}"
    batches = [slice(cut, None) for cut in (0, *_CUTS)]
    want = run(bench.reference, batches[0])
    yield check("gated_delta_rule", sizes, partial(run, bench.ops), want, bench.no_product, batches)
