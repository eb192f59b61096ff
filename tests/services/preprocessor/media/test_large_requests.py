"""A request whose pixels are more than a client's gRPC message may hold, on its way to a worker."""

import pytest
from PIL import Image

from farspan.common import limits
from tests.support.media_files import saved, url_part, user, write_m3_folder
from tests.support.scripted import scripted_stack, until


@pytest.mark.slow
async def test_200_screenshots_reach_the_worker(tmp_path):
    files = [saved(Image.new("L", (1280, 720), shade), "JPEG") for shade in (0, 100, 200)]
    body = {"messages": user(*(url_part("image", files[index % 3]) for index in range(200))), "max_tokens": 2}
    async with scripted_stack(write_m3_folder(tmp_path), max_model_len=1 << 18, worker_timeout_s=120) as stack:
        stack.worker.script, stack.worker.info.accepts_media = [*b"ok"], True
        await stack.stop("worker")
        await stack.start("worker")
        await until(lambda: any(link.info.accepts_media for link in stack.gateway.pipeline.workers))
        async with stack.http.post("/v1/chat/completions", json=body) as response:
            reply = await response.json()
        assert response.status == 200, reply
        (request,) = stack.worker.requests
    assert reply["choices"][0]["message"]["content"] == "ok" and reply["usage"]["prompt_tokens"] > 200 * 46 * 26
    assert [item.pixels[-1] for item in request.media] == [index % 3 * 100 for index in range(200)]
    assert 200 * len(request.media[0].pixels) > 2 * limits.GRPC_MESSAGE.maximum
