import asyncio

import pytest

from farspan.services.client import RequestError
from tests.support.scripted import HANG, scripted_stack


@pytest.mark.parametrize("is_hurried", [False, True])
async def test_a_request_that_outlasts_the_drain_is_told_so(folder, is_hurried):
    async with scripted_stack(folder, shutdown_timeout_s=3600 if is_hurried else 0.3) as stack:
        stack.worker.script, hurry = [HANG], asyncio.Event()
        stream = stack.client.generate_stream("a")
        await anext(stream)
        draining = asyncio.create_task(stack.gateway.drain(hurry))
        async with stack.http.get("/health") as response:
            assert response.status == 503
        if is_hurried:
            assert not draining.done()
            hurry.set()
        await asyncio.wait_for(draining, 60)
        stack.gateway.pipeline.close()
        with pytest.raises(RequestError, match="shutting down"):
            await anext(stream)
