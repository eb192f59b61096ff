"""The whole engine on three of M3's sparse layers at their real size, with random weights."""

import gc
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.gpu.sizes import sized
from benchmarks.gpu.timing import Result
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.engine.core import Engine
from farspan.model_worker.engine.request import Request
from farspan.model_worker.sampling import SamplingParams
from farspan.model_worker.startup.build_engine import start_engine

MODEL = Path(__file__).parents[1] / "models" / sized("m3-slice", "m3-tiny")
STEPS = sized(50, 2)
SETTINGS: dict[str, Any] = {"load_format": "dummy", "max_num_batched_tokens": sized(None, 256)}


def _prefill_s(engine: Engine, streams: int, length: int) -> float:
    """Start requests that decode until they are cancelled, and return when all have a token."""
    random = np.random.default_rng(streams * length)
    for stream in range(streams):
        prompt = random.integers(engine.info.vocab_size, size=length).tolist()
        engine.add(Request(stream, prompt, SamplingParams(top_p=0.95, seed=stream, max_tokens=1000)))
    start, waiting = time.perf_counter(), set(range(streams))
    while waiting:
        waiting.difference_update(output.request_id for output in engine.step())
    return time.perf_counter() - start


def _step_s(engine: Engine) -> float:
    start = time.perf_counter()
    for _ in range(STEPS):
        engine.step()
    return (time.perf_counter() - start) / STEPS


def _decode(engine: Engine, streams: int, name: str, target: float | None = None) -> Result:
    """The fraction of a step's wall time in which a kernel runs. Profiling slows the host, so it is done separately."""
    _step_s(engine)
    step_s = _step_s(engine)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _step_s(engine)
        torch.cuda.synchronize()
    busy_s = sum(event.self_device_time_total for event in profile.key_averages()) / 1e6 / STEPS
    for stream in range(streams):
        engine.cancel(stream)
    return Result(f"GPU busy, {name}", f"{step_s * 1e3:.2f} ms a step", 100 * busy_s / step_s, "%", target)


def _run(enforce_eager: bool) -> Iterator[Result]:
    config = WorkerConfig(str(MODEL), "cuda", max_num_seqs=64, enforce_eager=enforce_eager, **SETTINGS)
    engine, mode = start_engine(config), "eager" if enforce_eager else "graphs"
    for streams in (1, 64):
        _prefill_s(engine, streams, sized(4096, 16))
        yield _decode(engine, streams, f"batch {streams} at 4K, {mode}")
    if not enforce_eager:
        length = engine.info.max_model_len - 1000
        seconds = _prefill_s(engine, 1, length)
        result = _decode(engine, 1, "batch 1 at 1M, graphs", 90)
        yield replace(result, detail=f"{result.detail}, after prefilling {length:,} tokens in {seconds:.1f} s")


def measure() -> Iterator[Result]:
    for enforce_eager in (False, True):
        gc.collect()
        torch.cuda.empty_cache()
        yield from _run(enforce_eager)
