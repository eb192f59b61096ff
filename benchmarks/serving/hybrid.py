"""What sliding windows and recurrent states cost as a context grows, and what an agent's turns recompute.

python -m benchmarks.serving.hybrid

The engine runs in this process, on random models of two layers that are both bounded, with Gemma 4's windows or
Qwen3.5's DeltaNet heads. One sequence grows to each length, and its last 512 prompt tokens and its decode are timed.
In the conversation, a turn recomputes the tokens that it shares with the turn before and does not get from the cache.
"""

import json
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.engine.core import Engine
from farspan.model_worker.engine.request import Request
from farspan.model_worker.sampling import SamplingParams
from farspan.model_worker.scheduling.hybrid_cache_manager import HybridKVCacheManager
from farspan.model_worker.startup.build_engine import start_engine

LENGTHS = (1 << 10, 1 << 12, 1 << 14, 1 << 16, 1 << 17)
TIMED_TOKENS, DECODED_TOKENS, TURNS = 512, 200, 30

_COMMON = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 256}
_COMMON |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1 << 18}
_DELTA_NET = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
_DELTA_NET |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
MODELS: dict[str, dict[str, Any]] = {
    "Window of 1,024": {"model_type": "mistral", "sliding_window": 1024, **_COMMON},
    "Gated DeltaNet": {"model_type": "qwen3_5_text", "layer_types": ["linear_attention"] * 2, **_COMMON, **_DELTA_NET},
}


def random_tokens(count: int) -> list[int]:
    return random.choices(range(1024), k=count)


def curve(engine: Engine) -> Iterator[str]:
    cache, tokens = engine.scheduler.cache, random_tokens(LENGTHS[-1])
    assert isinstance(cache, HybridKVCacheManager)
    for length in LENGTHS:
        prefix, prefills = tokens[: length - TIMED_TOKENS], []
        engine.generate([Request(0, [*prefix, 0], SamplingParams(max_tokens=1))])
        for _ in range(5):
            began = time.perf_counter()
            engine.generate([Request(0, prefix + random_tokens(TIMED_TOKENS), SamplingParams(max_tokens=1))])
            prefills.append(time.perf_counter() - began)
        engine.add(Request(0, tokens[:length], SamplingParams(max_tokens=DECODED_TOKENS)))
        steps, num_held = [], []
        while engine.has_work:
            began = time.perf_counter()
            if engine.step():
                steps.append(time.perf_counter() - began)
                num_held.append(cache.bounded_pool.num_pages - cache.bounded_pool.num_free)
        prefill_us, decode_us = 1e6 * statistics.median(prefills) / TIMED_TOKENS, 1e6 * statistics.median(steps)
        memory_mb = psutil.Process().memory_info().rss / 1e6
        yield f"{length:,} | {prefill_us:.1f} | {decode_us:.0f} | {max(num_held)} | {memory_mb:.0f}"


def most_recomputed(engine: Engine, drops_reasoning: bool) -> int:
    history, computed, most, opening = random_tokens(2000), list[int](), 0, [1, 2, 3]
    for _ in range(TURNS):
        prompt = history + random_tokens(random.randint(20, 1500)) + opening
        output = engine.generate([Request(0, prompt, SamplingParams(max_tokens=random.randint(20, 400)))])[0]
        differs = (ours != theirs for ours, theirs in zip(prompt, computed, strict=False))
        num_shared = next((place for place, it in enumerate(differs) if it), len(computed))
        most, computed = max(most, num_shared - output.num_cached_tokens), prompt + output.token_ids[:-1]
        history = prompt[: -len(opening)] + output.token_ids[-10:] if drops_reasoning else prompt + output.token_ids
    return most


def main() -> None:
    random.seed(0)
    print("| Layers | Tokens | Prefill, µs a token | Decode, µs a step | Pages that it holds | The process, MB |")
    print("|---|--:|--:|--:|--:|--:|")
    notes = []
    for name, config in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            engine = start_engine(WorkerConfig(folder, "cpu", load_format="dummy"))
        for row in curve(engine):
            print(f"| {name} | {row} |", flush=True)
        kept, dropped = (most_recomputed(engine, drops) for drops in (False, True))
        notes.append(f"{name}: a turn recomputed at most {kept} tokens, or {dropped} with the reasoning dropped.")
        del engine
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
