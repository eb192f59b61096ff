"""The prefix index and the list of workers, in a Redis that gateways share.

`farspan:v1:workers` is a sorted set of "INCARNATION ADDRESS", scored by when each lease ends on Redis's clock.
`farspan:v1:blocks:INCARNATION` is a hash from a block's key to a byte of tiers, and expires with the lease. Its field
"version" counts the worker's writes, so that the worker notices a Redis that was emptied or set back.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import cast

from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from farspan.common.errors import StartupError, one_line
from farspan.kv_store.index.events import BlockLedger
from farspan.kv_store.index.memory import Match, keys_of
from farspan.protos.v1.worker_pb2 import BlockChanges

logger = logging.getLogger(__name__)

LEASE_S = 10.0
RENEWAL_S = 1.0
LOOKUP_TIMEOUT_S = 0.5
_TIMEOUT_S = 2.0
_MAX_CONNECTIONS = 4

_WORKERS = "farspan:v1:workers"
_BLOCKS = "farspan:v1:blocks:"
_FAILURES = (RedisError, OSError)  # TimeoutError is an OSError

_Counts = list[list[list[int]]]  # by prompt and worker, the fields of a Match

_NOW = """
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
"""

# A write whose answer was lost can be sent again.
_PUBLISH = f"""{_NOW}
local workers, blocks = KEYS[1], KEYS[2]
local member, lease_ms, version, keys, tiers, forgotten = unpack(ARGV)
local stored = tonumber(redis.call('HGET', blocks, 'version'))
if version == '0' then
  redis.call('UNLINK', blocks)
elseif stored ~= version + 0 and stored ~= version + 1 then
  return 0
end
redis.call('ZREMRANGEBYSCORE', workers, '-inf', now)
redis.call('ZADD', workers, now + lease_ms, member)
redis.call('PEXPIRE', workers, lease_ms)
local entries, gone = {{'version', version + 1}}, {{}}
for i = 1, #tiers do
  entries[2 * i + 1], entries[2 * i + 2] = keys:sub(8 * i - 7, 8 * i), tiers:sub(i, i)
end
for i = 1, #forgotten / 8 do
  gone[i] = forgotten:sub(8 * i - 7, 8 * i)
end
redis.call('HSET', blocks, unpack(entries))
redis.call('PEXPIRE', blocks, lease_ms)
if #gone > 0 then redis.call('HDEL', blocks, unpack(gone)) end
return 1
"""

_LIST = _NOW + "return redis.call('ZRANGEBYSCORE', KEYS[1], now, '+inf')"

_LOOKUP = """
local counts = {}
local function count_leading(keys, blocks, low, counts_in)
  local high, middle = #keys / 8, low  -- most searches end at the first block that they try
  while low < high do
    local tiers = redis.call('HGET', blocks, keys:sub(8 * middle + 1, 8 * middle + 8))
    if tiers and counts_in(tiers:byte()) then low = middle + 1 else high = middle end
    middle = math.floor((low + high) / 2)
  end
  return low
end
local function is_on_device(tiers) return tiers % 2 == 1 end
local function is_held(tiers) return tiers > 0 end
local function is_known() return true end
for prompt, keys in ipairs(ARGV) do
  counts[prompt] = {}
  for worker, blocks in ipairs(KEYS) do
    local on_device = count_leading(keys, blocks, 0, is_on_device)
    local held = count_leading(keys, blocks, on_device, is_held)
    counts[prompt][worker] = {held, count_leading(keys, blocks, held, is_known), held - on_device}
  end
end
return counts
"""


def connection_pool(url: str) -> BlockingConnectionPool:
    """A pool that connects on first use. Raises `StartupError` for a bad URL."""
    try:
        pool = BlockingConnectionPool.from_url(
            url,
            max_connections=_MAX_CONNECTIONS,
            socket_timeout=None,  # the client's own timeouts can swallow a cancellation, so callers set theirs
            retry=Retry(NoBackoff(), 0),
        )
        pool.make_connection()  # refuses unknown options
    except (ValueError, TypeError, RedisError):  # their messages may quote the password
        form = "redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], rediss://... or unix://PATH"
        raise StartupError(f"--redis-url must be {form}") from None
    return pool


class _Connection:
    """A Redis client that logs once when Redis is lost, and once when it is back."""

    def __init__(self, url: str) -> None:
        self._redis = Redis.from_pool(connection_pool(url))
        self._is_lost = False

    def _log_failure(self, error: Exception) -> None:
        if not self._is_lost:
            logger.warning("Redis is unavailable, so requests are routed by load alone: %s", one_line(error))
        self._is_lost = True

    def _log_recovery(self) -> None:
        if self._is_lost:
            logger.info("Redis is back")
        self._is_lost = False

    async def close(self) -> None:
        with suppress(*_FAILURES):
            await self._redis.aclose()


class RedisIndex(_Connection):
    """A gateway's reader of the index. After a failure, lookups skip Redis until `addresses` reaches it again."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._lookup = self._redis.register_script(_LOOKUP)
        self._list = self._redis.register_script(_LIST)
        self._unsent: dict[tuple[str, ...], tuple[list[bytes], asyncio.Task[_Counts | None]]] = {}

    async def lookup(self, block_hashes: bytes, incarnations: Sequence[str]) -> list[Match]:
        """A match for each worker, in one round trip.

        Lookups in one event loop iteration share the trip. A burst would otherwise time out waiting for
        connections, and be routed without the index.
        """
        if block_hashes and not self._is_lost:
            if (names := tuple(incarnations)) not in self._unsent:
                self._unsent[names] = [], asyncio.create_task(self._search(names))
            prompts, search = self._unsent[names]
            place = len(prompts)
            prompts.append(keys_of(block_hashes))
            if counts := await asyncio.shield(search):
                return [Match(*of_worker) for of_worker in counts[place]]
        return [Match()] * len(incarnations)

    async def _search(self, incarnations: tuple[str, ...]) -> _Counts | None:
        prompts, _ = self._unsent.pop(incarnations)
        try:
            async with asyncio.timeout(LOOKUP_TIMEOUT_S):
                return cast(_Counts, await self._lookup([_BLOCKS + name for name in incarnations], prompts))
        except _FAILURES as error:
            self._log_failure(error)
            return None

    async def addresses(self) -> set[str] | None:
        """The addresses of the workers that hold a lease, or None if Redis does not answer."""
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                members = await self._list([_WORKERS])
        except _FAILURES as error:
            self._log_failure(error)
            return None
        self._log_recovery()
        return {member.decode(errors="replace").partition(" ")[2] for member in members} - {""}


class RedisPublisher(_Connection):
    """A worker's writer of its lease and its index entries."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._publish = self._redis.register_script(_PUBLISH)
        self._version = 0

    async def run(self, incarnation: str, address: str, ledger: BlockLedger) -> None:
        """Hold a lease and keep the worker's entries current. Cancelling it withdraws both."""
        member, blocks, has_updates = f"{incarnation} {address}", _BLOCKS + incarnation, asyncio.Event()
        try:
            with ledger.follow(has_updates.set) as feed:
                while True:
                    has_updates.clear()
                    if not await self._send(member, blocks, feed.take()):
                        feed.start_over()
                    if not feed.has_updates:
                        with suppress(TimeoutError):
                            async with asyncio.timeout(RENEWAL_S):
                                await has_updates.wait()
        finally:
            with suppress(*_FAILURES):  # or else the lease runs out
                async with asyncio.timeout(LOOKUP_TIMEOUT_S):
                    await self._redis.zrem(_WORKERS, member)
                    await self._redis.unlink(blocks)
            await self.close()

    async def _send(self, member: str, blocks: str, changes: BlockChanges) -> bool:
        """Write one batch of changes, and return False if Redis has lost the earlier ones.

        It retries until Redis answers, since a new snapshot would add to the load of a Redis that is only slow.
        """
        version = 0 if changes.reset else self._version
        arguments = (member, round(LEASE_S * 1000), version, changes.keys, changes.tiers, changes.forgotten_keys)
        while True:
            try:
                async with asyncio.timeout(_TIMEOUT_S):
                    is_applied = await self._publish([_WORKERS, blocks], arguments)
            except _FAILURES as error:
                self._log_failure(error)
                await asyncio.sleep(RENEWAL_S)
            else:
                self._log_recovery()
                self._version = version + 1
                return bool(is_applied)
