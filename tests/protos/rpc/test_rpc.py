import socket

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from farspan.checkpoint.files import read_json, resolve_checkpoint
from farspan.common.errors import StartupError
from farspan.protos.v1 import worker_pb2, worker_pb2_grpc
from farspan.rpc.addresses import require_free
from farspan.rpc.channels import open_channel
from farspan.rpc.errors import RequestError, invalid, report_errors
from farspan.rpc.server import Server
from tests.support.server import SMOL


class Failing(worker_pb2_grpc.WorkerServicer):
    async def GetInfo(self, request, context):
        async with report_errors(context):
            raise invalid("a[0].é\n", "is " + "🙂" * 100_000)

    async def GetStats(self, request, context):
        async with report_errors(context):
            raise KeyError("private")


def register(server):
    worker_pb2_grpc.add_WorkerServicer_to_server(Failing(), server)


@pytest.fixture(params=["tcp", "unix"])
async def address(request, tmp_path_factory):
    wanted = "127.0.0.1:0" if request.param == "tcp" else f"unix:{tmp_path_factory.mktemp('s')}/s"
    server = Server(wanted, "farspan.v1.Worker", register)
    await server.start()
    yield f"127.0.0.1:{server.port}" if request.param == "tcp" else wanted
    await server.stop()


async def test_health_and_reflection(address):
    async with open_channel(address) as channel:
        for name in ("", "farspan.v1.Worker"):
            answer = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=name))
            assert answer.status == health_pb2.HealthCheckResponse.SERVING
        questions = [{"list_services": ""}, {"file_containing_symbol": "farspan.v1.Worker"}]
        call = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
            reflection_pb2.ServerReflectionRequest(**question) for question in questions
        )
        listing, file = [answer async for answer in call]
    assert "farspan.v1.Worker" in [service.name for service in listing.list_services_response.service]
    assert file.file_descriptor_response.file_descriptor_proto


async def test_an_address_in_use_is_refused(address):
    with pytest.raises(StartupError, match="already in use"):
        Server(address, "farspan.v1.Worker", register)


async def test_errors_cross_the_wire_whatever_their_text(address):
    async with open_channel(address) as channel:
        stub = worker_pb2_grpc.WorkerStub(channel)
        with pytest.raises(grpc.RpcError) as refused:
            await stub.GetInfo(worker_pb2.GetWorkerInfoRequest())
        with pytest.raises(grpc.RpcError) as crashed:
            await stub.GetStats(worker_pb2.GetWorkerStatsRequest())
    error = RequestError.from_rpc(refused.value)
    assert (error.status, error.param) == (grpc.StatusCode.INVALID_ARGUMENT, "a[0].é\n")
    assert crashed.value.code() == grpc.StatusCode.INTERNAL and "private" not in crashed.value.details()


def test_a_dead_servers_socket_file_is_free_but_nonsense_is_not(tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "s"
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    require_free(f"unix:{path}")
    for nonsense in ("8000", "127.0.0.1:port", "127.0.0.1:70000"):
        with pytest.raises(StartupError, match="HOST:PORT"):
            require_free(nonsense)


@pytest.mark.slow
def test_a_cached_model_resolves_with_no_network(monkeypatch):
    folder = resolve_checkpoint(SMOL, weights=True)
    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: attempts.append(args) or [])
    monkeypatch.setattr(socket.socket, "send", lambda *args: attempts.append(args) or 0)
    assert resolve_checkpoint(SMOL, weights=True) == folder == resolve_checkpoint(str(folder), weights=True)
    assert (folder / "model.safetensors").exists() and not attempts


def test_what_is_not_a_checkpoint_is_named(tmp_path):
    (tmp_path / "config.json").write_text("{")
    for model, cause in [
        (tmp_path / "no", "no such folder"),
        (tmp_path / "config.json", "is a file"),
        ("a b", "valid"),
    ]:
        with pytest.raises(StartupError, match=cause):
            resolve_checkpoint(str(model), weights=False)
    with pytest.raises(StartupError, match=r"config\.json"):
        read_json(tmp_path / "config.json")
