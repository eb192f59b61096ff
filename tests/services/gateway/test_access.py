"""The API key and TLS."""

import asyncio
import ssl

import aiohttp
import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from farspan.common.errors import StartupError
from farspan.rpc.tls import server_tls
from farspan.services.bench import BenchConfig, BenchError, run_benchmark
from farspan.services.client import AsyncClient, Client, RequestError
from tests.support.scripted import scripted_stack

KEY = "sk-right"


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    own = authority.issue_cert("127.0.0.1")
    files = {
        "ca": authority.cert_pem,
        "other-ca": trustme.CA().cert_pem,
        "cert": own.cert_chain_pems[0],
        "key": own.private_key_pem,
        "both": own.private_key_and_cert_chain_pem,
        "other-key": authority.issue_cert("127.0.0.1").private_key_pem,
    }
    for name, blob in files.items():
        blob.write_to_path(folder / name)
    return {name: str(folder / name) for name in [*files, "absent"]}


async def test_http_needs_the_key_for_all_but_health(folder):
    async with scripted_stack(folder, api_key=KEY) as stack:
        stack.worker.script = [97]
        routes = [("POST", "/v1/completions"), ("GET", "/v1/models"), ("GET", "/metrics")]
        for offered in (None, "Bearer", "Bearer sk-wrong", f"Bearer {KEY}x", f"Basic {KEY}", KEY, "Bearer é"):
            headers = {"Authorization": offered} if offered else {}
            for method, path in [*routes, ("POST", "/v1/chat/completions"), ("GET", "/unknown")]:
                async with stack.http.request(method, path, json={"prompt": "a"}, headers=headers) as response:
                    assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")
                    assert (await response.json())["error"]["code"] == "invalid_api_key"
        assert not stack.worker.requests
        for method, path in routes:
            headers = {"Authorization": f"bearer {KEY}"}
            async with stack.http.request(method, path, json={"prompt": "a"}, headers=headers) as response:
                assert response.status == 200
        async with stack.http.get("/health") as response:
            assert response.status == 200


async def test_a_key_in_a_malformed_header_is_not_logged(folder, caplog):
    async with scripted_stack(folder, api_key=KEY) as stack:
        reader, writer = await asyncio.open_connection(*stack.gateway.http_url.removeprefix("http://").split(":"))
        writer.write(f"GET /v1/models HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\r\n\r\n".encode())
        assert b" 400 " in await reader.readline()
        writer.close()
    assert KEY not in caplog.text


async def test_grpc_needs_the_key_for_all_but_health(folder):
    async with scripted_stack(folder, api_key=KEY) as stack:
        stack.worker.script, address = [97], stack.gateway.grpc_address
        for offered in (None, "sk-wrong"):
            async with AsyncClient(address, api_key=offered) as client:
                chat = client.chat([{"role": "user", "content": "a"}])
                for call in (chat, client.generate("a"), client.tokenize("a"), client.model_info()):
                    with pytest.raises(RequestError, match="API key") as refusal:
                        await call
                    assert refusal.value.status == grpc.StatusCode.UNAUTHENTICATED
        assert not stack.worker.requests
        async with AsyncClient(address, api_key=KEY) as client:
            assert (await client.generate("a")).choices[0].content == "a"
        async with grpc.aio.insecure_channel(address) as channel:
            answer = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert answer.status == health_pb2.HealthCheckResponse.SERVING


@pytest.mark.parametrize(("cert", "key"), [("cert", "key"), ("both", None)])
async def test_both_ports_speak_only_tls(folder, pems, cert, key):
    async with scripted_stack(folder, ssl_certfile=pems[cert], ssl_keyfile=pems.get(key)) as stack:
        stack.worker.script, address = [97], stack.gateway.grpc_address
        async with AsyncClient(address, ca_certs=pems["ca"]) as client:
            assert (await client.generate("a")).choices[0].content == "a"
        with Client(address, ca_certs=pems["ca"]) as client:
            assert (await asyncio.to_thread(client.model_info)).name == "tiny"
        for options in ({}, {"tls": True}, {"ca_certs": pems["other-ca"]}):
            async with AsyncClient(address, **options) as client:
                with pytest.raises(RequestError) as refusal:
                    await client.model_info()
                assert refusal.value.status == grpc.StatusCode.UNAVAILABLE

        async with stack.http.get("/health", ssl=ssl.create_default_context(cafile=pems["ca"])) as response:
            assert (response.status, response.url.scheme) == (200, "https")
        async with aiohttp.ClientSession() as plain:
            with pytest.raises(aiohttp.ClientError):
                await plain.get(stack.gateway.http_url.replace("https", "http") + "/health")


async def test_bench_takes_a_key_and_an_authority(folder, pems):
    async with scripted_stack(folder, api_key=KEY, ssl_certfile=pems["both"]) as stack:
        stack.worker.script = [97, 98]
        for url in (stack.gateway.http_url, f"grpcs://{stack.gateway.grpc_address}"):
            settings = {"num_prompts": 2, "random_input_len": 4, "ssl_ca_certs": pems["ca"]}
            result = await asyncio.to_thread(run_benchmark, BenchConfig(url, api_key=KEY, **settings))
            assert (result.completed, result.output_tokens) == (2, 4)
            with pytest.raises(BenchError, match="API key"):
                await asyncio.to_thread(run_benchmark, BenchConfig(url, **settings))


@pytest.mark.parametrize(
    ("cert", "key", "cause"),
    [("absent", "key", "No such file"), ("cert", None, "its unencrypted key"), ("cert", "other-key", "MISMATCH")],
)
def test_unusable_files_are_named(pems, cert, key, cause):
    with pytest.raises(StartupError, match=f"{pems[cert]}.*{cause}"):
        server_tls(pems[cert], pems.get(key))
    with pytest.raises(StartupError, match="cannot read certificates"):
        Client("127.0.0.1:0", ca_certs=pems["key"])
