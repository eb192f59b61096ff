import asyncio
import logging
from urllib.parse import urlsplit

import grpc
import pytest

from farspan.rpc.errors import invalid
from farspan.services.client import RequestError
from farspan.services.gateway.telemetry import request_errors
from farspan.services.gateway.telemetry.request_errors import MAX_LINES, RequestErrors
from tests.support.metrics import Samples
from tests.support.scripted import FAIL, scripted_stack, until

TEXT, GENERATE = "/v1/completions", "/farspan.v1.Inference/Generate"
KEY = {"authorization": "Bearer key"}


@pytest.fixture(autouse=True)
def info_lines(caplog):
    caplog.set_level(logging.INFO, "farspan")


async def counted(stack):
    async with stack.http.get("/metrics", headers=KEY) as response:
        text = await response.text()
    assert "private" not in text
    return Samples(text).rows("request_errors_total", "route", "status", "cause")


def refusals(caplog):
    assert "private" not in caplog.text
    return [message for message in caplog.messages if message.startswith("refused ")]


async def test_http_errors_are_counted_and_logged_without_the_clients_words(folder, caplog):
    async with scripted_stack(folder, api_key="key") as stack:
        stack.worker.script = [*b"a", FAIL]
        for path, body, headers in [
            (TEXT, {"prompt": "private"}, {"authorization": "Bearer private"}),
            (TEXT, {"prompt": "private", "top_p": "private"}, KEY),
            (TEXT, {"prompt": "private", "logit_bias": {"private": 1}}, KEY),
            (TEXT, {"prompt": "private", "model": "private"}, KEY),
            (TEXT, {"prompt": "private", "stream": True}, KEY),
            ("/private", {}, KEY),
            ("/v1/models/private", {}, KEY),
        ]:
            async with stack.http.post(path, json=body, headers=headers) as response:
                await response.read()
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(stack.gateway.http_url).port)
        writer.write(b"private\r\n\r\n")
        assert b" 400 " in await reader.readline()
        writer.close()
        await stack.stop("worker")
        await until(lambda: not stack.gateway.pipeline.is_ready)
        async with stack.http.get("/health") as response:
            assert response.status == 503
        assert await counted(stack) == {
            (TEXT, "401", "invalid_api_key"): 1,
            (TEXT, "400", "invalid_request"): 2,
            (TEXT, "404", "model_not_found"): 1,
            (TEXT, "500", "internal"): 1,
            ("other", "404", "not_found"): 1,
            ("/v1/models/", "405", "wrong_method"): 1,
            ("other", "400", "malformed_http"): 1,
        }
    assert len(refusals(caplog)) == 8 and f"refused {TEXT}: 400 invalid_request in top_p" in caplog.messages
    assert f"listening on {stack.gateway.http_url}, grpc://{stack.gateway.grpc_address}" in caplog.messages
    assert f"listening on {stack.address('parser')}" in caplog.messages and caplog.messages.count("stopped") >= 4


async def test_grpc_errors_count_once_wherever_the_call_is_refused(folder, caplog):
    async with scripted_stack(folder, api_key="key") as stack:
        with pytest.raises(RequestError):
            await stack.client.generate("private")
        async with grpc.aio.insecure_channel(stack.gateway.grpc_address) as channel:
            for method, message in [(GENERATE, b"\xff"), (GENERATE, b""), ("/private/private", b"")]:
                with pytest.raises(grpc.RpcError):
                    await channel.unary_stream(method)(message, metadata=tuple(KEY.items())).read()
        assert await counted(stack) == {
            (GENERATE, "UNAUTHENTICATED", "invalid_api_key"): 1,
            (GENERATE, "INVALID_ARGUMENT", "invalid_request"): 2,
            ("other", "UNIMPLEMENTED", "wrong_method"): 1,
        }
    assert len(refusals(caplog)) == 4


async def test_a_flood_is_summed_up_and_hides_no_other_kind(caplog, monkeypatch):
    monkeypatch.setattr(request_errors, "_WINDOW_S", 0)
    errors = RequestErrors()
    for number in range(1000):
        errors.record(TEXT, "400", invalid(f"private{number}", "is unknown"))
    errors.record("/tokenize", "400", invalid("messages[3].private", "is unknown"))
    assert refusals(caplog)[MAX_LINES:] == ["refused /tokenize: 400 invalid_request in messages"]
    await until(lambda: f"{TEXT}: 400 invalid_request, {1000 - MAX_LINES} more times" in caplog.text)
    errors.record(TEXT, "400", invalid("n", "is 0"))
    assert refusals(caplog)[MAX_LINES + 2 :] == [f"refused {TEXT}: 400 invalid_request in n"]
    assert [sample.value for sample in errors.collect("m").samples] == [1001, 1]
