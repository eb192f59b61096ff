import logging
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from farspan import tracing
from farspan.common import request_context
from farspan.common.errors import StartupError
from farspan.common.logs import RequestFormatter
from farspan.common.request_context import RequestContext
from farspan.tracing.settings import find_endpoint
from tests.support.collector import collecting
from tests.support.server import wait_until

TRACE, SPAN = "4bf9" * 8, "00f0" * 4
PARENT = f"00-{TRACE}-{SPAN}-01"
HTTP = "http/protobuf"


@pytest.fixture(autouse=True)
def no_otel_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    "text",
    ["", "hello", PARENT[:-1], PARENT + "-x", PARENT.upper(), PARENT + "\n", "ff" + PARENT[2:]]
    + [PARENT.replace(part, "0" * len(part)) for part in (TRACE, SPAN)],
)
def test_a_malformed_traceparent_counts_as_absent(text):
    assert RequestContext.checked("a", text) == RequestContext("a")


def test_a_later_version_of_traceparent_is_read_as_far_as_it_is_known():
    assert RequestContext.checked("", f"01{PARENT[2:]}-more").traceparent == PARENT


@pytest.mark.parametrize("text", ["a b", "a\n", "a]", "é", "a" * 129])
def test_a_request_id_that_could_disturb_a_log_counts_as_absent(text):
    assert RequestContext.checked(text, PARENT) == RequestContext("", PARENT)


def test_a_log_line_has_the_ids_of_its_request():
    formatter, record = RequestFormatter(), logging.makeLogRecord({"msg": "slow"})
    with request_context.bound(RequestContext("r1", PARENT)):
        assert formatter.format(record) == f"slow [request=r1 trace={TRACE}]"
    assert formatter.format(record) == "slow"


def test_spans_nest_keep_given_times_and_hide_error_messages():
    with collecting() as collector:
        with tracing.exporting("test", collector.endpoint), request_context.bound(RequestContext("r", PARENT)):
            with pytest.raises(KeyError), tracing.span("outer"):
                tracing.record("inner", None, 1000, 3000, {"farspan.count": 2})
                raise KeyError("private")
            for unusable in ("", PARENT[:-1] + "0", "x" * 54 + "1"):
                tracing.record("dropped", unusable, 1, 2)
        inner, outer = collector.spans
    assert (outer.service, outer.trace_id, outer.parent_id) == ("farspan-test", TRACE, SPAN)
    assert outer.failed and outer.attributes == {"error.type": "KeyError"} and "private" not in str(collector.batches)
    assert (inner.parent_id, inner.start_ns, inner.end_ns) == (outer.span_id, 1000, 3000)
    assert inner.attributes == {"farspan.count": 2}


def test_spans_go_over_http(monkeypatch):
    posts = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            posts.append((self.path, self.headers["X-Team"], ExportTraceServiceRequest.FromString(body)))
            self.send_response(200)
            self.end_headers()

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=blue")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with tracing.exporting("test", f"http://127.0.0.1:{server.server_port}/v1/traces"):
            tracing.record("sent", PARENT, 1, 2)
        ((path, team, batch),) = wait_until(lambda: posts)
    (span,) = batch.resource_spans[0].scope_spans[0].spans
    assert (path, team, span.name, span.trace_id.hex()) == ("/v1/traces", "blue", "sent", TRACE)


@pytest.mark.parametrize("path", ["", "/v1/traces"])
def test_a_collector_that_is_down_is_mentioned_once(monkeypatch, caplog, path):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.05")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with tracing.exporting("test", f"127.0.0.1:{deaf.getsockname()[1]}{path}"):
            tracing.record("lost", PARENT, 1, 2)
            wait_until(lambda: caplog.records)
            tracing.record("lost too", PARENT, 1, 2)
    assert ["export" in message for message in caplog.messages] == [True]


def test_with_tracing_off_the_callers_context_passes_through():
    with tracing.exporting("test", None):
        root = tracing.start_root("request", PARENT)
        assert (root.is_recording, root.traceparent, tracing.is_sampled(PARENT)) == (False, PARENT, False)


def test_the_standard_variables_name_the_endpoint_the_service_and_the_sampler(monkeypatch):
    with collecting() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.endpoint)
        monkeypatch.setenv("OTEL_SERVICE_NAME", "mine")
        monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_always_off")
        with tracing.exporting("test", None):
            for name, caller in (("continued", PARENT), ("new", "")):
                root = tracing.start_root(name, caller)
                tracing.record(f"{name} child", root.traceparent, 1, 2)
                root.end()
        assert {(span.service, span.name) for span in collector.spans} == {
            ("mine", "continued"),
            ("mine", "continued child"),
        }


@pytest.mark.parametrize(
    ("flag", "environ", "found"),
    [
        ("c:4317", {}, "http://c:4317"),
        ("grpc://c:4317", {"OTEL_EXPORTER_OTLP_ENDPOINT": "d:1"}, "http://c:4317"),
        ("https://[::1]:4317/", {}, "https://[::1]:4317"),
        ("c:4317", {"OTEL_EXPORTER_OTLP_INSECURE": "false"}, "https://c:4317"),
        ("c:4317", {"OTEL_SDK_DISABLED": "true"}, None),
        (None, {"OTEL_EXPORTER_OTLP_ENDPOINT": "d:1", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "e:2"}, "http://e:2"),
        (None, {"OTEL_EXPORTER_OTLP_ENDPOINT": "d:1", "OTEL_TRACES_EXPORTER": "none"}, None),
        (None, {"OTEL_EXPORTER_OTLP_ENDPOINT": "d:1", "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, None),
        ("https://c/otlp/v1/traces", {}, "https://c/otlp/v1/traces"),
        ("c:4317", {"OTEL_EXPORTER_OTLP_PROTOCOL": HTTP}, "http://c:4317"),
        ("c:4318", {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": HTTP}, "http://c:4318/v1/traces"),
        ("grpc://c:1", {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": HTTP}, "http://c:1"),
        (None, {"OTEL_EXPORTER_OTLP_ENDPOINT": "d/a/", "OTEL_EXPORTER_OTLP_PROTOCOL": HTTP}, "http://d/a/v1/traces"),
        (None, {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "d/a", "OTEL_EXPORTER_OTLP_PROTOCOL": HTTP}, "http://d/a"),
    ],
)
def test_where_spans_go(monkeypatch, flag, environ, found):
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    assert find_endpoint(flag) == found


@pytest.mark.parametrize("flag", ["ftp://c:1", "c:port", "http://", "http://user:hidden@c:1"])
def test_a_bad_endpoint_is_refused_without_being_quoted(flag):
    with pytest.raises(StartupError, match="--otlp-traces-endpoint") as refusal:
        find_endpoint(flag)
    assert "hidden" not in str(refusal.value)
