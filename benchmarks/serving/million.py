"""m3-nano takes a million-token prompt through the gRPC services, goes on generating, and then takes another turn.

python -m benchmarks.serving.million [--tokens N]
"""

import argparse
import json
import shlex
import statistics
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.harness.servers import GB, HOST, farspan_command, free_port, note, running
from benchmarks.serving.m3_mini import TOKENIZER
from farspan.model_worker.models.registry import build_model, model_spec
from farspan.services.client import Client

MODEL = Path(__file__).parents[1] / "models" / "m3-nano"
SHORT_PROMPT, SHORT_OUTPUT = 32, 8
FOLLOW_UP_PROMPT, FOLLOW_UP_OUTPUT = 100, 8


@dataclass(frozen=True, slots=True)
class Turn:
    token_ids: list[int]
    cached_tokens: int
    first_token_s: float
    last_token_s: float


def take_turn(client: Client, prompt: list[int], max_tokens: int, temperature: float = 0, seed: int = 0) -> Turn:
    start, arrivals, token_ids = time.perf_counter(), [], []
    options = {"max_tokens": max_tokens, "ignore_eos": True, "temperature": temperature, "return_token_ids": True}
    for reply in client.generate_stream(prompt, seed=seed, **options):
        if new := [token_id for choice in reply.choices for token_id in choice.token_ids]:
            arrivals.append(time.perf_counter() - start)
            token_ids += new
    if len(token_ids) != max_tokens:
        raise SystemExit(f"asked for {max_tokens} tokens and got {len(token_ids)}")
    return Turn(token_ids, reply.usage.cached_tokens, arrivals[0], arrivals[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=1_048_576)
    parser.add_argument("--decode-tokens", type=int, default=64)
    parser.add_argument("--interval", type=float, default=20, help="seconds between short requests")
    parser.add_argument("--timeout", type=float, default=3 * 3600, help="seconds that a request may take")
    parser.add_argument("--farspan-flags", default="", metavar="FLAGS")
    args = parser.parse_args()
    spec = model_spec(json.loads((MODEL / "config.json").read_text()))
    context = args.tokens + args.decode_tokens + FOLLOW_UP_PROMPT + FOLLOW_UP_OUTPUT
    rng = np.random.default_rng(0)

    def prompt_of(length: int) -> list[int]:
        return [int(token_id) for token_id in rng.integers(100, spec.vocab_size, length)]

    port = free_port()
    flags = ["--load-format=dummy", f"--tokenizer={TOKENIZER}", f"--max-model-len={context}"]
    command = farspan_command(str(MODEL), *flags, *shlex.split(args.farspan_flags), grpc_port=port)
    with ThreadPoolExecutor(1) as pool, running(command) as server, Client(f"{HOST}:{port}", args.timeout) as client:
        take_turn(client, prompt_of(SHORT_PROMPT), SHORT_OUTPUT)
        idle = take_turn(client, prompt_of(SHORT_PROMPT), SHORT_OUTPUT)
        prompt = prompt_of(args.tokens)
        note(f"sending {args.tokens:,} tokens")
        start, shorts = time.perf_counter(), []
        pending = pool.submit(take_turn, client, prompt, args.decode_tokens)
        while not wait([pending], args.interval).done:
            short = take_turn(client, prompt_of(SHORT_PROMPT), SHORT_OUTPUT)
            shorts.append((time.perf_counter() - start, short))
            note(
                f"{shorts[-1][0]:.0f} s: {server.memory.peak_bytes / GB:.2f} GB held, "
                f"and a short request took {short.last_token_s:.2f} s"
            )
        long = pending.result()
        follow_up = take_turn(client, prompt + long.token_ids + prompt_of(FOLLOW_UP_PROMPT), FOLLOW_UP_OUTPUT)

    layers = build_model(spec)
    weights = 2 * sum(entry.size for entry in layers.tensors().values()) / GB
    cache = 2 * sum(it.values_per_token for it in layers.cache_specs()) * context / GB
    rows = {
        "Prefill": f"{long.first_token_s:.1f} s, {args.tokens / long.first_token_s:,.0f} tokens/s",
        "Decode at that depth": f"{(args.decode_tokens - 1) / (long.last_token_s - long.first_token_s):.1f} tokens/s",
        "Follow-up turn, first token": f"{follow_up.first_token_s:.2f} s, {follow_up.cached_tokens:,} tokens cached",
        "Peak memory, all processes": f"{server.memory.peak_bytes / GB:.2f} GB",
        "Weights + cache + 2 GB": f"{weights:.2f} + {cache:.2f} + 2 = {weights + cache + 2:.2f} GB",
        f"Short request ({SHORT_PROMPT} in, {SHORT_OUTPUT} out), idle": f"{idle.last_token_s:.2f} s",
    }
    during = [short for ended_s, short in shorts if ended_s < long.first_token_s]
    rows["Short requests served during the prefill"] = str(len(during))
    if during:
        firsts, lasts = [short.first_token_s for short in during], [short.last_token_s for short in during]
        for name, seconds in (("Their first token", firsts), ("Their whole reply", lasts)):
            rows[name] = f"median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s"
    print(f"| m3-nano | {args.tokens:,} tokens |\n|---|---|")
    for name, value in rows.items():
        print(f"| {name} | {value} |")


if __name__ == "__main__":
    main()
