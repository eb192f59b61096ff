"""A real OTLP gRPC endpoint on loopback, which keeps the spans that it is sent."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.proto.trace.v1 import trace_pb2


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


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    """Spans arrive every 5 s, or every OTEL_BSP_SCHEDULE_DELAY ms, and on leaving `tracing.exporting`."""

    def __init__(self):
        self.endpoint = None
        self.requests = []

    def Export(self, request, context):
        self.requests.append(request)
        return trace_service_pb2.ExportTraceServiceResponse()

    @property
    def spans(self):
        return [
            _span(_attributes(group.resource)["service.name"], span)
            for request in list(self.requests)
            for group in request.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]

    def trace(self, trace_id):
        return [span for span in self.spans if span.trace_id == trace_id]


@contextmanager
def collecting():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.endpoint = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield collector
    finally:
        server.stop(None).wait()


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
