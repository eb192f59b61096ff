"""Builds the KV cache manager that a model's layers and the offloading flags call for."""

import logging

from farspan.kernels.specs import PAGE_SIZE
from farspan.kv_store.block_pool import BlockPool
from farspan.kv_store.cache_spec import pool_stride
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.host.memory import format_bytes
from farspan.model_worker.rank.tiers import TierCoordinator
from farspan.model_worker.rank.worker import RankWorker
from farspan.model_worker.scheduling.budget import StepBudget
from farspan.model_worker.scheduling.hybrid_cache_manager import HybridKVCacheManager
from farspan.model_worker.scheduling.hybrid_connector import HybridConnector
from farspan.model_worker.scheduling.kv_cache_manager import KVCacheManager
from farspan.model_worker.scheduling.lower_tiers import CacheGroup
from farspan.model_worker.scheduling.tiered_connector import TieredConnector
from farspan.model_worker.startup.memory import Capacity, Footprint

logger = logging.getLogger(__name__)


def new_cache_manager(
    config: WorkerConfig,
    worker: RankWorker,
    tiers: dict[CacheGroup, TierCoordinator],
    capacity: Capacity,
    budget: StepBudget,
) -> KVCacheManager:
    spec, caching = worker.model.bounded_spec, config.enable_prefix_caching
    stride = pool_stride(worker.model.cache_specs())
    if spec is None and not tiers:
        return KVCacheManager(BlockPool(capacity.num_pages, stride), caching)
    if spec is None:
        tiered = TieredConnector(capacity.num_pages, budget, tiers["full"], stride)
        return KVCacheManager(tiered.pool, connector=tiered)
    if not tiers:
        pools = BlockPool(capacity.num_pages, stride), BlockPool(capacity.num_bounded_pages)
        return HybridKVCacheManager(*pools, spec, budget.max_tokens, caching)
    hybrid = HybridConnector(
        capacity.num_pages, tiers.get("full"), capacity.num_bounded_pages, tiers["bounded"], spec, budget, stride
    )
    return HybridKVCacheManager(hybrid.pool, hybrid.bounded_pool, spec, budget.max_tokens, connector=hybrid)


def log_capacity(footprint: Footprint, capacity: Capacity) -> None:
    longest = f"{capacity.max_model_len:,}"
    if footprint.page_bytes:
        tokens, size = f"{capacity.num_pages * PAGE_SIZE:,}", format_bytes(capacity.num_pages * footprint.page_bytes)
        logger.info("The KV cache holds %s tokens (%s); a request may have %s", tokens, size, longest)
    else:
        logger.info("A request may have %s tokens", longest)
    if bounded := footprint.bounded:
        kind = "recurrent states" if bounded.spec.is_recurrent else "sliding windows"
        count = bounded.sequences_in(capacity.num_bounded_pages)
        size = format_bytes(capacity.num_bounded_pages * bounded.page_bytes)
        logger.info("The cache holds the %s of %s sequences (%s)", kind, f"{count:,}", size)
    if capacity.max_model_len > footprint.max_positions:
        logger.warning("--max-model-len exceeds the %d positions that the model was made for", footprint.max_positions)
