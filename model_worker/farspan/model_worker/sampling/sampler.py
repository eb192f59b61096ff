"""The sampler. It is called once a step, and waits for the device only to read a grammar's last token."""

import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from farspan.kernels.interface import Ops
from farspan.kernels.interface import sampling_settings as columns
from farspan.kernels.interface.sampling_settings import Settings, settings_row
from farspan.kernels.transfer import Download
from farspan.model_worker.sampling.constraint import Constraint, mask_rows
from farspan.model_worker.sampling.logit_bias import Bias, add_biases, bias_of
from farspan.model_worker.sampling.min_tokens import StopBan, stop_ban_of
from farspan.model_worker.sampling.params import SamplingParams
from farspan.model_worker.sampling.penalties import TokenHistory, effective_repetition_penalty, has_penalties
from farspan.model_worker.sampling.seeds import draw_keys
from farspan.model_worker.sampling.temperature import effective_temperature


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class SamplingState:
    """One request's part of the sampler. Dropping the last reference frees what it holds on the device."""

    row: bytes  # its row of the settings table, without the random key
    seed: int
    bias: Bias | None
    stop_ban: StopBan | None
    constraint: Constraint | None
    is_stateful: bool  # whether a sampled token changes the next, through penalties or a grammar
    is_plain_greedy: bool  # greedy, with no penalty or bias

    def is_ready(self) -> bool:
        """False while a thread computes its next grammar mask, which this may start."""
        return not (self.constraint and self.constraint.is_busy())

    @property
    def may_draft(self) -> bool:
        """False while its grammar masks are too slow to compute several in a step."""
        return not (self.constraint and self.constraint.is_costly)

    @property
    def is_dead_end(self) -> bool:
        return self.constraint is not None and self.constraint.is_dead_end


@dataclass(frozen=True, slots=True)
class Sampled:
    """A step's results, on the device. The last three are None unless some row asked for logprobs.

    Logprobs are finite and those of the model's own distribution. Only what a row asked for is meaningful: its
    entry of `logprobs`, and its first `num_logprobs` top entries, likeliest first, ties going to the lowest id.
    """

    token_ids: Tensor  # [rows] int64, in the vocabulary even where the row failed
    failed: Tensor  # [rows] bool: the logits held NaN or +inf, or every token was masked
    logprobs: Tensor | None = None  # [rows] float32
    top_token_ids: Tensor | None = None  # [rows, the largest num_logprobs] int32
    top_logprobs: Tensor | None = None  # [rows, the largest num_logprobs] float32


class Sampler:
    """Samples a token for each row. A row's result depends only on its own logits, state and position."""

    def __init__(self, vocab_size: int, ops: Ops) -> None:
        self._vocab_size = vocab_size
        self._platform, self._device, self._kernels = ops.platform, ops.device, ops.sampling
        self._history = TokenHistory(vocab_size, self._device)
        self._mask_threads = ThreadPoolExecutor(2, "masks")

    def start(self, params: SamplingParams, prompt_ids: ArrayLike, output_ids: ArrayLike = ()) -> SamplingState:
        """The state of a request that has produced `output_ids` so far. Raises `ValueError` for bad settings."""
        params.check(self._vocab_size)
        prompt, output = np.asarray(prompt_ids, np.int64), np.asarray(output_ids, np.int64)
        row = settings_row(
            effective_temperature(params.temperature), min(params.top_k, self._vocab_size), params.top_p, params.min_p
        )
        if params.num_logprobs is not None:
            row[columns.NUM_LOGPROBS] = min(params.num_logprobs, self._vocab_size)
        slot = 0
        if has_penalties(params):
            slot = self._history.acquire(self._in_vocabulary(prompt), self._in_vocabulary(output))
            row[columns.HISTORY_SLOT] = slot
            row[columns.REPETITION] = effective_repetition_penalty(params.repetition_penalty)
            row[columns.PRESENCE] = params.presence_penalty
            row[columns.FREQUENCY] = params.frequency_penalty
        constraint = None
        if params.grammar:
            matcher = params.grammar.start(params.stop_token_ids)
            constraint = Constraint(matcher, output.tolist(), self._vocab_size, self._mask_threads)
        bias, stop_ban = bias_of(params.logit_bias), stop_ban_of(params, len(prompt))
        state = SamplingState(
            row.tobytes(),
            params.seed % 2**64,
            bias,
            stop_ban,
            constraint,
            is_stateful=bool(slot or constraint),
            is_plain_greedy=not (row[columns.TEMPERATURE] or slot or bias),
        )
        if slot:
            weakref.finalize(state, self._history.release, slot)
        return state

    def sample(self, logits: Tensor, states: Sequence[SamplingState], positions: Sequence[int]) -> Sampled:
        """Sample a token from each row of float32 `logits` [rows, vocabulary], which are left as they are.

        `positions` are where the sampled tokens will stand in their sequences: the prompt's length, for a request's
        first. Each token joins its state's history, so a request that discards one needs a new state.
        """
        assert logits.shape == (len(states), self._vocab_size) and logits.dtype == torch.float32
        if not states:
            return Sampled(logits.new_empty(0, dtype=torch.int64), logits.new_empty(0, dtype=torch.bool))
        logits = logits.contiguous()
        constraints = [(row, state.constraint) for row, state in enumerate(states) if state.constraint]
        table, settings, token_ids, failed = self._sample(logits, states, positions, constraints)
        if table[:, columns.HISTORY_SLOT].any():
            self._history.record(settings, token_ids)
        if constraints:
            sampled = Download([token_ids], self._device)
            for row, constraint in constraints:
                constraint.record(sampled, row)

        width = int(table[:, columns.NUM_LOGPROBS].max())
        if width < 0:
            return Sampled(token_ids, failed)
        return Sampled(token_ids, failed, *self._kernels.logprobs(logits, settings, token_ids, width))

    def score(self, logits: Tensor, token_ids: Tensor, num_top: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Given tokens' logprobs and each row's top ids and logprobs, as `sample` has them, then the tokens' ranks."""
        table = np.tile(settings_row(), (len(logits), 1))
        table[:, columns.NUM_LOGPROBS] = width = min(num_top, self._vocab_size)
        settings = Settings.from_host(table, self._vocab_size, self._device)
        ranks = (logits > logits.gather(1, token_ids[:, None])).sum(dim=1, dtype=torch.int32) + 1
        return *self._kernels.logprobs(logits, settings, token_ids, width), ranks

    def sample_draft(self, logits: Tensor, states: Sequence[SamplingState], positions: Sequence[int]) -> Tensor:
        """Sample as `sample` does, with the same random numbers, but with no grammar and no change to any state."""
        return self._sample(logits, states, positions, [])[2]

    def warm_up(self, max_rows: int) -> None:
        """Compile or load every kernel, so that no request waits for one. GPU tiles differ for few rows and many."""
        params = SamplingParams(top_p=0.5, repetition_penalty=1.1, num_logprobs=1)
        state = self.start(params, [0])
        for rows in {1, max_rows if self._platform.compiles_each_size else 1}:
            self.sample(torch.zeros(rows, self._vocab_size, device=self._device), [state] * rows, [1] * rows)

    def _sample(
        self,
        logits: Tensor,
        states: Sequence[SamplingState],
        positions: Sequence[int],
        constraints: Sequence[tuple[int, Constraint]],
    ) -> tuple[NDArray[np.float64], Settings, Tensor, Tensor]:
        """The rows' settings on the host and on the device, their tokens, and which of them failed."""
        table = np.frombuffer(bytearray().join([state.row for state in states])).reshape(len(states), -1)
        table[:, columns.KEY : columns.KEY + 2] = draw_keys([state.seed for state in states], positions)
        settings = Settings.from_host(table, self._vocab_size, self._device)
        biases = _biases(states, positions)
        edited = logits.clone() if biases or constraints else logits
        if biases:
            add_biases(edited, biases)
        if constraints:
            mask_rows(edited, constraints)
        if table[:, columns.HISTORY_SLOT].any():
            edited = self._kernels.penalize(edited, settings, self._history.counts)
        return table, settings, *self._kernels.draw(edited, settings)

    def _in_vocabulary(self, token_ids: NDArray[np.int64]) -> NDArray[np.int64]:
        if len(token_ids) and not 0 <= token_ids.min() <= token_ids.max() < self._vocab_size:
            raise ValueError(f"token ids must be in the vocabulary of {self._vocab_size}")
        return token_ids


def _biases(states: Sequence[SamplingState], positions: Sequence[int]) -> list[tuple[int, Bias]]:
    biases = [(row, state.bias) for row, state in enumerate(states) if state.bias]
    for row, state in enumerate(states):
        if state.stop_ban and positions[row] < state.stop_ban.end_position:
            biases.append((row, state.stop_ban.bias))
    return biases
