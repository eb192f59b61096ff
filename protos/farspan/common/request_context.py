"""The current request's id and trace context, for logs, spans and calls to other services."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

_REQUEST_ID_KEY = "x-request-id"
_TRACEPARENT_KEY = "traceparent"
# Nothing that could forge a log line or a header.
_REQUEST_ID = re.compile(r"[\w.:/+=@;,-]{1,128}", re.ASCII)
_TRACEPARENT = re.compile(r"(?!ff)([0-9a-f]{2})-((?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2})(-.*)?")


@dataclass(frozen=True, slots=True)
class RequestContext:
    request_id: str = ""
    traceparent: str = ""  # in W3C's form, version 00; it names the current span

    @classmethod
    def checked(cls, request_id: str, traceparent: str) -> Self:
        """A context from untrusted header values. A malformed one counts as absent."""
        match = _TRACEPARENT.fullmatch(traceparent)
        is_valid = match and not (match[1] == "00" and match[3])  # only later versions may have more fields
        return cls(
            request_id if _REQUEST_ID.fullmatch(request_id) else "", f"00-{match[2]}" if match and is_valid else ""
        )

    @classmethod
    def from_metadata(cls, metadata: Iterable[Any] | None) -> Self:
        values = {key: value for key, value in metadata or ()}  # noqa: C416
        return cls.checked(values.get(_REQUEST_ID_KEY, ""), values.get(_TRACEPARENT_KEY, ""))

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        pairs = ((_REQUEST_ID_KEY, self.request_id), (_TRACEPARENT_KEY, self.traceparent))
        return tuple(pair for pair in pairs if pair[1])

    @property
    def trace_id(self) -> str:
        return self.traceparent[3:35]


_NONE = RequestContext()
_current = ContextVar("request", default=_NONE)


def current() -> RequestContext:
    return _current.get()


@contextmanager
def bound(context: RequestContext) -> Iterator[None]:
    """Makes `context` current. Tasks and `asyncio.to_thread` inherit it; other threads do not."""
    outer = _current.get()
    _current.set(context)
    try:
        yield
    finally:
        _current.set(outer)  # `reset` would fail in a generator that gRPC closes from another task
