"""The workers that a gateway knows of, and the index of their caches."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable

from farspan.common.errors import StartupError
from farspan.kv_store.index.memory import MemoryIndex, PrefixIndex
from farspan.kv_store.index.redis import RedisIndex
from farspan.protos.v1.worker_pb2 import WorkerInfo, WorkerOutput
from farspan.services.gateway.clients.worker import WorkerLink
from farspan.services.gateway.config import GatewayConfig

logger = logging.getLogger(__name__)

DISCOVERY_S = 0.5


class Fleet:
    """Redis only introduces workers. One is forgotten when it neither answers nor holds a lease."""

    def __init__(
        self, config: GatewayConfig, on_change: Callable[[WorkerLink], None], receive: Callable[[WorkerOutput], None]
    ) -> None:
        self._redis = RedisIndex(config.redis_url) if config.redis_url else None
        memory = MemoryIndex()
        self.index: PrefixIndex = self._redis or memory
        self._new_link = lambda address: WorkerLink(
            address, config.worker_timeout_s, self._link_changed, receive, None if self._redis else memory
        )
        self._on_change = on_change
        self._static = set(config.worker_addresses)
        self._links = {address: self._new_link(address) for address in sorted(self._static)}
        self._unusable: set[str] = set()
        self._identity = ""
        self.up: list[WorkerLink] = []
        self.available: list[WorkerLink] = []  # those that take requests
        self.info: WorkerInfo | None = None  # what every worker of the served model can do, if one is available

    async def run(self) -> None:
        """Keep a link to each worker until cancelled."""
        try:
            async with asyncio.TaskGroup() as group:
                tasks = {address: group.create_task(link.maintain()) for address, link in self._links.items()}
                while self._redis:
                    if (listed := await self._redis.addresses()) is not None:
                        for address in self._links.keys() - listed - self._static:
                            if not self._links[address].is_up:
                                del self._links[address]
                                tasks.pop(address).cancel()
                        for link in self._add_links(listed):
                            tasks[link.address] = group.create_task(link.maintain())
                    await asyncio.sleep(DISCOVERY_S)
        finally:
            if self._redis:
                await self._redis.close()

    def _link_changed(self, link: WorkerLink) -> None:
        self._refresh()
        self._on_change(link)

    def _refresh(self) -> None:
        """The model that most workers have is served; a tie changes nothing."""
        self.up = list({link.info.incarnation: link for link in self._links.values() if link.is_up}.values())
        self.available = [link for link in self.up if not link.is_draining]
        votes = Counter(link.info.model_identity for link in self.available)
        if not votes:
            self.info = None
            return
        self._identity = max(votes, key=lambda identity: (votes[identity], identity == self._identity))
        infos = [link.info for link in self.available if link.info.model_identity == self._identity]
        if len(votes) > 1:
            idle = ", ".join(link.address for link in self.available if link.info.model_identity != self._identity)
            logger.warning("these workers have other weights or settings than the rest, and get no requests: %s", idle)
        if len(kinds := sorted({info.arithmetic for info in infos})) > 1:
            logger.warning("the workers round differently, so a reply depends on its worker: %s", "; ".join(kinds))
        self.info = WorkerInfo()
        self.info.CopyFrom(min(infos, key=lambda info: info.max_model_len))
        self.info.accepts_media = all(info.accepts_media for info in infos)

    def _add_links(self, listed: set[str]) -> list[WorkerLink]:
        self._unusable &= listed
        added = []
        for address in sorted(listed - self._links.keys() - self._unusable):
            try:
                self._links[address] = self._new_link(address)
                added.append(self._links[address])
            except StartupError as error:
                logger.warning("cannot use the worker at %r: %s", address, error)
                self._unusable.add(address)
        return added
