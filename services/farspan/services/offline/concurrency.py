"""Runs many blocking calls, a bounded number at a time, behind a progress bar."""

import threading
from collections.abc import Callable, Generator
from queue import SimpleQueue
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

T = TypeVar("T")


def as_completed(
    call: Callable[[int], T], count: int, max_concurrency: int, show_progress: bool
) -> Generator[tuple[int, T | Exception], None, None]:
    """Yields each index below `count` with the result or the exception of `call(index)`, as it ends.

    Once the generator is closed, no further call starts. The threads are daemons, so that Ctrl-C waits for none.
    """
    indices, lock, is_closed = iter(range(count)), threading.Lock(), threading.Event()
    results: SimpleQueue[tuple[int, T | Exception]] = SimpleQueue()

    def work() -> None:
        while not is_closed.is_set():
            with lock:
                if (index := next(indices, None)) is None:
                    return
            try:
                results.put((index, call(index)))
            except Exception as error:
                results.put((index, error))

    columns = "Requests", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    task = bar.add_task("", total=count)
    try:
        if show_progress and count:
            bar.start()
        for _ in range(min(count, max_concurrency)):
            threading.Thread(target=work, name="farspan-request", daemon=True).start()
        for _ in range(count):
            result = results.get()
            bar.advance(task)
            yield result
    finally:
        is_closed.set()
        if bar.live.is_started:
            bar.stop()
