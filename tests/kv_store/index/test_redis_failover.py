"""Workers and gateways follow Redis's primary when another server takes its place."""

import asyncio
import signal
from contextlib import ExitStack, asynccontextmanager, suppress

import pytest

from farspan.kv_store.index import redis
from farspan.kv_store.index.events import BlockLedger
from farspan.kv_store.index.redis import RedisIndex, RedisPublisher
from tests.support.programs import require
from tests.support.redis_server import running_redis
from tests.support.scripted import until

WORKERS = "farspan:v1:workers"


@pytest.fixture
def start(monkeypatch):
    require("redis-server")
    monkeypatch.setattr(redis, "RENEWAL_S", 0.05)
    with ExitStack() as exits:
        yield lambda config="": exits.enter_context(running_redis(config))


@asynccontextmanager
async def registered(url, name="a"):
    publisher = asyncio.create_task(RedisPublisher(url).run(name, f"{name}:1", BlockLedger(0)))
    try:
        yield
    finally:
        publisher.cancel()
        await asyncio.wait([publisher])


async def until_listed(index, addresses):
    async with asyncio.timeout(60):
        while await index.addresses() != addresses:
            await asyncio.sleep(0.01)


async def pipe(reader, writer):
    with suppress(ConnectionError):
        while data := await reader.read(1 << 16):
            writer.write(data)
    writer.close()


async def test_behind_one_address_the_former_primary_is_left_though_it_keeps_its_connections(start):
    old, new = start(), start("repl-diskless-sync-delay 0")
    primary = old

    async def forward(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", primary.port)
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    async with await asyncio.start_server(forward, "127.0.0.1", 0) as proxy:
        index = RedisIndex(url := f"redis://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        async with registered(url):
            await until_listed(index, {"a:1"})
            primary = new
            old.client.replicaof("127.0.0.1", new.port)
            await until(lambda: new.client.zcard(WORKERS))
            await until(lambda: old.client.info("replication")["master_link_status"] == "up")
            old.client.replicaof("no", "one")  # it is cut off, and its leases run out
            old.client.flushall()
            await until_listed(index, {"a:1"})
        await index.close()


async def test_sentinel_finds_the_new_primary_past_a_sentinel_that_is_frozen(start):
    old = start("repl-diskless-sync-delay 0")
    new = start(f"replicaof 127.0.0.1 {old.port}")
    await until(lambda: new.client.info("replication")["master_link_status"] == "up")
    config = f"sentinel monitor kv 127.0.0.1 {old.port} 1\nsentinel down-after-milliseconds kv 500\n"
    frozen, sentinel = start(config.replace(" kv ", " other ")), start(config + "sentinel failover-timeout kv 1000")
    for server in (old, new, sentinel):
        server.client.acl_setuser("me", True, passwords=["+p@ss"], commands=["+@all"], keys=["*"])
    frozen.process.send_signal(signal.SIGSTOP)
    hosts = f"127.0.0.1:{frozen.port},127.0.0.1:{sentinel.port}"
    index = RedisIndex(url := f"redis+sentinel://me:p%40ss@{hosts}/kv/2?sentinel_username=me&sentinel_password=p%40ss")
    async with registered(url):
        await until_listed(index, {"a:1"})
        await until(lambda: any(it["master-link-status"] == "ok" for it in sentinel.client.sentinel_slaves("kv")))
        old.kill()
        async with registered(url, "b"):
            await until_listed(index, {"a:1", "b:1"})
            assert await asyncio.gather(*(index.addresses() for _ in range(8))) == [{"a:1", "b:1"}] * 8
            assert {(it["user"], it["db"]) for it in new.client.client_list() if "eval" in it["cmd"]} == {("me", "2")}
            assert "me" in {it["user"] for it in sentinel.client.client_list()}
    await index.close()
    assert not new.client.info("keyspace")
