"""Errors in OpenAI's format."""

from farspan.rpc.errors import RequestError
from farspan.services.gateway.http.errors import http_status
from farspan.services.gateway.http.protocol import Json


def error_body(error: RequestError) -> Json:
    status = http_status(error)
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.reason}}
