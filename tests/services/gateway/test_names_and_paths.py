import grpc
import pytest

from farspan.common.errors import StartupError
from farspan.services.client import AsyncClient, RequestError
from farspan.services.gateway.config import GatewayConfig
from tests.support.byte_tokenizer import write_byte_tokenizer
from tests.support.scripted import scripted_stack


async def test_every_key_and_name_works_with_and_without_the_root_path(tmp_path):
    settings = {"api_key": "one", "other_api_keys": ("two",), "other_model_names": ("org/b",), "root_path": "/a/llm"}
    async with scripted_stack(write_byte_tokenizer(tmp_path), **settings) as stack:
        stack.worker.script = [*b"ok"]

        async def send(path, key="two", **body):
            method, headers = "POST" if body else "GET", {"X-Api-Key": key}
            async with stack.http.request(method, path, json=body or None, headers=headers) as response:
                return response.status, await response.text()

        for root, key, model in [("", "one", "tiny"), ("/a/llm", "two", "org/b")]:
            for stream in (False, True):
                status, text = await send(f"{root}/v1/completions?x=1", key, model=model, prompt="hi", stream=stream)
                assert status == 200 and '"model":"tiny"' in text
            assert (await send(f"{root}/v1/models"))[1].count('"id"') == 2
            assert '"id":"org/b"' in (await send(f"{root}/v1/models/org%2Fb"))[1]
            assert (await send(f"{root}/v1/completions", model="c", prompt="hi"))[0] == 404
            assert (await send(f"{root}/health", ""))[0] == 200
            for wrong in ("", "o", "one two"):
                assert (await send(f"{root}/v1/models", wrong))[0] == 401
        assert (await send("/a/llmx/v1/models"))[0] == 404
        async with stack.http.get("/a/llm") as response:
            assert response.url.path == "/a/llm/"

        async with AsyncClient(stack.gateway.grpc_address, api_key="two") as client:
            assert (await client.model_info()).name == "tiny"
        with pytest.raises(RequestError) as refused:
            await stack.client.model_info()
        assert refused.value.status == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("path", ["llm", "/a b", "/a/../b", "/v1", "//a", "/a?b"])
def test_a_root_path_that_cannot_work_is_refused(path):
    with pytest.raises(StartupError, match="--root-path"):
        GatewayConfig(root_path=path)
