"""What a long prefill does to running streams, with a prefill worker and without one.

python -m benchmarks.serving.disaggregation [--tokens N]

m3-nano is served with one core for each worker, by affinity. The prefill worker, and then a lone worker, get the same
core. The other services and this client run on the remaining cores, or with only two on the decode worker's.

Streams repeat a short request, and a token's time is its wait at the client since the stream's previous token. With
pools, the long prompt's first token is timed while they run. The lone worker's is timed with no streams. Its streams
are timed during the start of a second long prompt, which is then cancelled.
"""

import argparse
import os
import shlex
import tempfile
import threading
import time
import urllib.request
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import numpy as np
import psutil

from benchmarks.harness.servers import HOST, farspan_command, free_port, note, running
from benchmarks.serving.m3_mini import TOKENIZER
from benchmarks.serving.million import MODEL, take_turn
from farspan.kv_store.block_hash import BLOCK_SIZE
from farspan.model_worker.transfer import nixl
from farspan.services.client import Client
from farspan.services.supervisor.resources import usable_cores

STREAM_PROMPT, STREAM_OUTPUT, WARM_UP_PROMPT = 32, 512, 4096
TIMEOUT_S = 3600
_rng = np.random.default_rng(0)


def prompt_of(length: int) -> list[int]:
    return [int(token_id) for token_id in _rng.integers(100, 40_000, length)]


def metric(url: str, name: str) -> float:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/metrics", timeout=60) as response:
        lines = response.read().decode().splitlines()
    return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(f"farspan:{name}{{"))


def pin(process: psutil.Process, cores: Collection[int]) -> None:
    for thread in process.threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


@contextmanager
def serving(flags: list[str], worker_cores: list[int], other_cores: list[int]) -> Iterator[tuple[Client, str]]:
    """`farspan serve` gives each worker one of the cores that it starts on."""
    port, own = free_port(), psutil.Process()
    os.sched_setaffinity(0, worker_cores)
    with running(farspan_command(str(MODEL), *flags, grpc_port=port)) as server:
        deadline = time.monotonic() + 600
        while metric(server.url, "num_workers") < len(worker_cores):
            if time.monotonic() > deadline:
                raise SystemExit("a worker did not start")
            time.sleep(0.2)
        server.memory.stop()
        for process in (own, *own.children(recursive=True)):
            if "farspan worker" not in " ".join(process.cmdline()):
                pin(process, other_cores)
        with Client(f"{HOST}:{port}", TIMEOUT_S) as client:
            take_turn(client, prompt_of(WARM_UP_PROMPT), 8)
            yield client, server.url


@contextmanager
def streaming(client: Client, num_streams: int) -> Iterator[list[float]]:
    """Keeps the streams running, and yields the list to which each token's seconds are added."""
    waits_s: list[float] = []
    stop = threading.Event()

    def repeat() -> None:
        while not stop.is_set():
            last_at, options = None, {"max_tokens": STREAM_OUTPUT, "ignore_eos": True, "return_token_ids": True}
            with closing(client.generate_stream(prompt_of(STREAM_PROMPT), temperature=0, **options)) as stream:
                for reply in stream:
                    if stop.is_set():
                        break
                    if num_tokens := sum(len(choice.token_ids) for choice in reply.choices):
                        now = time.perf_counter()
                        waits_s.extend([] if last_at is None else [now - last_at, *[0.0] * (num_tokens - 1)])
                        last_at = now

    with ThreadPoolExecutor(num_streams) as threads:
        streams = [threads.submit(repeat) for _ in range(num_streams)]
        try:
            time.sleep(1)
            waits_s.clear()
            yield waits_s
        finally:
            stop.set()
        for stream in streams:
            stream.result()


def take(waits_s: list[float]) -> list[float]:
    """The median, the 99th percentile and the longest, in ms. The list starts anew."""
    taken = waits_s[:]
    waits_s.clear()
    return [1000 * float(value) for value in np.percentile(taken, [50, 99, 100])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=131_072)
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=10, help="for which idle or a lone worker's streams are timed")
    parser.add_argument("--farspan-flags", default="", metavar="FLAGS")
    args = parser.parse_args()
    if len(cores := usable_cores()) < 2:
        raise SystemExit("this needs two cores")
    decode_core, prefill_core, other_cores = cores[0], cores[-1], cores[1:-1] or cores[:1]
    context = max(args.tokens, WARM_UP_PROMPT) + STREAM_OUTPUT
    flags = ["--load-format=dummy", "--device=cpu", f"--tokenizer={TOKENIZER}", f"--max-model-len={context}"]
    flags += shlex.split(args.farspan_flags)
    has_nixl = nixl.installed_package() is not None
    prompt, rows = prompt_of(args.tokens), {}

    with tempfile.TemporaryDirectory() as folder:
        pools = ["--prefill-workers=1", *([] if has_nixl else [f"--kv-offload-dir={folder}"]), *flags]
        with serving(pools, [decode_core, prefill_core], other_cores) as (client, url):
            with streaming(client, args.streams) as waits_s:
                time.sleep(args.seconds)
                rows["Pools, idle"] = idle = take(waits_s)
                num_blocks = -metric(url, "kv_transfer_pulled_blocks_total")
                note(f"sending {args.tokens:,} tokens to the pools")
                pooled = take_turn(client, prompt, 1)
                rows["Pools, during the prefill"] = busy = take(waits_s)
            time.sleep(1)  # for a heartbeat
            num_blocks += metric(url, "kv_transfer_pulled_blocks_total")

    with serving([*flags, "--kv-transport=off"], [prefill_core], other_cores) as (client, _):
        note("sending them to a lone worker")
        lone = take_turn(client, prompt, 1)
        with streaming(client, args.streams) as waits_s:
            time.sleep(args.seconds)
            rows["Lone worker, idle"] = take(waits_s)
            with closing(client.generate_stream(prompt_of(args.tokens), max_tokens=1)) as second:
                next(second)
                waits_s.clear()
                time.sleep(min(args.seconds, lone.first_token_s))
                rows["Lone worker, during the prefill"] = take(waits_s)
    if pooled.token_ids != lone.token_ids:
        raise SystemExit("the pools and the lone worker gave different tokens")

    print(f"| {args.streams} streams' time per token, ms | Median | p99 | Longest |\n|---|--:|--:|--:|")
    for name, values in rows.items():
        print(f"| {name} | " + " | ".join(f"{value:.1f}" for value in values) + " |")
    print(f"\nWith pools, the p99 during the prefill is {busy[1] / idle[1]:.2f} times idle.")
    print(
        f"The first token of {args.tokens:,} took {pooled.first_token_s:.1f} s with pools and "
        f"{lone.first_token_s:.1f} s on a lone worker: {pooled.first_token_s / lone.first_token_s:.2f} times."
    )
    transport = "NIXL" if has_nixl else "a shared folder"
    print(f"{num_blocks:.0f} of the prompt's {(args.tokens - 1) // BLOCK_SIZE} reusable blocks moved, by {transport}.")


if __name__ == "__main__":
    main()
