"""What the connector needs in order to exchange blocks with other workers, and the messages that they pass.

The worker that lacks blocks pulls them. Its peer offers them in batches as they are cached, and it acknowledges each.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from farspan.model_worker.scheduling.lower_tiers import CacheGroup, Restore

NO_SLOT = -1


class TransferError(Exception):
    """Blocks cannot be moved. The message completes "because ..."."""


@dataclass(frozen=True, slots=True)
class Batch:
    """Consecutive blocks of a prompt that a peer may read."""

    group: CacheGroup
    blocks: range
    slot: int = NO_SLOT  # the staging buffer that holds them on each rank, until they are acknowledged


@dataclass(frozen=True, slots=True)
class Offer:
    """The `PullResponse` message in worker.proto."""

    batches: Sequence[Batch] = ()
    agents: Sequence[bytes] = ()
    num_cached_tokens: int = 0
    is_last: bool = False
    error: str = ""


@dataclass(eq=False, slots=True)
class Reader:
    """A peer's pull, at the worker that has the blocks. The event loop writes the last two fields."""

    lease_id: str
    hashes: list[bytes]  # of the prompt's reusable blocks
    first_block: int  # the first that the peer lacks
    num_computed_blocks: int  # no later than that; a hybrid model's resume point must lie beyond it
    send: Callable[[Offer], object]
    num_read_batches: int = 0
    is_closed: bool = False


@dataclass(frozen=True, slots=True)
class Peer:
    incarnation: str
    layout: str  # its `Transport.layout`


@dataclass(slots=True)
class PullResult:
    num_blocks: int = 0
    num_bytes: int = 0
    seconds: float = 0.0  # of moving them
    error: str = ""  # why the rest must be computed


class Link(Protocol):
    """A pull's call to its peer. If the call fails, the last offer has an error."""

    offers: deque[Offer]

    def acknowledge(self, num_batches: int) -> None:
        """So many batches have been read, in all."""

    def close(self, result: PullResult) -> None: ...


@dataclass(frozen=True, slots=True)
class ForeignBlocks:
    """A prompt's reusable blocks as a peer computes them that rounds differently."""

    peer_hashes: list[bytes]
    hashes: list[bytes]  # under which they are cached here


class KVSource(Protocol):
    """A peer that can supply a request's prompt. All of the request's choices share it."""

    peer: Peer
    foreign: ForeignBlocks | None
    lease_id: str  # empty if it has no prefill under way, or once that is released
    has_failed: bool
    opened_ns: int  # 0 until then

    def open(self, hashes: list[bytes], first_block: int, num_computed_blocks: int) -> Link:
        """The arguments are a `Reader`'s."""

    def release(self) -> None:
        """End the lease, if there is one."""


class Transport(Protocol):
    """How the bytes get from every rank of one worker to the ranks of another. Methods may raise `TransferError`."""

    name: str
    layout: str  # all that a peer must know of this worker's pages
    last_error: str  # why the last restore to finish fell short

    def check_peer(self, layout: str, is_foreign: bool) -> None:
        """Raises if the peer's pages cannot fill this worker's. Any thread may call it."""

    def prepare(self, is_local: bool) -> None:
        """Called before serving. With `is_local`, only this machine can reach the worker."""

    def block_bytes(self, group: CacheGroup) -> int:
        """Over all ranks."""

    def room(self, group: CacheGroup, num_held: int) -> int:
        """The blocks that `stage` can take now, for a peer that has yet to acknowledge `num_held` batches."""

    def stage(self, group: CacheGroup, first_block: int, pages: list[int], hashes: list[bytes]) -> list[Batch]:
        """Make as many leading blocks readable as can be. The pages are not needed afterwards."""

    def free(self, batch: Batch) -> None: ...

    def agents(self) -> list[bytes]:
        """How a peer reaches each rank's staged batches."""

    def new_restore(
        self, peer: Peer, agents: Sequence[bytes], batches: Sequence[Batch], hashes: list[bytes]
    ) -> Restore:
        """For consecutive batches of one group. `hashes` are the peer's, for those blocks."""
