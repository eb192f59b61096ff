import asyncio
from contextlib import suppress

import pytest

from farspan.common import tasks


async def test_work_that_ignores_a_cancellation_is_cancelled_again_and_awaited(monkeypatch):
    monkeypatch.setattr(tasks, "_CANCEL_AGAIN_S", 0.01)
    has_started, ends = asyncio.Event(), []

    async def work():
        has_started.set()
        for _ in range(3):
            with suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
        ends.append(True)

    caller = asyncio.create_task(tasks.cancellable(work()))
    await has_started.wait()
    caller.cancel()
    with pytest.raises(asyncio.CancelledError):
        await caller
    assert ends == [True]
