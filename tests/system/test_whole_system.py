"""SmolLM2 behind one `farspan serve --workers 2`, while its services are killed."""

import os
import secrets
import signal
import time
from contextlib import ExitStack
from functools import cache

import grpc
import openai
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from farspan.services.client import Client, RequestError
from tests.support.collector import collecting
from tests.support.metrics import Samples
from tests.support.server import SMOL, serve, signal_all, wait_until, while_crawling

KEY = "sk-" + secrets.token_hex(8)
STORY = [{"role": "user", "content": "Tell me a story about a lighthouse."}]
OPTIONS = {"seed": 5, "temperature": 1.0, "max_tokens": 64, "ignore_eos": True, "logprobs": 1, "return_token_ids": True}
WORKERS = ("worker-0", "worker-1")


@pytest.fixture(scope="module")
def collector():
    with collecting() as collector:
        yield collector


@pytest.fixture(scope="module")
def start_server(collector):
    flags = ["--workers=2", "--max-model-len=1K", "--api-key", KEY, "--otlp-traces-endpoint", collector.endpoint]
    patience = ["--failover-timeout=120", "--shutdown-timeout=120", "--worker-timeout=60"]  # for a busy machine
    env = {"OTEL_BSP_SCHEDULE_DELAY": "100"}
    with ExitStack() as exits:
        yield cache(lambda: exits.enter_context(serve(SMOL, *flags, *patience, env=env)))


@pytest.fixture
def server(start_server):
    """Shared, until a test ends it."""
    if start_server().process.poll() is not None:
        start_server.cache_clear()
    wait_until_whole(start_server())
    return start_server()


@pytest.fixture
def client(server):
    with Client(server.grpc_address, timeout_s=300, api_key=KEY) as client:
        yield client


@pytest.fixture
def undisturbed(server):
    return story_of(server)


@cache
def story_of(server):
    with Client(server.grpc_address, api_key=KEY) as client:
        return told(client.chat_stream(STORY, **OPTIONS))


def wait_until_whole(server):
    def is_whole():
        time.sleep(0.2)  # the cores are needed for starting
        try:
            with grpc.insecure_channel(server.grpc_address) as channel:
                status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status
            num_workers = Samples.fetch(server.http_url, KEY).total("num_workers")
            return (status, num_workers) == (health_pb2.HealthCheckResponse.SERVING, 2)
        except (grpc.RpcError, OSError):
            return False

    wait_until(is_whole, 300)


def told(replies):
    """The text, and each token with the bits of its logprobs."""
    deltas = [delta for reply in replies for delta in reply.choices]
    tokens = [entry.SerializeToString() for delta in deltas for entry in delta.logprobs]
    assert len(tokens) == OPTIONS["max_tokens"]
    return "".join(delta.content for delta in deltas), tokens


def disturbed(server, client, disturb):
    """Calls `disturb` with the name of the story's worker, which is held still in mid-story meanwhile."""
    workers, stream = {name: server.services()[name] for name in WORKERS}, client.chat_stream(STORY, **OPTIONS)

    def begin():
        return [next(stream), next(stream)], [name for name in WORKERS if server.worker_stats(name).num_running]

    replies, (name,) = while_crawling(workers.values(), begin)
    worker = workers.pop(name)
    signal_all(workers.values(), signal.SIGCONT)
    try:
        disturb(name)
    finally:
        if worker.is_running():
            worker.resume()
    return told([*replies, *stream])


def test_one_trace_crosses_all_four_services(server, collector):
    trace_id, caller = secrets.token_hex(16), secrets.token_hex(8)
    with openai.OpenAI(base_url=f"{server.http_url}/v1", api_key=KEY, max_retries=0) as sdk:
        headers = {"traceparent": f"00-{trace_id}-{caller}-01"}
        sdk.chat.completions.create(model=SMOL, messages=STORY, max_tokens=8, extra_headers=headers)
    expected = {
        "gateway": [f"chat {SMOL}", "route"],
        "preprocessor": ["template", "tokenize"],
        "worker": ["queue", "prefill", "decode"],
        "parser": ["parse"],
    }
    pairs = sorted((f"farspan-{service}", name) for service, names in expected.items() for name in names)
    wait_until(lambda: {(span.service, span.name) for span in collector.trace(trace_id)} >= set(pairs))
    spans = collector.trace(trace_id)
    assert sorted((span.service, span.name) for span in spans) == pairs
    (root,) = [span for span in spans if span.parent_id == caller]
    assert {span.parent_id for span in spans if span is not root} <= {span.span_id for span in spans}
    assert all(root.start_ns <= span.start_ns <= span.end_ns for span in spans)
    assert "lighthouse" not in str(collector.batches)


def test_the_key_shows_nowhere_and_the_workers_share_the_cores(server, collector):
    services = server.services()
    command_lines = [process.cmdline() for process in (psutil.Process(server.process.pid), *services.values())]
    assert len(command_lines) == 6 and KEY not in f"{command_lines} {server.log} {collector.batches}"
    with Client(server.grpc_address) as keyless, pytest.raises(RequestError, match="API key"):
        keyless.model_info()
    first, second = (set(services[name].cpu_affinity()) for name in WORKERS)
    assert first | second == os.sched_getaffinity(0) and (len(first | second) == 1 or not first & second)


@pytest.mark.parametrize("victim", ["worker", "parser", "preprocessor"])
def test_a_service_killed_mid_stream_changes_nothing_and_comes_back(server, client, undisturbed, victim):
    killed = {}

    def kill(worker):
        name = worker if victim == "worker" else victim
        killed[name] = server.services()[name]
        killed[name].kill()
        wait_until(lambda: not killed[name].is_running())

    failovers = Samples.fetch(server.http_url, KEY).total("request_failovers_total")
    assert disturbed(server, client, kill) == undisturbed
    assert told(client.chat_stream(STORY, **OPTIONS)) == undisturbed  # though the service may still be starting
    wait_until_whole(server)
    ((name, process),) = killed.items()
    assert server.services()[name] != process and f"restarting {name}" in server.log
    if victim == "worker":
        assert Samples.fetch(server.http_url, KEY).total("request_failovers_total") == failovers + 1


def test_a_killed_gateway_comes_back_on_its_ports(server, undisturbed):
    gateway = server.services()["gateway"]
    gateway.kill()
    wait_until(lambda: not gateway.is_running())
    wait_until_whole(server)
    with Client(server.grpc_address, api_key=KEY) as client:
        assert told(client.chat_stream(STORY, **OPTIONS)) == undisturbed


def test_sigterm_lets_open_requests_finish_and_refuses_new_ones(server, client, undisturbed):
    services = server.services()

    def is_refused():
        try:
            return not client.model_info()
        except RequestError as error:
            return (error.status, error.message) == (grpc.StatusCode.UNAVAILABLE, "the server is shutting down")

    def terminate(worker):
        server.process.send_signal(signal.SIGTERM)
        wait_until(is_refused)

    assert disturbed(server, client, terminate) == undisturbed
    assert server.process.wait(60) == 0 and not any(process.is_running() for process in services.values())
    assert "Traceback" not in server.log
