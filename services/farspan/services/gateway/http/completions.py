"""Runs a request of any protocol through the pipeline, and answers with its whole reply or with server-sent events."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from aiohttp import web

from farspan.common import request_context
from farspan.protos.v1.inference_pb2 import Reply
from farspan.rpc.errors import RequestError
from farspan.services.api.deltas import ReplyJoiner
from farspan.services.gateway.core.pipeline import Pipeline
from farspan.services.gateway.http import sending
from farspan.services.gateway.http.body import HUGE_BYTES, SMALL_BYTES, BodyReader
from farspan.services.gateway.http.errors import json_response, public_error
from farspan.services.gateway.http.protocol import Accepted, Completion
from farspan.services.gateway.keep_alive import KeepAliveWriter
from farspan.services.gateway.requests.batch import Batch
from farspan.services.gateway.requests.generation import Generation
from farspan.services.gateway.telemetry.request_span import RootSpan, root_span, session_id

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_MEMORY_PER_BYTE = 16  # of a whole reply in protobuf: it is kept decoded, joined, and then written as JSON


class Completions:
    def __init__(
        self,
        pipeline: Pipeline,
        bodies: BodyReader,
        keep_alive_s: float,
        common_headers: Callable[[web.BaseRequest], dict[str, str]],
    ) -> None:
        self._common_headers = common_headers
        self._pipeline, self._bodies, self._keep_alive_s = pipeline, bodies, keep_alive_s
        self._large_reply_thread = ThreadPoolExecutor(1, "large-replies")
        self._huge_reply_thread = ThreadPoolExecutor(1, "huge-replies")

    async def handle(
        self, operation: str, parse: Callable[[bytes], Completion], http: web.BaseRequest
    ) -> web.StreamResponse:
        transport = {"http.request.method": http.method, "http.route": http.path}
        with root_span(operation, request_context.current(), http.headers, transport) as span:
            completion = await self._bodies.read(http, parse)
            span.response_id_prefix = completion.encoder.id_prefix
            completion.request.routing_hint = completion.request.routing_hint or session_id(http.headers)
            if completion.is_stream:
                return await self._stream(http, span, completion)
            return await self._whole(span, completion)

    async def _whole(self, span: RootSpan, completion: Completion) -> web.Response:
        joiner = ReplyJoiner()

        def encode() -> web.Response:
            return json_response(completion.encoder.whole(joiner.whole()))

        with self._pipeline.hold_bytes(param="reply") as hold:
            with span.track(await self._start(completion), is_stream=False) as output:
                completion.encoder.start(self._accepted(output))
                num_bytes = output.header.ByteSize()
                while not output.is_over:
                    reply = await _read(output, completion)
                    size = reply.ByteSize()
                    if (num_bytes := num_bytes + size) > SMALL_BYTES:
                        hold(size * _MEMORY_PER_BYTE)
                    joiner.add(reply)
            if num_bytes <= SMALL_BYTES:
                return encode()
            thread = self._large_reply_thread if num_bytes <= HUGE_BYTES else self._huge_reply_thread
            return await asyncio.get_running_loop().run_in_executor(thread, encode)

    async def _start(self, completion: Completion) -> Generation | Batch:
        try:
            return await self._pipeline.start(completion.request)
        except RequestError as error:
            raise error.renamed(completion.field_names) from None

    def _accepted(self, output: Generation | Batch) -> Accepted:
        first = output.generations[0] if isinstance(output, Batch) else output
        return Accepted(output.header, first.num_prompt_tokens, first.max_model_len)

    async def _stream(self, http: web.BaseRequest, span: RootSpan, completion: Completion) -> web.StreamResponse:
        """The status is sent with the first events: on acceptance, or with an earlier keep-alive."""
        response, encoder = web.StreamResponse(headers=self._common_headers(http) | _STREAM_HEADERS), completion.encoder

        async def write(events: bytes) -> None:
            if not response.prepared and (events or is_accepted):
                await response.prepare(http)
            await sending.write(http, response, events)

        try:
            is_accepted = False
            async with KeepAliveWriter(write, encoder.keep_alive, self._keep_alive_s) as stream:
                with span.track(await self._start(completion), is_stream=True) as output:
                    events, is_accepted = encoder.start(self._accepted(output)), True
                    await stream.write(events)
                    events = encoder.add(await _read(output, completion))
                    while not output.is_over:
                        if events:  # or it would put off the next keep-alive
                            await stream.write(events)
                        events = encoder.add(await _read(output, completion))
        except Exception as error:
            if not response.prepared or client_left(http, error):
                raise
            span.fail(error)
            call = sending.this_call()
            call.sent_error = public_error(error)
            events = encoder.fail(call.sent_error)
        with suppress(ConnectionError):  # the client has left
            await sending.finish(http, response, events)
        return response


async def _read(output: Generation | Batch, completion: Completion) -> Reply:
    try:
        return await output.read()
    except RequestError as error:
        raise error.renamed(completion.field_names) from None


def client_left(http: web.BaseRequest, error: Exception) -> bool:
    return isinstance(error, ConnectionError) and (http.transport is None or http.transport.is_closing())
