"""From a pool's changes, through a worker's ledger, to a gateway's lookups: in memory and in a real Redis."""

import asyncio
import random
import signal
from contextlib import AsyncExitStack

import pytest

from farspan.common.errors import StartupError
from farspan.kv_store.block_hash import BLOCK_SIZE, hash_blocks, root_hash
from farspan.kv_store.block_pool import BlockPool
from farspan.kv_store.index import events, redis
from farspan.kv_store.index.events import BlockLedger
from farspan.kv_store.index.memory import Match, MemoryIndex
from farspan.kv_store.index.redis import RedisIndex, RedisPublisher
from tests.support.scripted import until


def chain(*blocks, salt=""):
    """The hashes of a prompt whose blocks each repeat one token."""
    return hash_blocks(root_hash("model", salt), [token for token in blocks for _ in range(BLOCK_SIZE)])


class Cache:
    def __init__(self, num_pages, max_evicted):
        self.pool, self.ledger = BlockPool(num_pages), BlockLedger(max_evicted)

    def serve(self, hashes):
        """Returns how many blocks were cached."""
        pages = []
        while len(pages) < len(hashes) and (page := self.pool.acquire(hashes[len(pages)])) is not None:
            pages.append(page)
        num_cached = len(pages)
        for block_hash in hashes[num_cached:]:
            pages.append(self.pool.allocate(len(pages)))
            self.pool.cache_block(pages[-1], block_hash)
        self.pool.release(pages)
        self.ledger.record(self.pool.take_changes())
        return num_cached


def catch_up(index, name, feed):
    while feed.has_updates:
        index.apply(name, feed.take())


async def eventually(read, expected):
    async with asyncio.timeout(60):
        while await read() != expected:
            await asyncio.sleep(0.005)


class Shared:
    """A gateway's index, and workers that publish to the same Redis."""

    def __init__(self, server, exits):
        self.server, self.index, self._exits = server, RedisIndex(server.url), exits
        exits.push_async_callback(self.index.close)

    def join(self, name, cache, **role):
        task = asyncio.create_task(RedisPublisher(self.server.url, **role).run(name, f"{name}:1", cache.ledger))
        self._exits.push_async_callback(self.leave, task)
        return task

    async def leave(self, task):
        task.cancel()
        await asyncio.wait([task])

    def commands_seen(self, monitor):
        self.server.client.echo("end")
        commands = []
        while b'"ECHO"' not in (line := monitor.connection.read_response(disable_decoding=True)):
            commands.append(line)
        return commands

    async def shows(self, hashes, **matches):
        async def read():
            await self.index.addresses()
            return await self.index.lookup(b"".join(hashes), list(matches))

        await eventually(read, list(matches.values()))


@pytest.fixture
async def shared(redis_server, monkeypatch):
    monkeypatch.setattr(redis, "RENEWAL_S", 0.05)
    async with AsyncExitStack() as exits:
        yield Shared(redis_server, exits)


def random_prompts(count):
    rng = random.Random(0)
    return [chain(*rng.choices(range(2), k=rng.randrange(12))) for _ in range(count)]


async def test_the_index_foretells_what_the_pool_has(monkeypatch):
    monkeypatch.setattr(events, "MAX_KEYS_PER_MESSAGE", 3)
    cache, index, seen, evicted = Cache(40, 10_000), MemoryIndex(), set(), 0
    with cache.ledger.follow(lambda: None) as feed:
        for hashes in random_prompts(400):
            catch_up(index, "a", feed)
            match, stranger = await index.lookup(b"".join(hashes), ["a", "b"])
            assert (match, stranger) == (Match(cache.serve(hashes), len(seen.intersection(hashes))), Match())
            seen.update(hashes)
            evicted += match.num_known > match.num_held
    assert evicted > 50


async def test_a_reader_that_falls_far_behind_starts_over(monkeypatch):
    monkeypatch.setattr(events, "MAX_KEYS_PER_MESSAGE", 8)
    cache, index = Cache(4, 4), MemoryIndex()
    with cache.ledger.follow(lambda: None) as feed:
        cache.serve(chain(0, 0))
        catch_up(index, "a", feed)
        for token in range(1, 500):
            cache.serve(chain(token, 0))
        changes = feed.take()
        index.apply("a", changes)
        assert changes.reset and len(changes.tiers) == 8 and not feed.has_updates
    found = [(await index.lookup(b"".join(chain(token, 0)), ["a"]))[0] for token in (0, 495, 496, 499)]
    assert found == [Match(), Match(), Match(0, 2), Match(2, 2)]


async def test_redis_agrees_with_memory_and_stays_bounded(shared, monkeypatch):
    monkeypatch.setattr(events, "MAX_KEYS_PER_MESSAGE", 5)
    cache, memory, prompts = Cache(30, 20), MemoryIndex(), random_prompts(120)
    shared.join("a", cache)
    with cache.ledger.follow(lambda: None) as feed:
        for number, hashes in enumerate(prompts):
            cache.serve(hashes)
            catch_up(memory, "a", feed)
            for other in prompts[max(0, number - 6) : number + 2] * (number % 3 == 0):
                await shared.shows(other, a=(await memory.lookup(b"".join(other), ["a"]))[0], b=Match())

    async def size():
        return shared.server.client.hlen("farspan:v1:blocks:a")

    await eventually(size, 30 + 20 + 1)
    assert shared.server.client.dbsize() == 2


async def test_a_match_tells_the_tiers_apart(shared):
    hashes, memory = chain(*range(10)), MemoryIndex()
    shared.join("a", cache := Cache(1, 10))
    cache.ledger.record(dict(zip(hashes, [1, 5, 7, 2, 6, 4, 4, 0, 0], strict=False)))
    with cache.ledger.follow(lambda: None) as feed:
        catch_up(memory, "a", feed)
    assert await memory.lookup(b"".join(hashes), ["a"]) == [Match(7, 9, 4)]
    await shared.shows(hashes, a=Match(7, 9, 4))


async def test_a_million_token_lookup_is_one_round_trip_and_few_probes(shared):
    hashes = chain(*range(8192))
    for name, count in (("a", 8192), ("b", 5000)):
        shared.join(name, cache := Cache(8192, 0))
        cache.serve(hashes[:count])
    await shared.shows(hashes, a=Match(8192, 8192), b=Match(5000, 5000))
    await shared.shows(chain(*range(9), salt="other"), a=Match(), b=Match())
    with shared.server.client.monitor() as monitor:
        await shared.index.lookup(b"".join(hashes), ["a", "b"])
        commands = shared.commands_seen(monitor)
    assert sum(b'"EVALSHA"' in line and b"workers" not in line for line in commands) == 1
    assert 2 * 13 <= sum(b'"HGET"' in line and b'"version"' not in line for line in commands) <= 2 * 16


@pytest.mark.parametrize("mishap", ["flushed", "restarted", "set back"])
async def test_workers_publish_again_when_redis_has_lost_their_entries(shared, mishap):
    cache, server = Cache(4, 0), shared.server
    shared.join("a", cache)
    cache.serve(old := chain(1, 2, 3, 4))
    await shared.shows(old, a=Match(4, 4))
    server.client.save()
    cache.serve(new := chain(5, 6, 7, 8))
    await shared.shows(new, a=Match(4, 4))
    if mishap != "set back":
        server.client.flushall()
    if mishap != "flushed":
        server.kill()
        assert await shared.index.lookup(b"".join(new), ["a"]) == [Match()]
        assert await shared.index.addresses() is None
        server.start()
    await shared.shows(new, a=Match(4, 4))
    await shared.shows(old, a=Match())
    assert await shared.index.addresses() == {"a:1"}


async def test_a_slow_redis_is_not_sent_everything_again(shared, monkeypatch, caplog):
    shared.join("a", cache := Cache(4, 0))
    cache.serve(chain(1))
    await shared.shows(chain(1), a=Match(1, 1))
    shared.server.client.hset("farspan:v1:blocks:a", "witness", 1)
    monkeypatch.setattr(redis, "_TIMEOUT_S", 0.2)
    shared.server.process.send_signal(signal.SIGSTOP)
    cache.serve(chain(1, 2))
    await until(lambda: "Redis is unavailable" in caplog.text)
    shared.server.process.send_signal(signal.SIGCONT)
    cache.serve(chain(1, 2, 3))
    await shared.shows(chain(1, 2, 3), a=Match(3, 3))
    assert shared.server.client.hexists("farspan:v1:blocks:a", "witness")


async def test_a_worker_that_leaves_or_goes_silent_leaves_nothing_behind(shared, monkeypatch):
    leaving = shared.join("a", cache := Cache(4, 0))
    cache.serve(chain(1))
    await shared.shows(chain(1), a=Match(1, 1))
    await shared.leave(leaving)
    assert shared.server.client.dbsize() == 0

    monkeypatch.setattr(redis, "LEASE_S", 0.3)
    shared.join("b", cache)
    await shared.shows(chain(1), a=Match(), b=Match(1, 1))
    monkeypatch.setattr(redis, "RENEWAL_S", 3600)
    await eventually(shared.index.addresses, set())
    await shared.shows(chain(1), b=Match())
    assert shared.server.client.keys() == []


async def test_only_the_first_lookup_waits_for_a_frozen_redis(shared, monkeypatch):
    shared.join("a", cache := Cache(4, 0))
    cache.serve(hashes := chain(1))
    await shared.shows(hashes, a=Match(1, 1))
    shared.server.process.send_signal(signal.SIGSTOP)
    assert await shared.index.lookup(hashes[0], ["a"]) == [Match()]
    with pytest.raises(StopIteration):  # it returns without ever suspending
        shared.index.lookup(hashes[0], ["a"]).send(None)
    shared.server.process.send_signal(signal.SIGCONT)
    await shared.shows(hashes, a=Match(1, 1))


@pytest.mark.parametrize(
    "url",
    [
        "localhost:6379",
        *(f"redis://:hunter2@localhost{rest}" for rest in (":x", "?what=1")),
        *(f"redis+sentinel://:hunter2@localhost{rest}" for rest in ("", ":x/a", ",/a", "/a/x", "/a?what=1")),
    ],
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(StartupError, match="--redis-url") as caught:
        RedisIndex(url)
    assert "hunter2" not in str(caught.value)


async def test_a_burst_of_lookups_shares_a_round_trip_though_some_are_cancelled(shared):
    hashes = chain(*range(8))
    shared.join("a", cache := Cache(8, 0))
    cache.serve(hashes[:5])
    await shared.shows(hashes, a=Match(5, 5))
    with shared.server.client.monitor() as monitor:
        prompts = [b"".join(hashes[: 1 + number % 8]) for number in range(200)]
        first, *others = (asyncio.create_task(shared.index.lookup(prompt, ["a", "b"])) for prompt in prompts)
        await asyncio.sleep(0)
        first.cancel()
        found = await asyncio.gather(*others)
        commands = shared.commands_seen(monitor)
    assert found == [[Match(*[min(5, 1 + number % 8)] * 2), Match()] for number in range(1, 200)]
    assert sum(b'"EVALSHA"' in line and b"workers" not in line for line in commands) == 1


async def test_a_gateway_that_knows_no_roles_finds_no_prefill_worker(shared):
    cache = Cache(4, 4)
    cache.serve(chain(1, 2))
    shared.join("decode", Cache(4, 4))
    prefill = shared.join("prefill", cache, is_prefill_worker=True)
    await eventually(shared.index.addresses, {"decode:1", "prefill:1"})
    await shared.shows(chain(1, 2), prefill=Match(2, 2))
    assert shared.server.client.zrange("farspan:v1:workers", 0, -1) == [b"decode decode:1"]
    await shared.leave(prefill)
    assert await shared.index.addresses() == {"decode:1"}
