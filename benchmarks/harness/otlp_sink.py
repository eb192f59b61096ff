"""An OTLP gRPC endpoint on loopback. It keeps batches unread, so that it takes little from what is measured."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span


class Sink:
    def __init__(self) -> None:
        self.endpoint = ""
        self.batches: list[bytes] = []

    def export(self, batch: bytes, context: object) -> bytes:
        self.batches.append(batch)
        return b""

    def spans(self) -> list[tuple[str, Span]]:
        """Each with its service's name."""
        found = []
        for batch in list(self.batches):
            for group in ExportTraceServiceRequest.FromString(batch).resource_spans:
                service = next(
                    pair.value.string_value for pair in group.resource.attributes if pair.key == "service.name"
                )
                found += [(service, span) for scope in group.scope_spans for span in scope.spans]
        return found


@contextmanager
def receiving() -> Iterator[Sink]:
    sink = Sink()
    methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        "Export": grpc.unary_unary_rpc_method_handler(sink.export)
    }
    service = grpc.method_handlers_generic_handler("opentelemetry.proto.collector.trace.v1.TraceService", methods)
    server = grpc.server(ThreadPoolExecutor(1), [service])
    sink.endpoint = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield sink
    finally:
        server.stop(None).wait()
