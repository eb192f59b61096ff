"""Small engines with tiers, and the ways in which their files go bad."""

import os
import shutil
from pathlib import Path

import torch

from farspan.kernels.formats.row_major import RowMajorSizes
from farspan.kernels.platforms import platform_of
from farspan.model_worker.config.worker import GIB, WorkerConfig
from farspan.model_worker.startup.build_engine import start_engine
from farspan.model_worker.startup.checkpoint import open_checkpoint, rank_parts


def tiered_engine(folder, ops=None, *, num_pages=64, host_blocks=0, disk=None, share=1.0, overlap=None, **settings):
    """Its steps are not timed, so that it always prefers restoring."""
    settings = {"device": "cpu", "dtype": "float32", "max_num_seqs": 8, "kv_resident_share": share, **settings}
    settings["load_format"] = "auto" if any(folder.glob("*.safetensors")) else "dummy"
    probe = WorkerConfig(str(folder), kv_offloading_size=1, **settings)
    dtype = getattr(torch, probe.dtype)
    sizes = RowMajorSizes(dtype), 1 if probe.kv_cache_dtype == "fp8" else dtype.itemsize
    footprint = rank_parts(open_checkpoint(probe, weights=False), probe).footprint(
        *sizes, platform_of(torch.device("cpu"))
    )
    config = WorkerConfig(
        str(folder),
        kv_cache_memory_bytes=num_pages * footprint.page_bytes,
        kv_offloading_size=host_blocks * footprint.block_bytes / GIB,
        kv_offload_dir=disk and str(disk),
        **settings,
    )
    engine = start_engine(config, ops, overlap=overlap, warm_up=False)
    engine.scheduler.budget.attention_breakeven_len = float("inf")
    engine.scheduler.record_step_time = lambda chunks, duration_s: None
    return engine


def block_files(disk):
    return sorted(path for path in Path(disk).glob("*/*/*/*") if not path.suffix)


def count_computed(engine):
    """A list that gains the number of tokens in each step from now on."""
    counts, launch = [], engine.runner.launch

    def counting(chunks, states):
        counts.append(sum(chunk.end - chunk.start for chunk in chunks))
        return launch(chunks, states)

    engine.runner.launch = counting
    return counts


def is_at_rest(engine):
    scheduler, own = engine.scheduler, engine.scheduler.connector.tiers.own
    num_kept = len(set(own.slots.written_back.values())) if own.slots and not own.disk else 0
    is_unpinned = own.host.num_unpinned == own.host.num_buffers - num_kept
    return scheduler.cache.pool.num_free == scheduler.cache.pool.num_pages and not own.jobs and is_unpinned


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def _swap(path):
    shutil.copyfile(next(other for other in block_files(path.parents[3]) if other != path), path)


def _zero(path):
    path.write_bytes(bytes(path.stat().st_size))


def _pipe(path):
    path.unlink()
    os.mkfifo(path)


DAMAGES = {
    "deleted": Path.unlink,
    "torn": lambda path: os.truncate(path, path.stat().st_size // 2),
    "zeroed": _zero,
    "flipped": lambda path: flip(path, -100),  # in the last section
    "foreign": _swap,
    "pipe": _pipe,
}
