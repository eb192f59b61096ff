"""The start-up that every rank goes through, a worker's only one included: check, join the others, and load."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from hashlib import sha256

import torch

from farspan.common.errors import StartupError, one_line
from farspan.kernels import host
from farspan.kernels.backend import load_backend, resolve_device
from farspan.kernels.host import usable_cores
from farspan.kernels.interface import Ops
from farspan.kernels.shapes import AttentionShape, DeltaRuleShape
from farspan.kernels.specs import FP8, UnsupportedError
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.distributed.check import check_collectives
from farspan.model_worker.distributed.group import Ranks
from farspan.model_worker.distributed.rank_info import RankInfo
from farspan.model_worker.host.memory import available_bytes, format_bytes
from farspan.model_worker.host.progress import progress
from farspan.model_worker.layers.base import Loader
from farspan.model_worker.layers.sharding import WHOLE
from farspan.model_worker.loading.shard_reader import ShardReader
from farspan.model_worker.loading.sources import WeightSource, has_weights
from farspan.model_worker.models.decoder import CausalLM
from farspan.model_worker.multimodal.vision import Tower, load_tower
from farspan.model_worker.speculation.draft_model import DraftModel, LoadedTarget
from farspan.model_worker.speculation.methods import Speculation
from farspan.model_worker.startup.checkpoint import Checkpoint, RankParts, open_checkpoint, rank_parts
from farspan.model_worker.startup.memory import Footprint

logger = logging.getLogger(__name__)

_MAX_THREADS = 512
# Those that may differ between machines, or that only the leader reads.
_OWN_SETTINGS = (
    "model",
    "revision",
    "tokenizer",
    "tokenizer_revision",
    "device",
    "speculative_config",
    "kv_transport",
    "role",
)


@dataclass(frozen=True, slots=True)
class CheckedRank:
    """A rank whose config, memory needs and file headers are validated. No weight has been read."""

    config: WorkerConfig
    ops: Ops
    checkpoint: Checkpoint
    source: WeightSource
    parts: RankParts
    footprint: Footprint
    available_bytes: int


@dataclass(frozen=True, slots=True)
class LoadedRank:
    checkpoint: Checkpoint
    model: CausalLM
    draft: DraftModel | None
    tower: Tower | None
    footprint: Footprint
    model_identity: str  # on the leader
    weights_identity: str  # likewise
    host_room_bytes: int  # on a CPU: what the default cache is sized from, on the rank that has least


@contextmanager
def startup_errors() -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise StartupError(str(error)) from error
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise StartupError(f"too little memory: {one_line(error)}") from error


def rank_backend(config: WorkerConfig, placement: RankInfo) -> Ops:
    """The ranks of a machine take GPUs in order, from the one that `--device` names, or equal parts of the cores."""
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
    if cores < len(os.sched_getaffinity(0)):
        cores = round(cores * config.memory_share)  # a quota, which the machine's other workers use too
    threads = max(1, min(cores // placement.local_size, _MAX_THREADS))
    return load_backend(device, getattr(torch, config.dtype), cache_dtype, threads, config.cpu_instruction_set)


def check_rank(
    config: WorkerConfig, ops: Ops, placement: RankInfo, speculation: Callable[[CausalLM], Speculation] | None = None
) -> CheckedRank:
    """Validate the config, the sharding, the memory and the files' headers, in that order."""
    own_config = config if placement.leads else replace(config, language_model_only=True)
    checkpoint = open_checkpoint(own_config, weights=config.load_format != "dummy", speculation=speculation)
    parts, local_ranks = rank_parts(checkpoint, config, placement.rank), placement.local_size
    ops.platform.activate()
    for shape in set(parts.model.shapes()):  # these refuse a geometry that the kernels cannot run
        if isinstance(shape, AttentionShape):
            ops.new_cache(shape.spec, 1)
        elif isinstance(shape, DeltaRuleShape):
            ops.new_state_cache(shape.spec, 1)
    if (wanted := config.host_tier_bytes * local_ranks) > (free := host.available_bytes()):
        raise StartupError(
            f"too little memory: --kv-offloading-size needs {format_bytes(wanted)} on this machine, "
            f"which has {format_bytes(free)} available"
        )
    available = available_bytes(config, ops.platform, local_ranks)
    place = "this machine" if local_ranks == 1 else "each rank on this machine"
    place = "the GPU" if ops.platform.has_own_memory else place
    value_sizes = ops.layouts, ops.cache_dtype.itemsize, ops.platform
    if not (checkpoint.quantization and has_weights(checkpoint.folder)):  # or else only the headers know the size
        parts.footprint(*value_sizes).check_fits(config, available, place)

    source = checkpoint.source(config.load_format, ops.device)
    if checkpoint.draft_tensors and not source.has_others:
        raise StartupError('--speculative-config asks for "mtp", but the checkpoint has no MTP head')
    if checkpoint.tower is not None and not source.has_others:
        logger.info("The checkpoint has no vision tower, so the model takes only text")
        checkpoint = replace(checkpoint, tower=None)
    parts = rank_parts(checkpoint, config, placement.rank, source.formats)
    footprint = parts.footprint(*value_sizes)
    footprint.check_fits(config, available, place)
    return CheckedRank(config, ops, checkpoint, source, parts, footprint, available)


def load_rank(checked: CheckedRank, ranks: Ranks | None) -> LoadedRank:
    config, ops, parts, model = checked.config, checked.ops, checked.parts, checked.parts.model
    if ranks is not None:
        _check_agreement(checked, ranks)  # which also waits until each has measured the memory that they share
        check_collectives(ranks, ops, parts.shard.context_parallel_size)
    each = f" on each of {parts.shard.size} ranks" if ranks else ""
    each += ", with whole experts" if ranks and parts.shard.expert_parallel else ""
    task = f"Loading {format_bytes(checked.footprint.weight_bytes)} of {model.spec.architecture} weights{each}"
    table, leads = parts.tensors(), parts.shard.rank == 0
    if leads:
        for form in dict.fromkeys(parts.kept.formats.values()):
            logger.info("%s weights: %s", form, ops.matmul_method(form))
        for note in parts.kept.notes():
            logger.warning("%s", note)
    with (
        progress(task, sum(entry.size for entry in table.values()), shown=leads) as advance,
        ShardReader(checked.source, table, ops, parts.kept.formats, advance) as reader,
    ):
        loader = Loader(ops, reader.read, ranks.collectives if ranks else None, parts.kept.formats)
        model.load(loader)
        tower = load_tower(parts.tower, ops, reader.read_tensor) if parts.tower else None
    if (speculation := checked.checkpoint.speculation) and (leads or parts.draft):
        speculation.method.load(parts.draft, LoadedTarget(model, loader, checked.source, table))
        model.aux_layers = speculation.method.aux_layers

    # Workers that start together each see all of the machine's memory, and one that starts later sees what is left.
    available, weights = checked.available_bytes, checked.footprint.weight_bytes
    room = int(max(available * config.memory_share - weights, (available - weights) * config.memory_share / 4))
    reports = ranks.exchange((reader.fingerprint(), room)) if ranks else [(reader.fingerprint(), room)]
    identity, least_room = _identity(checked, [digest for digest, _ in reports]), min(room for _, room in reports)
    samples = ranks.exchange(reader.samples) if ranks else [reader.samples]
    identities = identity, _weights_identity(checked, {name: it for each in samples for name, it in each.items()})
    return LoadedRank(checked.checkpoint, model, parts.draft, tower, checked.footprint, *identities, least_room)


def _identity(checked: CheckedRank, fingerprints: list[str]) -> str:
    """All that decides the bits of a cached value but the back end. No path, time or file boundary counts.

    Blocks on disk are found by it, so a later release must compute the same.
    """
    ops, checkpoint, shard = checked.ops, checked.checkpoint, checked.parts.shard
    sharding = [shard.size, shard.expert_parallel and shard.size > 1]
    sharding += [shard.context_parallel_size] if shard.context_parallel_size > 1 else []
    settings = [str(ops.dtype), str(ops.cache_dtype), checked.parts.kept.identity(), *sharding]
    parts = [
        checkpoint.config,
        checkpoint.tower and [checkpoint.tower.mean, checkpoint.tower.std],
        settings,
        fingerprints,
    ]
    return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _weights_identity(checked: CheckedRank, samples: dict[str, str]) -> str:
    """The same for every layout. No rank reads a whole tensor, so this covers only a sample of each."""
    ops, checkpoint = checked.ops, checked.checkpoint
    settings = [str(ops.dtype), str(ops.cache_dtype), checked.config.quantization]
    parts = [checkpoint.config, checkpoint.tower and [checkpoint.tower.mean, checkpoint.tower.std], settings, samples]
    return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _check_agreement(checked: CheckedRank, ranks: Ranks) -> None:
    settings = {name: value for name, value in asdict(checked.config).items() if name not in _OWN_SETTINGS}
    own = {"--" + name.replace("_", "-"): value for name, value in settings.items()}
    own["config.json"] = checked.checkpoint.config
    speculation = checked.checkpoint.speculation
    draft = speculation and speculation.method.build(WHOLE)
    own["the draft of --speculative-config"] = draft and draft.describe()
    leaders, *others = ranks.exchange(own)
    for rank, theirs in enumerate(others, start=1):
        if differences := [name for name in leaders if theirs.get(name) != leaders[name]]:
            raise StartupError(f"ranks 0 and {rank} differ in {', '.join(differences)}")
    (model, commit), *sources = ranks.exchange([checked.config.model, checked.config.revision])
    for rank, (their_model, their_commit) in enumerate(sources, start=1):
        if their_model == model and commit and their_commit and their_commit != commit:
            raise StartupError(f"ranks 0 and {rank} have commits {commit} and {their_commit}; give one as --revision")
