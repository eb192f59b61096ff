"""Keeps the draft's cache in step with the target's, and runs the draft ahead of it."""

import math

import numpy as np
import torch
from torch import Tensor

from farspan.kernels.transfer import upload
from farspan.kv_store.block_pool import blocks_for
from farspan.model_worker.runner.block_tables import BlockTables
from farspan.model_worker.runner.input_batch import StepBuilder
from farspan.model_worker.sampling import Sampler
from farspan.model_worker.speculation.drafter import Computed, Draft
from farspan.model_worker.speculation.eagle3.model import DraftModel
from farspan.model_worker.speculation.eagle3.spec import EMBEDDING

_NUM_BUCKETS = 10


class Eagle3Drafter:
    """The EAGLE3 `Drafter`. A token's confidence bucket follows the probability that the draft gives it.

    The draft's cache has the target's page numbers, so its entries are shared and evicted with their blocks. A block's
    last entry depends on the token after it, so where prompts part just there, one entry is off: that can cost a token.
    """

    prior_acceptance_rates = tuple((bucket + 0.5) / _NUM_BUCKETS for bucket in range(_NUM_BUCKETS))

    def __init__(self, model: DraftModel, sampler: Sampler, num_pages: int, max_num_seqs: int, max_model_len: int):
        device, spec = model.ops.device, model.spec
        num_weights = sum(math.prod(shape) for name, shape in model.tensor_shapes().items() if name != EMBEDDING)
        self.round_cost = num_weights + model.ops.platform.launch_cost
        self.caches = (model.attention.new_cache(num_pages),)
        self.caches_identity = model.identity
        self._model = model
        self._sampler = sampler
        self._tables = BlockTables(max_num_seqs, max_model_len, device)
        self._table_width = blocks_for(max_model_len)
        # By row: the draft's output for the last known token, and the arrival and position that it stands for.
        self._finals = torch.zeros(max_num_seqs, spec.hidden_size, dtype=model.ops.activation_dtype, device=device)
        self._states = torch.zeros(max_num_seqs, spec.hidden_size, device=device)
        self._stands_for: dict[int, tuple[int, int]] = {}

    def observe(self, computed: list[Computed], aux_states: tuple[Tensor, ...]) -> None:
        builder = StepBuilder(self._table_width)
        kept: list[int] = []
        for entry in computed:
            chunk, count = entry.chunk, len(entry.next_token_ids)
            builder.add(chunk, chunk.start, entry.next_token_ids, int(chunk.samples))
            kept += range(entry.first_row, entry.first_row + count)
            self._stands_for[chunk.row] = chunk.sequence.arrival, chunk.start + count if chunk.samples else -1
        if kept[-1] == len(kept) - 1:
            aux_states = tuple(state[: len(kept)] for state in aux_states)
        else:
            index = self._index(kept)
            aux_states = tuple(state.index_select(0, index) for state in aux_states)
        rows, finals, states = self._forward(builder, self._model.fuse(aux_states))
        self._finals.index_copy_(0, rows, finals)
        self._states.index_copy_(0, rows, states)

    def propose(self, drafts: list[Draft]) -> None:
        drafts = [
            it for it in drafts if self._stands_for.get(it.chunk.row) == (it.chunk.sequence.arrival, it.chunk.start)
        ]
        if not drafts:
            return
        rows = self._index([draft.chunk.row for draft in drafts])
        finals, states = self._finals.index_select(0, rows), self._states.index_select(0, rows)
        while going_on := self._extend(drafts, finals):
            if len(going_on) < len(drafts):
                drafts, states = [drafts[it] for it in going_on], states.index_select(0, self._index(going_on))
            builder = StepBuilder(self._table_width)
            for draft in drafts:
                builder.add(draft.chunk, draft.chunk.start + len(draft.token_ids) - 1, draft.token_ids[-1:], 1)
            _, finals, states = self._forward(builder, states)

    def _extend(self, drafts: list[Draft], finals: Tensor) -> list[int]:
        """Add a token to each draft, sampled with the target's random numbers. Returns those that want more."""
        token_ids, probabilities = self._sample(drafts, self._model.logits(finals))
        for draft, token_id, probability in zip(drafts, token_ids.tolist(), probabilities.tolist(), strict=True):
            draft.add(token_id, min(int(probability * _NUM_BUCKETS), _NUM_BUCKETS - 1) if 0 < probability < 2 else 0)
        return [place for place, draft in enumerate(drafts) if draft.wants_more]

    def _sample(self, drafts: list[Draft], logits: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens of the target's vocabulary, and the draft's probabilities for them."""
        target_ids, spread = self._model.target_ids, logits
        if all(draft.sampling.is_plain_greedy for draft in drafts):
            probabilities, places = logits.softmax(1).max(1)
            return places if target_ids is None else target_ids[places], probabilities
        if target_ids is not None:
            spread = logits.new_full((len(logits), self._model.spec.vocab_size), -math.inf)
            spread.index_copy_(1, target_ids, logits)
        positions = [draft.chunk.end + len(draft.token_ids) for draft in drafts]
        token_ids = self._sampler.sample_draft(spread, [draft.sampling for draft in drafts], positions)
        return token_ids, (spread.gather(1, token_ids[:, None])[:, 0] - logits.logsumexp(1)).exp_()

    def _forward(self, builder: StepBuilder, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        step = builder.upload(self._model.ops.device)
        inputs = step.inputs()
        self._tables.update(inputs)
        return inputs.output_rows, *self._model.forward(self._tables.batch(step, inputs), states, *self.caches)

    def _index(self, places: list[int]) -> Tensor:
        return upload(np.array(places, np.int64), self._model.ops.device)
