"""A client of the Redis primary that `--redis-url` names, directly or through Sentinel. It follows a failover."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import unquote, urlsplit

from redis import RedisError
from redis.asyncio import BlockingConnectionPool, ConnectionPool, Redis
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool
from redis.backoff import NoBackoff

from farspan.common.errors import StartupError, one_line
from farspan.common.tasks import cancellable

logger = logging.getLogger(__name__)

_FAILURES = (RedisError, OSError)  # TimeoutError is an OSError
_MAX_CONNECTIONS = 4
_SENTINEL_PORT = 26379
_SENTINEL_TIMEOUT_S = 0.5  # then the next one is asked
_URL_FORMS = (
    "redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], rediss://..., unix://PATH or "
    "redis+sentinel://[[USER]:PASSWORD@]HOST[:PORT][,HOST[:PORT]...]/NAME[/DB]"
)


class RedisClient:
    """Runs Lua scripts, and logs once when Redis is lost and once when it is back.

    It connects on first use. The constructor raises `StartupError` for a bad URL.
    """

    def __init__(self, url: str) -> None:
        self.is_lost = False
        self._sentinels: list[Redis] = []
        settings = {"max_connections": _MAX_CONNECTIONS, "socket_timeout": None, "retry": Retry(NoBackoff(), 0)}
        try:
            if url.startswith(("redis+sentinel://", "rediss+sentinel://")):
                self._pool: ConnectionPool = (pool := _sentinel_pool(url, settings))
                self._sentinels = pool.sentinel_manager.sentinels
            else:
                self._pool = BlockingConnectionPool.from_url(url, **settings)
            self._pool.make_connection()  # refuses unknown options
        except (ValueError, TypeError, RedisError):  # their messages may quote the password
            raise StartupError(f"--redis-url must be {_URL_FORMS}") from None
        self._redis = Redis.from_pool(self._pool)
        self._script = cache(self._redis.register_script)

    async def run(self, script: str, keys: Sequence[str], arguments: Sequence[Any], timeout_s: float) -> Any:
        """The script's result, or None if Redis refuses it or does not answer in time."""
        try:
            async with asyncio.timeout(timeout_s):
                result = await cancellable(self._script(script)(keys, arguments))
        except _FAILURES as error:
            if not self.is_lost:
                logger.warning("Redis is unavailable, so requests are routed by load alone: %s", one_line(error))
            self.is_lost = True
            await self.reconnect()  # a former primary keeps its connections open, and answers READONLY
            return None
        if self.is_lost:
            logger.info("Redis is back")
        self.is_lost = False
        return result

    async def reconnect(self) -> None:
        """Close the idle connections, so that the next call finds the primary anew."""
        with suppress(*_FAILURES):
            await cancellable(self._pool.disconnect(inuse_connections=False))

    async def close(self) -> None:
        for client in (self._redis, *self._sentinels):
            with suppress(*_FAILURES):
                await client.aclose()


class _BlockingSentinelPool(SentinelConnectionPool, BlockingConnectionPool):  # type: ignore[misc]  # their annotations differ
    """A pool of connections to the primary, in which a call waits for a free one."""


def _sentinel_pool(url: str, settings: dict[str, Any]) -> SentinelConnectionPool:
    """The URL's user, password and options are the primary's. The Sentinels share only its TLS settings."""
    scheme, _, rest = url.partition("+sentinel://")
    rest, _, query = rest.partition("?")
    location, _, path = rest.partition("/")
    credentials, _, hosts = location.rpartition("@")
    name, _, database = path.partition("/")
    places = [urlsplit(f"//{host}") for host in hosts.split(",")]
    addresses = [(place.hostname or "", place.port or _SENTINEL_PORT) for place in places]
    if not name or not all(host for host, _ in addresses):
        raise ValueError
    options: dict[str, Any] = {**parse_url(f"{scheme}://{credentials}@/{int(database or 0)}?{query}")}
    options["ssl"] = options.pop("connection_class", None) is not None
    own = {key: value for key, value in options.items() if key.startswith("ssl")}
    own |= {key: options.pop(f"sentinel_{key}", None) for key in ("username", "password")}
    own |= {"socket_timeout": _SENTINEL_TIMEOUT_S, "socket_connect_timeout": _SENTINEL_TIMEOUT_S}
    sentinel = Sentinel(addresses, sentinel_kwargs={**own, "retry": settings["retry"]})
    return _BlockingSentinelPool(unquote(name), sentinel, **settings | options)
