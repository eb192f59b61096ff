"""A request's sampling settings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

MAX_TOP_LOGPROBS = 20


class Matcher(Protocol):
    """Follows one output through a grammar."""

    def accept(self, token_id: int) -> bool:
        """Whether the output can go on after this token."""

    def fill(self, bits: NDArray[np.int32]) -> None:
        """Set bit `t % 32` of word `t // 32` for each token `t` that may come next, or raise `RuntimeError`."""


class Grammar(Protocol):
    def start(self, stop_token_ids: Sequence[int]) -> Matcher:
        """A matcher that allows the stop tokens wherever the output may end."""


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """The defaults draw from the model's own distribution."""

    temperature: float = 1.0
    top_k: int = 0  # 0: off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on tokens of the prompt and the output
    presence_penalty: float = 0.0  # on tokens of the output
    frequency_penalty: float = 0.0  # on tokens of the output
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0  # taken modulo 2**64
    min_tokens: int = 0  # no stop token is drawn until the output is this long
    max_tokens: int = 16
    stop_token_ids: tuple[int, ...] = ()  # the model's end-of-sequence tokens included
    num_logprobs: int | None = None  # None: no logprobs; n: the drawn token's, and those of the n likeliest
    grammar: Grammar | None = None  # what the whole output must match

    def check(self, vocab_size: int) -> None:
        """Raise `ValueError`, naming the field, for a setting that cannot be sampled with."""
        rules = (
            ("temperature", 0 <= self.temperature < math.inf, "finite and at least 0"),
            ("top_k", self.top_k >= 0, "at least 0"),
            ("top_p", 0 <= self.top_p <= 1, "between 0 and 1"),
            ("min_p", 0 <= self.min_p <= 1, "between 0 and 1"),
            ("repetition_penalty", 0 < self.repetition_penalty < math.inf, "finite and above 0"),
            ("presence_penalty", -2 <= self.presence_penalty <= 2, "between -2 and 2"),
            ("frequency_penalty", -2 <= self.frequency_penalty <= 2, "between -2 and 2"),
            ("min_tokens", self.min_tokens >= 0, "at least 0"),
            ("num_logprobs", 0 <= (self.num_logprobs or 0) <= MAX_TOP_LOGPROBS, f"between 0 and {MAX_TOP_LOGPROBS}"),
        )
        for name, holds, expected in rules:
            if not holds:
                raise ValueError(f"{name} must be {expected}, got {getattr(self, name)}")
        for bias in self.logit_bias.values():
            if not -100 <= bias <= 100:
                raise ValueError(f"logit_bias values must be between -100 and 100, got {bias}")
        for name, token_ids in (("logit_bias", self.logit_bias), ("stop_token_ids", self.stop_token_ids)):
            for token_id in token_ids:
                if not 0 <= token_id < vocab_size:
                    raise ValueError(f"{name} holds token {token_id}, outside the vocabulary of {vocab_size}")
