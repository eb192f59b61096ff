"""The KV tiers through the gRPC services: a long m3-nano conversation on a tenth of its keys and values, and restarts.

python -m benchmarks.serving.offload [--tokens N] [--only m3-nano|granite] [--folder DIR]

m3-nano is served three times from one disk tier. The first server, with a tenth resident, prefills the prompt. The
second, likewise, and the third, with everything resident, each take the conversation's next turn and then decode at
that depth. Their replies must be equal. Replies are sampled, since a greedy random model repeats one token and so
selects the same blocks. Random weights may still select with less locality than real ones.

Memory is the growth of the worker's resident set from when it was ready. The kernel's page cache, which is no part of
that, keeps the tier's files while the machine has room. So the files are synced and dropped from it before each next
turn, and before each round of decoding that is marked cold. A virtual machine's host may still cache them.
"""

import argparse
import json
import os
import re
import statistics
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray

from benchmarks.harness.servers import GB, HOST, Server, farspan_command, free_port, note, running
from benchmarks.serving.m3_mini import TOKENIZER
from benchmarks.serving.million import MODEL, Turn, take_turn
from farspan.kv_store.block_hash import BLOCK_SIZE
from farspan.kv_store.block_pool import blocks_for
from farspan.model_worker.models.registry import model_spec
from farspan.services.client import Client

GRANITE, GRANITE_TOKENS = "ibm-granite/granite-3.1-1b-a400m-instruct", 4096
SHARE = 0.1
REPLY_TOKENS, FOLLOW_UP_TOKENS, ROUND_TOKENS = 8, 100, 64

_HEARTBEATS_S = 1.0  # for a worker's counters to reach the gateway
_WRITES_TIMEOUT_S = 120


@dataclass(frozen=True, slots=True)
class Decoding:
    token_ids: list[list[int]]
    tokens_per_s: float  # in the median round
    hit_rate: float


class Worker:
    def __init__(self, server: Server, client: Client, folder: Path) -> None:
        self._server, self._client, self._folder = server, client, folder
        self.take_turn(random_prompt(32, 0), REPLY_TOKENS)
        parent = min(server.memory.processes, key=psutil.Process.create_time)
        self._process = next(child for child in parent.children(recursive=True) if "worker" in child.cmdline())
        self._ready_bytes = self._process.memory_info().rss

    def grown_bytes(self) -> int:
        time.sleep(2 * _HEARTBEATS_S)  # an idle worker gives back its free heap
        return int(self._process.memory_info().rss - self._ready_bytes)

    def take_turn(self, prompt: list[int], max_tokens: int, seed: int = 0) -> Turn:
        return take_turn(self._client, prompt, max_tokens, temperature=1, seed=seed)

    def counter(self, name: str) -> float:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{self._server.url}/metrics") as reply:
            return sum(map(float, re.findall(rf"^farspan:{name}_total\S* (\S+)$", reply.read().decode(), re.M)))

    def wait_for_writes(self, num_tokens: int) -> None:
        deadline = time.monotonic() + _WRITES_TIMEOUT_S
        while self.counter("kv_offload_disk_written_blocks") < num_tokens // BLOCK_SIZE:
            if time.monotonic() > deadline:
                raise SystemExit(f"the prompt's blocks were not all written to {self._folder}")
            time.sleep(0.2)

    def decode(self, prompt: list[int], seeds: range, cold: bool = False) -> Decoding:
        """The prompt ends one token past a cached block, so that every step is a decode."""
        before, turns = self._hits_and_misses(), []
        for seed in seeds:
            if cold:
                drop_from_page_cache(self._folder)
            turns.append(self.take_turn(prompt, ROUND_TOKENS, seed))
        hits, misses = self._hits_and_misses() - before
        rate = statistics.median((ROUND_TOKENS - 1) / (it.last_token_s - it.first_token_s) for it in turns)
        return Decoding([it.token_ids for it in turns], rate, hits / max(1, hits + misses))

    def _hits_and_misses(self) -> NDArray[np.float64]:
        time.sleep(_HEARTBEATS_S)
        return np.array([self.counter("kv_resident_hits"), self.counter("kv_resident_misses")])


@contextmanager
def serving(model: str, folder: Path, *flags: str) -> Iterator[Worker]:
    port = free_port()
    command = farspan_command(model, f"--kv-offload-dir={folder}", *flags, grpc_port=port)
    with running(command) as server, Client(f"{HOST}:{port}", 3 * 3600) as client:
        yield Worker(server, client, folder)


def random_prompt(length: int, seed: int) -> list[int]:
    return [int(token_id) for token_id in np.random.default_rng(seed).integers(100, 49_000, length)]


def block_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*/*/*/*") if not path.suffix]


def drop_from_page_cache(folder: Path) -> None:
    os.sync()  # a dirty page would stay
    for path in block_files(folder):
        with path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restart_row(cold: Turn, turn: Turn, target: int | None = None) -> str:
    goal = f" (target {target}x)" if target else ""
    sooner = f"{cold.first_token_s / turn.first_token_s:.1f}x sooner{goal}"
    return f"{turn.first_token_s:.2f} s, {sooner}; {turn.cached_tokens:,} tokens restored"


def measure_m3(folder: Path, num_tokens: int, num_rounds: int) -> dict[str, str]:
    layers = [layer.attention for layer in model_spec(json.loads((MODEL / "config.json").read_text())).layers]
    context = num_tokens + REPLY_TOKENS + FOLLOW_UP_TOKENS + ROUND_TOKENS
    num_pages = blocks_for(context) + 1
    kv_bytes = num_pages * BLOCK_SIZE * 2 * sum(2 * it.num_kv_heads * it.head_dim for it in layers)
    index_bytes = num_pages * BLOCK_SIZE * 2 * sum(it.cached_values_per_token for it in layers) - kv_bytes

    def flags(share: float) -> list[str]:
        sizes = [f"--kv-resident-share={share}", f"--kv-cache-memory-bytes={index_bytes + round(share * kv_bytes)}"]
        return ["--load-format=dummy", f"--tokenizer={TOKENIZER}", f"--max-model-len={context}", *sizes]

    prompt = random_prompt(num_tokens, 1)
    with serving(str(MODEL), folder, *flags(SHARE)) as worker:
        note(f"prefilling {num_tokens:,} tokens")
        cold = worker.take_turn(prompt, REPLY_TOKENS)
        worker.wait_for_writes(num_tokens)
        prefill_bytes = worker.grown_bytes()
    follow_up, deep = prompt + cold.token_ids + random_prompt(FOLLOW_UP_TOKENS, 2), [*prompt, 100]
    cold_seeds, warm_seeds = range(num_rounds), range(num_rounds, 2 * num_rounds)
    with serving(str(MODEL), folder, *flags(SHARE)) as worker:
        note("restarted with a tenth resident")
        drop_from_page_cache(folder)
        turn = worker.take_turn(follow_up, REPLY_TOKENS)
        from_disk = worker.decode(deep, cold_seeds, cold=True)
        file_bytes = sum(len(path.read_bytes()) for path in block_files(folder))
        from_cache = worker.decode(deep, warm_seeds)
        paged_bytes = worker.grown_bytes()
    with serving(str(MODEL), folder, *flags(1.0)) as worker:
        note("restarted with everything resident")
        drop_from_page_cache(folder)
        resident_turn = worker.take_turn(follow_up, REPLY_TOKENS)
        resident = worker.decode(deep, range(2 * num_rounds))
        resident_bytes = worker.grown_bytes()
    if [turn.token_ids, *from_disk.token_ids, *from_cache.token_ids] != [resident_turn.token_ids, *resident.token_ids]:
        raise SystemExit("the replies with a tenth resident differ from those with everything resident")

    def decode_row(paged: Decoding) -> str:
        ratio = paged.tokens_per_s / resident.tokens_per_s
        return f"{paged.tokens_per_s:.1f} tokens/s, {ratio:.0%} (target 70%); hit rate {paged.hit_rate:.0%}"

    def memory_row(grown_bytes: int) -> str:
        return f"{grown_bytes / GB:.3f} GB; less index keys, {(grown_bytes - index_bytes) / kv_bytes:.1%} of K and V"

    return {
        f"m3-nano, {num_tokens:,} tokens": f"K and V {kv_bytes / GB:.3f} GB, index keys {index_bytes / GB:.3f} GB",
        "Cold prefill, a tenth resident": f"{cold.first_token_s:.1f} s",
        "Worker's growth after it": memory_row(prefill_bytes),
        "Worker's growth after a restart and decoding, a tenth resident": memory_row(paged_bytes),
        "Likewise, everything resident": memory_row(resident_bytes),
        "Files, which the page cache holds unless dropped": f"{file_bytes / GB:.3f} GB",
        "Decode, everything resident": f"{resident.tokens_per_s:.1f} tokens/s",
        "Decode, a tenth resident, files in the page cache": decode_row(from_cache),
        "Decode, a tenth resident, cold": decode_row(from_disk),
        "Next turn after a restart, a tenth resident, cold": restart_row(cold, turn, 50),
        "Likewise, with everything restored": restart_row(cold, resident_turn),
    }


def measure_granite(folder: Path, num_tokens: int) -> dict[str, str]:
    prompt = random_prompt(num_tokens, 1)
    with serving(GRANITE, folder) as worker:
        cold = worker.take_turn(prompt, REPLY_TOKENS)
        worker.wait_for_writes(num_tokens)
    with serving(GRANITE, folder) as worker:
        drop_from_page_cache(folder)
        turn = worker.take_turn(prompt + cold.token_ids + random_prompt(FOLLOW_UP_TOKENS, 2), REPLY_TOKENS)
    return {
        f"Granite, cold prefill of {num_tokens:,} tokens": f"{cold.first_token_s:.1f} s",
        f"Its next turn of {FOLLOW_UP_TOKENS} tokens after a restart, cold": restart_row(cold, turn, 10),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=1_048_576, help="rounded down to whole blocks")
    parser.add_argument("--rounds", type=int, default=3, help=f"of {ROUND_TOKENS} tokens, for each decode figure")
    parser.add_argument("--only", choices=["m3-nano", "granite"])
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary folder")
    args = parser.parse_args()
    num_tokens = args.tokens // BLOCK_SIZE * BLOCK_SIZE
    measures = {
        "m3-nano": lambda folder: measure_m3(folder, num_tokens, args.rounds),
        "granite": lambda folder: measure_granite(folder, min(num_tokens, GRANITE_TOKENS)),
    }
    print("| KV tiers | |\n|---|---|")
    for name in [args.only] if args.only else measures:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            for what, value in measures[name](Path(folder)).items():
                print(f"| {what} | {value} |", flush=True)


if __name__ == "__main__":
    main()
