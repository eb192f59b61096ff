"""What a well-behaved client sees beside each abuser.

`farspan serve` runs a tiny random M3 with a vision tower, on loopback, under `ulimit -n 1024`. Its template indents
tools, as Granite's does, and its cache holds one full context. The client sends a short chat, reads 32 tokens, waits
50 ms and repeats, while another polls `/health`. Each abuser has a process of its own, and stops by itself. Memory is
the peak of the gateway's resident size, and of all services' together, over what they held before.

python -m benchmarks.services.neighbours [--seconds S] [--only WORD]
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.harness.abusers import ABUSERS
from benchmarks.harness.servers import GB, HOST, Server, farspan_command, free_port, running
from benchmarks.soak.checkpoint import write_checkpoint

MAX_MODEL_LEN = 1 << 19
MAX_SLOWDOWN = 3
MIN_ALLOWED_S = 0.5
_VOCAB_SIZE = 16_384
_PAUSE_S = 0.05
_CACHE_BYTES = 1280 * MAX_MODEL_LEN


@dataclass(slots=True)
class Seen:
    first_token_s: float = 0.0
    gap_s: float = 0.0
    health_s: float = 0.0
    num_failures: int = 0
    peak_bytes: dict[str, int] = field(default_factory=dict)


Probe = Callable[[aiohttp.ClientSession, Seen], Awaitable[None]]


async def chat(session: aiohttp.ClientSession, seen: Seen) -> None:
    body = {"messages": [{"role": "user", "content": "Hi."}], "max_tokens": 32, "ignore_eos": True, "stream": True}
    times = [time.perf_counter()]
    async with session.post("/v1/chat/completions", json=body | {"logprobs": True}) as response:
        times += [time.perf_counter() async for line in response.content if b'"logprob"' in line]
        seen.num_failures += response.status != 200 or len(times) == 1
    first, *gaps = [later - earlier for earlier, later in pairwise(times)] or [0.0]
    seen.first_token_s, seen.gap_s = max(seen.first_token_s, first), max([seen.gap_s, *gaps])


async def health(session: aiohttp.ClientSession, seen: Seen) -> None:
    began = time.perf_counter()
    async with session.get("/health") as response:
        seen.num_failures += response.status != 200
    seen.health_s = max(seen.health_s, time.perf_counter() - began)


async def watch(server: Server, abuser: "subprocess.Popen[str]") -> Seen:
    """Each request has a new connection, as a new client's would."""
    seen, services = Seen(), list(server.memory.processes)
    (gateway,) = (it for it in services if "gateway" in it.cmdline())
    before = {it: it.memory_info().rss for it in services}

    async def memory(session: aiohttp.ClientSession, seen: Seen) -> None:
        growth = {it: it.memory_info().rss - before[it] for it in services}
        for name, size in (("gateway", growth[gateway]), ("all", sum(growth.values()))):
            seen.peak_bytes[name] = max(seen.peak_bytes.get(name, 0), size)

    async def repeat(probe: Probe) -> None:
        while abuser.poll() is None:
            try:
                await probe(session, seen)
            except (aiohttp.ClientError, TimeoutError):
                seen.num_failures += 1
            await asyncio.sleep(_PAUSE_S)

    connector, timeout = aiohttp.TCPConnector(force_close=True), aiohttp.ClientTimeout(30)
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=timeout) as session:
        await asyncio.gather(*map(repeat, (chat, health, memory)))
    return seen


def measure(server: Server, grpc_address: str, name: str, seconds: float) -> tuple[Seen, str]:
    command = [sys.executable, "-m", "benchmarks.harness.abusers", name, server.url, grpc_address]
    with subprocess.Popen([*command, str(MAX_MODEL_LEN), str(seconds)], stdout=subprocess.PIPE, text=True) as abuser:
        assert abuser.stdout is not None
        abuser.stdout.readline()
        return uvloop.run(watch(server, abuser)), abuser.stdout.read().strip()


def write_model(folder: Path) -> None:
    write_checkpoint(folder)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= {"max_position_embeddings": MAX_MODEL_LEN, "vocab_size": _VOCAB_SIZE}
    (folder / "config.json").write_text(json.dumps(config))
    settings = folder / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace("tojson", "tojson(indent=1)"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=8, help="for each abuser")
    parser.add_argument("--only", nargs="*", default=[""], help="the abusers with one of these words in their names")
    args, grpc_port = parser.parse_args(), free_port()
    baseline_name, *names = ABUSERS
    with tempfile.TemporaryDirectory() as temporary:
        write_model(folder := Path(temporary) / "model")
        flags = ["--load-format=dummy", "--device=cpu", f"--kv-cache-memory-bytes={_CACHE_BYTES}"]
        command = farspan_command(str(folder), *flags, grpc_port=grpc_port)
        with running(["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", *command]) as server:
            server.memory.stop()
            print(
                "| Beside | First token, s | Gap, s | `/health`, s | Failures | Gateway, GB | All, GB | Its requests |"
            )
            print("|---" * 8 + "|")
            measure(server, f"{HOST}:{grpc_port}", baseline_name, 1)  # to warm up
            for name in [baseline_name, *(it for it in names if any(word in it for word in args.only))]:
                seen, outcomes = measure(server, f"{HOST}:{grpc_port}", name, args.seconds)
                times = seen.first_token_s, seen.gap_s, seen.health_s
                if name == baseline_name:
                    allowed = [*(max(MIN_ALLOWED_S, MAX_SLOWDOWN * it) for it in times[:2]), MIN_ALLOWED_S]
                cells = [f"{it:.2f}{' (over)' * (it > most)}" for it, most in zip(times, allowed, strict=True)]
                cells += [str(seen.num_failures), *(f"{size / GB:.2f}" for size in seen.peak_bytes.values())]
                print(f"| {name} | {' | '.join(cells)} | {outcomes} |", flush=True)


if __name__ == "__main__":
    main()
