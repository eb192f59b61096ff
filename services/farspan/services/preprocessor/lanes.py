"""The threads that prepare prompts, as a multilevel feedback queue.

A request's size says little about its cost: a template can make megabytes of a small schema. So a request starts in the
quickest lane that its size allows, and starts again in the next if it uses up that lane's time.
"""

import asyncio
import contextvars
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import PriorityQueue
from typing import Any, TypeVar

from farspan.services.preprocessor import time_slice
from farspan.services.preprocessor.time_slice import Interrupted, TimeSlice

Result = TypeVar("Result")

_DELAY_S_PER_BYTE = 1e-5  # a small request passes the large ones that came lately, but none waits for ever


@dataclass(order=True, slots=True)
class _Task:
    due_at: float
    work: Callable[[], Any] = field(compare=False)
    context: contextvars.Context = field(compare=False, default_factory=contextvars.copy_context)
    result: Future[Any] = field(compare=False, default_factory=Future)
    slice: TimeSlice = field(compare=False, default_factory=TimeSlice)
    is_abandoned: bool = field(compare=False, default=False)


class Lane:
    def __init__(self, name: str, num_threads: int, slice_s: float = math.inf, slower: "Lane | None" = None) -> None:
        self._threads = ThreadPoolExecutor(num_threads, name)
        self._slice_s, self._slower = slice_s, slower
        self._tasks: PriorityQueue[_Task] = PriorityQueue()

    async def run(self, work: Callable[[], Result], num_bytes: int) -> Result:
        """`work` may be interrupted wherever it calls `check_time`, and be called again."""
        task = _Task(time.monotonic() + num_bytes * _DELAY_S_PER_BYTE, work)
        task.context.run(time_slice.current.set, task.slice)
        task.result.set_running_or_notify_cancel()
        self._add(task)
        try:
            result: Result = await asyncio.wrap_future(task.result)
        finally:
            task.is_abandoned = True
            task.work, task.slice.ends_at = lambda: None, -math.inf  # frees the request, if it is still queued
        return result

    def _add(self, task: _Task) -> None:
        self._tasks.put(task)
        self._threads.submit(self._run_next)

    def _run_next(self) -> None:
        task = self._tasks.get()
        task.slice.ends_at = time.thread_time() + self._slice_s
        if task.is_abandoned:
            return
        try:
            task.result.set_result(task.context.run(task.work))
        except Interrupted:
            if self._slower:
                self._slower._add(task)
        except Exception as error:
            task.result.set_exception(error)


class Lanes:
    """Few threads in the slow lanes bound the memory of large prompts."""

    def __init__(self) -> None:
        long = Lane("long-prompts", 1)
        self._medium = Lane("medium-prompts", 2, 0.5, long)
        self._short = Lane("short-prompts", 2, 0.03, self._medium)
        self._huge = Lane("huge-prompts", 1)
        self.media = Lane("media", 2, 0.5, Lane("long-media", 1))

    def for_text(self, num_bytes: int) -> Lane:
        if num_bytes > 8 << 20:  # twice a million tokens of prose
            return self._huge
        return self._medium if num_bytes > 256 << 10 else self._short
