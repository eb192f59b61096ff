"""Python runs this in each of the soak's services. It answers a connection with a count of the process's objects."""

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


def _census() -> dict[str, int]:
    gc.collect()
    # One call into C, so that no other thread runs while we hold the objects: it may be resizing one of those tuples.
    kinds = Counter(list(map(type, chain.from_iterable(map(operator.call, [gc.get_objects])))))
    counts = Counter({"heap blocks": sys.getallocatedblocks()})
    for kind, count in kinds.items():
        if str(kind.__module__).startswith(("farspan", "_asyncio")):
            counts[kind.__name__] += count
    return counts


def _answer(path: str) -> None:
    Path(path).unlink(missing_ok=True)  # a process that replaces itself keeps its id
    with socket.create_server(path, family=socket.AF_UNIX) as server:
        while True:
            with server.accept()[0] as connection:
                connection.sendall(json.dumps(_census()).encode())


if folder := os.environ.get("SOAK_PROBES"):
    threading.Thread(target=_answer, args=(f"{folder}/{os.getpid()}",), daemon=True).start()
