"""One rank's side of every transfer.

Peers never touch a page. Blocks are copied to a staging buffer that they may read, and what has been read from theirs
is checked before its pages count as filled.
"""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from math import lcm

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_128

from farspan.kernels.platforms import Platform
from farspan.kernels.transfer import fence, upload
from farspan.model_worker.scheduling.lower_tiers import CacheGroup
from farspan.model_worker.scheduling.peers import TransferError
from farspan.model_worker.transfer.layout import CHECKSUM_BYTES, CacheLayout, Move, plan_moves, staged_parts
from farspan.model_worker.transfer.nixl import Agent

Staged = Sequence[int]
"""A batch's first block, the number of its blocks, and its slot."""

_READS_AT_ONCE = 4
_PLANS_KEPT = 64  # for each peer


@dataclass(slots=True)
class _Peer:
    layout: CacheLayout
    agents: Sequence[bytes]
    periods: dict[CacheGroup, int]
    plan: Callable[[CacheGroup, range], dict[int, tuple[int, list[Move]]]]


@dataclass(slots=True)
class _Job:
    num_done: int = 0
    error: str = ""
    is_stopped: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)  # held while pages are written
    future: Future[None] | None = None


class RankTransfer:
    """`tensors` are the memory of this rank's parts in `layout`. Only the step loop's thread calls its methods."""

    def __init__(
        self,
        platform: Platform,
        layout: CacheLayout,
        rank: int,
        tensors: dict[CacheGroup, list[Tensor]],
        timeout_s: float,
    ) -> None:
        self.layout, self._platform, self._rank, self._tensors = layout, platform, rank, tensors
        self._timeout_s = timeout_s
        self._peers: dict[str, _Peer] = {}
        self._jobs: dict[int, _Job] = {}
        self._readers = ThreadPoolExecutor(_READS_AT_ONCE, "kv-puller", platform.activate)

    def open(self, is_local: bool) -> None:
        self._agent = Agent(is_local, lambda size: self._platform.staging_buffer((size,)))

    def share(self, num_slots: int) -> bytes:
        self._slots = self._platform.staging_buffer((num_slots, self.layout.slot_bytes))
        return self._agent.share(self._slots)

    def stage(
        self, group: CacheGroup, batches: Sequence[Staged], pages: Sequence[int], hashes: Sequence[bytes]
    ) -> None:
        """Each batch can be read when this returns."""
        parts, device, start = self.layout.parts[group][self._rank], self._platform.device, batches[0][0]
        for first, count, slot in batches:
            places, staging = slice(first - start, first - start + count), self._slots[slot]
            rows = cache(partial(_rows, pages[places], device))
            staged = list(staged_parts(parts, range(first, first + count)))
            size = staged[-1][2].stop if staged else 0
            packed = torch.empty(size, dtype=torch.uint8, device=device) if self._platform.has_own_memory else staging
            for (part, held, span), tensor in zip(staged, self._tensors[group], strict=True):
                if held:
                    target = packed[span].view(torch.int64).view(len(held), *tensor.shape[1:])
                    torch.index_select(
                        tensor, 0, rows(range(held.start - first, count, held.step), part.stride), out=target
                    )
            if packed is not staging:
                staging[:size].copy_(packed)
            checksum = _checksum(group, self._rank, hashes[places], staging[:size])
            staging.numpy().data[size : size + CHECKSUM_BYTES] = checksum

    def add_peer(self, incarnation: str, layout: str, agents: Sequence[bytes]) -> None:
        theirs, own = CacheLayout.decode(layout), self.layout

        def plan(group: CacheGroup, blocks: range) -> dict[int, tuple[int, list[Move]]]:
            alike = self._rank * len(theirs.parts[group]) // len(own.parts[group])
            return plan_moves(own.parts[group][self._rank], theirs.parts[group], alike, blocks)

        periods = {group: lcm(own.period(group), theirs.period(group)) for group in own.parts}
        self._peers[incarnation] = _Peer(theirs, agents, periods, lru_cache(_PLANS_KEPT)(plan))

    def forget_peer(self, incarnation: str) -> None:
        for remote in self._peers.pop(incarnation).agents:
            self._agent.forget(remote)

    def start(
        self,
        number: int,
        incarnation: str,
        group: CacheGroup,
        batches: Sequence[Staged],
        pages: Sequence[int],
        hashes: Sequence[bytes],
    ) -> None:
        job, peer, wait_for_steps = _Job(), self._peers[incarnation], fence(self._platform.device)

        def read() -> None:
            wait_for_steps()  # they may still be using the pages
            try:
                with self._platform.copy_stream():
                    for batch in batches:
                        places = slice(job.num_done, job.num_done + batch[1])
                        self._read(job, peer, group, batch, pages[places], hashes[places])
                        job.num_done += batch[1]
            except TransferError as error:
                job.error = str(error)

        self._jobs[number], job.future = job, self._readers.submit(read)

    def is_over(self, number: int) -> bool:
        future = self._jobs[number].future
        return future is not None and future.done()

    def finish(self, number: int) -> tuple[int, str]:
        """Stop a read. Returns how many leading pages hold their blocks, and why the others do not."""
        job = self._jobs.pop(number)
        with job.lock:
            job.is_stopped = True
        if job.future and job.future.done():
            job.future.result()
        return job.num_done, job.error

    def _read(
        self, job: _Job, peer: _Peer, group: CacheGroup, batch: Staged, pages: Sequence[int], hashes: Sequence[bytes]
    ) -> None:
        (first, count, slot), device, slot_bytes = batch, self._platform.device, peer.layout.slot_bytes
        parts, tensors = self.layout.parts[group][self._rank], self._tensors[group]
        rows, deadline = cache(partial(_rows, pages, device)), time.monotonic() + self._timeout_s
        first %= peer.periods[group]

        def is_overdue() -> bool:
            return job.is_stopped or time.monotonic() > deadline

        for rank, (size, moves) in peer.plan(group, range(first, first + count)).items():
            if size + CHECKSUM_BYTES > slot_bytes or slot < 0 or rank >= len(peer.agents):
                raise TransferError("it has offered a batch that it cannot have staged")
            with self._agent.read(
                peer.agents[rank], slot * slot_bytes, size + CHECKSUM_BYTES, slot_bytes, is_overdue
            ) as data:
                on_device = data[:size].to(device)
                with job.lock:
                    if job.is_stopped:
                        raise TransferError("the read has been stopped")
                    for move in moves:
                        tensor = tensors[move.part]
                        staged = on_device[move.staged].view(torch.int64).view(*move.staged_shape, *tensor.shape[2:])
                        index = rows(move.blocks, parts[move.part].stride)
                        tensor[:, move.heads].index_copy_(0, index, staged[move.staged_index])
                    fence(device)()
                # After the copy, so that not even a late write by a read that was given up can slip in between.
                if data[size:].numpy().tobytes() != _checksum(group, rank, hashes, data[:size]):
                    raise TransferError("a block has arrived damaged, or is not the one that was asked for")


def _rows(pages: Sequence[int], device: torch.device, places: range, stride: int) -> Tensor:
    """Where a part with that stride keeps some of a batch's pages."""
    return upload(np.array([pages[place] // stride for place in places], np.int64), device)


def _checksum(group: CacheGroup, rank: int, hashes: Sequence[bytes], data: Tensor) -> bytes:
    """It covers the blocks' hashes, so a slot that has since been given to other blocks never passes."""
    state = xxh3_128(f"{group} {rank} ".encode() + b"".join(hashes))
    state.update(data.numpy().data)
    return state.digest()
