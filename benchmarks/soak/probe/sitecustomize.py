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
from itertools import chain
from pathlib import Path
from typing import Any

_loops: list[asyncio.AbstractEventLoop] = []
_run = asyncio.Runner.run


def _run_noting_loop(runner: asyncio.Runner, *args: Any, **options: Any) -> Any:
    _loops.append(runner.get_loop())
    return _run(runner, *args, **options)


def _types() -> list[type]:
    """Of all objects, in one call into C that runs no Python.

    If another thread ran while we held the objects, it could fail to resize a tuple that it was building.
    """
    return list(map(type, chain.from_iterable(map(operator.call, [gc.get_objects]))))


def _census() -> dict[str, int]:
    gc.collect()
    kinds = Counter(_types())
    counts = Counter({"heap blocks": sys.getallocatedblocks()})
    for kind, count in kinds.items():
        if str(kind.__module__).startswith("farspan"):
            counts[kind.__name__] += count
    tasks: list[Any] = [task for loop in _loops for task in asyncio.all_tasks(loop)]
    counts.update(f"task {task.get_coro().__qualname__}" for task in tasks)
    return counts


def _answer(path: str) -> None:
    Path(path).unlink(missing_ok=True)  # a process that replaces itself keeps its id
    with socket.create_server(path, family=socket.AF_UNIX) as server:
        while True:
            with server.accept()[0] as connection:
                connection.sendall(json.dumps(_census()).encode())


if folder := os.environ.get("SOAK_PROBES"):
    asyncio.Runner.run = _run_noting_loop  # type: ignore[method-assign, assignment]
    threading.Thread(target=_answer, args=(f"{folder}/{os.getpid()}",), daemon=True).start()
