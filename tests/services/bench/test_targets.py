import asyncio
import json
from contextlib import aclosing

import pytest
from aiohttp import test_utils, web

from farspan.services.bench import BenchError, targets

CHAT = [{"role": "user", "content": "Hello."}]
USAGE = {"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 2}}


def chunk(**delta):
    return {"choices": [{"delta": delta}]}


async def reply_to(*chunks):
    async def handle(request):
        return web.Response(text="".join(f"data: {json.dumps(it)}\r\n\r\n" for it in chunks))

    app = web.Application()
    app.router.add_post("/v1/chat/completions", handle)
    async with test_utils.TestServer(app) as server, aclosing(targets.open_target(str(server.make_url("")))) as target:
        return await asyncio.wait_for(target.send(CHAT, {}), 60)


async def test_the_role_is_no_token_and_reasoning_is_no_answer():
    reply = await reply_to(chunk(role="assistant", content=""), chunk(reasoning="8?"), USAGE)
    assert reply.first_token_s == reply.last_token_s and reply.text == ""
    reply = await reply_to(chunk(role="assistant", content="4"), chunk(content="2"), USAGE)
    assert reply.first_token_s < reply.last_token_s and reply.text == "42"


@pytest.mark.parametrize("chunks", [[chunk(content="a")], [USAGE], [["a"]], [chunk(content="a"), {"usage": {"a": 1}}]])
async def test_a_broken_stream_is_a_failed_request(chunks):
    with pytest.raises(BenchError, match="the stream"):
        await reply_to(*chunks)
