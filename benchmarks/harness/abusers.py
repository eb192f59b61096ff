"""Clients that are within the limits, or just past them, and that try to hold up all the others.

Each repeats its abuse until it is cancelled, and counts how its requests ended. They connect only to `Target`.

python -m benchmarks.harness.abusers NAME HTTP_URL GRPC_ADDRESS MAX_MODEL_LEN SECONDS
"""

import asyncio
import base64
import io
import json
import secrets
import sys
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import grpc
import uvloop
from PIL import Image
from yarl import URL

from farspan.protos.v1 import inference_pb2 as pb
from farspan.protos.v1.inference_pb2_grpc import InferenceStub
from farspan.services.gateway.connections import ConnectionLimits

Json = dict[str, Any]

_CHAT, _TEXT = "/v1/chat/completions", "/v1/completions"
_HELLO = [{"role": "user", "content": "Hello."}]
_PAUSE_S = 0.2  # between repeats, so that a refused abuser is not a flood as well


@dataclass(slots=True)
class Target:
    http_url: str
    grpc_address: str
    max_model_len: int
    scale: float = 1.0  # of the sizes and counts
    outcomes: Counter[str] = field(default_factory=Counter)

    def scaled(self, size: int) -> int:
        return max(1, round(size * self.scale))

    async def post(self, route: str, body: Json, copies: int = 1) -> None:
        """Send `body` again and again, each time with a new salt, so that no cache helps."""
        rest = await asyncio.to_thread(lambda: json.dumps(body).encode()[1:])

        async def repeat() -> None:
            while True:
                data = b'{"cache_salt": "%b", %b' % (secrets.token_hex(8).encode(), rest)
                self.outcomes["sent"] += 1
                try:
                    async with session.post(route, data=io.BytesIO(data)) as response:
                        async for _ in response.content.iter_any():
                            pass
                        self.outcomes[str(response.status)] += 1
                except aiohttp.ClientError:
                    self.outcomes["cut off"] += 1
                await asyncio.sleep(_PAUSE_S)

        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(self.http_url, connector=connector, timeout=timeout) as session:
            await _together(repeat() for _ in range(copies))

    async def stall(self, count: int, sent: Iterable[bytes], port: int | None = None) -> None:
        """Open connections that send `sent`, and then neither send nor read."""
        url = URL(self.http_url)
        async with AsyncExitStack() as exits:
            for _ in range(count):
                with suppress(OSError):
                    _, writer = await asyncio.open_connection(url.host, port or url.port)
                    exits.callback(lambda it: it.transport.abort(), writer)  # a writer that is freed closes its socket
                    self.outcomes["opened"] += 1
                    writer.transport.pause_reading()  # type: ignore[attr-defined]
                    for piece in sent:
                        writer.write(piece)
                        await writer.drain()
            await asyncio.Event().wait()

    def channel(self) -> grpc.aio.Channel:
        options = [("grpc.max_send_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
        return grpc.aio.insecure_channel(self.grpc_address, options)

    async def generate(self, request: pb.GenerateRequest, copies: int = 1) -> None:
        async def once() -> None:
            call = InferenceStub(channel).Generate(request)
            with suppress(grpc.RpcError):
                async for _ in call:
                    pass
            self.outcomes[(await call.code()).name] += 1

        async with self.channel() as channel:
            while True:
                await _together(once() for _ in range(copies))
                await asyncio.sleep(_PAUSE_S)


async def _together(works: Iterable[Coroutine[Any, Any, None]]) -> None:
    async with asyncio.TaskGroup() as group:
        for work in works:
            group.create_task(work)


def _head(length: int) -> bytes:
    return b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % (_TEXT.encode(), length)


def _long_prompt(target: Target, share: float, **settings: Any) -> Json:
    return {"prompt": [5] * round(share * target.max_model_len), "max_tokens": 8, **settings}


def _tools(count: int, schema: Json, **settings: Any) -> list[Json]:
    return [{"type": "function", "function": {"name": f"f{i}", "parameters": schema, **settings}} for i in range(count)]


def _verbose(target: Target, n: int) -> Json:
    lengths = {"n": target.scaled(n), "max_tokens": min(1000, target.max_model_len // 4)}
    return lengths | {"ignore_eos": True, "logprobs": 20}


async def _stop_reading_http(target: Target) -> None:
    body = json.dumps(_verbose(target, 128) | {"prompt": "a", "stream": True}).encode()
    await target.stall(2, [_head(len(body)), body])


async def _stop_reading_grpc(target: Target) -> None:
    request = pb.GenerateRequest(text="a", sampling=pb.SamplingParams(**_verbose(target, 128)))
    async with target.channel() as channel:
        calls = [InferenceStub(channel).Generate(request) for _ in range(2)]
        target.outcomes["opened"] += len(calls)
        await asyncio.Event().wait()


async def _silent_connections(target: Target) -> None:
    count, grpc_port = target.scaled(1100), int(target.grpc_address.rpartition(":")[2])
    await _together([target.stall(count, ()), target.stall(count, (), grpc_port)])


async def _deep_tools(target: Target) -> None:
    schema: Json = {"enum": [0] * target.scaled(66_000)}
    for _ in range(60):
        schema = {"properties": {"a": schema}}
    await target.post(_CHAT, {"messages": _HELLO, "tools": _tools(1, schema), "max_tokens": 1}, copies=2)


async def _tool_calls(target: Target) -> None:
    calls = [{"id": str(i), "function": {"name": "f0", "arguments": "{}"}} for i in range(target.scaled(65_536))]
    await target.post(_CHAT, {"messages": [*_HELLO, {"role": "assistant", "tool_calls": calls}, *_HELLO]})


async def _pictures(target: Target, count: int, size: tuple[int, int], n: int) -> None:
    def part(shade: int) -> Json:
        Image.new("L", (target.scaled(size[0]), target.scaled(size[1])), shade).save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    messages = [{"role": "user", "content": [part(shade) for shade in range(target.scaled(count))]}]
    await target.post(_CHAT, {"messages": messages, "n": target.scaled(n), "max_tokens": 8})


async def _wide_schemas(target: Target) -> None:
    count = target.scaled(2048)
    schema = {"properties": {f"k{i}": {"type": "string"} for i in range(count)}, "maxProperties": count // 2}
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    await target.post(_CHAT, {"messages": _HELLO, "response_format": form, "max_tokens": 50}, copies=2)


ABUSERS: dict[str, Callable[[Target], Coroutine[Any, Any, None]]] = {
    "one ordinary stream": lambda it: it.post(_TEXT, {"prompt": "a", "max_tokens": 500, "stream": True}),
    "a long prompt with n=128": lambda it: it.post(_TEXT, _long_prompt(it, 0.03, n=it.scaled(128))),
    "a prompt that needs the whole cache": lambda it: it.post(_TEXT, _long_prompt(it, 0.98)),
    "40 long prompts": lambda it: it.post(_TEXT, _long_prompt(it, 0.4), copies=it.scaled(40)),
    "a small PNG with n=64": lambda it: _pictures(it, 1, (672, 672), 64),
    "200 screenshots": lambda it: _pictures(it, 200, (672, 378), 1),
    "two HTTP clients that stop reading": _stop_reading_http,
    "two gRPC clients that stop reading": _stop_reading_grpc,
    "48 uploads that stall at 60 MiB": lambda it: it.stall(
        it.scaled(48), [_head(61 << 20), *[b" " * (1 << 20)] * it.scaled(60)]
    ),
    "1,100 silent connections to each port": _silent_connections,
    "a whole reply with n=64 and 20 logprobs": lambda it: it.post(_TEXT, _verbose(it, 64) | {"prompt": "a"}),
    "4,000 tools with n=128": lambda it: it.post(
        _CHAT, {"messages": _HELLO, "tools": _tools(it.scaled(4000), {}), "n": it.scaled(128), "max_tokens": 4}
    ),
    "a gRPC text of 200 MB": lambda it: it.generate(pb.GenerateRequest(text="word " * it.scaled(40_000_000))),
    "65,536 tool calls": _tool_calls,
    "a full logit_bias with n=128": lambda it: it.post(
        _TEXT, {"prompt": "a", "n": it.scaled(128), "logit_bias": dict.fromkeys(range(it.scaled(16_384)), 1)}
    ),
    "two 200 KB tools, 60 deep": _deep_tools,
    "two schemas of 2,048 properties": _wide_schemas,
    "prompt logprobs of 1,024 prompts": lambda it: it.post(
        _TEXT, {"prompt": [[5] * 64] * it.scaled(1024), "echo": True, "logprobs": 20, "max_tokens": 0}
    ),
}


async def _abuse_for(name: str, target: Target, seconds: float) -> None:
    """If no request has been answered by then, it goes on until one is, for up to three times as long."""
    task = asyncio.create_task(ABUSERS[name](target))
    await asyncio.sleep(seconds)
    with suppress(TimeoutError):
        async with asyncio.timeout(2 * seconds):
            while target.outcomes.keys() == {"sent"} and not task.done():
                await asyncio.sleep(_PAUSE_S)
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


def main() -> None:
    name, http_url, grpc_address, max_model_len, seconds = sys.argv[1:]
    ConnectionLimits.claim()  # raises the limit on open files
    print("started", flush=True)
    uvloop.run(_abuse_for(name, target := Target(http_url, grpc_address, int(max_model_len)), float(seconds)))
    print(", ".join(f"{count} {outcome}" for outcome, count in target.outcomes.items()))


if __name__ == "__main__":
    main()
