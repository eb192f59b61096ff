"""The HTTP routes, with the API key, CORS and the format of errors."""

import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial
from importlib.metadata import version

import grpc
from aiohttp import web
from prometheus_client.registry import Collector

from farspan.common import request_context
from farspan.common.limits import Limit
from farspan.protos.v1.inference_pb2 import ModelInfo
from farspan.rpc import auth
from farspan.rpc.errors import RequestError
from farspan.services.gateway.config import GatewayConfig
from farspan.services.gateway.core.admission import Quota
from farspan.services.gateway.core.pipeline import Pipeline
from farspan.services.gateway.http import sending
from farspan.services.gateway.http.anthropic import errors as anthropic_errors
from farspan.services.gateway.http.anthropic.requests import read_messages
from farspan.services.gateway.http.body import SMALL_BYTES, BodyReader
from farspan.services.gateway.http.completions import Completions, client_left
from farspan.services.gateway.http.cors import cors_headers
from farspan.services.gateway.http.errors import http_status, json_response, public_error
from farspan.services.gateway.http.metrics import metrics_response
from farspan.services.gateway.http.openai import errors as openai_errors
from farspan.services.gateway.http.openai.requests import read_chat, read_text
from farspan.services.gateway.http.protocol import Json
from farspan.services.gateway.http.responses.requests import read_response
from farspan.services.gateway.http.tokenizer import TokenizerRoutes
from farspan.services.gateway.telemetry.request_errors import OTHER_ROUTE, RequestErrors
from farspan.services.gateway.telemetry.request_span import caller_context
from farspan.services.gateway.web.data import PageData
from farspan.services.gateway.web.files import static_response

_GET, _POST = ("GET", "HEAD"), ("POST",)
_MODEL_PREFIX = "/v1/models/"

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class HttpApi:
    def __init__(
        self, pipeline: Pipeline, config: GatewayConfig, collector: Collector, errors: RequestErrors, max_requests: int
    ) -> None:
        self._pipeline, self._config, self._collector = pipeline, config, collector
        self._errors = errors
        self._started_at, self._version = int(time.time()), version("farspan")
        self._connections = Quota(Limit(max_requests, "HTTP requests (ulimit -n)"), pipeline.calls)
        bodies = BodyReader(pipeline)
        complete = Completions(pipeline, bodies, config.keep_alive_s, self._common_headers).handle
        tokenizer, page = TokenizerRoutes(pipeline, bodies), PageData(pipeline)
        self._routes: dict[str, tuple[tuple[str, ...], Handler]] = {
            "/v1/chat/completions": (_POST, partial(complete, "chat", read_chat)),
            "/v1/completions": (_POST, partial(complete, "text_completion", read_text)),
            "/v1/responses": (_POST, partial(complete, "chat", read_response)),
            "/v1/messages": (_POST, partial(complete, "chat", read_messages)),
            "/v1/messages/count_tokens": (_POST, tokenizer.count_tokens),
            "/v1/models": (_GET, self._models),
            _MODEL_PREFIX: (_GET, self._model),
            "/tokenize": (_POST, tokenizer.tokenize),
            "/detokenize": (_POST, tokenizer.detokenize),
            "/tokenizer_info": (_GET, tokenizer.info),
            "/version": (_GET, self._show_version),
            "/health": (_GET, self._health),
            "/metrics": (_GET, self._metrics),
            "/web/state": (_GET, page.state),
            "/web/requests": (_GET, page.requests),
        }

    async def handle(self, http: web.BaseRequest) -> web.StreamResponse:
        with request_context.bound(caller_context(http.headers)), self._pipeline.calls.open(), ExitStack() as holds:
            holds.callback(self._record_error, http)
            try:
                if http.path != "/health":
                    holds.enter_context(self._connections.hold(1))
                response = await self._route(http)
                holds.enter_context(self._pipeline.hold_bytes(_counted_bytes(response), "reply"))
            except Exception as error:
                if client_left(http, error):
                    return web.Response(status=400)  # it is never sent
                if http.writer.output_size:  # a response has begun: aiohttp logs the error and closes the connection
                    raise
                response = _error_response(http, public_error(error))
            if isinstance(response, web.Response):
                response.headers.update(self._common_headers(http))
                return await _send(http, response)
        return response

    def record_malformed(self) -> None:
        """Record a request that never reached `handle`, since it is not HTTP."""
        error = RequestError(grpc.StatusCode.INVALID_ARGUMENT, "", reason="malformed_http")
        self._errors.record(OTHER_ROUTE, "400", error)

    def _record_error(self, http: web.BaseRequest) -> None:
        call = sending.this_call()
        error, call.sent_error = call.sent_error or call.error, None  # its traceback may hold the request
        if error and http.path != "/health":  # a probe's 503 is its answer
            route = _MODEL_PREFIX if http.path.startswith(_MODEL_PREFIX) else http.path
            self._errors.record(route if route in self._routes else OTHER_ROUTE, str(http_status(error)), error)

    def _common_headers(self, http: web.BaseRequest) -> dict[str, str]:
        cors = cors_headers(http.headers, self._config.allowed_origins)
        return {"X-Request-Id": request_context.current().request_id} | cors

    async def _route(self, http: web.BaseRequest) -> web.StreamResponse:
        if http.method == "OPTIONS" and "Origin" in http.headers:  # a browser's preflight, which carries no key
            return web.Response(status=204)
        if http.method in _GET and (file := static_response(http.path)) is not None:
            return file
        if self._config.api_keys and http.path != "/health":
            _check_key(http, self._config.api_keys)
        route = _MODEL_PREFIX if http.path.startswith(_MODEL_PREFIX) else http.path
        if route not in self._routes:
            known = ", ".join(f"{it[0][0]} {path}" for path, it in self._routes.items() if path != _MODEL_PREFIX)
            raise RequestError(grpc.StatusCode.NOT_FOUND, f"there is no route {route[:200]!r}; there are {known}")
        methods, handler = self._routes[route]
        if http.method in methods:
            return await handler(http)
        error = RequestError(grpc.StatusCode.UNIMPLEMENTED, f"this route takes {' or '.join(methods)}")
        response = _error_response(http, error)
        response.headers["Allow"] = ",".join(methods)
        return response

    async def _health(self, http: web.BaseRequest) -> web.Response:
        self._pipeline.require_ready()
        return json_response({"status": "ok"})

    async def _show_version(self, http: web.BaseRequest) -> web.Response:
        return json_response({"version": self._version})

    async def _metrics(self, http: web.BaseRequest) -> web.Response:
        return metrics_response(self._collector)

    async def _models(self, http: web.BaseRequest) -> web.Response:
        cards = [self._model_card(self._pipeline.model_info(name)) for name in ("", *self._config.other_model_names)]
        return json_response({"object": "list", "data": cards})

    async def _model(self, http: web.BaseRequest) -> web.Response:
        return json_response(self._model_card(self._pipeline.model_info(http.path.removeprefix(_MODEL_PREFIX))))

    def _model_card(self, info: ModelInfo) -> Json:
        card = {"id": info.name, "object": "model", "created": self._started_at, "owned_by": "farspan"}
        return card | {"max_model_len": info.max_model_len, "vocab_size": info.vocab_size}


def _body_of(response: web.StreamResponse) -> bytes:
    return response.body if isinstance(response, web.Response) and isinstance(response.body, bytes) else b""


def _counted_bytes(response: web.StreamResponse) -> int:
    return size if (size := len(_body_of(response))) > SMALL_BYTES else 0


async def _send(http: web.BaseRequest, whole: web.Response) -> web.StreamResponse:
    """Sends a response here, where aiohttp would send it with no deadline and not wait for the end."""
    response = web.StreamResponse(status=whole.status, headers=whole.headers)
    response.content_length = len(body := _body_of(whole))
    with suppress(ConnectionError):
        await sending.finish(http, response, b"" if http.method == "HEAD" else body)
    return response


def _check_key(http: web.BaseRequest, api_keys: tuple[str, ...]) -> None:
    offered = http.headers.get("Authorization", ""), f"Bearer {http.headers.get('X-Api-Key', '')}"
    if not any(auth.is_authorized(it, *api_keys) for it in offered):
        message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'X-Api-Key: KEY'"
        raise RequestError(grpc.StatusCode.UNAUTHENTICATED, message, reason="invalid_api_key")


def _error_response(http: web.BaseRequest, error: RequestError) -> web.Response:
    sending.this_call().sent_error = error
    is_anthropic = http.path.startswith("/v1/messages") or "Anthropic-Version" in http.headers
    return json_response((anthropic_errors if is_anthropic else openai_errors).error_body(error), http_status(error))
