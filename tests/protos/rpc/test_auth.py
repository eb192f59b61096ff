from contextlib import asynccontextmanager
from functools import partial

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from farspan.common import request_context
from farspan.common.request_context import RequestContext
from farspan.protos.v1 import worker_pb2, worker_pb2_grpc
from farspan.rpc import auth
from farspan.rpc.addresses import is_local
from farspan.rpc.channels import open_channel
from farspan.rpc.errors import report_errors
from farspan.rpc.server import Server
from farspan.services.client import AsyncClient, RequestError


class Echo(worker_pb2_grpc.WorkerServicer):
    async def GetInfo(self, request, context):
        async with report_errors(context):
            caller = request_context.current()
            return worker_pb2.WorkerInfo(backend=caller.request_id, dtype=caller.traceparent)

    async def Run(self, inputs, context):
        async for message in inputs:
            await context.write(worker_pb2.WorkerOutput(request_ids=message.cancel))


@pytest.fixture(autouse=True)
def secret():
    auth.set_service_secret("right")
    yield
    auth.set_service_secret(None)


@asynccontextmanager
async def serving(address="127.0.0.1:0"):
    server = Server(address, "farspan.v1.Worker", partial(worker_pb2_grpc.add_WorkerServicer_to_server, Echo()))
    await server.start()
    yield address if address.startswith("unix:") else f"127.0.0.1:{server.port}"
    await server.stop()


async def test_channels_carry_the_secret_and_the_requests_ids():
    caller = RequestContext("r1", f"00-{'a' * 32}-{'b' * 16}-01")
    async with serving() as address, open_channel(address) as channel:
        stub = worker_pb2_grpc.WorkerStub(channel)
        with request_context.bound(caller):
            info = await stub.GetInfo(worker_pb2.GetWorkerInfoRequest())
        assert RequestContext(info.backend, info.dtype) == caller
        assert [out.request_ids async for out in stub.Run([worker_pb2.WorkerInput(cancel=[7])])] == [[7]]


@pytest.mark.parametrize("offered", [None, "wrong", "righ", "right2"])
async def test_without_the_secret_only_health_answers(offered):
    async with serving() as address:
        auth.set_service_secret(offered)
        async with open_channel(address) as channel:
            stub = worker_pb2_grpc.WorkerStub(channel)
            for call in (stub.GetInfo(worker_pb2.GetWorkerInfoRequest()), stub.Run()):
                assert await call.code() == grpc.StatusCode.UNAUTHENTICATED
                assert await call.details() == "the service secret is missing or wrong"
            answer = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert answer.status == health_pb2.HealthCheckResponse.SERVING


async def test_the_public_client_never_sends_the_secret():
    async with serving() as address, AsyncClient(address) as client:
        with pytest.raises(RequestError, match="service secret is missing"):
            await client.model_info()


async def test_a_unix_socket_needs_no_secret(tmp_path_factory):
    async with serving(f"unix:{tmp_path_factory.mktemp('s')}/s") as address, grpc.aio.insecure_channel(address) as bare:
        assert (
            await worker_pb2_grpc.WorkerStub(bare).GetInfo(worker_pb2.GetWorkerInfoRequest()).code()
            == grpc.StatusCode.OK
        )


def test_which_addresses_are_local():
    assert all(map(is_local, ["unix:/s", "localhost:1", "127.0.0.2:1", "[::1]:1"]))
    assert not any(map(is_local, ["0.0.0.0:1", "[::]:1", "192.0.2.1:1", "worker:1", "localhost.example:1", ":1"]))
