"""The HTTP routes: OpenAI's completions and models, health and metrics."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import grpc
import orjson
from aiohttp import web
from aiohttp.http import HttpProcessingError, HttpVersion11
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.registry import Collector

from farspan.common import limits, request_context
from farspan.protos.v1.inference_pb2 import ModelInfo
from farspan.rpc import auth
from farspan.rpc.errors import RequestError, check_limit, invalid
from farspan.services.api.deltas import ReplyJoiner
from farspan.services.gateway.core.pipeline import Pipeline
from farspan.services.gateway.http.openai import errors
from farspan.services.gateway.http.openai.errors import json_response
from farspan.services.gateway.http.openai.replies import ChatFormat, Json, ReplyFormat, TextFormat
from farspan.services.gateway.http.openai.requests import Completion, read_chat, read_text
from farspan.services.gateway.keep_alive import KeepAliveWriter
from farspan.services.gateway.telemetry.request_span import RootSpan, caller_context, root_span

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_DONE = b"data: [DONE]\n\n"
_REQUEST_ID = "X-Request-Id"
_LARGE_BODY_BYTES = 32 << 10  # parsing this much can block the event loop for some milliseconds
_HUGE_BODY_BYTES = 1 << 20
_GET = ("GET", "HEAD")
_MODEL_PREFIX = "/v1/models/"

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class HttpApi:
    def __init__(self, pipeline: Pipeline, keep_alive_s: float, api_key: str | None, collector: Collector) -> None:
        self._pipeline = pipeline
        self._keep_alive_s = keep_alive_s
        self._api_key = api_key
        self._collector = collector
        self._started_at = int(time.time())
        # Large bodies are parsed one at a time, which bounds their memory. Those over 1 MiB get their own thread.
        self._large_body_thread = ThreadPoolExecutor(1, "large-bodies")
        self._huge_body_thread = ThreadPoolExecutor(1, "huge-bodies")
        self._routes: dict[str, tuple[tuple[str, ...], Handler]] = {
            "/health": (_GET, self._health),
            "/metrics": (_GET, self._metrics),
            "/v1/models": (_GET, self._models),
            _MODEL_PREFIX: (_GET, self._model),
            "/v1/chat/completions": (("POST",), partial(self._complete, "chat", read_chat, ChatFormat)),
            "/v1/completions": (("POST",), partial(self._complete, "text_completion", read_text, TextFormat)),
        }

    async def handle(self, http: web.BaseRequest) -> web.StreamResponse:
        caller = caller_context(http.headers)
        with request_context.bound(caller):
            try:
                response = await self._route(http)
            except Exception as error:
                if _client_left(http, error):
                    return web.Response(status=400)  # it is never sent
                if http.writer.output_size:  # a response has begun: aiohttp logs the error and closes the connection
                    raise
                response = errors.error_response(errors.public_error(error))
        if not response.prepared:
            response.headers[_REQUEST_ID] = caller.request_id
        return response

    async def _route(self, http: web.BaseRequest) -> web.StreamResponse:
        authorization = http.headers.get("Authorization", "")
        if self._api_key and http.path != "/health" and not auth.is_authorized(authorization, self._api_key):
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            raise RequestError(grpc.StatusCode.UNAUTHENTICATED, message, reason="invalid_api_key")
        route = _MODEL_PREFIX if http.path.startswith(_MODEL_PREFIX) else http.path
        if route not in self._routes:
            raise RequestError(grpc.StatusCode.NOT_FOUND, f"there is no route {route[:200]!r}; the API is under /v1")
        methods, handler = self._routes[route]
        return await handler(http) if http.method in methods else errors.wrong_method(methods)

    async def _health(self, http: web.BaseRequest) -> web.Response:
        self._pipeline.require_ready()
        return json_response({"status": "ok"})

    async def _metrics(self, http: web.BaseRequest) -> web.Response:
        return web.Response(body=generate_latest(self._collector), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _models(self, http: web.BaseRequest) -> web.Response:
        return json_response({"object": "list", "data": [self._model_card(self._pipeline.model_info())]})

    async def _model(self, http: web.BaseRequest) -> web.Response:
        return json_response(self._model_card(self._pipeline.model_info(http.path.removeprefix(_MODEL_PREFIX))))

    def _model_card(self, info: ModelInfo) -> Json:
        card = {"id": info.name, "object": "model", "created": self._started_at, "owned_by": "farspan"}
        return card | {"max_model_len": info.max_model_len, "vocab_size": info.vocab_size}

    async def _complete(
        self,
        operation: str,
        read: Callable[[bytes], Completion],
        format_type: type[ReplyFormat],
        http: web.BaseRequest,
    ) -> web.StreamResponse:
        transport = {"http.request.method": http.method, "http.route": http.path}
        with root_span(operation, request_context.current(), http.headers, transport) as span:
            self._pipeline.require_queue_slot()  # before the body is read
            completion = await self._parse(http, read)
            if completion.is_stream:
                return await self._stream(http, span, completion, format_type)
            with span.track(await self._pipeline.start(completion.request), is_stream=False) as generation:
                joiner = ReplyJoiner()
                while not generation.is_over:
                    joiner.add(await generation.read())
                return json_response(format_type(generation.header, completion.request.sampling).whole(joiner.whole()))

    async def _parse(self, http: web.BaseRequest, read: Callable[[bytes], Completion]) -> Completion:
        body = await _read_body(http)
        if len(body) <= _LARGE_BODY_BYTES:
            return read(body)
        thread = self._large_body_thread if len(body) <= _HUGE_BODY_BYTES else self._huge_body_thread
        with self._pipeline.hold_bytes(len(body)):
            return await asyncio.get_running_loop().run_in_executor(thread, read, body)

    async def _stream(
        self, http: web.BaseRequest, span: RootSpan, completion: Completion, format_type: type[ReplyFormat]
    ) -> web.StreamResponse:
        """Answer with server-sent events. The status is sent on acceptance, or with an earlier keep-alive."""
        response = web.StreamResponse(headers={_REQUEST_ID: request_context.current().request_id} | _STREAM_HEADERS)

        async def write(events: bytes) -> None:
            if not response.prepared:
                await response.prepare(http)
            await response.write(events)

        try:
            async with KeepAliveWriter(write, b": keep-alive\n\n", self._keep_alive_s) as stream:
                last_events = await self._write_events(stream, span, completion, format_type)
        except Exception as error:
            if not response.prepared or _client_left(http, error):
                raise
            span.fail(error)
            last_events = _events([errors.error_body(errors.public_error(error))])
        with suppress(ConnectionError):  # the client has left
            await response.write_eof(last_events + _DONE)
        return response

    async def _write_events(
        self, stream: KeepAliveWriter[bytes], span: RootSpan, completion: Completion, format_type: type[ReplyFormat]
    ) -> bytes:
        """Run the request and write its events. The last ones are returned, to be sent with the stream's end."""
        with span.track(await self._pipeline.start(completion.request), is_stream=True) as generation:
            formatter = format_type(generation.header, completion.request.sampling)
            events = _events(formatter.opening_chunks())
            while not generation.is_over:
                await stream.write(events)
                reply = await generation.read()
                events = _events(map(formatter.chunk, reply.choices))
            return events + _events([formatter.usage_chunk(reply.usage)] if completion.with_usage else [])


async def _read_body(http: web.BaseRequest) -> bytes:
    """Read the body. The size limit applies both before and after decompression."""
    check_limit("body", http.content_length or 0, limits.HTTP_BODY)
    if http.headers.get("Expect", "").lower() == "100-continue" and http.version >= HttpVersion11 and http.transport:
        http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")  # only now, so that a refusal spares the upload
    pieces, num_bytes = [], 0
    try:
        async for piece in http.content.iter_any():
            num_bytes += len(piece)
            check_limit("body", num_bytes, limits.HTTP_BODY)
            pieces.append(piece)
    except (web.RequestPayloadError, HttpProcessingError):
        raise invalid("body", "does not match its Content-Length, Content-Encoding or Transfer-Encoding") from None
    return b"".join(pieces)


def _client_left(http: web.BaseRequest, error: Exception) -> bool:
    return isinstance(error, ConnectionError) and (http.transport is None or http.transport.is_closing())


def _events(bodies: Iterable[Json]) -> bytes:
    return b"".join([b"data: %b\n\n" % orjson.dumps(body) for body in bodies])
