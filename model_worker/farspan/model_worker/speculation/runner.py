"""A step with drafts: guess, run the model over the guesses, and keep what it agrees with."""

from collections.abc import Sequence
from dataclasses import dataclass

from farspan.kernels.transfer import fence
from farspan.model_worker.config.speculative import SpeculativeConfig
from farspan.model_worker.runner.executor import Executor
from farspan.model_worker.runner.model_runner import LaunchedStep, Runner
from farspan.model_worker.runner.outputs import Draw
from farspan.model_worker.sampling import Sampler, SamplingState
from farspan.model_worker.scheduling.scheduler import Scheduler
from farspan.model_worker.scheduling.sequence import Chunk
from farspan.model_worker.speculation.drafter import Computed, Draft, Drafter
from farspan.model_worker.speculation.policy import Acceptance, StepCost, best_lengths, min_survival
from farspan.model_worker.speculation.verification import verify


@dataclass(frozen=True, slots=True)
class _Drawn:
    draws: Sequence[Sequence[Draw]]

    def wait(self) -> Sequence[Sequence[Draw]]:
        return self.draws


class SpeculativeRunner(Runner):
    """The next step depends on how much was accepted, so each step is waited for, and steps cannot overlap."""

    can_overlap = False

    def __init__(
        self,
        executor: Executor,
        sampler: Sampler,
        scheduler: Scheduler,
        drafter: Drafter,
        cost: StepCost,
        config: SpeculativeConfig,
    ) -> None:
        super().__init__(executor, sampler)
        self.drafter = drafter
        self.caches, self.caches_identity = drafter.caches, drafter.caches_identity
        self._scheduler = scheduler
        self._cost = cost
        self._config = config
        self._acceptance = Acceptance(drafter.prior_chances)

    def launch(self, chunks: list[Chunk], states: list[SamplingState]) -> LaunchedStep:
        builder = self.new_step()
        drafts = self._draft(chunks, states)
        checked = {draft.chunk.row: draft.token_ids[:length] for draft, length in drafts}
        roomier = {draft.chunk.row: draft.chunk for draft, _ in drafts}
        chunks = [roomier.get(chunk.row, chunk) for chunk in chunks]
        for chunk in chunks:
            builder.add_chunk(chunk, checked.get(chunk.row, ()))
        result = self.executor.run(builder.upload(self.device))

        sampling = [chunk for chunk in chunks if chunk.samples]
        guesses = [checked.get(chunk.row, []) for chunk in sampling]
        draws = []
        if result.logits is None:
            fence(self.device)()  # the engine times the step
        else:
            draws = verify(self.sampler, result.logits, states, [chunk.end for chunk in sampling], guesses)
        drawn_ids = {chunk.row: [draw.token_id for draw in own] for chunk, own in zip(sampling, draws, strict=True)}
        for draft, _ in drafts:
            self._acceptance.record(draft, drawn_ids[draft.chunk.row])

        computed, first_row = [], 0
        for chunk in chunks:
            known = chunk.sequence.token_ids[chunk.start + 1 : chunk.end + 1].tolist()
            computed.append(Computed(chunk, first_row, known + drawn_ids.get(chunk.row, [])))
            first_row += chunk.end - chunk.start + len(checked.get(chunk.row, ()))
        self.drafter.observe(computed, result.taps)
        return LaunchedStep(chunks, _Drawn(draws), [len(guess) for guess in guesses])

    def _draft(self, chunks: list[Chunk], states: list[SamplingState]) -> list[tuple[Draft, int]]:
        """The streams' drafts, and how much of each to check."""
        sampling = zip((chunk for chunk in chunks if chunk.samples), states, strict=True)
        streams = [(it, state) for it, state in sampling if it.sequence.num_prompt_tokens <= it.start == it.end - 1]
        streams = [(it, state) for it, state in streams if not (state.constraint and state.constraint.is_costly)]
        num_tokens = sum(chunk.end - chunk.start for chunk in chunks)
        spare = self._scheduler.budget.max_tokens - num_tokens
        if not streams or not (limit := min(self._config.num_speculative_tokens, spare // len(streams))):
            return []
        times, threshold = self._cost.times(chunks, limit * len(streams)), 0.0
        if self._config.adaptive:
            threshold = min_survival(times, num_tokens, len(streams), self.drafter.round_cost)
        drafts = []
        for chunk, state in streams:
            roomy, room = self._scheduler.make_room(chunk, limit)
            drafts.append(Draft(roomy, state, room, self._acceptance.chances(chunk.sequence), threshold))
        self.drafter.propose([draft for draft in drafts if draft.wants_more])
        lengths = [len(draft.token_ids) for draft in drafts]
        if self._config.adaptive and any(lengths):
            lengths = best_lengths(drafts, times, num_tokens)
        return list(zip(drafts, lengths, strict=True))
