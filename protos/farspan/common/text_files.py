"""The one place where a file's bytes become text."""

import json
from pathlib import Path

from farspan.common.errors import StartupError


def read_text(path: Path) -> str:
    """A file's text, as `decode_text` reads it. Raises `StartupError`."""
    try:
        return decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def decode_text(data: bytes, source: str) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, with or without a BOM. Raises `StartupError`, naming `source`."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count("\n".encode(error.encoding), 0, error.start) + 1
        raise StartupError(
            f"{source}, line {line}: not {error.encoding.upper()} text. "
            "It is truncated, compressed, binary or in another encoding; save it as plain UTF-8"
        ) from None
