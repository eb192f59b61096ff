"""The file that holds one block. docs/offloading.md specifies it: a change here needs a new `VERSION`.

A file is a header, then sections that are each followed by a checksum. A checksum covers the header too, so a section
can be read and trusted alone, and bytes of another block, model or place in the file never pass.
"""

import os
import struct
from collections.abc import Sequence
from hashlib import sha256
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

VERSION = 1

Bytes = NDArray[np.uint8]

_MAGIC = b"FARSPANK"
_HEADER_BYTES = 80
_CHECKSUM_BYTES = 16


class BlockFormat:
    """The layout of a block file. `description` names all that decides a block's bytes, beside its hash.

    Under context parallelism there is one section, whose length is one of `held_bytes`, by the page's residue.
    """

    def __init__(self, description: str, section_bytes: Sequence[int], held_bytes: Sequence[int] = ()) -> None:
        self.section_bytes = tuple(section_bytes)
        self.block_bytes = sum(section_bytes)
        self.file_bytes = _HEADER_BYTES + self.block_bytes + _CHECKSUM_BYTES * len(section_bytes)
        self.held_bytes = tuple(held_bytes) or (self.block_bytes,)
        self.layout = sha256(struct.pack(f"<{len(section_bytes)}Q", *section_bytes) + description.encode()).digest()
        self._opening = _MAGIC + struct.pack("<II", VERSION, len(section_bytes)) + self.layout
        self._starts = [0, *accumulate(section_bytes)]

    def file_size(self, held_bytes: int) -> int:
        return self.file_bytes - self.block_bytes + held_bytes

    def section(self, block: Bytes, number: int) -> Bytes:
        """One section of `block`, which is the sections concatenated, as host memory holds them."""
        return block[self._starts[number] : self._starts[number + 1]]

    def encode(self, block_hash: bytes, block: Bytes) -> list[bytes | memoryview]:
        """The file, in pieces."""
        header = self._opening + block_hash
        pieces: list[bytes | memoryview] = [header]
        for number in range(len(self.section_bytes)):
            section = self.section(block, number)
            pieces += section.data, _checksum(header, number, [section])
        return pieces

    def span(self, number: int) -> tuple[int, int]:
        """The offset and length in the file of a section with its checksum."""
        offset = _HEADER_BYTES + self._starts[number] + _CHECKSUM_BYTES * number
        return offset, self.section_bytes[number] + _CHECKSUM_BYTES

    def read_section(self, descriptor: int, block_hash: bytes, number: int, targets: Sequence[Bytes]) -> bool:
        """Fill `targets`, which together have the section's size. False if the file does not hold what it should."""
        header, stored, (offset, _) = self._opening + block_hash, bytearray(_CHECKSUM_BYTES), self.span(number)
        if number == 0 and os.pread(descriptor, _HEADER_BYTES, 0) != header:
            return False
        count = os.preadv(descriptor, [*(target.data for target in targets), stored], offset)
        return count == sum(it.nbytes for it in targets) + _CHECKSUM_BYTES and stored == _checksum(
            header, number, targets
        )


def _checksum(header: bytes, number: int, pieces: Sequence[Bytes]) -> bytes:
    state = xxh3_128(header + number.to_bytes(4, "little"))
    for piece in pieces:
        state.update(piece.data)
    return state.digest()
