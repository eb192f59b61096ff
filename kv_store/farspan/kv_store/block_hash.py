"""Block hashes for prefix caching. A block's hash covers all that its keys and values depend on.

The chain starts at a root, made from the model's identity and the tenant's salt. Each full block then hashes its
parent, its tokens and the media that it overlaps. Fields have a fixed size or a length prefix, so two different inputs
never share an encoding.
"""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import sha256

import numpy as np

BLOCK_SIZE = 128
"""Tokens in a block, which is one cache page."""

HASH_BYTES = 32

_TOKEN_TYPE = np.dtype("<u4")
_ROOT_TAG, _BLOCK_TAG, _FOREIGN_TAG = b"\x00", b"\x01", b"\x02"


@dataclass(frozen=True, slots=True)
class MediaSpan:
    """Placeholder tokens that stand for content, counted from the first of the tokens being hashed."""

    start: int
    length: int
    digest: bytes


def root_hash(model_identity: str, cache_salt: str = "") -> bytes:
    """The parent of a sequence's first block."""
    fields = (_framed(text.encode(errors="surrogatepass")) for text in (model_identity, cache_salt))
    return sha256(_ROOT_TAG + b"".join(fields)).digest()


def hash_blocks(parent: bytes, token_ids: Sequence[int], media: Iterable[MediaSpan] = ()) -> list[bytes]:
    """The hashes of the full blocks in `token_ids`, which start at the block edge after `parent`."""
    if len(parent) != HASH_BYTES:
        raise ValueError(f"a block hash has {HASH_BYTES} bytes, not {len(parent)}")
    encoded = np.asarray(token_ids, dtype=_TOKEN_TYPE).tobytes()
    stride = BLOCK_SIZE * _TOKEN_TYPE.itemsize
    extras = _media_by_block(media)
    hashes = []
    for block in range(len(token_ids) // BLOCK_SIZE):
        tokens = encoded[block * stride : (block + 1) * stride]
        parent = sha256(_BLOCK_TAG + parent + tokens + extras.get(block, b"")).digest()
        hashes.append(parent)
    return hashes


def foreign_hashes(model_identity: str, peer_arithmetic: str, peer_hashes: Iterable[bytes]) -> list[bytes]:
    """The hashes under which a worker caches blocks from a peer that rounds differently. No chain leads to them."""
    opening = _FOREIGN_TAG + _framed(model_identity.encode()) + _framed(peer_arithmetic.encode())
    return [sha256(opening + peer_hash).digest() for peer_hash in peer_hashes]


def split_hashes(joined: bytes) -> list[bytes]:
    """Undo `b"".join(hashes)`, the form in which hashes travel."""
    if len(joined) % HASH_BYTES:
        raise ValueError(f"{len(joined)} bytes are not a whole number of {HASH_BYTES}-byte block hashes")
    return [joined[start : start + HASH_BYTES] for start in range(0, len(joined), HASH_BYTES)]


def _media_by_block(media: Iterable[MediaSpan]) -> dict[int, bytes]:
    extras: dict[int, bytes] = {}
    for span in sorted(media, key=lambda span: span.start):
        for block in range(span.start // BLOCK_SIZE, (span.start + span.length - 1) // BLOCK_SIZE + 1):
            placement = struct.pack("<qq", span.start - block * BLOCK_SIZE, span.length)
            extras[block] = extras.get(block, b"") + placement + _framed(span.digest)
    return extras


def _framed(field: bytes) -> bytes:
    return struct.pack("<Q", len(field)) + field
