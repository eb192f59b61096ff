"""The host tier, on three of M3's sparse layers at their real size with random weights."""

import gc
import time
from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.gpu.engine import MODEL, SETTINGS
from benchmarks.gpu.sizes import sized
from benchmarks.gpu.timing import Result
from farspan.kernels.formats.row_major import RowMajorSizes
from farspan.kernels.platforms import platform_of
from farspan.model_worker.config.worker import GIB, WorkerConfig
from farspan.model_worker.engine.core import Engine
from farspan.model_worker.engine.request import Request
from farspan.model_worker.sampling import SamplingParams
from farspan.model_worker.startup.build_engine import start_engine
from farspan.model_worker.startup.checkpoint import open_checkpoint, rank_parts

PAGES = sized(1024, 40)
PROMPT_TOKENS = (PAGES - 1) * 128 + 1
DECODE_TOKENS = 100


def _start(share: float) -> Engine:
    """The device has room for one prompt, and the host for three."""
    gc.collect()
    torch.cuda.empty_cache()
    probe = WorkerConfig(str(MODEL), kv_offloading_size=1, kv_resident_share=share)
    parts = rank_parts(open_checkpoint(probe, weights=False), probe)
    footprint = parts.footprint(RowMajorSizes(torch.bfloat16), 2, platform_of(torch.device("cpu")))
    config = WorkerConfig(
        str(MODEL),
        "cuda",
        max_num_seqs=8,
        kv_cache_memory_bytes=PAGES * footprint.page_bytes,
        kv_offloading_size=3 * PAGES * footprint.block_bytes / GIB,
        kv_resident_share=share,
        **SETTINGS,
    )
    return start_engine(config)


def _seconds(engine: Engine, seed: int, max_tokens: int = 1) -> float:
    prompt = np.random.default_rng(seed).integers(engine.info.vocab_size, size=PROMPT_TOKENS)
    start = time.perf_counter()
    engine.generate([Request(seed, prompt, SamplingParams(seed=seed, max_tokens=max_tokens))])
    return time.perf_counter() - start


def _step_s(engine: Engine) -> float:
    return (_seconds(engine, 0, 1 + DECODE_TOKENS) - _seconds(engine, 0)) / DECODE_TOKENS


def measure() -> Iterator[Result]:
    engine = _start(1.0)
    cold_s, _, restored_s = (_seconds(engine, seed) for seed in (0, 1, 0))
    detail = f"{restored_s:.2f} s, cold prefill {cold_s:.2f} s"
    yield Result("First token at 128K, from the host tier", detail, cold_s / restored_s, "x")
    resident_s = _step_s(engine)
    del engine
    engine = _start(0.1)
    prefill_s = _seconds(engine, 0)
    yield Result("Prefill of 128K, a tenth resident", f"{prefill_s:.2f} s", 100 * cold_s / prefill_s, "%")
    paged_s = _step_s(engine)
    detail = f"{paged_s * 1e3:.2f} ms a step, all resident with graphs {resident_s * 1e3:.2f} ms"
    yield Result("Decode at 128K, a tenth resident", detail, 100 * resident_s / paged_s, "%")
