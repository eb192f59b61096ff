"""The connection to the parser: one call, which carries every stream."""

import asyncio
from collections.abc import Callable

import grpc

from farspan.protos.v1.parser_pb2 import GetParserInfoRequest, ParseRequest, ParseResponse, ParserInfo
from farspan.protos.v1.parser_pb2_grpc import ParserStub
from farspan.services.gateway.clients.base import OUTDATED, Link, LinkError, Outbox
from farspan.services.gateway.config import GatewayConfig


class ParserLink(Link):
    name = "parser"

    def __init__(
        self, config: GatewayConfig, on_change: Callable[[Link], None], receive: Callable[[ParseResponse], None]
    ) -> None:
        super().__init__(config.parser_address, config.worker_timeout_s, on_change)
        self.info = ParserInfo()
        self.outbox = Outbox(ParseRequest)
        self._receive = receive

    async def _session(self, tasks: asyncio.TaskGroup) -> None:
        stub = ParserStub(self._channel)
        try:
            self.info = await stub.GetInfo(GetParserInfoRequest())
        except grpc.aio.AioRpcError as error:
            raise LinkError(OUTDATED) if error.code() == grpc.StatusCode.UNIMPLEMENTED else error from None
        self._require_contract(self.info.contract_version)
        tasks.create_task(self._poll_health())
        self.outbox.clear()
        self._set_up(True)
        await self.outbox.exchange(stub.Parse(), self._receive)
