"""The folder that keeps compiled CPU kernels, and the self-check's results for every back end."""

import contextlib
import functools
import hashlib
import os
import tempfile
from pathlib import Path

_KERNELS = Path(__file__).parent
_BACK_ENDS = ("cpu", "triton", "reference")
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_directory() -> Path:
    if chosen := os.environ.get("FARSPAN_CACHE_DIR"):
        return Path(chosen) / "kernels"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "farspan" / "kernels"


def cache_path(kind: str, *key: object) -> Path:
    return cache_directory() / f"{kind}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"


@functools.cache
def source_digest(back_end: str) -> str:
    """The hash of all source that one back end can import: the whole package except the others."""
    others = [_KERNELS / name for name in _BACK_ENDS if name != back_end]
    files = [it for it in sorted(_KERNELS.rglob("*.py")) if not any(map(it.is_relative_to, others))]
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()


def read_cached(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def write_cached(path: Path, code: bytes) -> None:
    """Write a cache file atomically. Errors are ignored, since they only make the next start compile again."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(file.name, path)
