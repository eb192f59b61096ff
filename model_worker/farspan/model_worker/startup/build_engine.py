"""From settings to an engine that is ready: check, load, size the cache, warm up."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

from farspan.kernels.backend import resolve_device
from farspan.kernels.interface import Ops
from farspan.kv_store.block_pool import blocks_for
from farspan.model_worker.config.speculative import CPU_DEFAULT
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.distributed.group import Ranks, join
from farspan.model_worker.distributed.launcher import loopback_store, start_followers
from farspan.model_worker.distributed.rank_info import RankInfo, launched_rank_info
from farspan.model_worker.engine.core import Engine
from farspan.model_worker.engine.request import EngineInfo
from farspan.model_worker.host.memory import release_free_heap
from farspan.model_worker.host.progress import progress
from farspan.model_worker.models.decoder import CausalLM
from farspan.model_worker.multimodal.encoder_cache import MediaEmbedder
from farspan.model_worker.rank.identity import describe_arithmetic, describe_layout
from farspan.model_worker.rank.tiers import TierCoordinator
from farspan.model_worker.rank.worker import RankWorker
from farspan.model_worker.runner import dummy_run
from farspan.model_worker.runner.model_runner import ModelRunner
from farspan.model_worker.sampling import Sampler
from farspan.model_worker.scheduling.budget import StepBudget
from farspan.model_worker.scheduling.scheduler import Scheduler
from farspan.model_worker.speculation.methods import Speculation
from farspan.model_worker.startup.cache import log_capacity, new_cache_manager
from farspan.model_worker.startup.graph_check import checking_graphs
from farspan.model_worker.startup.load_rank import (
    LoadedRank,
    check_rank,
    load_rank,
    rank_backend,
    startup_errors,
)
from farspan.model_worker.startup.memory import step_limits
from farspan.model_worker.startup.self_check import check_kernels
from farspan.model_worker.startup.transfers import new_peer_connector

_SPARE_WRITES = 4  # blocks that may wait for the disk, beyond those of a whole step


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
    speculation: Callable[[CausalLM], Speculation] | None = None,
) -> Engine:
    """Raises `StartupError`. `ops` and `speculation` override the config. `overlap` is on by default on a GPU.

    Blocks move between workers only if the config names a transport; `with_chosen_transport` settles "auto".
    With several ranks this process leads them. It starts the followers, unless a launcher has, or `ranks` are given.
    """
    size = config.tensor_parallel_size
    launched = ranks.placement if ranks else launched_rank_info(size)
    placement = launched or RankInfo(0, size, 0, size)
    with startup_errors():
        ops = ops or rank_backend(config, placement)
        if launched and not ranks:
            ranks = join(placement, ops.platform)  # first, so that the machines download side by side
        checked = check_rank(config, ops, placement, speculation)
        if size > 1 and not ranks:
            store = loopback_store()
            start_followers(config, store.port)
            ranks = join(placement, ops.platform, store)
        if warm_up:
            check_kernels(ops, checked.parts.shapes())
        loaded = load_rank(checked, ranks)
        del checked  # unmaps the last file
        return _start(config, loaded, ranks, ops.platform.is_asynchronous if overlap is None else overlap, warm_up)


def _start(config: WorkerConfig, loaded: LoadedRank, ranks: Ranks | None, overlap: bool, warm_up: bool) -> Engine:
    model, ops, footprint, speculation = loaded.model, loaded.model.ops, loaded.footprint, loaded.checkpoint.speculation
    max_tokens, max_num_seqs = step_limits(config, ops.platform)
    num_lookahead_tokens = speculation.config.num_speculative_tokens if speculation else 0
    max_graph_tokens = 0 if config.enforce_eager else min(max_tokens, max_num_seqs * (1 + num_lookahead_tokens))
    worker, sampler = RankWorker(config, model, loaded.draft, ranks), Sampler(model.spec.vocab_size, ops)

    def new_runner(dummy: bool = False) -> ModelRunner:
        return speculation.new_runner(worker, sampler, dummy) if speculation else ModelRunner(worker, sampler)

    if config.kv_cache_memory_bytes:
        cache_bytes = config.kv_cache_memory_bytes
    elif ops.platform.has_own_memory:
        worker.open_cache(
            1, max_num_seqs, config.max_model_len or model.spec.max_positions, max_drafts=num_lookahead_tokens
        )
        runs = dummy_run.profile_runs(new_runner(dummy=True), max_tokens, max_graph_tokens, num_lookahead_tokens)
        reserve = ops.platform.spare_bytes + sum(map(ops.platform.peak_bytes, runs))  # no follower needs more
        cache_bytes = worker.available_bytes() - reserve - footprint.tower_working_bytes
    else:
        cache_bytes = footprint.host_cache_bytes(config, loaded.host_room_bytes)
    capacity = footprint.capacity(config, cache_bytes)
    worker.open_cache(
        capacity.num_pages,
        max_num_seqs,
        capacity.max_model_len,
        config.kv_resident_share,
        capacity.num_bounded_pages,
        num_lookahead_tokens,
    )

    cost = loaded.checkpoint.model.cost()
    budget = StepBudget(max_tokens, cost.attention_breakeven_len)
    is_shared = config.kv_offload_dir or config.kv_transport == "nixl"
    draft_identity = speculation.method.identity() if speculation and is_shared else ""
    if config.offloads:
        worker.open_tiers([loaded.model_identity, draft_identity], blocks_for(max_tokens) + _SPARE_WRITES)
    tiers = {group: TierCoordinator(config, worker, group) for group in worker.tiers}
    cache = new_cache_manager(config, worker, tiers, capacity, budget)
    scheduler = Scheduler(cache, budget, max_num_seqs, num_lookahead_tokens)
    is_in_target = bool(loaded.checkpoint.draft_tensors)  # then it is the model's own, and its digest only a rank's
    peers = new_peer_connector(config, worker, tiers, scheduler, "" if is_in_target else draft_identity)

    if warm_up:
        runs = dummy_run.warm_up_runs(new_runner(dummy=True), max_tokens, num_lookahead_tokens)
        runs += [loaded.tower.warm_up] if loaded.tower else []
        with progress(f"Warming up the kernels for {ops.name}", len(runs)) as advance:
            for run in runs:
                run()
                advance(1)
    if max_graph_tokens:
        is_checked = warm_up and ops.platform.has_own_memory and config.kv_resident_share == 1
        check = checking_graphs(
            worker,
            min(capacity.num_pages, capacity.num_bounded_pages or capacity.num_pages),
            max_tokens,
            max_graph_tokens,
        )
        with check if is_checked else nullcontext():
            worker.capture_graphs(max_graph_tokens)
    release_free_heap()

    log_capacity(footprint, capacity)
    media = None
    if loaded.tower is not None:  # it runs on this rank alone, while a token's work is shared
        media = MediaEmbedder(loaded.tower, cost.multiplications // config.tensor_parallel_size)
    info = EngineInfo(
        model_identity=loaded.model_identity,
        architecture=model.spec.architecture,
        backend=ops.name,
        dtype=str(ops.dtype).removeprefix("torch."),
        vocab_size=model.spec.vocab_size,
        max_model_len=capacity.max_model_len,
        accepts_media=media is not None,
        prefix_caching_disabled=not config.enable_prefix_caching,
        arithmetic=describe_arithmetic(ops),
        weights_identity=loaded.weights_identity,
        cache_layout=describe_layout(config),
        kv_transport=peers.transport.name if peers else "",
        role=config.role,
    )
    return Engine(info, scheduler, new_runner(), overlap, media, peers)
