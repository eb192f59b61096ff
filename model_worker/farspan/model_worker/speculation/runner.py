"""A speculative step: propose draft tokens, run the model over them, and keep those that it agrees with."""

from collections.abc import Sequence
from dataclasses import dataclass

from farspan.kernels.transfer import fence
from farspan.model_worker.runner.executor import Executor
from farspan.model_worker.runner.model_runner import LaunchedStep, ModelRunner
from farspan.model_worker.runner.outputs import SampledToken
from farspan.model_worker.sampling import Sampler, SamplingState
from farspan.model_worker.scheduling.sequence import Chunk
from farspan.model_worker.speculation.drafter import Computed, Draft, Drafter
from farspan.model_worker.speculation.policy import Acceptance, StepCost, best_lengths, min_acceptance
from farspan.model_worker.speculation.verification import verify


@dataclass(frozen=True, slots=True)
class _Verified:
    tokens: Sequence[Sequence[SampledToken]]

    def wait(self) -> Sequence[Sequence[SampledToken]]:
        return self.tokens


class SpeculativeRunner(ModelRunner):
    """A runner that checks draft tokens. The next step depends on how many were accepted, so steps cannot overlap."""

    can_overlap = False

    def __init__(self, executor: Executor, sampler: Sampler, drafter: Drafter, cost: StepCost, adaptive: bool) -> None:
        super().__init__(executor, sampler)
        self.drafter = drafter
        self._cost = cost
        self._adaptive = adaptive
        self._acceptance = Acceptance(drafter.prior_acceptance_rates)

    def launch(self, chunks: list[Chunk], states: list[SamplingState]) -> LaunchedStep:
        builder = self.new_step()
        drafts = self._draft(chunks, states)
        checked = {draft.chunk.row: draft.token_ids[:length] for draft, length in drafts}
        for chunk in chunks:
            builder.add_chunk(chunk, checked.get(chunk.row, ()))
        result = self.executor.run(builder.upload(self.device))
        scored = self.score_prompts(builder)

        sampling = [chunk for chunk in chunks if chunk.samples]
        draft_ids = [checked.get(chunk.row, []) for chunk in sampling]
        tokens = []
        if result.logits is None:
            fence(self.device)()  # the engine times the step
        else:
            tokens = verify(self.sampler, result.logits, states, [chunk.end for chunk in sampling], draft_ids)
        sampled_ids = {
            chunk.row: [token.token_id for token in own] for chunk, own in zip(sampling, tokens, strict=True)
        }
        for draft, _ in drafts:
            self._acceptance.record(draft, sampled_ids[draft.chunk.row])

        computed, first_row = [], 0
        for chunk in chunks:
            known = chunk.sequence.token_ids[chunk.start + 1 : chunk.end + 1].tolist()
            computed.append(Computed(chunk, first_row, known + sampled_ids.get(chunk.row, [])))
            first_row += chunk.end - chunk.start + len(checked.get(chunk.row, ()))
        if self.executor.model.is_recurrent:
            self._accept_drafts(sampling, sampled_ids)
        self.drafter.observe(computed, result.aux_hidden_states)
        return LaunchedStep(chunks, _Verified(tokens), [len(drafted) for drafted in draft_ids], scored)

    def _accept_drafts(self, chunks: list[Chunk], sampled_ids: dict[int, list[int]]) -> None:
        """A step leaves a recurrent state before its drafts, so rejected ones need no undoing."""
        if accepting := [chunk for chunk in chunks if len(sampled_ids[chunk.row]) > 1]:
            builder = self.new_step()
            for chunk in accepting:
                builder.add(chunk, chunk.end, sampled_ids[chunk.row][:-1], 0)
            self.executor.accept_drafts(builder.upload(self.device))

    def _draft(self, chunks: list[Chunk], states: list[SamplingState]) -> list[tuple[Draft, int]]:
        """The decodes' drafts, and how much of each to check."""
        sampling = zip((chunk for chunk in chunks if chunk.samples), states, strict=True)
        decodes = [(chunk, state) for chunk, state in sampling if chunk.num_lookahead_tokens and state.may_draft]
        if not decodes:
            return []
        num_tokens = sum(chunk.end - chunk.start for chunk in chunks)
        times = self._cost.times(chunks, sum(chunk.num_lookahead_tokens for chunk, _ in decodes))
        threshold = min_acceptance(times, num_tokens, len(decodes), self.drafter.round_cost) if self._adaptive else 0.0
        drafts = [Draft(it, state, self._acceptance.acceptance_rates(it.sequence), threshold) for it, state in decodes]
        self.drafter.propose([draft for draft in drafts if draft.wants_more])
        lengths = [len(draft.token_ids) for draft in drafts]
        if self._adaptive and any(lengths):
            lengths = best_lengths(drafts, times, num_tokens)
        return list(zip(drafts, lengths, strict=True))
