"""From settings to an engine that is ready: check, load, size the cache, warm up."""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from farspan.kernels.backend import resolve_device
from farspan.kernels.interface import Ops
from farspan.kernels.specs import PAGE_SIZE
from farspan.kv_store.block_pool import BlockPool
from farspan.model_worker.config.speculative import CPU_DEFAULT
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.distributed.group import Ranks, join
from farspan.model_worker.distributed.launcher import loopback_store, start_followers
from farspan.model_worker.distributed.rank_info import Placement, launched_placement
from farspan.model_worker.distributed.rpc import MirroredExecutor, send_call
from farspan.model_worker.engine.core import Engine, EngineInfo
from farspan.model_worker.host import memory as host_memory
from farspan.model_worker.host.progress import progress
from farspan.model_worker.models.decoder import Decoder
from farspan.model_worker.models.spec import ModelSpec
from farspan.model_worker.multimodal.encoder_cache import MediaEmbedder
from farspan.model_worker.rank.identity import describe_arithmetic
from farspan.model_worker.rank.worker import RankOffload, assemble_tiered
from farspan.model_worker.runner import dummy_run as rehearsal
from farspan.model_worker.runner.executor import DeviceExecutor, Executor
from farspan.model_worker.runner.model_runner import Runner
from farspan.model_worker.sampling import Sampler
from farspan.model_worker.scheduling.budget import StepBudget
from farspan.model_worker.scheduling.scheduler import Scheduler
from farspan.model_worker.speculation.methods import Speculation
from farspan.model_worker.startup.load_rank import (
    LoadedRank,
    available_bytes,
    check_rank,
    load_rank,
    rank_backend,
    startup_errors,
)
from farspan.model_worker.startup.memory import GPU_MARGIN_BYTES, format_bytes
from farspan.model_worker.startup.self_check import check_kernels

logger = logging.getLogger(__name__)

_DEFAULT_MAX_NUM_SEQS = {"cpu": 64, "cuda": 256}
_DEFAULT_MAX_NUM_BATCHED_TOKENS = {"cpu": 2048, "cuda": 8192}


def with_default_speculation(config: WorkerConfig) -> WorkerConfig:
    """N-gram lookup on a CPU, where it costs next to nothing. On a GPU it would stop steps from overlapping."""
    with startup_errors():
        is_default = config.speculative_config is None and resolve_device(config.device).type == "cpu"
    return replace(config, speculative_config=CPU_DEFAULT) if is_default else config


def start_engine(
    config: WorkerConfig,
    ops: Ops | None = None,
    *,
    overlap: bool | None = None,
    warm_up: bool = True,
    ranks: Ranks | None = None,
    speculation: Callable[[ModelSpec], Speculation] | None = None,
) -> Engine:
    """Raises `StartupError`. `ops` and `speculation` override the config. `overlap` is on by default on a GPU.

    With several ranks this process leads them. It starts the followers, unless a launcher has, or `ranks` are given.
    """
    size = config.tensor_parallel_size
    launched = ranks.placement if ranks else launched_placement(size)
    placement = launched or Placement(0, size, 0, size)
    with startup_errors():
        ops = ops or rank_backend(config, placement)
        if launched and not ranks:
            ranks = join(placement, ops.device)  # first, so that the machines download side by side
        checked = check_rank(config, ops, placement, speculation)
        if size > 1 and not ranks:
            store = loopback_store()
            start_followers(config, store.port)
            ranks = join(placement, ops.device, store)
        if warm_up:
            check_kernels(ops, checked.share.shapes())
        loaded = load_rank(checked, ranks)
        del checked  # unmaps the last file
        return _start(config, loaded, ranks, ops.device.type == "cuda" if overlap is None else overlap, warm_up)


def _start(config: WorkerConfig, loaded: LoadedRank, ranks: Ranks | None, overlap: bool, warm_up: bool) -> Engine:
    spec, footprint, ops = loaded.checkpoint.spec, loaded.footprint, loaded.decoder.ops
    kind = ops.device.type
    max_tokens = config.max_num_batched_tokens or _DEFAULT_MAX_NUM_BATCHED_TOKENS[kind]
    max_num_seqs = min(config.max_num_seqs or _DEFAULT_MAX_NUM_SEQS[kind], max_tokens)
    sampler = Sampler(spec.vocab_size, ops.device)
    speculation = loaded.checkpoint.speculation
    tokens_per_seq = 1 + (speculation.config.num_speculative_tokens if speculation else 0)
    max_graph_tokens = min(max_tokens, max_num_seqs * tokens_per_seq)

    def new_runner(executor: Executor, scheduler: Scheduler) -> Runner:
        return speculation.new_runner(executor, sampler, scheduler) if speculation else Runner(executor, sampler)

    def assemble(num_pages: int, max_model_len: int, with_tiers: bool = False) -> tuple[Scheduler, Runner]:
        def new_executor(decoder: Decoder) -> Executor:
            shape = (decoder, num_pages, max_num_seqs, max_model_len)
            return MirroredExecutor(ranks, *shape) if ranks else DeviceExecutor(*shape)

        budget = StepBudget(max_tokens, spec.doubling_depth)
        if with_tiers:
            offload = RankOffload(config, loaded.decoder, ranks)
            return assemble_tiered(offload, loaded.model_identity, num_pages, budget, new_executor, new_runner)
        scheduler = Scheduler(BlockPool(num_pages), budget, max_num_seqs, config.enable_prefix_caching)
        return scheduler, new_runner(new_executor(loaded.decoder), scheduler)

    if config.kv_cache_memory_bytes:
        cache_bytes = config.kv_cache_memory_bytes
    elif kind == "cuda":
        _, trial = assemble(1, config.max_model_len or spec.max_positions)
        room = _gpu_cache_bytes(config, trial, ranks, max_tokens, max_graph_tokens)
        cache_bytes = room - footprint.tower_working_bytes
    else:
        cache_bytes = footprint.host_cache_bytes(config, loaded.host_room_bytes)
    capacity = footprint.capacity(config, cache_bytes)
    scheduler, runner = assemble(capacity.num_pages, capacity.max_model_len, config.offloads)
    if warm_up:
        runs = [*rehearsal.warm_up_runs(runner, max_tokens), *([loaded.tower.warm_up] if loaded.tower else [])]
        with progress(f"Warming up the kernels for {ops.name}", len(runs)) as advance:
            for run in runs:
                run()
                advance(1)
    if not config.enforce_eager:
        runner.executor.record(max_graph_tokens)
    host_memory.release_free_heap()

    _log_capacity(spec, capacity.max_model_len, capacity.num_pages, footprint.page_bytes)
    media = None
    if loaded.tower is not None:  # it runs on this rank alone, while a token's work is shared
        media = MediaEmbedder(loaded.tower, spec.multiplications_per_token // config.tensor_parallel_size)
    info = EngineInfo(
        model_identity=loaded.model_identity,
        architecture=spec.architecture,
        backend=ops.name,
        dtype=str(ops.dtype).removeprefix("torch."),
        vocab_size=spec.vocab_size,
        max_model_len=capacity.max_model_len,
        accepts_media=media is not None,
        arithmetic=describe_arithmetic(ops),
    )
    return Engine(info, scheduler, runner, overlap, media=media)


def _gpu_cache_bytes(
    config: WorkerConfig, trial: Runner, ranks: Ranks | None, max_tokens: int, max_graph_tokens: int
) -> int:
    """What is left beside the largest step, and beside the largest decode step, whose memory the graphs keep.

    A follower's steps need no more than the leader's, which also holds the logits.
    """
    reserve = GPU_MARGIN_BYTES + _peak_step_bytes(trial, max_tokens)
    if not config.enforce_eager:
        reserve += _peak_step_bytes(trial, max_graph_tokens)
    available = available_bytes(config, trial.device)
    if ranks is not None:
        send_call(ranks, "measure_memory")
        available = min(ranks.exchange(available))
    return available - reserve


def _peak_step_bytes(trial: Runner, num_tokens: int) -> int:
    device = trial.device
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    at_rest = torch.cuda.memory_reserved(device)
    rehearsal.rehearse_largest_step(trial, num_tokens)
    return torch.cuda.max_memory_reserved(device) - at_rest


def _log_capacity(spec: ModelSpec, max_model_len: int, num_pages: int, page_bytes: int) -> None:
    tokens, size = f"{num_pages * PAGE_SIZE:,}", format_bytes(num_pages * page_bytes)
    logger.info("The KV cache holds %s tokens (%s); a request may have %s", tokens, size, f"{max_model_len:,}")
    if max_model_len > spec.max_positions:
        logger.warning("--max-model-len exceeds the %d positions that the model was made for", spec.max_positions)
