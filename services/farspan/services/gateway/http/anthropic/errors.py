"""Errors in Anthropic's format."""

from farspan.rpc.errors import RequestError
from farspan.rpc.overflow import overflow_lengths
from farspan.services.gateway.http.errors import http_status
from farspan.services.gateway.http.protocol import Json

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: RequestError) -> Json:
    message = error.message
    if lengths := overflow_lengths(error):  # Claude Code compacts its history on these words
        message = f"prompt is too long: {lengths[1]} tokens > {lengths[0] - 1} maximum"
    return {
        "type": "error",
        "error": {"type": _TYPES.get(http_status(error), "invalid_request_error"), "message": message},
    }
