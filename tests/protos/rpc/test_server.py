import asyncio
import logging
from collections import Counter
from functools import partial

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from farspan.protos.v1 import worker_pb2, worker_pb2_grpc
from farspan.rpc import server as rpc_server
from farspan.rpc.channels import open_channel


class LateWriter(worker_pb2_grpc.WorkerServicer):
    """GetInfo writes to a Watch call that was cancelled, as a handler does that has yet to learn of that."""

    def __init__(self):
        self.cancelled = asyncio.Queue()
        self.has_written = asyncio.Event()

    async def Watch(self, request, context):
        try:
            await context.write(worker_pb2.WorkerNews())
            await asyncio.Event().wait()
        finally:
            self.cancelled.put_nowait(context)

    async def GetInfo(self, request, context):
        try:
            await (await self.cancelled.get()).write(worker_pb2.WorkerNews())
        finally:
            self.has_written.set()

    async def GetStats(self, request, context):
        raise ValueError("ours")


@pytest.mark.parametrize("is_filtered", [True, False])
async def test_a_send_to_a_caller_that_has_gone_logs_nothing_and_other_failures_do(caplog, monkeypatch, is_filtered):
    """The case without the filter shows that gRPC does log such a send."""
    for logger in logging.root.manager.loggerDict.values():
        if isinstance(logger, logging.Logger) and logger.name.startswith("grpc"):
            monkeypatch.setattr(logger, "filters", [])  # those of earlier servers
    if not is_filtered:
        monkeypatch.setattr(rpc_server, "_is_not_a_disconnect", lambda record: True)
    register = partial(worker_pb2_grpc.add_WorkerServicer_to_server, servicer := LateWriter())
    server = rpc_server.Server("127.0.0.1:0", "farspan.v1.Worker", register)
    await server.start()
    async with open_channel(f"127.0.0.1:{server.port}") as channel:
        stub = worker_pb2_grpc.WorkerStub(channel)
        watch = stub.Watch(worker_pb2.WatchWorkerRequest())
        await watch.read()
        watch.cancel()
        unanswered = stub.GetInfo(worker_pb2.GetWorkerInfoRequest())
        await servicer.has_written.wait()
        unanswered.cancel()
        with pytest.raises(grpc.RpcError):
            await stub.GetStats(worker_pb2.GetWorkerStatsRequest())
    await server.stop()
    logged = [isinstance(record.exc_info[1], ValueError) for record in caplog.records if record.exc_info]
    assert logged == ([True] if is_filtered else [False, True])


async def test_a_burst_of_calls_waits_for_a_busy_event_loop():
    server = rpc_server.Server("127.0.0.1:0", "farspan.v1.Worker", lambda server: None)
    await server.start()
    with grpc.insecure_channel(f"127.0.0.1:{server.port}") as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        await asyncio.to_thread(check, health_pb2.HealthCheckRequest())
        calls = [check.future(health_pb2.HealthCheckRequest()) for _ in range(3200)]  # this blocks the server's loop
        codes = await asyncio.to_thread(lambda: Counter(call.code() for call in calls))
    await server.stop()
    assert codes == {grpc.StatusCode.OK: len(calls)}
