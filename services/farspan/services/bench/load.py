"""Sends a fixed number of random prompts and times the replies."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from time import perf_counter

import numpy as np
import uvloop

from farspan.rpc.startup import StartupError
from farspan.services.bench.results import BenchResult, Timing, summarize
from farspan.services.bench.targets import BenchError, open_target

_MAX_WARMUP_TOKENS = 128, 4  # in, out


@dataclass(frozen=True, slots=True)
class BenchConfig:
    """Fields are named for the flags of `farspan bench`."""

    base_url: str
    served_model_name: str | None = None
    num_prompts: int = 16
    max_concurrency: int = 1
    request_rate: float | None = None
    random_input_len: int = 128
    random_output_len: int = 64
    num_warmups: int = 1
    temperature: float = 0.0
    seed: int | None = None  # None gives new prompts each run, so that no run finds another's in the cache
    api_key: str | None = field(default=None, repr=False)
    ssl_ca_certs: str | None = None

    def __post_init__(self) -> None:
        for name in ("num_prompts", "max_concurrency", "request_rate", "random_input_len", "random_output_len"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise StartupError(f"--{name.replace('_', '-')} must be above 0, not {value}")


def run_benchmark(config: BenchConfig, on_request_done: Callable[[], None] = lambda: None) -> BenchResult:
    """Run the load to its end. Raises BenchError if the server is not there or refuses the warm-up."""
    return uvloop.run(_run(config, on_request_done))


def random_prompts(count: int, length: int, vocab_size: int, rng: np.random.Generator) -> list[list[int]]:
    """Prompts that differ from their first token on, for as long as there are enough tokens to go round."""
    low, high = vocab_size // 50, vocab_size * 9 // 10 + 1  # special tokens sit at either end
    prompts = rng.integers(low, high, size=(count, length))
    prompts[:, 0] = np.resize(rng.permutation(np.arange(low, high)), count)
    return prompts.tolist()  # type: ignore[no-any-return]


async def _run(config: BenchConfig, on_request_done: Callable[[], None]) -> BenchResult:
    async with aclosing(open_target(config.base_url, config.api_key, config.ssl_ca_certs)) as target:
        model = await target.find_model(config.served_model_name)
        rng = np.random.default_rng(None if config.seed is None else config.seed % 2**64)
        prompts = random_prompts(
            config.num_warmups + config.num_prompts, config.random_input_len, model.vocab_size, rng
        )
        options = {"model": model.name, "temperature": config.temperature, "ignore_eos": True}
        for prompt in prompts[: config.num_warmups]:
            max_tokens = min(config.random_output_len, _MAX_WARMUP_TOKENS[1])
            await target.complete(prompt[: _MAX_WARMUP_TOKENS[0]], options | {"max_tokens": max_tokens})

        timings: list[Timing] = []
        errors: list[str] = []
        slots = asyncio.Semaphore(config.max_concurrency)

        async def send(prompt: list[int]) -> None:
            async with slots:
                try:
                    timings.append(await target.complete(prompt, options | {"max_tokens": config.random_output_len}))
                except BenchError as error:
                    errors.append(str(error))
            on_request_done()

        start = perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for index, prompt in enumerate(prompts[config.num_warmups :]):
                if config.request_rate and index:
                    await asyncio.sleep(rng.exponential(1 / config.request_rate))
                tasks.create_task(send(prompt))
        return summarize(model.name, timings, errors, perf_counter() - start)
