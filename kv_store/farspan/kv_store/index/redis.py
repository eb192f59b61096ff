"""The prefix index and the list of workers, in a Redis that gateways share.

`farspan:v1:workers` is a sorted set of "INCARNATION ADDRESS", scored by when each lease ends on Redis's clock.
`farspan:v1:prefill-workers` is the same for prefill workers, which a gateway that knows no roles must not find.
`farspan:v1:blocks:INCARNATION` is a hash from a block's key to a byte of tiers, and expires with the lease. Its field
"version" counts the worker's writes, so that the worker notices a Redis that was emptied or set back.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import cast

from farspan.kv_store.index.events import BlockLedger
from farspan.kv_store.index.memory import Match, keys_of
from farspan.kv_store.index.redis_client import RedisClient
from farspan.protos.v1.worker_pb2 import BlockChanges

LEASE_S = 10.0
RENEWAL_S = 1.0
LOOKUP_TIMEOUT_S = 0.5
_TIMEOUT_S = 2.0

_WORKERS = "farspan:v1:workers"
_PREFILL_WORKERS = "farspan:v1:prefill-workers"
_BLOCKS = "farspan:v1:blocks:"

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

_WITHDRAW = """
redis.call('ZREM', KEYS[1], ARGV[1])
return redis.call('UNLINK', KEYS[2])
"""

_LIST = f"""{_NOW}
local members = {{}}
for _, workers in ipairs(KEYS) do
  for _, member in ipairs(redis.call('ZRANGEBYSCORE', workers, now, '+inf')) do members[#members + 1] = member end
end
return members
"""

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


class RedisIndex:
    """A gateway's reader of the index. After a failure, lookups skip Redis until `addresses` reaches it again."""

    def __init__(self, url: str) -> None:
        self._redis = RedisClient(url)
        self._unsent: dict[tuple[str, ...], tuple[list[bytes], asyncio.Task[_Counts | None]]] = {}

    async def lookup(self, block_hashes: bytes, incarnations: Sequence[str]) -> list[Match]:
        """A match for each worker, in one round trip.

        Lookups in one event loop iteration share the trip. A burst would otherwise time out waiting for
        connections, and be routed without the index.
        """
        if block_hashes and not self._redis.is_lost:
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
        tables = [_BLOCKS + name for name in incarnations]
        return cast(_Counts | None, await self._redis.run(_LOOKUP, tables, prompts, LOOKUP_TIMEOUT_S))

    async def addresses(self) -> set[str] | None:
        """The addresses of the workers that hold a lease, or None if Redis does not answer."""
        if (members := await self._redis.run(_LIST, [_WORKERS, _PREFILL_WORKERS], (), _TIMEOUT_S)) is None:
            return None
        if not members:  # a former primary still answers reads, while the leases are renewed elsewhere
            await self._redis.reconnect()
        return {member.decode(errors="replace").partition(" ")[2] for member in members} - {""}

    async def close(self) -> None:
        await self._redis.close()


class RedisPublisher:
    """A worker's writer of its lease and its index entries."""

    def __init__(self, url: str, is_prefill_worker: bool = False) -> None:
        self._redis = RedisClient(url)
        self._workers = _PREFILL_WORKERS if is_prefill_worker else _WORKERS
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
            await self._redis.run(_WITHDRAW, [self._workers, blocks], [member], LOOKUP_TIMEOUT_S)  # or it expires
            await self._redis.close()

    async def _send(self, member: str, blocks: str, changes: BlockChanges) -> bool:
        """Write one batch of changes, and return False if Redis has lost the earlier ones.

        It retries until Redis answers, since a new snapshot would add to the load of a Redis that is only slow.
        """
        version = 0 if changes.reset else self._version
        arguments = (member, round(LEASE_S * 1000), version, changes.keys, changes.tiers, changes.forgotten_keys)
        while (is_applied := await self._redis.run(_PUBLISH, [self._workers, blocks], arguments, _TIMEOUT_S)) is None:
            await asyncio.sleep(RENEWAL_S)
        self._version = version + 1
        return bool(is_applied)
