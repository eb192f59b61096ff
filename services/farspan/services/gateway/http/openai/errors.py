"""Error responses in OpenAI's format."""

import logging
from collections.abc import Sequence

import grpc
import orjson
from aiohttp import web

from farspan.rpc.errors import TOO_LARGE, RequestError
from farspan.services.gateway.http.openai.replies import Json

logger = logging.getLogger(__name__)

_HTTP_STATUS = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNAVAILABLE: 503,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


def public_error(error: Exception) -> RequestError:
    """The error that the client is shown. An unexpected exception is logged, and its text is not passed on."""
    if isinstance(error, RequestError):
        return error
    logger.error("a request failed", exc_info=error)
    return RequestError(grpc.StatusCode.INTERNAL, "internal error; the server's log has the details")


def error_response(error: RequestError) -> web.Response:
    return json_response(error_body(error), _status(error), _HEADERS.get(_status(error)))


def wrong_method(allowed: Sequence[str]) -> web.Response:
    return json_response(_body(405, f"this route takes {' or '.join(allowed)}"), 405, {"Allow": ",".join(allowed)})


def error_body(error: RequestError) -> Json:
    return _body(_status(error), error.message, error.param, error.reason)


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, headers=headers, content_type="application/json")


def _status(error: RequestError) -> int:
    return 413 if error.reason == TOO_LARGE else _HTTP_STATUS.get(error.status, 500)


def _body(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
