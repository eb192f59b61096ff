"""The HTTP status and headers of an error, in every protocol."""

import logging

import grpc
import orjson
from aiohttp import web

from farspan.rpc.errors import TOO_LARGE, RequestError
from farspan.services.gateway.http.protocol import Json

logger = logging.getLogger(__name__)

_HTTP_STATUS = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.UNIMPLEMENTED: 405,
    grpc.StatusCode.DEADLINE_EXCEEDED: 408,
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


def http_status(error: RequestError) -> int:
    return 413 if error.reason == TOO_LARGE else _HTTP_STATUS.get(error.status, 500)


def json_response(body: Json, status: int = 200) -> web.Response:
    headers = _HEADERS.get(status)
    return web.Response(body=orjson.dumps(body), status=status, headers=headers, content_type="application/json")
