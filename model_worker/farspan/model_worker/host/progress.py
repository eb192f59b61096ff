"""Progress on standard error: a bar on a terminal, and otherwise a log line now and then."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

logger = logging.getLogger(__name__)

_LOG_INTERVAL_S = 10.0


@contextmanager
def progress(task: str, total: int, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each amount of work done."""
    if not shown:
        yield lambda amount: None
        return
    logger.info("%s", task)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    if sys.stderr.isatty():
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task_id = bar.add_task(task, total=total)
            yield lambda amount: bar.advance(task_id, amount)
        return
    done, logged_at = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, logged_at
        done += amount
        if time.monotonic() - logged_at >= _LOG_INTERVAL_S:
            logger.info("%s: %d%%", task, 100 * done // total)
            logged_at = time.monotonic()

    yield advance
