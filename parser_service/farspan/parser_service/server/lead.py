"""Looks ahead at the start of a stream, to find whether it opens reasoning. Stop strings must wait if it does."""

from collections.abc import Iterable

from farspan.parser_service.engine.dialects import Dialect
from farspan.parser_service.server.detokenizer import TokenStream

MAX_LEAD_LENGTH = 256  # tokens, or characters of a stream of text


class Lead:
    """The start of a stream, for as long as it may be a think opener after whitespace, or a bare think closer."""

    def __init__(self, dialect: Dialect, detokenizer: TokenStream) -> None:
        self._openers = (dialect.think_opener, *dialect.short_think_openers)
        self._closer = dialect.think_closer
        self._detokenizer = detokenizer
        self._text = ""
        self._length = 0
        self.pieces: list[str | list[int]] = []
        """All that was added, for the stream to read once the lead is settled."""
        self.num_sure_tokens = 0
        """The tokens that the stream will read either way, since no stop string ends before them."""

    @property
    def num_marker_chars(self) -> int:
        """The length of the text up to where a marker is certain, or 0 if there is no marker."""
        return len(self._text) if self._text == self._closer or self._text.lstrip().startswith(self._openers) else 0

    def add(self, piece: str | list[int]) -> bool:
        """Looks at more input. Returns whether the lead is settled."""
        self.pieces.append(piece)
        texts: Iterable[str] = piece if isinstance(piece, str) else map(self._detokenizer.decode, piece)
        for text in texts:
            if self._detokenizer.matched_stop is None:
                self.num_sure_tokens = self._detokenizer.num_tokens
                self._detokenizer.watch(text)
            for char in text:
                self._text += char
                if not self._may_grow_into_marker():
                    return True
            self._length += 1
            if self._length >= MAX_LEAD_LENGTH:
                return True
        return False

    def _may_grow_into_marker(self) -> bool:
        word = self._text.lstrip()
        return self._closer[:-1].startswith(self._text) or any(it[:-1].startswith(word) for it in self._openers)
