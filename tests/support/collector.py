"""A real OTLP gRPC endpoint on loopback, which keeps the spans that it is sent."""

from contextlib import contextmanager
from dataclasses import dataclass

from opentelemetry.proto.trace.v1 import trace_pb2

from benchmarks.harness.otlp_sink import receiving


@dataclass(frozen=True)
class Span:
    service: str
    name: str
    trace_id: str
    span_id: str
    parent_id: str
    start_ns: int
    end_ns: int
    attributes: dict
    events: list
    failed: bool
    trace_state: str


class Collector:
    """Spans arrive every 5 s, or every OTEL_BSP_SCHEDULE_DELAY ms, and on leaving `tracing.exporting`."""

    def __init__(self, sink):
        self.endpoint, self.batches, self._sink = sink.endpoint, sink.batches, sink

    @property
    def spans(self):
        return [_span(service, span) for service, span in self._sink.spans()]

    def trace(self, trace_id):
        return [span for span in self.spans if span.trace_id == trace_id]


@contextmanager
def collecting():
    with receiving() as sink:
        yield Collector(sink)


def _span(service, span):
    ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()
    times = span.start_time_unix_nano, span.end_time_unix_nano
    failed = span.status.code == trace_pb2.Status.STATUS_CODE_ERROR
    events = [event.name for event in span.events]
    return Span(service, span.name, *ids, *times, _attributes(span), events, failed, span.trace_state)


def _attributes(owner):
    return {pair.key: _value(pair.value) for pair in owner.attributes}


def _value(value):
    kind = value.WhichOneof("value")
    return [_value(item) for item in value.array_value.values] if kind == "array_value" else getattr(value, kind)
