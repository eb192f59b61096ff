"""The connection to the parser: one call, which carries every stream."""

import asyncio
from collections.abc import Callable

from farspan.protos.v1.parser_pb2 import ParseRequest, ParseResponse
from farspan.protos.v1.parser_pb2_grpc import ParserStub
from farspan.services.gateway.clients.base import Link, Outbox
from farspan.services.gateway.config import GatewayConfig


class ParserLink(Link):
    name = "parser"

    def __init__(
        self, config: GatewayConfig, on_change: Callable[[Link], None], receive: Callable[[ParseResponse], None]
    ) -> None:
        super().__init__(config.parser_address, config.worker_timeout_s, on_change)
        self.outbox = Outbox(ParseRequest)
        self._receive = receive

    async def _session(self, tasks: asyncio.TaskGroup) -> None:
        stub = ParserStub(self._channel)
        async for _ in stub.Parse(iter(())):  # an empty call shows that the parser is there, and accepts the secret
            pass
        tasks.create_task(self._poll_health())
        self.outbox.clear()
        self._set_up(True)
        await self.outbox.exchange(stub.Parse(), self._receive)
