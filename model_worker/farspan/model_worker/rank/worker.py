"""The worker of one rank: its shards of the model and the draft, its KV cache and its lower tiers."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import partial
from itertools import takewhile
from typing import TypeVar

from torch import Tensor

from farspan.common.errors import StartupError
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.distributed.group import Ranks
from farspan.model_worker.distributed.rpc import on_every_rank
from farspan.model_worker.host.memory import available_bytes
from farspan.model_worker.layers.cached import Cache
from farspan.model_worker.models.decoder import CausalLM
from farspan.model_worker.offload.pages import block_format, sections_of
from farspan.model_worker.offload.rank_tiers import RankTiers
from farspan.model_worker.offload.sparse_pager import SparsePager
from farspan.model_worker.offload.split_pages import split_tensors
from farspan.model_worker.rank.identity import describe_backend
from farspan.model_worker.rank.migration import migrate_whole_draft
from farspan.model_worker.runner.executor import DeviceExecutor, StepResult
from farspan.model_worker.runner.input_batch import DeviceStep
from farspan.model_worker.scheduling.connector import KVLoadError
from farspan.model_worker.scheduling.lower_tiers import CacheGroup
from farspan.model_worker.scheduling.peers import TransferError
from farspan.model_worker.speculation.draft_executor import DraftExecutor
from farspan.model_worker.speculation.draft_model import DraftModel
from farspan.model_worker.speculation.eagle3.model import Eagle3Model
from farspan.model_worker.transfer.layout import CacheLayout, Part
from farspan.model_worker.transfer.parts import parts_of
from farspan.model_worker.transfer.rank_transfer import RankTransfer, Staged

logger = logging.getLogger(__name__)

Answer = TypeVar("Answer")

_MAX_STATE_WRITES = 4
_CPU_BATCH_BYTES, _GPU_BATCH_BYTES = 4 << 20, 64 << 20  # of a transfer; a GPU launches a kernel for each part of each


class RankWorker:
    """The model runner's `Executor`. The leader and its followers each have one, and they make the same calls."""

    def __init__(self, config: WorkerConfig, model: CausalLM, draft: DraftModel | None, ranks: Ranks | None) -> None:
        self.model, self.draft_model, self.ranks = model, draft, ranks
        self.draft: DraftExecutor | None = None
        self.tiers: dict[CacheGroup, RankTiers] = {}  # once they are opened
        self._config = config
        self._pager: SparsePager | None = None

    @on_every_rank
    def open_cache(
        self,
        num_pages: int,
        max_num_seqs: int,
        max_model_len: int,
        resident_fraction: float = 1.0,
        num_bounded_pages: int | None = None,
        max_drafts: int = 0,
    ) -> None:
        """Allocate the KV cache, in place of any earlier one. The device holds that much of the sparse layers' part."""
        if resident_fraction < 1:
            self._pager = SparsePager(self.model, num_pages, resident_fraction)
            self._pager.warm_up()
        self._executor = DeviceExecutor(
            self.model, num_pages, max_num_seqs, max_model_len, num_bounded_pages, max_drafts
        )
        if self.draft_model:
            self.draft = DraftExecutor(self.draft_model, num_pages, max_num_seqs, max_model_len)
        self.caches, self.max_num_seqs, self.max_model_len = self._executor.caches, max_num_seqs, max_model_len

    @on_every_rank
    def capture_graphs(self, max_num_tokens: int) -> None:
        if self._pager is not None:
            logger.info("--kv-resident-share turns graphs off, since the host must read each layer's selection")
        elif (capture := self.model.ops.graph_capture()) and (capture.replays_torch_ops or self.ranks is None):
            self._executor.capture_graphs(capture, max_num_tokens)  # collectives are torch ops
            if self.draft and capture.replays_torch_ops:
                self.draft.capture_graphs(capture, max_num_tokens)

    @on_every_rank
    def run(self, step: DeviceStep) -> StepResult:
        """The leader raises `KVLoadError` only once every rank has run the whole step, so that they stay together."""
        result = self._executor.run(step)
        if self.draft:
            self.draft.aux_hidden_states = result.aux_hidden_states
        lost = self._pager and {page for pages in self._gather(self.tiers["full"].take_lost()) for page in pages}
        if lost and (self.ranks is None or self.ranks.placement.leads):
            raise KVLoadError(lost)
        return result

    @on_every_rank
    def logits(self, start: int, stop: int) -> Tensor:
        return self._executor.logits(start, stop)

    @on_every_rank
    def accept_drafts(self, step: DeviceStep) -> None:
        self._executor.accept_drafts(step)

    @on_every_rank
    def run_draft(self, step: DeviceStep, aux_rows: Sequence[int] | None) -> None:
        if self.draft:
            self.draft.run(step, aux_rows)

    @on_every_rank
    def draft_logits(self, rows: Sequence[int]) -> Tensor | None:
        return self.draft.logits(rows) if self.draft else None

    @on_every_rank
    def available_bytes(self) -> int:
        """On the rank that has least."""
        return min(self._gather(available_bytes(self._config, self.model.ops.platform)))

    @on_every_rank
    def open_tiers(self, identities: list[str], max_writes: int) -> None:
        """`identities` are the model's and the draft's. At most `max_writes` blocks wait for the disk."""
        config, ops, rank = self._config, self.model.ops, self.ranks.placement.rank if self.ranks else 0
        identity = [identities, self._gather(describe_backend(ops)), rank]  # each rank's sums reach every other's pages
        caches: dict[bool, list[Cache]] = {False: [], True: []}
        for layer, cache in zip(self.model.layers, self.caches, strict=True):
            caches[layer.attention.is_bounded].append(cache)
        full, bounded = caches[False] + ([self.draft.cache] if self.draft else []), caches[True]
        bounded_bytes = int(config.host_tier_bytes * (config.hybrid_cache_share if full else 1)) if bounded else 0
        try:
            if full:
                sections, format_of = sections_of(full), partial(block_format, identity)
                draft, splits = self.draft_model, [split for _, split in split_tensors(full)]
                may_have_old_files = config.kv_offload_dir and not splits
                if may_have_old_files and self.ranks and isinstance(draft, Eagle3Model) and draft.shard.size > 1:
                    migrate_whole_draft(config, self.ranks, draft, sections, format_of)
                slots, host_bytes = self._pager.slots if self._pager else None, config.host_tier_bytes - bounded_bytes
                form = format_of(sections, splits)
                self.tiers["full"] = RankTiers(
                    config, ops.platform, form, sections, slots, max_writes, host_bytes, splits
                )
            if bounded:
                sections, writes = sections_of(bounded), _MAX_STATE_WRITES if self.model.is_recurrent else max_writes
                form = block_format([*identity, "bounded"], sections)
                self.tiers["bounded"] = RankTiers(config, ops.platform, form, sections, None, writes, bounded_bytes)
        except OSError as error:
            raise StartupError(f"cannot use --kv-offload-dir: {error.filename}: {error.strerror}") from None

    @on_every_rank
    def poll_tiers(self, group: CacheGroup) -> list[tuple[int, bool, list[int]]]:
        return self._gather(self.tiers[group].poll())

    @on_every_rank
    def store_blocks(self, group: CacheGroup, pages: Sequence[int], hashes: Sequence[bytes], is_new: bool) -> None:
        self.tiers[group].store(pages, hashes, is_new)

    @on_every_rank
    def touch_blocks(self, group: CacheGroup, hashes: Sequence[bytes]) -> None:
        self.tiers[group].touch(hashes)

    @on_every_rank
    def prepare_restore(self, group: CacheGroup, number: int, hashes: Sequence[bytes]) -> None:
        self.tiers[group].hold(number, hashes)

    @on_every_rank
    def start_restore(self, group: CacheGroup, number: int, pages: Sequence[int]) -> None:
        self.tiers[group].start(number, pages)

    @on_every_rank
    def finish_restore(self, group: CacheGroup, number: int) -> int:
        """How many leading pages hold their blocks on every rank."""
        return min(self._gather(self.tiers[group].finish(number)))

    @on_every_rank
    def num_on_disk(self, group: CacheGroup, hashes: Sequence[bytes]) -> int:
        """How many leading blocks every rank has written."""
        disk = self.tiers[group].disk
        return min(self._gather(len(list(takewhile(disk.is_known, hashes))) if disk else 0))

    @on_every_rank
    def open_transfer(self, draft_identity: str) -> None:
        """Describe the cache for peers. It starts nothing."""
        parts: dict[CacheGroup, list[tuple[Part, Tensor]]] = {"full": []}
        for number, (layer, cache) in enumerate(zip(self.model.layers, self.caches, strict=True)):
            group: CacheGroup = "bounded" if layer.attention.is_bounded else "full"
            parts.setdefault(group, []).extend(parts_of(f"layer {number}", layer, cache))
        if self.draft:
            parts["full"] += parts_of(f"draft {draft_identity}", self.draft.model, self.draft.cache)
        described = {group: self._gather([astuple(part) for part, _ in own]) for group, own in parts.items()}
        by_rank = {group: [[Part(*it) for it in rank] for rank in ranks] for group, ranks in described.items()}
        ops, rank = self.model.ops, self.ranks.placement.rank if self.ranks else 0
        batch_bytes = _GPU_BATCH_BYTES if ops.platform.has_own_memory else _CPU_BATCH_BYTES
        layout = CacheLayout.of("; ".join(sorted(set(self._gather(describe_backend(ops)[0])))), by_rank, batch_bytes)
        tensors = {group: [tensor for _, tensor in own] for group, own in parts.items()}
        self.transfer = RankTransfer(ops.platform, layout, rank, tensors, self._config.kv_lease_timeout)

    @on_every_rank
    def open_agent(self, is_local: bool) -> list[tuple[str, str]]:
        on_one_machine = self.ranks is None or self.ranks.placement.on_one_machine
        return self._gather_attempts(lambda: self.transfer.open(is_local and on_one_machine))

    @on_every_rank
    def share_slots(self, num_slots: int) -> list[tuple[str, str]]:
        return self._gather_attempts(lambda: self.transfer.share(num_slots))

    @on_every_rank
    def stage_blocks(
        self, group: CacheGroup, batches: Sequence[Staged], pages: Sequence[int], hashes: Sequence[bytes]
    ) -> None:
        """Returns once every rank has."""
        self.transfer.stage(group, batches, pages, hashes)
        self._gather(None)

    @on_every_rank
    def add_peer(self, incarnation: str, layout: str, agents: Sequence[bytes]) -> None:
        self.transfer.add_peer(incarnation, layout, agents)

    @on_every_rank
    def forget_peer(self, incarnation: str) -> None:
        self.transfer.forget_peer(incarnation)

    @on_every_rank
    def start_read(
        self,
        number: int,
        incarnation: str,
        group: CacheGroup,
        batches: Sequence[Staged],
        pages: Sequence[int],
        hashes: Sequence[bytes],
    ) -> None:
        self.transfer.start(number, incarnation, group, batches, pages, hashes)

    @on_every_rank
    def is_read_over(self, number: int) -> bool:
        return all(self._gather(self.transfer.is_over(number)))

    @on_every_rank
    def finish_read(self, number: int) -> list[tuple[int, str]]:
        return self._gather(self.transfer.finish(number))

    def _gather_attempts(self, attempt: Callable[[], bytes | None]) -> list[tuple[str, str]]:
        """Each rank's result in hex, and its error. No rank raises, so that they stay together."""
        try:
            answer = (attempt() or b"").hex(), ""
        except TransferError as error:
            answer = "", str(error)
        return self._gather(answer)

    def _gather(self, answer: Answer) -> list[Answer]:
        return self.ranks.exchange(answer) if self.ranks else [answer]
