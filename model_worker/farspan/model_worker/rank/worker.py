"""How the tiers join an engine, on the leader and on its followers."""

import json
import logging
from collections.abc import Callable, Sequence
from typing import Any

from farspan.common.errors import StartupError
from farspan.kernels.specs import PAGE_SIZE, LayerCache
from farspan.kv_store.block_pool import blocks_for
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.distributed.group import Ranks
from farspan.model_worker.distributed.rpc import send_call
from farspan.model_worker.host import memory as host_memory
from farspan.model_worker.models.decoder import Decoder
from farspan.model_worker.offload.pages import sections_of
from farspan.model_worker.offload.rank_tiers import RankTiers
from farspan.model_worker.offload.sparse_pager import Pager
from farspan.model_worker.rank.identity import describe_backend
from farspan.model_worker.rank.tiers import CALL, Coordinator, apply_call
from farspan.model_worker.runner.cuda_graphs import Recorder
from farspan.model_worker.runner.executor import Executor, StepResult
from farspan.model_worker.runner.input_batch import DeviceStep
from farspan.model_worker.runner.model_runner import Runner
from farspan.model_worker.scheduling.budget import StepBudget
from farspan.model_worker.scheduling.scheduler import BlocksLost, Scheduler
from farspan.model_worker.scheduling.tiered_connector import TieredScheduler
from farspan.model_worker.startup.memory import format_bytes

logger = logging.getLogger(__name__)

_SPARE_WRITES = 4  # blocks that may wait for the disk, beyond those of a whole step


class RankOffload:
    """The two stages of one rank: `page` comes before its executor is made from `decoder`, and `open` after."""

    def __init__(self, config: WorkerConfig, decoder: Decoder, ranks: Ranks | None) -> None:
        self.config = config
        self.decoder = decoder
        self.ranks = ranks
        self.tiers: RankTiers
        self._pager: Pager | None = None

    def page(self, num_pages: int) -> None:
        if self.config.kv_resident_share < 1:
            self._pager = Pager(self.decoder, num_pages, self.config.kv_resident_share)
            self._pager.warm_up()
            self.decoder = self._pager.decoder

    def open(self, identities: list[str], caches: Sequence[LayerCache], max_writes: int) -> None:
        config, ranks, sections = self.config, self.ranks, sections_of(caches)
        local_ranks = ranks.placement.local_size if ranks else 1
        if (wanted := config.host_tier_bytes * local_ranks) > (available := host_memory.available_bytes()):
            raise StartupError(
                f"too little memory: --kv-offloading-size needs {format_bytes(wanted)} on this machine, "
                f"which has {format_bytes(available)} available"
            )
        backend = describe_backend(self.decoder.ops)
        backends = ranks.exchange(backend) if ranks else [backend]  # each rank's sums reach every other's pages
        shapes = [[(str(tensor.dtype), tensor.shape[1:]) for tensor in section] for section in sections]
        description = json.dumps([identities, backends, ranks.placement.rank if ranks else 0, shapes])
        slots = self._pager.slots if self._pager else None
        try:
            self.tiers = RankTiers(config, description, sections, slots, max_writes)
        except OSError as error:
            raise StartupError(f"cannot use --kv-offload-dir: {error.filename}: {error.strerror}") from None

    def handlers(self, caches: Callable[[], Sequence[LayerCache]]) -> dict[str, Callable[..., Any]]:
        """A follower's."""
        return {
            "page": self.page,
            "open_tiers": lambda identities, max_writes: self.open(identities, caches(), max_writes),
            CALL: lambda name, arguments: apply_call(self.tiers, self.ranks, name, arguments),
        }


def assemble_tiered(
    offload: RankOffload,
    model_identity: str,
    num_pages: int,
    budget: StepBudget,
    new_executor: Callable[[Decoder], Executor],
    new_runner: Callable[[Executor, Scheduler], Runner],
) -> tuple[Scheduler, Runner]:
    """The leader's side."""
    ranks, tiers = offload.ranks, Coordinator(offload.config, offload.ranks)
    if ranks:
        send_call(ranks, "page", num_pages)
    offload.page(num_pages)
    executor = new_executor(offload.decoder)
    scheduler = TieredScheduler(num_pages, budget, executor.max_num_seqs, tiers)
    runner = new_runner(_PagedExecutor(executor, tiers) if tiers.backs_pages else executor, scheduler)
    identities, max_writes = [model_identity, runner.caches_identity], blocks_for(budget.max_tokens) + _SPARE_WRITES
    if ranks:
        send_call(ranks, "open_tiers", identities, max_writes)
    offload.open(identities, [*executor.caches, *runner.caches], max_writes)
    tiers.own = offload.tiers
    _log_tiers(offload.tiers)
    return scheduler, runner


class _PagedExecutor:
    """Raises `BlocksLost` only once every rank has run the whole step, so that they stay together."""

    def __init__(self, inner: Executor, tiers: Coordinator) -> None:
        self.decoder = inner.decoder
        self.caches = inner.caches
        self.max_num_seqs = inner.max_num_seqs
        self.max_model_len = inner.max_model_len
        self._inner = inner
        self._tiers = tiers

    def record(self, max_num_tokens: int, recorder: Recorder | None = None) -> None:
        logger.info("--kv-resident-share turns recorded steps off: the host must read each layer's selection")

    def run(self, step: DeviceStep) -> StepResult:
        result = self._inner.run(step)
        if lost := self._tiers.take_lost():
            raise BlocksLost(lost)
        return result


def _log_tiers(tiers: RankTiers) -> None:
    if tiers.slots is not None:
        size = format_bytes(tiers.slots.capacity * tiers.form.section_bytes[1])
        logger.info("The device holds %s of the sparse layers' keys and values", size)
    if tiers.host.retains:
        size = format_bytes(tiers.host.num_buffers * tiers.form.block_bytes)
        logger.info("The host tier holds %s tokens (%s)", f"{tiers.host.num_buffers * PAGE_SIZE:,}", size)
    if tiers.disk is not None:
        folder = tiers.disk.folder
        logger.info("The disk tier is %s, and holds up to %s", folder.root, format_bytes(folder.max_bytes))
