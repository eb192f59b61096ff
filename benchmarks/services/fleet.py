"""Routing on an agent workload beside round-robin, and the index's lookup of a million-token prompt.

Agents: `farspan serve` runs m3-nano with random weights on several workers and a real Redis. All agents share a system
prompt. Each turn sends the whole history, with the model's last reply and a tool result of random length, after a
random pause for the tool. A few agents are active at once, and a new one starts when one ends. The possible is what one
cache of unlimited size would have supplied: the whole blocks that requests which had already ended had computed. Both
policies get the same prompts and pauses.

Lookup: workers publish through the real ledger to a real Redis. A quarter of them hold a part of the prompt, one holds
all of it, and the rest hold other blocks. The time is a gateway's whole call. Round trips are counted by Redis.

python -m benchmarks.services.fleet [--only agents|lookup] [--workers N] [--agents N] [--turns N]
"""

import argparse
import asyncio
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import redis

from benchmarks.harness.servers import HOST, farspan_command, free_port, note, running
from benchmarks.serving.million import MODEL
from farspan.kv_store.block_hash import BLOCK_SIZE, HASH_BYTES, hash_blocks, root_hash, split_hashes
from farspan.kv_store.block_pool import DEVICE_TIER
from farspan.kv_store.index.events import BlockLedger
from farspan.kv_store.index.redis import RedisIndex, RedisPublisher
from farspan.rpc import server
from farspan.services.client import AsyncClient

TARGET_SHARE = 0.95
SYSTEM_TOKENS, TOOL_TOKENS, REPLY_TOKENS = 2048, (200, 1000), 16
PAUSE_S = (0.1, 1.0)
ACTIVE_AGENTS = 4
CACHE_BYTES = 256 << 20
MILLION_BLOCKS = (1 << 20) // BLOCK_SIZE
LOOKUPS = 200


@contextmanager
def redis_url() -> Iterator[str]:
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        command = ["redis-server", "--bind", HOST, "--port", str(port), "--save", "", "--dir", folder]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            try:
                yield f"redis://{HOST}:{port}"
            finally:
                process.terminate()


@dataclass(frozen=True, slots=True)
class Turn:
    prompt_tokens: int
    possible_tokens: int
    cached_tokens: int
    first_token_s: float


async def run_agents(address: str, num_agents: int, num_turns: int) -> list[Turn]:
    turns: list[Turn] = []
    computed: set[bytes] = set()
    root, slots = root_hash(""), asyncio.Semaphore(ACTIVE_AGENTS)

    async def take_turn(history: list[int]) -> None:
        possible = BLOCK_SIZE * len(computed.intersection(hash_blocks(root, history[:-1])))
        options = {"max_tokens": REPLY_TOKENS, "ignore_eos": True, "temperature": 0, "return_token_ids": True}
        start, arrivals, num_tokens = time.perf_counter(), [], len(history)
        async for reply in client.generate_stream(history[:], **options):
            for choice in reply.choices:
                arrivals.append(time.perf_counter() - start)
                history += choice.token_ids
        computed.update(hash_blocks(root, history[:-1]))
        turns.append(Turn(num_tokens, possible, reply.usage.cached_tokens, arrivals[0]))

    async def agent(number: int) -> None:
        rng, history = random.Random(number), system[:]
        async with slots:
            for _ in range(num_turns):
                history += rng.choices(vocabulary, k=rng.randint(*TOOL_TOKENS))
                await asyncio.sleep(rng.uniform(*PAUSE_S))
                await take_turn(history)

    async with AsyncClient(address, timeout_s=600) as client:
        vocabulary = range((await client.model_info()).vocab_size)
        system = random.Random(-1).choices(vocabulary[::-1], k=SYSTEM_TOKENS)
        await asyncio.gather(*map(agent, range(num_agents)))
    return turns


async def wait_for_workers(url: str, count: int) -> None:
    index = RedisIndex(url)
    async with asyncio.timeout(600):
        while len(await index.addresses() or ()) < count:
            await asyncio.sleep(0.2)
    await asyncio.sleep(2)  # for the gateway to connect to the last
    await index.close()


def agents(num_workers: int, num_agents: int, num_turns: int) -> None:
    print(f"{num_agents} agents of {num_turns} turns on {num_workers} workers; the target is {TARGET_SHARE:.0%}.\n")
    print("| Policy | Cached, of the possible | Tokens computed | TTFT mean, ms | median | p90 |\n" + "|---" * 6 + "|")
    for policy in ("prefix", "round-robin"):
        port = free_port()
        with redis_url() as url:
            flags = [f"--workers={num_workers}", f"--redis-url={url}", f"--routing-policy={policy}"]
            flags += ["--load-format=dummy", f"--kv-cache-memory-bytes={CACHE_BYTES}", "--max-model-len=65536"]
            with running(farspan_command(str(MODEL), *flags, grpc_port=port)):
                server.run(wait_for_workers(url, num_workers))
                note(f"running the agents with {policy}")
                turns = server.run(run_agents(f"{HOST}:{port}", num_agents, num_turns))
        # A turn may also have gained from one that was still running. That does not make up for another's miss.
        share = sum(min(it.cached_tokens, it.possible_tokens) for it in turns) / sum(it.possible_tokens for it in turns)
        computed, ms = (
            sum(it.prompt_tokens - it.cached_tokens for it in turns),
            [1e3 * it.first_token_s for it in turns],
        )
        times = statistics.mean(ms), statistics.median(ms), statistics.quantiles(ms, n=10)[-1]
        print(f"| {policy} | {share:.1%} | {computed:,} | {' | '.join(f'{it:.0f}' for it in times)} |", flush=True)


async def time_lookups(url: str, num_workers: int) -> str:
    rng, index, client = random.Random(0), RedisIndex(url), redis.Redis.from_url(url)
    prompt, names = rng.randbytes(MILLION_BLOCKS * HASH_BYTES), [f"{number:016x}" for number in range(num_workers)]
    held = [MILLION_BLOCKS] + [rng.randrange(MILLION_BLOCKS) * (number % 4 == 1) for number in range(1, num_workers)]
    publishers = []
    for name, count in zip(names, held, strict=True):
        hashes = prompt[: count * HASH_BYTES] + rng.randbytes((MILLION_BLOCKS - count) * HASH_BYTES)
        ledger = BlockLedger(0)
        ledger.record(dict.fromkeys(split_hashes(hashes), DEVICE_TIER))
        publishers.append(asyncio.create_task(RedisPublisher(url).run(name, name, ledger)))
    async with asyncio.timeout(120):
        while not await index.addresses() or [match.num_held for match in await index.lookup(prompt, names)] != held:
            await asyncio.sleep(0.2)
    await wait_for_workers(url, num_workers)

    def info(section: str) -> Any:
        return client.info(section)

    ms, num_scripts = [], info("commandstats")["cmdstat_evalsha"]["calls"]
    for _ in range(LOOKUPS):
        start = time.perf_counter()
        matches = await index.lookup(prompt, names)
        ms.append(1e3 * (time.perf_counter() - start))
        if [match.num_held for match in matches] != held:
            raise SystemExit("a lookup gave a wrong answer")
    trips = (info("commandstats")["cmdstat_evalsha"]["calls"] - num_scripts) / LOOKUPS  # with the workers' renewals
    megabytes = info("memory")["used_memory_dataset"] / 1e6
    for publisher in publishers:
        publisher.cancel()
    await asyncio.wait(publishers)
    await index.close()
    median, worst = statistics.median(ms), statistics.quantiles(ms, n=100)[-1]
    return f"| {num_workers} | {median:.2f} | {worst:.2f} | {trips:.1f} | {megabytes:.1f} |"


def lookups() -> None:
    print("A million-token lookup, with a million tokens on each worker; the target is a few ms and round trips.\n")
    print("| Workers | Median, ms | p99 | Round trips | Redis memory, MB |\n" + "|---" * 5 + "|")
    for num_workers in (2, 8, 64):
        with redis_url() as url:
            print(server.run(time_lookups(url, num_workers)), flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=("agents", "lookup"))
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--agents", type=int, default=12)
    parser.add_argument("--turns", type=int, default=10)
    args = parser.parse_args()
    if args.only != "agents":
        lookups()
    if args.only != "lookup":
        agents(args.workers, args.agents, args.turns)


if __name__ == "__main__":
    main()
