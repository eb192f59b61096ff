"""Verifies drafts: samples along each one for as long as the sampled tokens agree with it."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from torch import Tensor

from farspan.kernels.transfer import upload
from farspan.model_worker.runner.outputs import AsyncSamplerOutput, SampledToken
from farspan.model_worker.sampling import Sampler, SamplingState


def verify(
    sampler: Sampler,
    logits: Tensor,
    states: Sequence[SamplingState],
    positions: Sequence[int],
    drafts: Sequence[Sequence[int]],
) -> list[list[SampledToken]]:
    """Sample each request's tokens. It has a row of `logits` for its position, then one after each draft token.

    Every token is the one that a step of its own would sample. A request with penalties or a grammar samples its
    next row only once the last has agreed, so there is no state to undo.
    """
    first_rows = list(accumulate((len(draft) + 1 for draft in drafts), initial=0))
    results: list[list[SampledToken]] = [[] for _ in states]
    cells = [
        (request, offset)
        for request, (state, draft) in enumerate(zip(states, drafts, strict=True))
        for offset in range(1 if state.is_stateful else len(draft) + 1)
    ]
    while cells:
        rows = logits
        if len(cells) < len(logits):
            places = np.array([first_rows[request] + offset for request, offset in cells], np.int64)
            rows = logits.index_select(0, upload(places, logits.device))
        sampled = sampler.sample(rows, [states[it] for it, _ in cells], [positions[it] + at for it, at in cells])
        for (request, offset), (token,) in zip(cells, AsyncSamplerOutput(sampled, logits.device).wait(), strict=True):
            if offset == len(results[request]) and (not offset or _agrees(results[request], drafts[request])):
                results[request].append(token)
        cells = [(it, at + 1) for it, at in cells if states[it].is_stateful and _agrees(results[it], drafts[it])]
    return results


def _agrees(tokens: list[SampledToken], draft: Sequence[int]) -> bool:
    """Whether the last sampled token is the token that was drafted for its place."""
    return len(tokens) <= len(draft) and not tokens[-1].failed and tokens[-1].token_id == draft[len(tokens) - 1]
