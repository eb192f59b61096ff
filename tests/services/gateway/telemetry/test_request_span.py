import re
from contextlib import asynccontextmanager

import grpc
import pytest

from farspan import tracing
from farspan.protos.v1 import inference_pb2, inference_pb2_grpc
from farspan.services.client import RequestError
from farspan.services.gateway.telemetry.request_span import caller_context, root_span
from tests.support.byte_tokenizer import END
from tests.support.collector import collecting
from tests.support.scripted import FAIL, HANG, scripted_stack, until

TRACE, CALLER = "4bf9" * 8, "00f0" * 4
HEADERS = {"traceparent": f"00-{TRACE}-{CALLER}-01", "tracestate": "vendor=1", "x-request-id": "mine-1"}
CHAT = "/v1/chat/completions"


@pytest.fixture
def collector():
    with collecting() as collector:
        yield collector


@asynccontextmanager
async def traced_stack(folder, collector):
    """The spans have arrived once this is left."""
    with tracing.exporting("test", collector.endpoint):
        async with scripted_stack(folder) as stack:
            yield stack


def roots(collector):
    return [span for span in collector.spans if "gen_ai.operation.name" in span.attributes]


@pytest.mark.parametrize("stream", [False, True])
async def test_an_http_chat_continues_the_callers_trace_and_holds_no_text(folder, collector, stream):
    async with traced_stack(folder, collector) as stack:
        stack.worker.script, stack.worker.num_cached_tokens = [*b"answer", END], 3
        body = {"messages": [{"role": "user", "content": "private"}], "stop": "secret", "stream": stream}
        body |= {"max_tokens": 50, "top_p": 0.5, "seed": 4, "n": 2}
        async with stack.http.post(CHAT, json=body, headers=HEADERS | {"X-Session-ID": "s1"}) as response:
            assert response.headers["X-Request-Id"] == "mine-1" and "mine-1" in await response.text()
        num_prompt_tokens = len(stack.worker.requests[0].prompt_token_ids) // 4
    (root,) = roots(collector)
    assert (root.name, root.trace_id, root.parent_id, root.trace_state) == ("chat tiny", TRACE, CALLER, "vendor=1")
    assert 0 < root.attributes.pop("gen_ai.response.time_to_first_chunk") <= (root.end_ns - root.start_ns) / 1e9
    assert {key.removeprefix("gen_ai."): value for key, value in root.attributes.items() if "gen_ai." in key} == {
        "operation.name": "chat",
        "provider.name": "farspan",
        "conversation.id": "s1",
        "request.model": "tiny",
        "request.max_tokens": 50,
        "request.temperature": 0.7,
        "request.top_p": 0.5,
        "request.top_k": 20,
        "request.seed": 4,
        "request.stream": stream,
        "request.choice.count": 2,
        "response.id": "chatcmpl-mine-1",
        "response.model": "tiny",
        "response.finish_reasons": ["stop", "stop"],
        "usage.input_tokens": num_prompt_tokens,
        "usage.output_tokens": 14,
        "usage.cache_read.input_tokens": 3,
        "usage.reasoning.output_tokens": 0,
    }
    assert not root.failed and {span.trace_id for span in collector.spans} == {TRACE}
    assert not any(word in str(collector.batches) for word in ("private", "secret", "answer"))


@pytest.mark.parametrize("stream", [False, True])
async def test_the_spans_response_id_is_the_one_that_the_client_saw(folder, collector, stream):
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 5}
    bodies = {
        CHAT: chat,
        "/v1/messages": chat,
        "/v1/responses": {"input": "a"},
        "/v1/completions": {"prompt": ["a", "b"]},
    }
    async with traced_stack(folder, collector) as stack:
        stack.worker.script = [97]
        seen = {None: (await stack.client.generate("a")).id}
        for route, body in bodies.items():
            async with stack.http.post(route, json=body | {"model": "tiny", "stream": stream}) as response:
                seen[route] = re.search(r'"id":"(.+?)"', await response.text())[1]
    assert {it.attributes.get("http.route"): it.attributes["gen_ai.response.id"] for it in roots(collector)} == seen


async def test_a_grpc_call_continues_the_callers_trace(folder, collector):
    async with (
        traced_stack(folder, collector) as stack,
        grpc.aio.insecure_channel(stack.gateway.grpc_address) as channel,
    ):
        stack.worker.script = [97]
        request = inference_pb2.GenerateRequest(text="a")
        call = inference_pb2_grpc.InferenceStub(channel).Generate(request, metadata=tuple(HEADERS.items()))
        assert next(iter([reply.id async for reply in call])) == "mine-1"
    (root,) = roots(collector)
    assert (root.name, root.trace_id, root.parent_id) == ("text_completion tiny", TRACE, CALLER)
    assert root.attributes["rpc.method"] == "farspan.v1.Inference/Generate"


async def test_a_caller_that_does_not_sample_gets_no_spans_and_a_bad_header_a_new_trace(folder, collector):
    async with traced_stack(folder, collector) as stack:
        stack.worker.script = [97]
        for parent in (f"00-{TRACE}-{CALLER}-00", "nonsense"):
            headers = {"traceparent": parent, "X-Request-Id": "has spaces"}
            async with stack.http.post("/v1/completions", json={"prompt": "a"}, headers=headers) as response:
                request_id = response.headers["X-Request-Id"]
                assert len(request_id) == 32 and request_id in (await response.json())["id"]
    (root,) = roots(collector)
    assert (root.parent_id, root.attributes["farspan.request_id"]) == ("", request_id)
    assert {span.trace_id for span in collector.spans} == {root.trace_id} != {TRACE}


async def test_refusals_failures_and_cancellations_are_told_apart(folder, collector):
    async with traced_stack(folder, collector) as stack:
        async with stack.http.post(CHAT, data=b"{", headers=HEADERS) as response:
            assert (response.status, response.headers["X-Request-Id"]) == (400, "mine-1")
        stack.worker.script = [97, FAIL]
        async with stack.http.post("/v1/completions", json={"prompt": "a", "stream": True}) as response:
            assert response.status == 200 and "NaN" in await response.text()
        with pytest.raises(RequestError):
            await stack.client.generate("a")
        stack.worker.script = [97, HANG]
        stream = stack.client.generate_stream("a")
        await anext(stream)
        await until(lambda: stack.worker.running)
        await stream.aclose()
        await until(lambda: not stack.worker.running)
    outcomes = [
        (s.failed, s.attributes.get("error.type"), "farspan.cancelled" in s.attributes) for s in roots(collector)
    ]
    assert outcomes == [(True, "INVALID_ARGUMENT", False), *[(True, "INTERNAL", False)] * 2, (False, None, True)]


@pytest.mark.parametrize("sign", [ConnectionResetError, grpc.aio.InternalError])
def test_a_write_that_finds_the_client_gone_is_a_cancellation(collector, sign):
    with (
        tracing.exporting("test", collector.endpoint),
        pytest.raises(sign),
        root_span("chat", caller_context({}), {}, {}),
    ):
        raise sign
    (root,) = roots(collector)
    assert not root.failed and root.attributes["farspan.cancelled"]
