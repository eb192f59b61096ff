"""Small engines, and a view of the logits that they sample from."""

import math
import random

import torch

from farspan.checkpoint.files import read_json
from farspan.kernels.interface import GraphCapture
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.engine.request import Request
from farspan.model_worker.models.registry import build_model, model_spec
from farspan.model_worker.sampling import SamplingParams
from farspan.model_worker.startup.build_engine import start_engine


def small_engine(folder, ops=None, *, num_pages=64, overlap=None, **settings):
    """An engine with a cache of `num_pages`. A folder with no weights gets random ones."""
    settings = {"device": "cpu", "dtype": "float32", "max_num_seqs": 8, **settings}
    value_bytes = (ops.dtype if ops else getattr(torch, settings["dtype"])).itemsize
    caches = build_model(model_spec(read_json(folder / "config.json"))).cache_specs()
    page_bytes = sum(cache.values_per_token for cache in caches) * 128 * value_bytes
    load_format = "auto" if any(folder.glob("*.safetensors")) else "dummy"
    config = WorkerConfig(
        str(folder), load_format=load_format, kv_cache_memory_bytes=num_pages * page_bytes, **settings
    )
    engine = start_engine(config, ops, overlap=overlap, warm_up=False)
    engine.scheduler.budget.cost_per_second = math.inf  # so that the clock has no say in where chunks are cut
    return engine


def pad_as_cuda_graphs_do(engine, max_num_tokens):
    engine.runner.executor._executor.capture_graphs(GraphCapture(lambda forward: forward, True), max_num_tokens)


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(3, 512), k=count)


def seeded(number, prompt_ids, **settings):
    """A request whose id is its seed. It asks for logprobs, so equal outputs mean equal logits."""
    settings = {"max_tokens": 6, "num_logprobs": 5, **settings}
    return Request(number, prompt_ids, SamplingParams(seed=number, **settings))


def answers(outputs):
    """What must not depend on how the work was cut."""
    return {key: (output.token_ids, output.logprobs, output.finish_reason) for key, output in outputs.items()}


def generate_with_logits(engine, requests):
    """The outputs, and each request's logits [draws, vocabulary] by its seed. The last draw may be a discarded one."""
    sampler, rows = engine.runner.sampler, {}
    sample = sampler.sample

    def recording(logits, states, positions):
        for row, state in zip(logits, states, strict=True):
            rows.setdefault(state.seed, []).append(row.clone())
        return sample(logits, states, positions)

    sampler.sample = recording
    try:
        outputs = engine.generate(requests)
    finally:
        del sampler.sample
    return outputs, {seed: torch.stack(drawn).cpu() for seed, drawn in rows.items()}


def relative_errors(logits, expected):
    """Each row's RMS error over the spread of its logits."""
    return (logits - expected).pow(2).mean(dim=1).sqrt() / expected.std(dim=1)
