import asyncio

import pytest

from farspan.services.client import RequestError
from tests.support.scripted import HANG, scripted_stack


@pytest.mark.parametrize("is_forced", [False, True])
async def test_a_request_that_outlasts_the_drain_is_told_so(folder, is_forced):
    async with scripted_stack(folder, shutdown_timeout_s=3600 if is_forced else 0.3) as stack:
        stack.worker.script, force_stop = [HANG], asyncio.Event()
        stream = stack.client.generate_stream("a")
        await anext(stream)
        draining = asyncio.create_task(stack.gateway.drain(force_stop))
        async with stack.http.get("/health") as response:
            assert response.status == 503
        if is_forced:
            assert not draining.done()
            force_stop.set()
        await asyncio.wait_for(draining, 60)
        stack.gateway.pipeline.close()
        with pytest.raises(RequestError, match="shutting down"):
            await anext(stream)
