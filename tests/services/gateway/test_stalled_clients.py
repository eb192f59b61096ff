"""What a client holds is counted from its first byte, and is given back if the client stalls."""

import asyncio
import json
import socket
import ssl
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import aiohttp
import grpc
import pytest
import trustme

from farspan.common import limits
from farspan.protos.v1 import inference_pb2 as pb
from farspan.protos.v1.inference_pb2_grpc import InferenceStub
from farspan.rpc import uploads
from farspan.services.gateway.connections import ConnectionLimits
from tests.support.scripted import HANG, scripted_stack, until

LONG = {"prompt": "long", "n": 2, "max_tokens": 1000, "logprobs": 20}  # more than the sockets hold


def script(request):
    return [65] * 1000 + [HANG] if len(request.prompt_token_ids) > 4 else [66]


@asynccontextmanager
async def serving(folder, **settings):
    async with scripted_stack(folder, **settings) as stack, AsyncExitStack() as stack.exits:
        stack.worker.script, stack.worker.tokens_per_step = script, 10
        stack.gateway._http._listeners[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        stack.calls = stack.gateway.pipeline.calls
        yield stack


async def connect(stack, data=b"", port=None):
    """A connection that has sent `data`, and reads only when it is told to."""
    connection = stack.exits.enter_context(socket.socket())
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.setblocking(False)
    loop = asyncio.get_running_loop()
    await loop.sock_connect(connection, ("127.0.0.1", port or int(stack.gateway.http_url.rpartition(":")[2])))
    await loop.sock_sendall(connection, data)
    return connection


def head(length):
    return b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % length


def posted(body):
    return head(len(data := json.dumps(body).encode())) + data


async def read_to_end(connection):
    data = bytearray()
    with suppress(ConnectionResetError):
        while piece := await asyncio.get_running_loop().sock_recv(connection, 1 << 16):
            data += piece
    return bytes(data)


async def stop_reading(stack, api):
    """Start a long reply that is not read. Returns a function that reads on, and tells whether the reply was whole."""
    if api == "http":
        connection = await connect(stack, posted(LONG | {"stream": True}))

        async def is_whole():
            return b"[DONE]" in await read_to_end(connection)

        return is_whole
    channel = grpc.aio.insecure_channel(stack.gateway.grpc_address, [("grpc.http2.bdp_probe", 0)])
    await stack.exits.enter_async_context(channel)
    sampling = pb.SamplingParams(n=2, max_tokens=1000, logprobs=20)
    call = InferenceStub(channel).Generate(pb.GenerateRequest(text="long", sampling=sampling))

    async def is_whole():
        with suppress(grpc.RpcError):
            return [reply async for reply in call][-1].HasField("usage")

    return is_whole


async def status_of(stack, body=None):
    async with stack.http.post("/v1/completions", json=body or {"prompt": "q"}) as response:
        return response.status


@pytest.mark.parametrize("api", ["http", "grpc"])
async def test_a_client_that_stops_reading_gives_its_places_to_one_that_needs_them(folder, api):
    async with serving(folder, max_queued_requests=4, client_timeout_s=3600) as stack:
        first = await stop_reading(stack, api)
        await until(stack.calls.stalled)
        second = await stop_reading(stack, api)
        await until(lambda: len(stack.calls.stalled()) == 2)
        assert await status_of(stack) == 200
        assert not await first() and await second()


@pytest.mark.parametrize("api", ["http", "grpc"])
async def test_a_client_that_stops_reading_is_dropped_at_the_deadline(folder, api):
    async with serving(folder, client_timeout_s=1) as stack:
        is_whole = await stop_reading(stack, api)
        await until(lambda: stack.worker.requests)
        await stack.calls.are_over.wait()
        assert not await is_whole()


async def test_uploads_count_as_they_arrive_and_stalled_ones_make_room(folder, monkeypatch):
    monkeypatch.setattr(limits, "QUEUED_BYTES", limits.Limit(1 << 20, "bytes"))
    async with serving(folder, client_timeout_s=3600) as stack:
        stalled = []
        for count in (1, 2):
            stalled.append(await connect(stack, head(400_001) + b" " * 400_000))
            await until(lambda count=count: len(stack.calls.stalled()) == count)
        assert await status_of(stack, {"prompt": "q", "padding": " " * 300_000}) == 200
        assert (await asyncio.get_running_loop().sock_recv(stalled[0], 12)) == b"HTTP/1.1 429"
        assert len(stack.calls.waiting) == 1


async def test_a_stalled_upload_and_a_silent_connection_end_at_the_deadline(folder):
    async with serving(folder, client_timeout_s=0.5) as stack:
        upload = await connect(stack, head(10) + b"{")
        silent = [await connect(stack), await connect(stack, b"POST / HTTP/1.1\r\nHo")]
        silent.append(await connect(stack, port=int(stack.gateway.grpc_address.rpartition(":")[2])))
        assert (await asyncio.get_running_loop().sock_recv(upload, 12)) == b"HTTP/1.1 408"
        await asyncio.gather(*map(read_to_end, silent))
        async with grpc.aio.insecure_channel(stack.gateway.grpc_address) as channel:
            call = channel.stream_stream("/farspan.v1.Inference/Generate")()
            assert await call.code() == grpc.StatusCode.DEADLINE_EXCEEDED
            await call.done_writing()


async def test_unfinished_grpc_requests_are_refused_once_memory_has_grown(monkeypatch):
    monkeypatch.setattr(limits, "GRPC_UPLOADS", limits.Limit(32 << 20, "bytes"))
    receiver, buffered = uploads.Uploads(3600), []
    stalled = asyncio.create_task(receiver.receive(asyncio.Event().wait()))
    while not stalled.done():
        buffered.append(b"x" * (8 << 20))
        assert await receiver.receive(asyncio.sleep(0, "whole")) == "whole" and len(buffered) < 100
        await asyncio.sleep(0.05)
    assert stalled.exception().reason == "queue_full"


@pytest.mark.parametrize("has_tls", [False, True])
async def test_silent_connections_make_room_for_a_new_one_and_spare_a_stream(folder, monkeypatch, tmp_path, has_tls):
    monkeypatch.setattr(ConnectionLimits, "claim", lambda: ConnectionLimits(http=16, grpc=16))
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "cert")
    authority.configure_trust(context)
    settings = {"ssl_certfile": str(tmp_path / "cert")} if has_tls else {}
    async with serving(folder, client_timeout_s=3600, **settings) as stack:
        stack.worker.script = [65, HANG]
        stream = await stack.http.post("/v1/completions", json={"prompt": "q", "stream": True}, ssl=context)
        await stream.content.readline()
        silent = [await connect(stack) for _ in range(40)]
        await asyncio.gather(*map(read_to_end, silent[:24]))
        async with (
            aiohttp.ClientSession() as session,
            session.get(f"{stack.gateway.http_url}/health", ssl=context) as it,
        ):
            assert it.status == 200 and stack.worker.running
        stream.close()


async def test_requests_leave_some_connections_for_health_checks(folder, monkeypatch):
    monkeypatch.setattr(ConnectionLimits, "claim", lambda: ConnectionLimits(http=8, grpc=8))
    async with serving(folder) as stack:
        stack.worker.script = [HANG]
        for _ in range(7):
            await connect(stack, posted({"prompt": "q"}))
        await until(lambda: len(stack.worker.running) == 7)
        assert await status_of(stack) == 429 and (await stack.http.get("/health")).status == 200


@pytest.mark.parametrize("is_stream", [False, True])
async def test_a_drain_waits_for_a_reply_that_is_still_being_read(folder, is_stream):
    async with serving(folder, shutdown_timeout_s=3600) as stack:
        connection = await connect(stack, posted(LONG | {"stream": is_stream, "n": 4}))
        await until(stack.calls.stalled)
        draining = asyncio.create_task(stack.gateway.drain(asyncio.Event()))
        await until(lambda: not stack.gateway.pipeline.is_ready)
        assert not draining.done()
        reading = asyncio.create_task(read_to_end(connection))
        await draining
        assert not any(it.transport.get_write_buffer_size() for it in stack.gateway._http.connections if it.transport)
        assert (await reading).count(b'"finish_reason":"length"') == 4


async def test_a_whole_reply_counts_as_it_grows(folder, monkeypatch):
    monkeypatch.setattr(limits, "QUEUED_BYTES", limits.Limit(4 << 20, "bytes"))
    async with serving(folder) as stack, stack.http.post("/v1/completions", json=LONG) as response:
        assert (response.status, (await response.json())["error"]["param"]) == (413, "reply")


async def test_a_backlog_of_logprobs_is_written_in_pieces_that_let_others_run(folder):
    async with serving(folder) as stack:
        request = pb.GenerateRequest(text="long", sampling=pb.SamplingParams(max_tokens=1000, logprobs=20))
        with await stack.gateway.pipeline.start(request) as generation:
            await until(lambda: generation.choices[0].is_parsed)
            await generation.read()
            while not generation.is_over:
                turns = []
                asyncio.get_running_loop().call_soon(turns.append, None)
                assert len((await generation.read()).choices[0].logprobs) <= 100 and turns


async def test_large_requests_leave_room_for_small_ones(folder):
    async with serving(folder, max_queued_requests=16) as stack:
        stack.worker.script = lambda request: [HANG] if len(request.prompt_token_ids) > 4 else [66]
        await connect(stack, posted({"prompt": "long", "n": 8}))
        await until(lambda: stack.worker.running)
        assert [await status_of(stack, {"prompt": "q", "n": n}) for n in (8, 6, 1)] == [429, 200, 200]


async def test_output_that_waits_for_its_reader_counts_and_its_generation_stops_at_the_limit(folder, monkeypatch):
    monkeypatch.setattr(limits, "QUEUED_BYTES", limits.Limit(2 << 20, "bytes"))
    async with serving(folder, client_timeout_s=3600) as stack:
        request = pb.GenerateRequest(text="long", sampling=pb.SamplingParams(n=4, logprobs=20))
        with await stack.gateway.pipeline.start(request) as generation:
            await until(lambda: generation.error and not stack.worker.running)
            assert generation.error.reason == "queue_full"
