"""Tokenizes a conversation piece by piece, so that a new turn costs only its own text."""

from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from farspan.services.preprocessor.byte_cache import ByteCache
from farspan.services.preprocessor.tokenizing.tokenizer import PromptTokenizer, TooManyTokens

CACHE_BYTES = 128 << 20  # about 32 million tokens
MIN_PIECE_CHARS = 2048

_ENTRY_BYTES = 256  # a key, and an array's header


class PieceCache:
    """The ids of recent pieces, by tenant and content. It keeps no text. Safe to use from several threads.

    Pieces end where the tokenizer's own first pass would cut, so their ids join to exactly those of the whole.
    """

    def __init__(self, tokenizer: PromptTokenizer, max_bytes: int = CACHE_BYTES) -> None:
        self._tokenizer = tokenizer
        self._ids = ByteCache[NDArray[np.int32]](max_bytes, lambda ids: ids.nbytes + _ENTRY_BYTES)

    def encode(self, text: str, tenant: bytes, max_tokens: int) -> NDArray[np.int32]:
        """The ids of `text`. Raises `TooManyTokens` if it is far over `max_tokens`."""
        pieces = self._pieces(text)
        keys = [sha256(tenant + piece.encode()).digest() for piece in pieces]
        found = {key: ids for key in keys if (ids := self._ids.get(key)) is not None}
        new = {key: piece for key, piece in zip(keys, pieces, strict=True) if key not in found}
        num_known, new_text = sum(len(found[key]) for key in keys if key in found), "".join(new.values())
        if estimate := self._tokenizer.estimate_if_over(new_text, max(0, max_tokens - num_known)):
            num_chars_with_repeats = sum(len(new[key]) for key in keys if key in new)
            raise TooManyTokens(num_known + estimate * num_chars_with_repeats // len(new_text), is_estimate=True)
        found.update(zip(new, self._tokenizer.encode_each(list(new.values())), strict=True))
        if (count := sum(len(found[key]) for key in keys)) > 2 * max_tokens:  # one piece, many times over
            raise TooManyTokens(count, is_estimate=False)
        for key in reversed(keys):  # so that a conversation's beginning is evicted last
            self._ids.put(key, found[key])
        return np.concatenate([found[key] for key in keys])

    def _pieces(self, text: str) -> list[str]:
        """Splits `text`. A cut depends only on the text before it, so a longer conversation repeats the pieces."""
        pieces, start = [], 0
        while (cut := self._tokenizer.next_cut(text, start + MIN_PIECE_CHARS)) is not None:
            pieces.append(text[start:cut])
            start = cut
        return [*pieces, text[start:]]
