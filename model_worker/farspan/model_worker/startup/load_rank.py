"""The start-up that every rank goes through, a worker's only one included: check, join the others, and load."""

import gc
import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from hashlib import sha256

import torch

from farspan.common.errors import StartupError, one_line
from farspan.kernels.backend import load_backend, resolve_device
from farspan.kernels.cpu.runtime.kernel import usable_cores
from farspan.kernels.interface import Ops
from farspan.kernels.specs import FP8, UnsupportedError
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.distributed.group import Ranks
from farspan.model_worker.distributed.rank_info import Placement
from farspan.model_worker.host import memory as host_memory
from farspan.model_worker.host.progress import progress
from farspan.model_worker.layers.embedding import join_shares
from farspan.model_worker.loading.loader import load_decoder
from farspan.model_worker.loading.shard_reader import ShareReader, read_whole
from farspan.model_worker.loading.sources import WeightSource
from farspan.model_worker.models.decoder import Decoder
from farspan.model_worker.models.spec import ModelSpec
from farspan.model_worker.multimodal.vision import Tower, load_tower
from farspan.model_worker.speculation.methods import Speculation
from farspan.model_worker.startup.checkpoint import Checkpoint, Share, open_checkpoint, share_of
from farspan.model_worker.startup.memory import HOST_WORKING_BYTES, Footprint, format_bytes

logger = logging.getLogger(__name__)

# Those that may differ between machines.
_OWN_SETTINGS = ("model", "revision", "tokenizer", "tokenizer_revision", "device", "speculative_config")


@dataclass(frozen=True, slots=True)
class CheckedRank:
    """Nothing is wrong that can be known without reading a weight."""

    config: WorkerConfig
    ops: Ops
    checkpoint: Checkpoint
    source: WeightSource
    share: Share
    footprint: Footprint
    available_bytes: int


@dataclass(frozen=True, slots=True)
class LoadedRank:
    checkpoint: Checkpoint
    decoder: Decoder
    tower: Tower | None
    footprint: Footprint
    model_identity: str  # on the leader
    host_room_bytes: int  # on a CPU: what the default cache is sized from, on the rank that has least


@contextmanager
def startup_errors() -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise StartupError(str(error)) from error
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise StartupError(f"too little memory: {one_line(error)}") from error


def rank_backend(config: WorkerConfig, placement: Placement) -> Ops:
    """The ranks of a machine take GPUs in order, from the one that `--device` names, or equal shares of the cores."""
    device = resolve_device(config.device)
    if device.type == "cuda":
        first, count = device.index, torch.cuda.device_count()
        if first + placement.local_size > count:
            raise StartupError(
                f"--tensor-parallel-size {placement.size} needs {placement.local_size} GPUs on this machine, "
                f"from {device} on, but torch finds {count}"
            )
        device = torch.device("cuda", first + placement.local_rank)
    cache_dtype = FP8 if config.kv_cache_dtype == "fp8" else None
    cores = usable_cores()
    if hasattr(os, "sched_getaffinity") and cores < len(os.sched_getaffinity(0)):
        cores = round(cores * config.memory_share)  # a quota, which the machine's other workers draw on too
    threads = max(1, cores // placement.local_size)
    return load_backend(device, getattr(torch, config.dtype), cache_dtype, threads, config.cpu_instruction_set)


def check_rank(
    config: WorkerConfig, ops: Ops, placement: Placement, speculation: Callable[[ModelSpec], Speculation] | None = None
) -> CheckedRank:
    """The config, the layout, the memory and the files' headers, in that order."""
    own_config = config if placement.leads else replace(config, speculative_config=None, language_model_only=True)
    checkpoint = open_checkpoint(own_config, weights=config.load_format != "dummy", speculation=speculation)
    share = share_of(checkpoint, config, placement.rank)
    on_gpu = ops.device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(ops.device)
    for attention in {layer.attention for layer in share.spec.layers}:
        ops.new_cache(attention, 1)  # refuses a geometry that the kernels cannot run
    available = available_bytes(config, ops.device, placement.local_size)
    place = "the GPU" if on_gpu else "this machine" if placement.local_size == 1 else "each rank on this machine"
    value_sizes = ops.layouts, ops.cache_dtype.itemsize
    share.footprint(*value_sizes).check_fits(config, available, place)

    source = checkpoint.source(config.load_format, ops.device)
    if checkpoint.tower is not None and not source.has_others:
        logger.info("The checkpoint has no vision tower, so the model takes only text")
        checkpoint = replace(checkpoint, tower=None)
    share = share_of(checkpoint, config, placement.rank, source.scaled)
    footprint = share.footprint(*value_sizes)
    footprint.check_fits(config, available, place)
    return CheckedRank(config, ops, checkpoint, source, share, footprint, available)


def load_rank(checked: CheckedRank, ranks: Ranks | None) -> LoadedRank:
    config, ops, checkpoint, share = checked.config, checked.ops, checked.checkpoint, checked.share
    if ranks is not None:
        _check_agreement(checked, ranks)  # which also waits until each has measured the memory that they share
    each = f" on each of {share.layout.size} ranks" if ranks else ""
    each += ", with whole experts" if share.layout.expert_parallel else ""
    task = f"Loading {format_bytes(checked.footprint.weight_bytes)} of {share.spec.architecture} weights{each}"
    with progress(task, sum(entry.size for entry in share.table.values()), shown=share.rank == 0) as advance:
        reader = ShareReader(checked.source, share, ops, advance)
        decoder = load_decoder(share.spec, ops, reader.read)
        tower = load_tower(share.tower, ops, reader.read_tensor) if share.tower else None
    if share.speculation is not None:
        share.speculation.method.load(ops, partial(read_whole, checked.source))
        decoder = replace(decoder, tapped_layers=share.speculation.method.tapped_layers)
    if share.mxfp8 and share.rank == 0:
        logger.info("MXFP8 weights: %s", ops.mxfp8_method)

    # Workers that start together each see all of the machine's memory, and one that starts later sees what is left.
    available, weights = checked.available_bytes, checked.footprint.weight_bytes
    room = int(max(available * config.memory_share - weights, (available - weights) * config.memory_share / 4))
    reports = [(reader.fingerprint(), room)]
    if ranks is not None:
        decoder = join_shares(decoder, checkpoint.spec.vocab_size, ranks.collectives)
        reports = ranks.exchange(reports[0])
    identity = _identity(checked, [fingerprint for fingerprint, _ in reports])
    return LoadedRank(checkpoint, decoder, tower, checked.footprint, identity, min(room for _, room in reports))


def available_bytes(config: WorkerConfig, device: torch.device, local_ranks: int = 1) -> int:
    """Room for more weights and cache. On a GPU, a cache of a given size is not held to the utilization."""
    if device.type != "cuda":
        return host_memory.available_bytes() // local_ranks - HOST_WORKING_BYTES
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    if config.kv_cache_memory_bytes:
        return free
    return min(free, int(total * config.gpu_memory_utilization) - torch.cuda.memory_reserved(device))


def _identity(checked: CheckedRank, fingerprints: list[str]) -> str:
    """All that decides the bits of a cached value but the back end. No path, time or file boundary counts.

    Blocks on disk are found by it, so a later release must compute the same.
    """
    ops, checkpoint, share = checked.ops, checked.checkpoint, checked.share
    settings = [
        str(ops.dtype),
        str(ops.cache_dtype),
        sorted(share.mxfp8),
        share.layout.size,
        share.layout.expert_parallel,
    ]
    parts = [
        checkpoint.config,
        checkpoint.tower and [checkpoint.tower.mean, checkpoint.tower.std],
        settings,
        fingerprints,
    ]
    return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _check_agreement(checked: CheckedRank, ranks: Ranks) -> None:
    settings = {name: value for name, value in asdict(checked.config).items() if name not in _OWN_SETTINGS}
    own = {"--" + name.replace("_", "-"): value for name, value in settings.items()}
    own["config.json"] = checked.checkpoint.config
    leaders, *others = ranks.exchange(own)
    for rank, theirs in enumerate(others, start=1):
        if differences := [name for name in leaders if theirs.get(name) != leaders[name]]:
            raise StartupError(f"ranks 0 and {rank} differ in {', '.join(differences)}")
    (model, commit), *sources = ranks.exchange([checked.config.model, checked.config.revision])
    for rank, (their_model, their_commit) in enumerate(sources, start=1):
        if their_model == model and commit and their_commit and their_commit != commit:
            raise StartupError(f"ranks 0 and {rank} have commits {commit} and {their_commit}; give one as --revision")
