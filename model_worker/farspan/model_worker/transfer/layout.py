"""Which heads and blocks of the cache each rank holds, and so where a rank finds its own among a peer's."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

from farspan.model_worker.scheduling.lower_tiers import CacheGroup
from farspan.model_worker.scheduling.peers import TransferError

VERSION = 1  # of this description, and of a staged batch
CHECKSUM_BYTES = 16


@dataclass(frozen=True, slots=True)
class Part:
    """What a rank holds of one of the cache's tensors: some heads, of every `stride`-th block from `offset` on."""

    name: str
    form: str  # the type and shape of one head's page
    head_bytes: int
    first_head: int
    num_heads: int
    stride: int = 1
    offset: int = 0

    @property
    def block_bytes(self) -> int:
        return self.num_heads * self.head_bytes

    def held(self, blocks: range) -> range:
        return blocks[(self.offset - blocks.start) % self.stride :: self.stride]


@dataclass(frozen=True, slots=True)
class Move:
    """Some heads and blocks of a staged part, and the part of a rank's own that they fill."""

    part: int  # its place among the rank's own
    heads: slice
    blocks: range  # counted from the batch's first
    staged: slice  # the staged part's bytes, which are [blocks, heads, a head's page]
    staged_shape: tuple[int, int]
    staged_index: tuple[slice, slice]


@dataclass(frozen=True, slots=True)
class CacheLayout:
    """A worker's parts, for each group and rank. A staged batch has a rank's parts in order, and then a checksum."""

    kernels: str  # they decide the order of the values in a head's page
    parts: dict[CacheGroup, list[list[Part]]]
    slot_bytes: int  # of a staging buffer
    version: int = VERSION

    @staticmethod
    def of(kernels: str, parts: dict[CacheGroup, list[list[Part]]], batch_bytes: int) -> "CacheLayout":
        largest = max(_block_bytes(ranks) for ranks in parts.values())
        return CacheLayout(kernels, parts, max(batch_bytes, largest) + CHECKSUM_BYTES)

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def decode(text: str) -> "CacheLayout":
        try:
            fields = json.loads(text)
            if fields["version"] != VERSION:
                raise TransferError(f"it stages blocks in format {fields['version']}, and this release in {VERSION}")
            parts = {name: [[Part(**it) for it in rank] for rank in ranks] for name, ranks in fields["parts"].items()}
            return CacheLayout(fields["kernels"], parts, fields["slot_bytes"])
        except (ValueError, KeyError, TypeError, AttributeError):
            raise TransferError("its description of its cache cannot be read") from None

    def blocks_per_batch(self, group: CacheGroup) -> int:
        return (self.slot_bytes - CHECKSUM_BYTES) // max(1, _block_bytes(self.parts[group]))

    def mean_block_bytes(self, group: CacheGroup) -> int:
        """Over all ranks."""
        return round(sum(part.block_bytes / part.stride for rank in self.parts[group] for part in rank))

    def period(self, group: CacheGroup) -> int:
        """Blocks that are this far apart are held by the same ranks."""
        return math.lcm(*(part.stride for rank in self.parts[group] for part in rank))

    def check_fills(self, own: "CacheLayout") -> None:
        """Raises unless these pages have all that `own` needs, in the same form."""
        if self.kernels != own.kernels:
            raise TransferError(f"its pages are laid out for {self.kernels}, and these for {own.kernels}")
        for group, ranks in own.parts.items():
            forms = {part.name: part.form for rank in self.parts.get(group, ()) for part in rank}
            for part in (part for rank in ranks for part in rank):
                if part.name.startswith("draft") and part.name not in forms:
                    raise TransferError("it does not have the draft of this worker's --speculative-config")
                if forms.get(part.name) != part.form:
                    raise TransferError(f"its pages of {part.name} are {forms.get(part.name)}, and these {part.form}")


def _block_bytes(ranks: list[list[Part]]) -> int:
    """The most that one rank can have of a block."""
    return max(sum(part.block_bytes for part in rank) for rank in ranks)


def staged_parts(parts: Sequence[Part], blocks: range) -> Iterator[tuple[Part, range, slice]]:
    """Each part, with its blocks and their bytes in a staged batch."""
    start = 0
    for part in parts:
        held = part.held(blocks)
        yield part, held, slice(start, start := start + len(held) * part.block_bytes)


def plan_moves(
    own: Sequence[Part], theirs: Sequence[Sequence[Part]], first_rank: int, blocks: range
) -> dict[int, tuple[int, list[Move]]]:
    """For each of the peer's ranks that must be read: the bytes of its batch, and what to take from them.

    Where several have the same heads and blocks, the first from `first_rank` on supplies them.
    """
    places = {part.name: place for place, part in enumerate(own)}
    num_missing = [part.num_heads * len(part.held(blocks)) for part in own]
    taken: set[tuple[int, int, int]] = set()
    plan = {}
    for rank in (*range(first_rank, len(theirs)), *range(first_rank)):
        moves, size = [], 0
        for part, held, staged in staged_parts(theirs[rank], blocks):
            size = staged.stop
            if (place := places.get(part.name)) is None or not num_missing[place]:
                continue
            mine = own[place]
            first = max(part.first_head, mine.first_head)
            stop = min(part.first_head + part.num_heads, mine.first_head + mine.num_heads)
            start = next((block for block in held if block % mine.stride == mine.offset), None)
            if first >= stop or start is None or (place, first, start) in taken:
                continue
            taken.add((place, first, start))
            step = math.lcm(part.stride, mine.stride)
            common = range(start - blocks.start, len(blocks), step)
            num_missing[place] -= (stop - first) * len(common)
            rows = slice(held.index(start), None, step // part.stride)
            index = rows, slice(first - part.first_head, stop - part.first_head)
            heads = slice(first - mine.first_head, stop - mine.first_head)
            moves.append(Move(place, heads, common, staged, (len(held), part.num_heads), index))
        if moves:
            plan[rank] = size, moves
    if any(num_missing):
        raise TransferError("its ranks do not have every head and block that this worker's need")
    return plan
