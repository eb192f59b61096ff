"""One stream of output tokens, turned into text."""

import codecs
from collections.abc import Iterable, Sequence

from farspan.checkpoint.vocabulary import Vocabulary
from farspan.parser_service.server.stop_strings import StopMatcher


class TokenStream:
    """An incremental detokenizer with stop strings. Its results do not depend on how tokens are batched."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Sequence[str] = (),
        min_tokens: int = 0,
        hidden_ids: Iterable[int] = (),
        marker_ids: frozenset[int] = frozenset(),
    ) -> None:
        """Special tokens give no text, except `marker_ids`."""
        self._vocabulary = vocabulary
        self._stops = stops
        self._token_bytes = vocabulary.token_bytes
        self._special_ids = vocabulary.special_ids
        self._marker_ids = marker_ids
        self._hidden_ids = frozenset(hidden_ids)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._matcher = StopMatcher(stops) if stops else None
        self._min_tokens = min_tokens
        self.num_tokens = 0

    @property
    def has_stops(self) -> bool:
        return self._matcher is not None

    @property
    def matched_stop(self) -> str | None:
        return self._matcher.matched if self._matcher else None

    def for_lookahead(self) -> "TokenStream":
        """A new stream with the same settings."""
        return TokenStream(self._vocabulary, self._stops, self._min_tokens, self._hidden_ids, self._marker_ids)

    def feed(self, token_ids: Iterable[int]) -> str:
        """The new text. Reading ends at the token that completes a stop string."""
        pieces = []
        for token in token_ids:
            pieces.append(self.watch(self.decode(token)))
            if self.matched_stop is not None:
                break
        return "".join(pieces)

    def decode(self, token: int) -> str:
        """The first half of `feed`: the characters that one more token completes."""
        self.num_tokens += 1
        is_special = token in self._special_ids and token not in self._marker_ids
        if is_special or token >= len(self._token_bytes) or token in self._hidden_ids:
            return ""
        return self._utf8.decode(self._token_bytes[token])

    def watch(self, text: str) -> str:
        """The second half: looks for stop strings in the last token's text, and returns what is safe to show."""
        return self._matcher.feed(text, self.num_tokens > self._min_tokens) if self._matcher and text else text

    def feed_text(self, text: str) -> str:
        """`feed` for text. It reads one character at a time, so that chunking cannot change the stop string."""
        if self._matcher is None:
            return text
        pieces = []
        for char in text:
            pieces.append(self._matcher.feed(char))
            if self.matched_stop is not None:
                break
        return "".join(pieces)

    def finish(self) -> str:
        """The text held back. A character that was cut off becomes U+FFFD."""
        held = self._matcher.finish() if self._matcher else ""
        return held + self._utf8.decode(b"", final=True)
