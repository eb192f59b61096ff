"""Chooses how a worker exchanges KV blocks with its peers, and sets that up."""

import logging
from dataclasses import replace

from farspan.common.errors import StartupError
from farspan.kv_store.block_pool import blocks_for
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.rank.tiers import TierCoordinator
from farspan.model_worker.rank.transports import DiskTransport, NixlTransport
from farspan.model_worker.rank.worker import RankWorker
from farspan.model_worker.scheduling.lower_tiers import CacheGroup
from farspan.model_worker.scheduling.peer_connector import PeerConnector
from farspan.model_worker.scheduling.scheduler import Scheduler
from farspan.model_worker.transfer import nixl

logger = logging.getLogger(__name__)


def with_chosen_transport(config: WorkerConfig) -> WorkerConfig:
    """The config with "auto" settled. Raises `StartupError` for a transport or a role that cannot work."""
    obstacles = {"nixl": "", "disk": "" if config.kv_offload_dir else "needs --kv-offload-dir", "off": ""}
    if nixl.installed_package() is None:
        obstacles["nixl"] = "needs NIXL (pip install 'farspan[nixl]')"
    elif config.kv_resident_share < 1:
        obstacles["nixl"] = "does not work with --kv-resident-share"
    if not config.enable_prefix_caching:
        obstacles["nixl"] = obstacles["disk"] = "needs prefix caching"
    name, has_role = config.kv_transport, config.role != "both"
    if name == "auto":
        # NIXL's ports are not authenticated, so being installed is not enough to open them.
        name = next(it for it in obstacles if not obstacles[it]) if has_role else "off"
    if obstacles[name]:
        raise StartupError(f"--kv-transport {name} {obstacles[name]}")
    if has_role and name == "off":
        why = f"--kv-transport nixl {obstacles['nixl']}, and disk {obstacles['disk']}"
        why = "--kv-transport is off" if config.kv_transport == "off" else why
        raise StartupError(f"--role {config.role} has no way to move KV blocks: {why}")
    return replace(config, kv_transport=name)


def new_peer_connector(
    config: WorkerConfig,
    worker: RankWorker,
    tiers: dict[CacheGroup, TierCoordinator],
    scheduler: Scheduler,
    draft_identity: str,
) -> PeerConnector | None:
    """Puts it in the place of the scheduler's connector. None unless a transport has been chosen."""
    if config.kv_transport == "disk":
        logger.info("KV blocks move between workers through --kv-offload-dir")
        return PeerConnector(scheduler, DiskTransport(worker, tiers), config.kv_lease_timeout)
    if config.kv_transport != "nixl":
        return None
    worker.open_transfer(draft_identity)
    if has_role := config.role != "both":
        logger.info("KV blocks move between workers over NIXL")
    transport = NixlTransport(worker, blocks_for(scheduler.budget.max_tokens), is_eager=has_role)
    return PeerConnector(scheduler, transport, config.kv_lease_timeout)
