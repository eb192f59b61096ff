"""The page's data: recent requests, and why their prefix cache missed."""

import asyncio
import random
import re
from importlib.resources import files

import pytest

from farspan.services.gateway.history import recent
from tests.support.scripted import FAIL, HANG, scripted_stack, until

PROMPT = "".join(random.Random(0).choices("abcdef ", k=600))  # a token for each byte: four blocks, and 88 more
SYSTEM, QUESTION, ANSWER = ({"role": role, "content": PROMPT} for role in ("system", "user", "assistant"))
CHAT = [SYSTEM, QUESTION, ANSWER, QUESTION]
CAUSES_JS = files("farspan.services.gateway.web") / "static" / "causes.js"
WORDED_CAUSES = set(re.findall(r"^  (\w+): \(", CAUSES_JS.read_text(encoding="utf-8"), re.MULTILINE))


async def listed(stack):
    async with stack.http.get("/web/requests") as response:
        return await response.json()


async def ask(stack, prompt, cached=0, matched=0, **fields):
    """The request's misses. The scripted workers report the hit that they are told to."""
    for worker in stack.workers.values():
        worker.script, worker.num_cached_tokens, worker.num_matched_tokens = b"ok", cached, matched
    route, field = ("completions", "prompt") if isinstance(prompt, str) else ("chat/completions", "messages")
    async with stack.http.post(f"/v1/{route}", json={field: prompt, **fields}) as response:
        assert response.status == 200, await response.text()
    request = (await listed(stack))[0]
    edges = [cached, *(miss["end"] for miss in request["misses"])]
    assert [miss["start"] for miss in request["misses"]] == edges[:-1] and edges[-1] == request["prompt_tokens"]
    assert WORDED_CAUSES.issuperset(miss["cause"] for miss in request["misses"])
    return request["misses"]


async def causes(*args, **fields):
    return [(miss["cause"], miss["start"], miss["other"]) for miss in await ask(*args, **fields)]


async def test_each_cause_on_one_worker(stack):
    assert await causes(stack, PROMPT) == [("new", 0, None)]
    assert await causes(stack, PROMPT, cached=512) == [("last_block", 512, None)]
    assert await causes(stack, PROMPT, cached=128) == [("evicted", 128, 2), ("last_block", 512, None)]
    assert await causes(stack, PROMPT, matched=512) == [("no_snapshot", 0, None), ("last_block", 512, None)]
    assert await causes(stack, PROMPT * 2, cached=512) == [("appended", 512, 4)]
    assert await causes(stack, PROMPT[:383] + "!" + PROMPT, cached=256) == [("changed", 256, 5)]
    assert await causes(stack, PROMPT[:384] + "!" + PROMPT, cached=384) == [("changed", 384, 5)]
    assert await causes(stack, PROMPT, cache_salt="another") == [
        ("new", 0, None)
    ]  # a match would tell one tenant of another's prompt
    assert await causes(stack, PROMPT[:128]) == [("short", 0, None)]
    assert await causes(stack, PROMPT[:256], cached=128) == [("last_block", 128, None)]
    assert await causes(stack, PROMPT, prompt_logprobs=0) == [("prompt_logprobs", 0, None)]
    await stack.stop("worker")
    await until(lambda: not stack.gateway.pipeline.workers)
    await stack.start("worker")
    await stack.ready()
    assert (await causes(stack, PROMPT))[0] == ("restarted", 0, 11)


async def test_another_worker_and_one_that_does_not_cache(folder):
    infos = [{}, {}, {"prefix_caching_disabled": True}]
    async with scripted_stack(folder, num_workers=3, infos=infos, routing_policy="round-robin") as stack:
        assert [(await causes(stack, PROMPT))[0][0] for _ in infos] == ["new", "other_worker", "caching_off"]


@pytest.mark.parametrize(
    ("messages", "fields", "cached", "part"),
    [
        ([SYSTEM | {"content": "It is noon. " + PROMPT}, *CHAT[1:]], {}, 0, "the system prompt"),
        (CHAT, {"tools": [{"type": "function", "function": {"name": "look"}}]}, 512, "the tools"),
        ([SYSTEM, QUESTION, ANSWER | {"content": "Edited."}, QUESTION], {}, 1152, "message 3 (assistant)"),
    ],
)
async def test_the_part_that_changed_is_named(stack, messages, fields, cached, part):
    await ask(stack, CHAT)
    another = [SYSTEM, QUESTION | {"content": "Another question. " * 20}]
    assert await causes(stack, another, cached=512) == [("new_conversation", 512, 1)]
    [miss] = await ask(stack, messages, cached, **fields)
    assert (miss["cause"], miss["start"], miss["other"], miss["parts"]) == ("changed", cached, 1, [part])


async def test_open_failed_and_cancelled_requests(stack):
    stack.worker.script = [*b"abc", HANG]
    request = asyncio.create_task(stack.client.generate("q"))
    await until(lambda: stack.gateway.pipeline.recent.totals()["output_tokens"] == 3)
    [running] = await listed(stack)
    assert running["status"] == "running"
    assert list(running["stages"]) == ["preprocess", "route", "queue", "prefill", "decode"]
    assert 0 < sum(running["stages"].values()) <= running["age_s"]
    request.cancel()
    await until(lambda: not stack.worker.running)
    stack.worker.script = [FAIL]
    async with stack.http.post("/v1/completions", json={"prompt": "q"}) as response:
        assert response.status == 500
    assert [it["status"] for it in await listed(stack)] == ["INTERNAL", "cancelled"]
    assert stack.gateway.pipeline.recent.totals()["output_tokens"] == 3


async def test_it_is_bounded_and_holds_no_text(stack, monkeypatch):
    monkeypatch.setattr(recent, "MAX_RECORDS", 3)
    monkeypatch.setattr(recent, "MAX_BYTES", 200)
    for _ in range(4):
        await ask(stack, [QUESTION | {"content": "secret"}], cache_salt="secret", stop=["secret"])
    assert [it["number"] for it in await listed(stack)] == [4, 3, 2]
    assert "secret" not in repr(stack.gateway.pipeline.recent.latest(3))
    for _ in range(2):
        await ask(stack, PROMPT * 5)  # 23 blocks, of 8 bytes each
    assert [it["number"] for it in await listed(stack)] == [6]


async def test_only_the_static_files_need_no_key(folder):
    async with scripted_stack(folder, api_key="sesame") as stack:
        for path in ("/", "/web/main.js"):
            async with stack.http.get(path) as response:
                assert response.status == 200 and "default-src 'none'" in response.headers["Content-Security-Policy"]
        for path in ("/web/state", "/web/requests", "/web/data.py"):
            async with stack.http.get(path) as response:
                assert response.status == 401
