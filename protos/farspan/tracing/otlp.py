"""The OpenTelemetry SDK behind `tracing`. Spans leave in batches on a thread, and are dropped if they cannot."""

import logging
import os
import socket
import threading
import time
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from farspan.common.errors import StartupError, one_line
from farspan.tracing import Attributes, Span

_MAX_QUEUED_SPANS = 16_384  # the SDK's 2,048 overflow when a full batch of requests ends at once
_FLUSH_TIMEOUT_S = 2.0
_LOG_INTERVAL_S = 300.0
_EXPORT_LOGGERS = (
    "opentelemetry.exporter.otlp.proto.grpc.exporter",
    "opentelemetry.exporter.otlp.proto.http.trace_exporter",
    "opentelemetry.exporter.otlp.common.http",
)


class _RateLimitFilter(logging.Filter):
    """Passes one log record an interval. While a collector is down, the SDK logs every attempt to reach it."""

    _next_at = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if time.monotonic() < self._next_at:
            return False
        self._next_at = time.monotonic() + _LOG_INTERVAL_S
        return True


class Exporter:
    def __init__(self, service: str, endpoint: str) -> None:
        own = {"service.name": f"farspan-{service}", "service.instance.id": f"{socket.gethostname()}:{os.getpid()}"}
        configured = Resource.create().attributes
        if "service.name" in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "") or os.environ.get("OTEL_SERVICE_NAME"):
            own["service.name"] = str(configured["service.name"])
        queue_size = None if os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE") else _MAX_QUEUED_SPANS
        try:
            self._provider = TracerProvider(resource=Resource({**configured, **own}), shutdown_on_exit=False)
            exporter = HttpExporter(endpoint) if urlsplit(endpoint).path else GrpcExporter(endpoint)
            self._provider.add_span_processor(BatchSpanProcessor(exporter, queue_size))
        except Exception as error:
            raise StartupError(f"the OTEL_* variables cannot be used: {one_line(error)}") from None
        self._tracer = self._provider.get_tracer("farspan")
        self._log_filter = _RateLimitFilter()
        for name in _EXPORT_LOGGERS:
            logging.getLogger(name).addFilter(self._log_filter)

    def start(
        self,
        name: str,
        parent: str,
        attributes: Attributes | None = None,
        start_ns: int | None = None,
        tracestate: str = "",
        is_root: bool = False,
    ) -> Span:
        context = Context()
        if parent:
            state = trace.TraceState.from_header([tracestate]) if tracestate else trace.DEFAULT_TRACE_STATE
            flags = trace.TraceFlags(int(parent[53:], 16))
            remote = trace.SpanContext(int(parent[3:35], 16), int(parent[36:52], 16), True, flags, state)
            context = trace.set_span_in_context(trace.NonRecordingSpan(remote), context)
        elif not is_root:
            return Span("")
        kind = trace.SpanKind.SERVER if is_root else trace.SpanKind.INTERNAL
        return _SdkSpan(self._tracer.start_span(name, context, kind, attributes, start_time=start_ns))

    def close(self) -> None:
        """Send what is queued, but do not let a dead collector hold up the process's exit."""
        flusher = threading.Thread(target=self._provider.shutdown, name="span-flush", daemon=True)
        flusher.start()
        flusher.join(_FLUSH_TIMEOUT_S)
        for name in _EXPORT_LOGGERS:
            logging.getLogger(name).removeFilter(self._log_filter)


class _SdkSpan(Span):
    def __init__(self, span: trace.Span) -> None:
        ids = span.get_span_context()
        super().__init__(f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}")
        self.is_recording = span.is_recording()
        self._span = span

    def set(self, attributes: Attributes) -> None:
        if self.is_recording:
            self._span.set_attributes(attributes)

    def rename(self, name: str) -> None:
        if self.is_recording:
            self._span.update_name(name)

    def fail(self, error_type: str) -> None:
        if self.is_recording:
            self._span.set_attribute("error.type", error_type)
            self._span.set_status(trace.StatusCode.ERROR)

    def end(self, end_ns: int | None = None) -> None:
        if self.is_recording:
            self.is_recording = False
            self._span.end(end_ns)
