"""The leader's view of every rank's transfers: over NIXL, or through a folder that the workers share."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

from farspan.kernels.specs import cdiv
from farspan.model_worker.rank.tiers import TierCoordinator
from farspan.model_worker.rank.worker import RankWorker
from farspan.model_worker.scheduling.lower_tiers import CacheGroup, Restore
from farspan.model_worker.scheduling.peers import Batch, Peer, TransferError
from farspan.model_worker.transfer.layout import CacheLayout

_MIN_SLOTS = 18
_STEPS_STAGED = 3  # one peer may take two thirds of the slots, so that it can catch up with a prefill
_PEERS_KEPT = 256
_DISK_BATCH_BLOCKS = 64
_DISK_BATCHES = 8  # offered in one step


class NixlTransport:
    """The `Transport` whose ranks read each other's staging buffers. `is_eager` starts NIXL before serving."""

    name = "nixl"

    def __init__(self, worker: RankWorker, step_blocks: int, is_eager: bool) -> None:
        self._worker, self._layout, self._is_eager = worker, worker.transfer.layout, is_eager
        self.layout, self.last_error = self._layout.encode(), ""
        self._batch_blocks = {group: self._layout.blocks_per_batch(group) for group in self._layout.parts}
        self._block_bytes = {group: self._layout.mean_block_bytes(group) for group in self._layout.parts}
        self._num_slots = max(_MIN_SLOTS, _STEPS_STAGED * cdiv(step_blocks, self._batch_blocks["full"]))
        self._free_slots = list(reversed(range(self._num_slots)))
        self._is_local, self._is_open = True, False
        self._agents: list[bytes] = []
        self._peers: dict[str, None] = {}  # least recently used first
        self._numbers = count()

    def check_peer(self, layout: str, is_foreign: bool) -> None:
        if layout != self.layout:
            CacheLayout.decode(layout).check_fills(self._layout)

    def prepare(self, is_local: bool) -> None:
        self._is_local = is_local
        if self._is_eager:
            self._open()

    def block_bytes(self, group: CacheGroup) -> int:
        return self._block_bytes[group]

    def room(self, group: CacheGroup, num_held: int) -> int:
        allowed = self._num_slots * (_STEPS_STAGED - 1) // _STEPS_STAGED - num_held
        return min(allowed, len(self._free_slots)) * self._batch_blocks[group]

    def stage(self, group: CacheGroup, first_block: int, pages: list[int], hashes: list[bytes]) -> list[Batch]:
        self.agents()
        runs = _runs(range(first_block, first_block + len(pages)), self._batch_blocks[group])
        batches = [Batch(group, blocks, self._free_slots.pop()) for blocks in runs]
        self._worker.stage_blocks(group, _staged(batches), pages, hashes)
        return batches

    def free(self, batch: Batch) -> None:
        self._free_slots.append(batch.slot)

    def agents(self) -> list[bytes]:
        if not self._agents:
            self._open()
            self._agents = [bytes.fromhex(it) for it in _unless_failed(self._worker.share_slots(self._num_slots))]
        return self._agents

    def new_restore(
        self, peer: Peer, agents: Sequence[bytes], batches: Sequence[Batch], hashes: list[bytes]
    ) -> Restore:
        self._open()
        if peer.incarnation not in self._peers:
            if len(self._peers) == _PEERS_KEPT:
                del self._peers[oldest := next(iter(self._peers))]
                self._worker.forget_peer(oldest)
            self._worker.add_peer(peer.incarnation, peer.layout, agents)
        self._peers[peer.incarnation] = self._peers.pop(peer.incarnation, None)
        number = next(self._numbers)
        start = partial(self._worker.start_read, number, peer.incarnation, batches[0].group, _staged(batches))
        return _NixlRestore(self, self._worker, number, lambda pages: start(pages, hashes))

    def _open(self) -> None:
        if not self._is_open:
            _unless_failed(self._worker.open_agent(self._is_local))
            self._is_open = True


class _NixlRestore:
    """A read on every rank. Each ends by itself if the peer falls silent."""

    def __init__(
        self, transport: NixlTransport, worker: RankWorker, number: int, start: Callable[[Sequence[int]], None]
    ) -> None:
        self._transport, self._worker, self._number, self._start = transport, worker, number, start

    @property
    def is_over(self) -> bool:
        return self._worker.transfer.is_over(self._number) and self._worker.is_read_over(self._number)

    def start(self, pages: Sequence[int], recompute_s: float) -> None:
        self._start(pages)

    def finish(self) -> int:
        num_done, self._transport.last_error = min(self._worker.finish_read(self._number))
        return num_done


class DiskTransport:
    """The `Transport` of workers that share a disk tier. A block is offered once every rank has written it."""

    name = "disk"
    last_error = "its blocks are damaged or missing in this worker's --kv-offload-dir, which must be the same folder"

    def __init__(self, worker: RankWorker, tiers: dict[CacheGroup, TierCoordinator]) -> None:
        self._worker, self._tiers = worker, tiers
        self.layout = " ".join(it.own.form.layout.hex() for it in tiers.values())

    def check_peer(self, layout: str, is_foreign: bool) -> None:
        if layout != self.layout or is_foreign:
            raise TransferError("its layout, draft or kernels differ, and a shared folder needs them equal; use NIXL")

    def prepare(self, is_local: bool) -> None:
        """The tiers are open already."""

    def block_bytes(self, group: CacheGroup) -> int:
        size = self._worker.ranks.placement.size if self._worker.ranks else 1
        return self._tiers[group].own.form.block_bytes * size if group in self._tiers else 0

    def room(self, group: CacheGroup, num_held: int) -> int:
        return _DISK_BATCHES * _DISK_BATCH_BLOCKS

    def stage(self, group: CacheGroup, first_block: int, pages: list[int], hashes: list[bytes]) -> list[Batch]:
        num_stored = self._worker.num_on_disk(group, hashes) if group in self._tiers else len(hashes)
        return [Batch(group, it) for it in _runs(range(first_block, first_block + num_stored), _DISK_BATCH_BLOCKS)]

    def free(self, batch: Batch) -> None:
        """No batch has a slot."""

    def agents(self) -> list[bytes]:
        return []

    def new_restore(
        self, peer: Peer, agents: Sequence[bytes], batches: Sequence[Batch], hashes: list[bytes]
    ) -> Restore:
        tiers = self._tiers.get(batches[0].group)
        return tiers.new_restore(hashes) if tiers else _EmptyRestore(len(hashes))


class _EmptyRestore:
    """For a model with no layer that keeps every token: its blocks' pages hold nothing."""

    is_over = True

    def __init__(self, num_blocks: int) -> None:
        self._num_blocks = num_blocks

    def start(self, pages: Sequence[int], recompute_s: float) -> None:
        """There is nothing to read."""

    def finish(self) -> int:
        return self._num_blocks


def _runs(blocks: range, size: int) -> list[range]:
    return [blocks[start : start + size] for start in range(0, len(blocks), size)]


def _staged(batches: Sequence[Batch]) -> list[list[int]]:
    return [[batch.blocks.start, len(batch.blocks), batch.slot] for batch in batches]


def _unless_failed(answers: list[tuple[str, str]]) -> list[str]:
    for _, error in answers:
        if error:
            raise TransferError(error)
    return [answer for answer, _ in answers]
