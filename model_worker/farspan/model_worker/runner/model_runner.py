"""From a planned step to its sampled tokens: a forward pass and one call of the sampler."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from farspan.kv_store.block_pool import blocks_for
from farspan.model_worker.runner.executor import Executor
from farspan.model_worker.runner.input_batch import StepBuilder
from farspan.model_worker.runner.outputs import AsyncSamplerOutput, SampledToken
from farspan.model_worker.runner.prompt_logprobs import ScoredSlice, score_chunk
from farspan.model_worker.sampling import Sampler, SamplingState
from farspan.model_worker.scheduling.sequence import Chunk


class SamplerOutput(Protocol):
    def wait(self) -> Sequence[Sequence[SampledToken]]:
        """The new tokens of each chunk that samples. All but a chunk's last have been computed, as accepted drafts."""


@dataclass(frozen=True, slots=True)
class LaunchedStep:
    chunks: list[Chunk]
    sampled: SamplerOutput
    num_drafted: Sequence[int] = ()  # for each chunk that samples, if any has a draft
    scored: Sequence[ScoredSlice] = ()


class ModelRunner:
    """Runs a step and samples one token for each chunk that needs one. It never waits for the device."""

    can_overlap = True

    def __init__(self, executor: Executor, sampler: Sampler) -> None:
        self.executor = executor
        self.sampler = sampler
        self.device = executor.model.ops.device
        self._last_sampled = torch.zeros(executor.max_num_seqs, dtype=torch.int64, device=self.device)

    def new_step(self) -> StepBuilder:
        self.executor.model.ops.platform.activate()  # building a step may run the vision tower
        return StepBuilder(blocks_for(self.executor.max_model_len))

    def launch(self, chunks: list[Chunk], states: list[SamplingState]) -> LaunchedStep:
        """Queue a step on the device. `states` are those of the chunks that sample."""
        builder = self.new_step()
        for chunk in chunks:
            builder.add_chunk(chunk)
        step = builder.upload(self.device)
        inputs = step.inputs()
        if len(inputs.prev_sampled_rows):
            inputs.token_ids.scatter_(
                0, inputs.placeholder_indices, self._last_sampled.index_select(0, inputs.prev_sampled_rows)
            )
        logits, sampled = self.executor.run(step).logits, None
        if logits is not None:
            sampled = self.sampler.sample(logits, states, [chunk.end for chunk in chunks if chunk.samples])
            self._last_sampled.scatter_(0, inputs.select_sampled(inputs.output_rows), sampled.token_ids)
        scored = self.score_prompts(builder)
        return LaunchedStep(chunks, AsyncSamplerOutput(sampled, self.device), scored=scored)

    def score_prompts(self, builder: StepBuilder) -> list[ScoredSlice]:
        return [it for chunk, first in builder.scored for it in score_chunk(self.executor, self.sampler, chunk, first)]
