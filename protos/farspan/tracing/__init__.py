"""OpenTelemetry spans. With tracing off, or for an unsampled request, each call costs about a microsecond.

A parent is a W3C `traceparent` string, so that it can ride in any message; None means the current request's. Only
`start_root` begins a trace. Times are `time.time_ns()`. No attribute may hold text of a prompt or a reply.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from farspan.common import request_context

if TYPE_CHECKING:
    from farspan.tracing.otlp import Exporter

Attributes = Mapping[str, str | bool | int | float | Sequence[str]]

_exporter: "Exporter | None" = None


class Span:
    """A span that records nothing, and the base of those that do. `traceparent` is its children's parent."""

    is_recording = False

    def __init__(self, traceparent: str) -> None:
        self.traceparent = traceparent

    def set(self, attributes: Attributes) -> None:
        pass

    def rename(self, name: str) -> None:
        pass

    def fail(self, error_type: str) -> None:
        """Mark the span as failed. There is no message, since one might quote the prompt."""

    def end(self, end_ns: int | None = None) -> None:
        pass


@contextmanager
def exporting(service: str, endpoint: str | None) -> Iterator[None]:
    """Send this process's spans to an OTLP endpoint, if `endpoint` or the OTEL_* variables name one."""
    global _exporter
    from farspan.tracing.settings import find_endpoint

    if (found := find_endpoint(endpoint)) is None:
        yield
        return
    from farspan.tracing.otlp import Exporter

    _exporter = exporter = Exporter(service, found)
    try:
        yield
    finally:
        _exporter = None
        exporter.close()


def is_sampled(parent: str | None = None) -> bool:
    """Whether a child of `parent` would be recorded. Ask before working out costly attributes."""
    parent = request_context.current().traceparent if parent is None else parent
    return _exporter is not None and len(parent) == 55 and parent[-1] in "13579bdf"


def start_root(name: str, caller: str, tracestate: str = "") -> Span:
    """A request's first span here. It continues the trace of `caller`, or with "" begins one."""
    return _exporter.start(name, caller, tracestate=tracestate, is_root=True) if _exporter else Span(caller)


def start(
    name: str, parent: str | None = None, attributes: Attributes | None = None, start_ns: int | None = None
) -> Span:
    """A span that the caller ends. It does not become current."""
    parent = request_context.current().traceparent if parent is None else parent
    if _exporter is None or not is_sampled(parent):
        return Span(parent)
    return _exporter.start(name, request_context.RequestContext.checked("", parent).traceparent, attributes, start_ns)


def record(name: str, parent: str | None, start_ns: int, end_ns: int, attributes: Attributes | None = None) -> None:
    """Record a span that has already ended."""
    start(name, parent, attributes, start_ns).end(end_ns)


@contextmanager
def span(name: str, attributes: Attributes | None = None) -> Iterator[Span]:
    """A child of the current span, itself current inside the block. An exception marks it as failed."""
    child = start(name, None, attributes)
    if not child.is_recording:
        yield child
        return
    try:
        with request_context.bound(replace(request_context.current(), traceparent=child.traceparent)):
            yield child
    except Exception as error:
        child.fail(error_type(error))
        raise
    finally:
        child.end()


def error_type(error: BaseException) -> str:
    """A RequestError's status, or else the exception's class."""
    return str(getattr(getattr(error, "status", None), "name", type(error).__name__))
