"""Keeps the draft's cache in step with the target's, and runs the draft ahead of it."""

import math
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from farspan.kv_store.block_pool import blocks_for
from farspan.model_worker.runner.executor import Executor
from farspan.model_worker.runner.input_batch import DeviceStep, StepBuilder
from farspan.model_worker.sampling import Sampler
from farspan.model_worker.speculation.draft_model import DraftModel
from farspan.model_worker.speculation.drafter import Computed, Draft

_NUM_BUCKETS = 10


class SpeculativeExecutor(Executor, Protocol):
    """An `Executor` that also runs a draft model, on every rank that has a part of it. See `DraftExecutor`."""

    draft_model: DraftModel | None

    def run_draft(self, step: DeviceStep, aux_rows: Sequence[int] | None) -> None: ...

    def draft_logits(self, rows: Sequence[int]) -> Tensor | None: ...


class ModelDrafter:
    """The `Drafter` of a draft model. A token's confidence bucket follows the probability that the draft gives it.

    The draft's cache has the target's page numbers, so its entries are shared and evicted with their blocks. A block's
    last entry depends on the token after it, so where prompts part just there, one entry is off: that can cost a token.
    """

    prior_acceptance_rates = tuple((bucket + 0.5) / _NUM_BUCKETS for bucket in range(_NUM_BUCKETS))

    def __init__(self, executor: SpeculativeExecutor, sampler: Sampler) -> None:
        assert executor.draft_model is not None
        self._executor, self._model, self._sampler = executor, executor.draft_model, sampler
        self.round_cost = self._model.weights_per_token + self._model.ops.platform.launch_cost
        self._table_width = blocks_for(executor.max_model_len)
        self._stands_for: dict[int, tuple[int, int]] = {}  # by row: the arrival and position of the last output

    def observe(self, computed: list[Computed], aux_states: tuple[Tensor, ...]) -> None:
        builder = StepBuilder(self._table_width)
        kept: list[int] = []
        for entry in computed:
            chunk, count = entry.chunk, len(entry.next_token_ids)
            builder.add(chunk, chunk.start, entry.next_token_ids, int(chunk.samples))
            kept += range(entry.first_row, entry.first_row + count)
            self._stands_for[chunk.row] = chunk.sequence.arrival, chunk.start + count if chunk.samples else -1
        self._executor.run_draft(builder.upload(self._model.ops.device), kept)

    def propose(self, drafts: list[Draft]) -> None:
        known = self._stands_for  # drafting overwrites a row's last output, so each serves once
        drafts = [it for it in drafts if known.pop(it.chunk.row, None) == (it.chunk.sequence.arrival, it.chunk.start)]
        while drafts and (drafts := self._extend(drafts)):
            builder = StepBuilder(self._table_width)
            for draft in drafts:
                builder.add(draft.chunk, draft.chunk.start + len(draft.token_ids) - 1, draft.token_ids[-1:], 1)
            self._executor.run_draft(builder.upload(self._model.ops.device), None)

    def _extend(self, drafts: list[Draft]) -> list[Draft]:
        """Add a token to each draft, sampled with the target's random numbers. Returns those that want more."""
        logits = self._executor.draft_logits([draft.chunk.row for draft in drafts])
        assert logits is not None
        token_ids, probabilities = self._sample(drafts, logits)
        for draft, token_id, probability in zip(drafts, token_ids.tolist(), probabilities.tolist(), strict=True):
            draft.add(token_id, min(int(probability * _NUM_BUCKETS), _NUM_BUCKETS - 1) if 0 < probability < 2 else 0)
        return [draft for draft in drafts if draft.wants_more]

    def _sample(self, drafts: list[Draft], logits: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens of the target's vocabulary, and the draft's probabilities for them."""
        target_ids, spread = self._model.target_ids, logits
        if all(draft.sampling.is_plain_greedy for draft in drafts):
            probabilities, places = logits.softmax(1).max(1)
            return places if target_ids is None else target_ids[places], probabilities
        if target_ids is not None:
            spread = logits.new_full((len(logits), self._executor.model.spec.vocab_size), -math.inf)
            spread.index_copy_(1, target_ids, logits)
        positions = [draft.chunk.end + len(draft.token_ids) for draft in drafts]
        token_ids = self._sampler.sample_draft(spread, [draft.sampling for draft in drafts], positions)
        return token_ids, (spread.gather(1, token_ids[:, None])[:, 0] - logits.logsumexp(1)).exp_()
