"""A request's sampling parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from farspan.common.sampling_ranges import BIAS_RANGE, MAX_LOGPROBS, SAMPLING_RANGES

MAX_TOP_LOGPROBS = MAX_LOGPROBS


class Matcher(Protocol):
    """One output's state in a grammar."""

    is_slow: bool  # any of its masks may take tens of milliseconds

    def accept(self, token_id: int) -> bool:
        """Whether the output can go on after this token."""

    def fill(self, bits: NDArray[np.int32]) -> None:
        """Set bit `t % 32` of word `t // 32` for each token `t` that may come next, or raise `RuntimeError`."""


class Grammar(Protocol):
    def start(self, stop_token_ids: Sequence[int]) -> Matcher:
        """A matcher that allows the stop tokens wherever the output may end."""


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How one request's tokens are sampled. The defaults leave the model's distribution unchanged."""

    temperature: float = 1.0
    top_k: int = 0  # 0: off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on tokens of the prompt and the output
    presence_penalty: float = 0.0  # on tokens of the output
    frequency_penalty: float = 0.0  # on tokens of the output
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0  # taken modulo 2**64
    min_tokens: int = 0  # no stop token is sampled until the output is this long
    max_tokens: int = 16
    stop_token_ids: tuple[int, ...] = ()  # the model's end-of-sequence tokens included
    num_logprobs: int | None = None  # None: no logprobs; n: the sampled token's, and those of the n likeliest
    num_prompt_logprobs: int | None = None  # likewise, for each of the prompt's tokens but the first
    grammar: Grammar | None = None  # what the whole output must match

    def check(self, vocab_size: int) -> None:
        """Raise `ValueError`, naming the field, for a value outside its range."""
        checks = [(name, getattr(self, name), it) for name, it in SAMPLING_RANGES.items() if hasattr(self, name)]
        counts = ("num_logprobs", "num_prompt_logprobs")
        checks += [(name, getattr(self, name) or 0, SAMPLING_RANGES["logprobs"]) for name in counts]
        biases = np.fromiter(self.logit_bias.values(), np.float64)
        checks += [("logit_bias", float(it), BIAS_RANGE) for it in (biases.min(initial=0), biases.max(initial=0))]
        for name, value, allowed in checks:
            if problem := allowed.problem(value):
                raise ValueError(f"{name} {problem}")
        for name, token_ids in (("logit_bias", self.logit_bias), ("stop_token_ids", self.stop_token_ids)):
            for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
                if not 0 <= token_id < vocab_size:
                    raise ValueError(f"{name} holds token {token_id}, outside the vocabulary of {vocab_size}")
