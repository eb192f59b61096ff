"""Cancellation that cannot be lost."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_CANCEL_AGAIN_S = 1.0


async def cancellable(work: Coroutine[Any, Any, T]) -> T:
    """Awaits `work` in a task of its own, so that a cancelled caller always gets `CancelledError`.

    `TaskGroup`, `wait_for` and gRPC's calls drop a cancellation that coincides with their own result or error. A loop
    that retries them would then run for ever, so each of its tries goes through this.
    """
    task = asyncio.create_task(work)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # or asyncio would log its error
        while task.cancel():
            await asyncio.wait([task], timeout=_CANCEL_AGAIN_S)
        raise
    return task.result()
