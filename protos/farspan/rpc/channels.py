"""The client end of a connection. An address is `HOST:PORT` or `unix:PATH`."""

from typing import Any, cast

import grpc

from farspan.common import limits, request_context
from farspan.rpc import auth
from farspan.rpc.service_tls import service_tls

CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", limits.GRPC_MESSAGE.maximum),
    # Find a restarted service within a second, where the default backs off to two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 500),  # at a new address too, where the default waits 30 s
    # Notice a peer that vanished without closing, even in the silence of a long prefill.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.enable_http_proxy", 0),
)


def open_channel(address: str) -> grpc.aio.Channel:
    """A channel to an inner service. Each call carries the shared secret, and the current request's ids."""
    if tls := service_tls(address):
        channel = grpc.aio.secure_channel(address, tls.channel, CHANNEL_OPTIONS + tls.channel_options)
    else:
        channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
    return cast(grpc.aio.Channel, _InnerChannel(channel, auth.bearer_metadata(auth.service_secret(address))))


class _InnerChannel:
    """A channel that adds metadata to each call. gRPC's interceptors would add a queue to every message's path."""

    def __init__(self, channel: grpc.aio.Channel, credentials: tuple[tuple[str, str], ...]) -> None:
        self._channel = channel
        self._credentials = credentials

    async def __aenter__(self) -> "_InnerChannel":
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._channel.close()

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._channel, name)
        if name not in ("unary_unary", "unary_stream", "stream_unary", "stream_stream"):
            return member
        return lambda *args, **kwargs: self._with_metadata(member(*args, **kwargs))

    def _with_metadata(self, method: Any) -> Any:
        def call(*args: Any, metadata: Any = None, **kwargs: Any) -> Any:
            added = self._credentials + request_context.current().metadata
            return method(*args, metadata=(*added, *(metadata or ())), **kwargs)

        return call
