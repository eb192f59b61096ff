"""Bearer tokens: the API key at the gateway, and the secret that services share when they talk over TCP."""

import hashlib
import hmac
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from farspan.rpc.errors import OnError, RequestError

_OPEN_PREFIX = "/grpc.health.v1.Health/"  # probes have no credentials

_service_secret: str | None = None


def set_service_secret(secret: str | None) -> None:
    """Sets the secret that this process's internal servers require and its channels send."""
    global _service_secret
    _service_secret = secret


def service_secret(address: str) -> str | None:
    """The secret for an address. A Unix socket has none, since its folder's permissions guard it."""
    return None if address.startswith("unix:") else _service_secret


def bearer_metadata(token: str | None) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {token}"),) if token else ()


def is_authorized(authorization: str, *tokens: str) -> bool:
    """Whether an Authorization header carries one of `tokens`, compared in constant time."""
    scheme, _, offered = authorization.partition(" ")
    digest, *known = (hashlib.sha256(text.encode(errors="replace")).digest() for text in (offered.strip(), *tokens))
    return sum(hmac.compare_digest(digest, it) for it in known) > 0 and scheme.lower() == "bearer"


class RequireToken(grpc.aio.ServerInterceptor):
    """An interceptor that refuses a call without one of `tokens` before reading it. `what` names them in the error."""

    def __init__(self, tokens: tuple[str, ...], what: str, on_error: OnError) -> None:
        self._error = RequestError(grpc.StatusCode.UNAUTHENTICATED, f"the {what} is missing or wrong")

        async def refuse(requests: object, context: Any) -> None:
            await context.abort(self._error.status, self._error.message)

        self._on_error = on_error
        self._tokens = tokens
        self._refusal: Any = grpc.stream_stream_rpc_method_handler(refuse)

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        offered = next((str(value) for key, value in details.invocation_metadata if key == "authorization"), "")
        if details.method.startswith(_OPEN_PREFIX) or is_authorized(offered, *self._tokens):
            return await continuation(details)
        self._on_error(details.method, self._error)
        return self._refusal
