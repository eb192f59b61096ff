"""Python runs this in each of the soak's services. It answers a connection with a count of the process's objects."""

import asyncio
import gc
import json
import operator
import os
import socket
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any


def _objects() -> Iterator[Any]:
    """Read it in one call into C. If another thread ran meanwhile, it could try to resize a tuple that we hold."""
    return chain.from_iterable(map(operator.call, [gc.get_objects]))


def _census() -> dict[str, int]:
    gc.collect()
    kinds = Counter(list(map(type, _objects())))
    counts = Counter({"heap blocks": sys.getallocatedblocks()})
    for kind, count in kinds.items():
        if str(kind.__module__).startswith("farspan"):
            counts[kind.__name__] += count
    for task in list(filter(asyncio.Task.__instancecheck__, _objects())):
        if not task.done():
            counts[f"task {task.get_coro().__qualname__}"] += 1
    return counts


def _answer(path: str) -> None:
    Path(path).unlink(missing_ok=True)  # a process that replaces itself keeps its id
    with socket.create_server(path, family=socket.AF_UNIX) as server:
        while True:
            with server.accept()[0] as connection:
                connection.sendall(json.dumps(_census()).encode())


if folder := os.environ.get("SOAK_PROBES"):
    threading.Thread(target=_answer, args=(f"{folder}/{os.getpid()}",), daemon=True).start()
