"""Holds each media part's place while a conversation's texts are joined, moved and reordered for its template."""

import re
import secrets
from collections.abc import Sequence
from typing import Any

from farspan.services.preprocessor.media.parts import MediaPart


class MediaMarks:
    """The markers of one rendering's media parts. A marker is a string that no request can guess."""

    def __init__(self, parts: Sequence[MediaPart]) -> None:
        self._parts = {part.param: part for part in parts}
        self._fence = secrets.token_hex(16)
        self._pattern = re.compile(f"{self._fence}(.*?){self._fence}")
        self.shown: list[MediaPart] = []
        """The parts in the order in which `to_content` has met them."""

    def mark(self, param: str) -> str:
        return self._fence + param + self._fence

    def to_content(self, text: str, takes_strings: bool) -> str | list[dict[str, Any]]:
        """A message's text as a template takes it, with a typed part for each mark."""
        pieces = self._pattern.split(text) if self._parts else [text]
        if len(pieces) == 1:
            return text if takes_strings else [{"type": "text", "text": text}]
        content: list[dict[str, Any]] = []
        for index, piece in enumerate(pieces):
            if index % 2:
                self.shown.append(self._parts[piece])
                content.append({"type": self._parts[piece].kind})
            elif piece:
                content.append({"type": "text", "text": piece})
        return content
