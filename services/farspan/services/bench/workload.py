"""The requests that a run sends, and the workload of random token ids."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from farspan.services.bench.config import BenchConfig
from farspan.services.bench.results import RequestResult, Score
from farspan.services.bench.targets import Prompt, ServedModel, Target

WARMUP_OUTPUT_TOKENS = 4
_WARMUP_INPUT_TOKENS = 128


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    prompt: Prompt
    options: Mapping[str, Any]
    source: str = ""  # its place in the user's file, for an error message


@dataclass(frozen=True, slots=True)
class Plan:
    warmups: Sequence[Request]
    sessions: Sequence[Sequence[Request]]  # each request of a session waits for the one before it
    left_out: dict[str, list[int]] = field(default_factory=dict)  # a reason, and the lines that it applied to
    score: Callable[[Mapping[Request, RequestResult]], Score] | None = None  # given the requests that completed


class Workload(Protocol):
    """A source of requests. Its constructor reads its files, so a bad one is reported before anything is sent."""

    async def plan(self, target: Target, model: ServedModel) -> Plan: ...


def fresh_salt() -> dict[str, str]:
    """Options under which a file's prompts are not found in the cache of an earlier run."""
    return {"cache_salt": secrets.token_hex(16)}


def text_warmups(count: int, as_chat: bool) -> list[Request]:
    prompt: Prompt = [{"role": "user", "content": "Hello."}] if as_chat else "Hello."
    return [Request(prompt, {"max_tokens": WARMUP_OUTPUT_TOKENS})] * count


class RandomIds:
    def __init__(self, config: BenchConfig) -> None:
        self._config = config

    async def plan(self, target: Target, model: ServedModel) -> Plan:
        config = self._config
        prompts = self._prompts(config.num_warmups + config.sample_size, model.vocab_size)
        options = {"ignore_eos": True, "max_tokens": config.random_output_len}
        brief = options | {"max_tokens": min(config.random_output_len, WARMUP_OUTPUT_TOKENS)}
        warmups = [Request(prompt[:_WARMUP_INPUT_TOKENS], brief) for prompt in prompts[: config.num_warmups]]
        return Plan(warmups, [[Request(prompt, options)] for prompt in prompts[config.num_warmups :]])

    def _prompts(self, count: int, vocab_size: int) -> list[list[int]]:
        """Random prompts whose first tokens differ, while the vocabulary allows, so that none shares a prefix."""
        rng = np.random.default_rng(None if self._config.seed is None else self._config.seed % 2**64)
        low, high = vocab_size // 50, vocab_size * 9 // 10 + 1  # special tokens sit at either end
        prompts = rng.integers(low, high, size=(count, self._config.random_input_len))
        prompts[:, 0] = np.resize(rng.permutation(np.arange(low, high)), count)
        return prompts.tolist()  # type: ignore[no-any-return]
