"""A link finds its service again wherever it returns, says why it cannot, and stops when it is cancelled."""

import asyncio
import os
import socket
import struct
import time
from contextlib import ExitStack

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from farspan.rpc.channels import open_channel
from farspan.rpc.server import Server
from farspan.services.gateway.clients import base
from farspan.services.gateway.config import GatewayConfig
from tests.support.scripted import until


class IdleLink(base.Link):
    name = "parser"

    def __init__(self, address):
        super().__init__(address, 2, lambda link: None)
        self.lose = asyncio.Event()

    async def _session(self, tasks):
        tasks.create_task(self._poll_health())
        tasks.create_task(self._fail_when_lost())
        self._set_up(True)
        await asyncio.Event().wait()

    async def _fail_when_lost(self):
        await self.lose.wait()
        self.lose.clear()
        raise base.LinkError(base.STOPPED)


async def started(address):
    server = Server(address, "farspan.v1.Parser", lambda server: None)
    await server.start()
    return server


@pytest.mark.parametrize("num_iterations", range(5))
async def test_a_cancellation_that_coincides_with_a_loss_ends_it(num_iterations):
    server = await started("127.0.0.1:0")
    link = IdleLink(f"127.0.0.1:{server.port}")
    task = asyncio.create_task(link.maintain())
    await until(lambda: link.is_up)
    link.lose.set()
    for _ in range(num_iterations):
        await asyncio.sleep(0)
    task.cancel()
    await until(task.done)
    assert task.cancelled()
    await server.stop()


async def test_it_says_why_a_service_stays_unreachable(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(base, "_REPORT_UNREACHABLE_S", 0)
    task = asyncio.create_task(IdleLink(f"unix:{tmp_path}/s").maintain())
    await until(lambda: "still waiting for the parser" in caplog.text)
    task.cancel()
    await asyncio.wait([task])
    assert "No such file" in caplog.text


class NameServer(asyncio.DatagramProtocol):
    """A DNS server for which every name is `host`."""

    host = "127.0.0.2"
    num_answers = 0

    def connection_made(self, transport):
        self._transport = transport

    def datagram_received(self, query, client):
        question = query[12 : query.index(0, 12) + 5]
        is_for_ipv4 = question.endswith(b"\0\1\0\1")
        answer = struct.pack("!HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(self.host) if is_for_ipv4 else b""
        self._transport.sendto(query[:2] + struct.pack("!5H", 0x8580, 1, is_for_ipv4, 0, 0) + question + answer, client)
        self.num_answers += is_for_ipv4


@pytest.fixture
async def dns():
    """An address that names its DNS server, so that gRPC asks no other."""
    if os.environ.get("GRPC_DNS_RESOLVER", "ares") != "ares":
        pytest.skip("only c-ares takes a DNS server from the address")
    loop = asyncio.get_running_loop()
    transport, server = await loop.create_datagram_endpoint(NameServer, local_addr=("127.0.0.1", 0))
    with socket.create_server((server.host, 0)) as probe:
        server.port = probe.getsockname()[1]
    server.address = f"dns://127.0.0.1:{transport.get_extra_info('sockname')[1]}/parser.test.:{server.port}"
    yield server
    transport.close()


@pytest.mark.parametrize("former", ["refuses", "is silent"])
async def test_a_service_at_a_new_address_is_found_before_requests_give_up(dns, former):
    with ExitStack() as exits:
        if former == "is silent":
            exits.enter_context(socket.create_server((dns.host, dns.port)))
        link = IdleLink(dns.address)
        task = asyncio.create_task(link.maintain())
        await until(lambda: dns.num_answers)
        dns.host, moved_at = "127.0.0.3", time.monotonic()
        server = await started(f"{dns.host}:{dns.port}")
        await until(lambda: link.is_up)
        assert time.monotonic() - moved_at < GatewayConfig().failover_timeout_s
    task.cancel()
    await asyncio.wait([task])
    await server.stop()


async def test_a_channel_that_is_kept_finds_the_new_address_too(dns):
    async with open_channel(dns.address) as channel:
        check, timeout_s = health_pb2_grpc.HealthStub(channel).Check, GatewayConfig().failover_timeout_s
        call = check(health_pb2.HealthCheckRequest(), wait_for_ready=True, timeout=timeout_s)
        await until(lambda: dns.num_answers)
        dns.host = "127.0.0.3"
        server = await started(f"{dns.host}:{dns.port}")
        assert (await call).status == health_pb2.HealthCheckResponse.SERVING
    await server.stop()
