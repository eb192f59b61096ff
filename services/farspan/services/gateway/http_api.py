"""The OpenAI-compatible routes: a translation onto the pipeline."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress

import grpc
import orjson
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from farspan.protos.v1.inference_pb2 import ChatRequest, GenerateRequest, ModelInfo
from farspan.rpc import auth, request_context
from farspan.rpc.errors import RequestError
from farspan.services.gateway import metrics, openai_requests
from farspan.services.gateway.generation import Generation
from farspan.services.gateway.openai_replies import ChatFormat, Json, ReplyFormat, TextFormat
from farspan.services.gateway.pipeline import Pipeline
from farspan.services.gateway.root_span import CHAT, TEXT_COMPLETION, RootSpan, identify, root_span
from farspan.services.json_fields import Fields
from farspan.services.replies import ReplyJoiner

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 64 << 20

_HTTP_STATUS = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNAVAILABLE: 503,
}
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_DONE = b"data: [DONE]\n\n"
_REQUEST_ID = "X-Request-Id"


class HttpApi:
    def __init__(
        self, pipeline: Pipeline, keep_alive_s: float, api_key: str | None, render_metrics: Callable[[], bytes]
    ) -> None:
        self._pipeline = pipeline
        self._keep_alive_s = keep_alive_s
        self._api_key = api_key
        self._render_metrics = render_metrics
        self._started_at = int(time.time())

    def application(self) -> web.Application:
        guards = [_require_key(self._api_key)] if self._api_key else []
        app = web.Application(middlewares=[_identify, *guards, _errors_as_json], client_max_size=MAX_BODY_BYTES)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._model)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_post("/v1/completions", self._text)
        return app

    async def _health(self, http: web.Request) -> web.Response:
        self._pipeline.require_ready()
        return _json({"status": "ok"})

    async def _metrics(self, http: web.Request) -> web.Response:
        return web.Response(body=self._render_metrics(), headers={"Content-Type": metrics.CONTENT_TYPE})

    async def _models(self, http: web.Request) -> web.Response:
        return _json({"object": "list", "data": [self._model_card(self._pipeline.model_info())]})

    async def _model(self, http: web.Request) -> web.Response:
        return _json(self._model_card(self._pipeline.model_info(http.match_info["name"])))

    def _model_card(self, info: ModelInfo) -> Json:
        card = {"id": info.name, "object": "model", "created": self._started_at, "owned_by": "farspan"}
        return card | {"max_model_len": info.max_model_len, "vocab_size": info.vocab_size}

    async def _chat(self, http: web.Request) -> web.StreamResponse:
        with _root_span(http, CHAT) as span:
            body = await _read_body(http)
            return await self._complete(http, span, body, openai_requests.chat_request(body), ChatFormat)

    async def _text(self, http: web.Request) -> web.StreamResponse:
        with _root_span(http, TEXT_COMPLETION) as span:
            body = await _read_body(http)
            return await self._complete(http, span, body, openai_requests.text_request(body), TextFormat)

    async def _complete(
        self,
        http: web.Request,
        span: RootSpan,
        body: Fields,
        request: ChatRequest | GenerateRequest,
        style: type[ReplyFormat],
    ) -> web.StreamResponse:
        streaming = body.get("stream", bool)
        with_usage = bool(body.child("stream_options").get("include_usage", bool))
        with span.following(await self._pipeline.start(request), bool(streaming)) as generation:
            formatter = style(generation.header, len(generation.choices), request.sampling.HasField("logprobs"))
            if streaming:
                headers = {_REQUEST_ID: request_context.current().request_id}
                response = web.StreamResponse(headers=headers | _STREAM_HEADERS)
                with suppress(ConnectionError):  # the client left
                    await response.prepare(http)
                    await self._stream(response, generation, formatter, with_usage)
                return response
            joiner = ReplyJoiner()
            while not generation.is_over:
                joiner.add(await generation.read())
            return _json(formatter.whole(joiner.whole()))

    async def _stream(
        self, response: web.StreamResponse, generation: Generation, formatter: ReplyFormat, with_usage: bool
    ) -> None:
        await response.write(_events(formatter.opening_chunks()))
        while True:
            try:
                async with asyncio.timeout(self._keep_alive_s):
                    reply = await generation.read()
            except TimeoutError:
                await response.write(b": keep-alive\n\n")
                continue
            except RequestError as error:
                return await response.write_eof(_events([_describe(error)[1]]) + _DONE)
            events = _events(map(formatter.chunk, reply.choices))
            if generation.is_over:
                usage = _events([formatter.usage_chunk(reply.usage)]) if with_usage else b""
                return await response.write_eof(events + usage + _DONE)
            await response.write(events)


async def _read_body(http: web.Request) -> Fields:
    if (http.content_length or 0) > MAX_BODY_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, http.content_length or 0)
    try:
        return openai_requests.parse_body(await http.read())
    except web.RequestPayloadError:
        raise web.HTTPBadRequest(text="the body does not match its Content-Encoding or Transfer-Encoding") from None


def _root_span(http: web.Request, operation: str) -> AbstractContextManager[RootSpan]:
    transport = {"http.request.method": http.method, "http.route": http.path}
    return root_span(operation, request_context.current(), http.headers, transport)


@web.middleware
async def _identify(request: web.Request, handler: Handler) -> web.StreamResponse:
    caller = identify(request.headers)
    with request_context.bound(caller):
        response = await handler(request)
    if not response.prepared:
        response.headers[_REQUEST_ID] = caller.request_id
    return response


def _require_key(api_key: str) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path == "/health" or auth.is_authorized(request.headers.get("Authorization", ""), api_key):
            return await handler(request)
        message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
        return _json(_error_body(401, message, code="invalid_api_key"), 401, {"WWW-Authenticate": "Bearer"})

    return check


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        status, body = _describe(error)
        return _json(body, status, {"Retry-After": "1"} if status in (429, 503) else None)
    except web.HTTPError as error:
        allow = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
        return _json(_error_body(error.status, error.text or error.reason), error.status, allow)
    except ConnectionError:
        return web.Response(status=400)  # the client left while sending
    except Exception:
        logger.exception("a request failed")
        return _json(_error_body(500, "internal error; the server's log has the details"), 500)


def _describe(error: RequestError) -> tuple[int, Json]:
    status = _HTTP_STATUS.get(error.status, 500)
    return status, _error_body(status, error.message, error.param, error.reason)


def _error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _json(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, headers=headers, content_type="application/json")


def _events(bodies: Iterable[Json]) -> bytes:
    return b"".join([b"data: %b\n\n" % orjson.dumps(body) for body in bodies])
