"""Loading a checkpoint, against a plain sequential read of its files. Each run starts with them out of the page cache.

The reader is what start-up reads with: it slices, hashes and, on a GPU, uploads. A whole load also packs the weights.
Bytes are those that the disk delivered. The peak is the most memory that the process held in any run.
"""

import argparse
import os
import resource
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import torch

from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.distributed.rank_info import RankInfo
from farspan.model_worker.loading.shard_reader import ShardReader
from farspan.model_worker.loading.sources import shard_paths
from farspan.model_worker.startup.checkpoint import open_checkpoint
from farspan.model_worker.startup.load_rank import CheckedRank, check_rank, load_rank, rank_backend


def read_sequentially(paths: list[Path]) -> None:
    buffer = bytearray(16 << 20)
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def read_shard(checked: CheckedRank) -> None:
    table = checked.parts.tensors()
    with ShardReader(checked.source, table, checked.ops, checked.parts.kept.formats) as reader:
        for name in table:
            reader.read(name)


def time_cold(paths: list[Path], run: Callable[[], object]) -> tuple[float, int]:
    """Seconds, and the bytes read from the disk."""
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start, before = time.perf_counter(), psutil.Process().io_counters().read_bytes
    run()
    return time.perf_counter() - start, psutil.Process().io_counters().read_bytes - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--ranks", type=int, default=8, help="for the row of one rank's shard, with expert parallelism")
    parser.add_argument("--quantization")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)  # as in a worker
    config = WorkerConfig(args.model, args.device, quantization=args.quantization)
    ops, paths = rank_backend(config, RankInfo()), shard_paths(open_checkpoint(config, weights=True).folder)
    sharded = replace(config, tensor_parallel_size=args.ranks, enable_expert_parallel=True)
    follower = RankInfo(1, args.ranks)
    runs: dict[str, Callable[[], Callable[[], object]]] = {
        "Sequential read": lambda: partial(read_sequentially, paths),
        "Reader": lambda: partial(read_shard, check_rank(config, ops, RankInfo())),
        "Whole load": lambda: partial(load_rank, check_rank(config, ops, RankInfo()), None),
        f"Reader, rank 1 of {args.ranks}": lambda: partial(read_shard, check_rank(sharded, ops, follower)),
    }
    rounds = [{name: time_cold(paths, prepare()) for name, prepare in runs.items()} for _ in range(args.rounds)]
    seconds = {name: statistics.median(it[name][0] for it in rounds) for name in runs}
    for name, own in seconds.items():
        print(f"{name:<22} {own:6.2f} s {rounds[-1][name][1] / 1e9:6.2f} GB {seconds['Sequential read'] / own:6.0%}")
    peak, packed = (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10,
        check_rank(config, ops, RankInfo()).footprint,
    )
    print(f"Peak memory {peak / 1e9:.2f} GB, for {packed.weight_bytes / 1e9:.2f} GB of packed weights")


if __name__ == "__main__":
    main()
