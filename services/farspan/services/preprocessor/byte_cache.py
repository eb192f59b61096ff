"""A cache that is bounded in bytes, and that threads may share."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from cachetools import LRUCache

Value = TypeVar("Value")


class ByteCache(Generic[Value]):
    """An LRU cache. A value that is larger than the whole cache is not kept."""

    def __init__(self, capacity_bytes: int, size_of: Callable[[Value], int]) -> None:
        self._values: LRUCache[bytes, Value] = LRUCache(capacity_bytes, size_of)
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Value | None:
        with self._lock:
            return self._values.get(key)

    def put(self, key: bytes, value: Value) -> None:
        with self._lock:
            if self._values.get(key) is None and self._values.getsizeof(value) <= self._values.maxsize:
                self._values[key] = value
