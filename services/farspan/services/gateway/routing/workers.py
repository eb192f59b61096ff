"""The workers that a gateway knows of, and the index of their caches."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable

from farspan.common.errors import StartupError
from farspan.kv_store.index.memory import Match, MemoryIndex, PrefixIndex
from farspan.kv_store.index.redis import RedisIndex
from farspan.protos.v1.worker_pb2 import WorkerInfo, WorkerOutput
from farspan.services.gateway.clients.worker import WorkerLink
from farspan.services.gateway.config import GatewayConfig
from farspan.services.gateway.routing import roles

logger = logging.getLogger(__name__)

DISCOVERY_S = 0.5


class Fleet:
    """The links to the configured workers and to those in Redis. The latter are dropped once down and unlisted."""

    def __init__(
        self,
        config: GatewayConfig,
        on_change: Callable[[WorkerLink], None],
        receive: Callable[[WorkerLink, WorkerOutput], None],
    ) -> None:
        self._redis = RedisIndex(config.redis_url) if config.redis_url else None
        memory = MemoryIndex()
        self.index: PrefixIndex = self._redis or memory
        self._new_link = lambda address: WorkerLink(
            address, config.worker_timeout_s, self._link_changed, receive, None if self._redis else memory
        )
        self._on_change = on_change
        self._links = {address: self._new_link(address) for address in sorted(set(config.worker_addresses))}
        self._identity = self._vocabulary_id = ""
        self.up: list[WorkerLink] = []
        self.available: list[WorkerLink] = []  # those that take requests
        self.info: WorkerInfo | None = None  # what every worker of the served model can do, if one is available

    @property
    def known(self) -> list[WorkerLink]:
        """Every worker, up or not."""
        return list(self._links.values())

    async def run(self) -> None:
        """Keep a link to each worker until cancelled."""
        async with asyncio.TaskGroup() as group:
            for link in self._links.values():
                group.create_task(link.maintain())
            if self._redis:
                try:
                    await self._discover(self._redis, group)
                finally:
                    await self._redis.close()

    async def _discover(self, redis: RedisIndex, group: asyncio.TaskGroup) -> None:
        tasks: dict[str, asyncio.Task[None]] = {}
        listed: set[str] = set()
        while True:
            if (latest := await redis.addresses()) is not None:
                for address in tasks.keys() - latest:
                    if not self._links[address].is_up:
                        del self._links[address]
                        tasks.pop(address).cancel()
                for address in sorted(latest - listed - self._links.keys()):  # so a bad address is logged once
                    try:
                        self._links[address] = self._new_link(address)
                        tasks[address] = group.create_task(self._links[address].maintain())
                    except StartupError as error:
                        logger.warning("cannot use the worker at %r: %s", address, error)
                listed = latest
            await asyncio.sleep(DISCOVERY_S)

    async def lookup(self, block_hashes: bytes, workers: list[WorkerLink]) -> dict[WorkerLink, Match]:
        found = await self.index.lookup(block_hashes, [worker.info.incarnation for worker in workers])
        return dict(zip(workers, found, strict=True))

    def set_vocabulary(self, vocabulary_id: str) -> None:
        """Serve only a model that has the preprocessor's vocabulary."""
        if vocabulary_id != self._vocabulary_id:
            self._vocabulary_id = vocabulary_id
            self._refresh()

    def _link_changed(self, link: WorkerLink) -> None:
        self._refresh()
        self._on_change(link)

    def _refresh(self) -> None:
        """Update the lists of workers and the served model: that of most stream workers. A tie changes nothing."""
        self.up = list({link.info.incarnation: link for link in self._links.values() if link.is_up}.values())
        self.available = [link for link in self.up if not link.is_draining]
        usable = [it for it in self.available if vocabularies_match(it.info.vocabulary_id, self._vocabulary_id)]
        if others := ", ".join(link.address for link in self.available if link not in usable):
            logger.warning(
                "these workers have another tokenizer than the preprocessor, and get no requests: %s", others
            )
        voters = roles.stream_workers(usable)
        votes = Counter(link.info.model_identity for link in voters)
        if not votes:
            self.info = None
            return
        self._identity = max(votes, key=lambda identity: (votes[identity], identity == self._identity))
        infos = [link.info for link in voters if link.info.model_identity == self._identity]
        if len(votes) > 1:
            idle = ", ".join(link.address for link in voters if link.info.model_identity != self._identity)
            logger.warning("these workers have other weights or settings than the rest, and get no requests: %s", idle)
        if len(kinds := sorted({info.arithmetic for info in infos})) > 1:
            logger.warning("the workers' numerics differ, so a reply depends on its worker: %s", "; ".join(kinds))
        _check_prefill_workers([link for link in usable if link not in voters], infos)
        self.info = WorkerInfo()
        self.info.CopyFrom(min(infos, key=lambda info: info.max_model_len))
        self.info.accepts_media = all(info.accepts_media for info in infos)


def _check_prefill_workers(workers: list[WorkerLink], decoders: list[WorkerInfo]) -> None:
    idle = [link.address for link in workers if not any(roles.can_prefill_for(link.info, it) for it in decoders)]
    if idle:
        logger.warning(
            "these prefill workers get no prompts, since their weights or --kv-transport differ from the decode "
            "workers', or with a shared folder their layout or numerics: %s",
            ", ".join(idle),
        )


def vocabularies_match(one: str, other: str) -> bool:
    """Whether two services may serve one request, by their vocabulary ids. One with no tokenizer matches any."""
    return one == other or not (one and other)
