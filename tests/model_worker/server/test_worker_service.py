"""The Worker contract, over real gRPC on a Unix socket."""

import asyncio
import struct
import tempfile

import grpc
import pytest

from farspan.model_worker.sampling.grammars.library import GrammarLibrary
from farspan.model_worker.server import run_stream as run_call
from farspan.model_worker.server import service
from farspan.protos.v1 import common_pb2, worker_pb2, worker_pb2_grpc
from tests.support.checkpoints import CONFIGS, write_config
from tests.support.engines import random_tokens, seeded, small_engine

SMALL_WINDOW = ("grpc.http2.bdp_probe", 0)  # or megabytes pass before the server notices that nobody reads


@pytest.fixture
def folder(tmp_path):
    return write_config(tmp_path, CONFIGS["m3_short"])


@pytest.fixture
async def worker(folder):
    with tempfile.TemporaryDirectory() as sockets:
        address, stop = f"unix:{sockets}/worker", asyncio.Event()
        engine, grammars = small_engine(folder, num_pages=512), GrammarLibrary(str(folder), 512)
        serving = asyncio.create_task(service.serve_engine(engine, grammars, address, stop))
        await asyncio.sleep(0)
        async with grpc.aio.insecure_channel(address, [SMALL_WINDOW]) as channel:
            await channel.channel_ready()
            yield worker_pb2_grpc.WorkerStub(channel)
        stop.set()
        await serving


def packed(token_ids):
    return struct.pack(f"<{len(token_ids)}i", *token_ids)


def wire_request(number, prompt, fields=None, **sampling):
    sampling = {"temperature": 1, "top_p": 1, "repetition_penalty": 1, "seed": number, "max_tokens": 6, **sampling}
    return worker_pb2.WorkerRequest(
        **{"id": number, "prompt_token_ids": packed(prompt), **(fields or {})}, sampling=sampling
    )


async def exchange(worker, *requests):
    """Every message, for requests that are sent at once and followed by the end of the input."""
    return [message async for message in worker.Run(iter([worker_pb2.WorkerInput(add=requests)]))]


def tokens_of(messages, number):
    pairs = (pair for it in messages for pair in zip(it.request_ids, it.token_ids, strict=True))
    return [token for request_id, token in pairs if request_id == number]


def ends_of(messages):
    ends = [end for message in messages for end in message.ends]
    assert len({end.request_id for end in ends}) == len(ends)
    return {end.request_id: end for end in ends}


async def until_idle(worker):
    async with asyncio.timeout(30):
        while True:
            stats = await worker.GetStats(worker_pb2.GetWorkerStatsRequest())
            if (stats.num_running, stats.num_waiting, stats.num_free_blocks) == (0, 0, 512):
                return
            await asyncio.sleep(0.01)


async def test_the_stream_carries_what_the_engine_generates(worker, folder):
    prompt = random_tokens(300)
    expected = small_engine(folder).generate([seeded(1, prompt)])[1]
    stop = {"seed": 1, "stop_token_ids": [expected.token_ids[2]]}
    messages = await exchange(worker, wire_request(1, prompt, num_logprobs=5), wire_request(2, prompt, **stop))

    assert (tokens_of(messages, 1), tokens_of(messages, 2)) == (expected.token_ids, expected.token_ids[:3])
    assert [(it.request_id, it.num_cached_tokens) for message in messages for it in message.starts] == [
        (1, 0),
        (2, 256),
    ]
    logprobs = [(*it.logprobs, it.top_token_ids, it.top_logprobs) for message in messages for it in message.logprobs]
    assert logprobs == [(it.logprob, it.top_token_ids, it.top_logprobs) for it in expected.logprobs]
    reasons = {number: end.finish_reason for number, end in ends_of(messages).items()}
    assert reasons == {1: common_pb2.FINISH_REASON_LENGTH, 2: common_pb2.FINISH_REASON_STOP}

    resumed = wire_request(1, prompt, {"generated_token_ids": packed(expected.token_ids[:2])})
    assert tokens_of(await exchange(worker, resumed), 1) == expected.token_ids[2:]


async def test_info_describes_the_model(worker):
    info = await worker.GetInfo(worker_pb2.GetWorkerInfoRequest())
    assert (info.architecture, info.dtype, info.vocab_size, info.max_model_len) == ("minimax_m3", "float32", 515, 65536)


async def test_bad_requests_fail_alone(worker):
    bad = {
        "prompt_token_ids has 3 bytes": wire_request(1, [], {"prompt_token_ids": b"abc"}),
        "prompt_token_ids holds token 999": wire_request(2, [999]),
        "block hashes": wire_request(3, [5], {"block_hashes": b"x"}),
        "top_p": wire_request(4, [5], top_p=7),
        "logit_bias": wire_request(5, [5], logit_bias={2**31: 1}),
    }
    all_masked = wire_request(6, [5], min_tokens=3, stop_token_ids=range(515))
    messages = await exchange(worker, *bad.values(), all_masked, *[wire_request(7, [5])] * 2, wire_request(8, [5]))
    ends = ends_of(messages)
    for cause, request in bad.items():
        assert cause in ends[request.id].failure.message and ends[request.id].failure.code == 3
    assert "masked" in ends[6].failure.message and "in use" in ends[7].failure.message
    assert [len(tokens_of(messages, number)) for number in range(1, 9)] == [0] * 7 + [6]
    await until_idle(worker)


async def test_cancelling_and_disconnecting_free_only_their_own_requests(worker):
    endless = worker_pb2.WorkerInput(add=[wire_request(1, [5], max_tokens=65000)])
    leaving, staying = worker.Run(), worker.Run()
    for call in (leaving, staying):
        await call.write(endless)
        await call.read()
    leaving.cancel()
    async with asyncio.timeout(30):
        while (await worker.GetStats(worker_pb2.GetWorkerStatsRequest())).num_running != 1:
            assert (await staying.read()).request_ids == [1]
    await staying.write(worker_pb2.WorkerInput(cancel=[1, 99]))
    await staying.done_writing()
    while (message := await staying.read()) is not grpc.aio.EOF:
        assert not message.ends
    await until_idle(worker)


async def test_a_full_queue_refuses_the_excess(worker, monkeypatch):
    monkeypatch.setattr(run_call, "MAX_REQUESTS_PER_CALL", 2)
    ends = ends_of(await exchange(worker, *(wire_request(number, [5]) for number in range(3))))
    assert [ends[number].failure.code for number in range(3)] == [0, 0, grpc.StatusCode.RESOURCE_EXHAUSTED.value[0]]


async def test_a_gateway_that_stops_reading_is_cut_off(worker, monkeypatch):
    monkeypatch.setattr(run_call, "MAX_UNREAD_MESSAGES", 20)
    call = worker.Run()
    requests = [wire_request(number, [5], max_tokens=65000, num_logprobs=20) for number in range(8)]
    await call.write(worker_pb2.WorkerInput(add=requests))
    await call.read()
    await until_idle(worker)
    with pytest.raises(grpc.aio.AioRpcError, match="went unread"):
        while await call.read() is not grpc.aio.EOF:
            pass


async def test_a_dead_engine_stops_the_server(folder):
    engine = small_engine(folder)
    engine.runner.launch = None
    with tempfile.TemporaryDirectory() as sockets:
        serving = asyncio.create_task(
            service.serve_engine(engine, GrammarLibrary(str(folder), 512), f"unix:{sockets}/worker", asyncio.Event())
        )
        async with grpc.aio.insecure_channel(f"unix:{sockets}/worker") as channel:
            await channel.channel_ready()
            with pytest.raises(grpc.aio.AioRpcError):
                await exchange(worker_pb2_grpc.WorkerStub(channel), wire_request(1, [5]))
        with pytest.raises(TypeError, match="not callable"):
            await serving
