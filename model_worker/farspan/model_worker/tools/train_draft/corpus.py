"""The model's own replies, with the hidden states and the distributions behind them."""

import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from farspan.model_worker.engine.core import Engine
from farspan.model_worker.engine.request import FinishReason, Output, Request
from farspan.model_worker.runner.executor import Executor
from farspan.model_worker.sampling import Sampler, SamplingParams
from farspan.model_worker.sampling.params import MAX_TOP_LOGPROBS
from farspan.model_worker.scheduling import sequence as scheduling
from farspan.model_worker.speculation.draft_model import DraftModel, LoadedTarget
from farspan.model_worker.speculation.drafter import Computed, Draft
from farspan.model_worker.speculation.methods import WithoutModel

_TEMPERATURES = (0.0, 0.7)  # by turns, on a prompt's first use; after that a greedy reply would be a repeat


@dataclass(frozen=True, slots=True)
class Example:
    token_ids: Tensor  # [length] int64: the prompt, then the reply
    num_prompt_tokens: int
    aux_states_offset: int  # in the corpus's file, of [length - 1, aux layers * hidden] bfloat16
    top_token_ids: Tensor  # [reply, MAX_TOP_LOGPROBS] int32: what the model thought of each token of the reply
    top_logprobs: Tensor  # [reply, MAX_TOP_LOGPROBS] float32


class Corpus:
    """The training examples. Their hidden states outgrow memory, so they lie in a temporary file in `folder`."""

    def __init__(self, folder: Path, aux_states_width: int) -> None:
        self.examples: list[Example] = []
        self._aux_states_width = aux_states_width
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def add(self, prompt_ids: Sequence[int], reply: Output, aux_states: Tensor) -> None:
        token_ids = torch.tensor([*prompt_ids, *reply.token_ids])
        top_ids = torch.tensor([entry.top_token_ids for entry in reply.logprobs], dtype=torch.int32)
        top_logprobs = torch.tensor([entry.top_logprobs for entry in reply.logprobs])
        self.examples.append(Example(token_ids, len(prompt_ids), self._file.seek(0, 2), top_ids, top_logprobs))
        self._file.write(aux_states.view(torch.int16).numpy().tobytes())

    def aux_states(self, example: Example) -> Tensor:
        values = np.empty((len(example.token_ids) - 1, self._aux_states_width), np.int16)
        self._file.seek(example.aux_states_offset)
        self._file.readinto(values.data)
        return torch.from_numpy(values).view(torch.bfloat16)


class AuxRecorder(WithoutModel):
    """A `Method` that drafts nothing, and keeps the aux hidden states. Its engine must compute every token."""

    prior_acceptance_rates = (0.0,)
    round_cost = 0.0

    def __init__(self, aux_layers: tuple[int, ...], borrowed: Iterable[str]) -> None:
        self.aux_layers = aux_layers
        self.tensors = dict.fromkeys(borrowed, torch.empty(0))  # the target's, by name
        self._aux_states: dict[scheduling.Sequence, list[Tensor]] = {}

    def load(self, model: DraftModel | None, target: LoadedTarget) -> None:
        self.tensors = {name: target.read_whole(name).to("cpu", torch.float32, copy=True) for name in self.tensors}

    def new_drafter(self, executor: Executor, sampler: Sampler) -> "AuxRecorder":
        return self

    def propose(self, drafts: list[Draft]) -> None:
        """Propose nothing."""

    def observe(self, computed: list[Computed], aux_states: tuple[Tensor, ...]) -> None:
        joined = torch.cat(aux_states, dim=1).to("cpu", torch.bfloat16)
        for entry in computed:
            if entry.chunk.start == 0:  # perhaps again, after a preemption
                self._aux_states[entry.chunk.sequence] = []
            rows = joined[entry.first_row : entry.first_row + len(entry.next_token_ids)]
            self._aux_states[entry.chunk.sequence].append(rows)

    def take(self, token_ids: list[int]) -> Tensor:
        """The aux hidden states of a sequence that has ended with these tokens."""
        ended = (it for it in self._aux_states if it.row < 0 and it.token_ids.tolist() == token_ids)
        return torch.cat(self._aux_states.pop(next(ended)))


def replies(
    engine: Engine, prompts: Sequence[Sequence[int]], params: SamplingParams, max_replies: int | None, deadline: float
) -> Iterator[tuple[Sequence[int], Output]]:
    """Answers the prompts, again and again. Replies that have begun by the `time.monotonic()` deadline are finished."""
    requests = islice(_requests(prompts, params), max_replies)
    running: dict[object, Output] = {}
    has_time = True
    while True:
        for request in islice(requests, engine.runner.executor.max_num_seqs - len(running) if has_time else 0):
            engine.add(request)
            running[request.id] = Output(request.id)
        if not running:
            return
        has_time = time.monotonic() < deadline
        for output in engine.step():
            reply = running[output.request_id]
            reply.token_ids += output.token_ids
            reply.logprobs += output.logprobs
            if output.finish_reason is not None:
                assert isinstance(output.request_id, int)
                del running[output.request_id]
                if output.finish_reason is not FinishReason.SAMPLING_FAILED:
                    yield prompts[output.request_id % len(prompts)], reply


def _requests(prompts: Sequence[Sequence[int]], params: SamplingParams) -> Iterator[Request]:
    for number in count():
        temperature = _TEMPERATURES[number % 2 if number < len(prompts) else -1]
        settings = replace(params, temperature=temperature, seed=params.seed + number, num_logprobs=MAX_TOP_LOGPROBS)
        yield Request(number, prompts[number % len(prompts)], settings)
