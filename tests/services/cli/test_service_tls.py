"""Mutual TLS between the services, as its flags set it up."""

import asyncio
import socket
import subprocess

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from farspan.common.errors import StartupError
from farspan.rpc.service_tls import set_service_tls
from farspan.services.cli.commands import COMMANDS
from farspan.services.cli.commands.common import service_tls_of
from farspan.services.cli.flags import parse_command_line
from tests.support.byte_tokenizer import write_byte_tokenizer
from tests.support.scripted import Stack, scripted_stack
from tests.support.server import FARSPAN, clean_env


def environment(folder, trusted, signer):
    folder.mkdir()
    trusted.cert_pem.write_to_path(folder / "ca")
    signer.issue_cert("farspan").private_key_and_cert_chain_pem.write_to_path(folder / "own")
    values = {"CERTFILE": folder / "own", "CA_CERTS": folder / "ca", "SERVER_NAME": "farspan"}
    return {f"FARSPAN_SERVICE_SSL_{name}": str(value) for name, value in values.items()}


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def health(environ, *argv):
    command, args = parse_command_line(COMMANDS, ["health", *argv], environ)
    command.run(args)


async def test_a_request_crosses_services_that_take_only_their_authoritys_certificates(tmp_path, monkeypatch, capsys):
    authority = trustme.CA()
    ours = environment(tmp_path / "ours", authority, authority)
    folder = write_byte_tokenizer(tmp_path / "model")
    addresses = {name: free_address() for name in ("worker", "preprocessor", "parser")}
    monkeypatch.setattr(Stack, "address", lambda stack, name: addresses[name])
    parser = free_address()  # a process of its own, which gets its settings as a deployment's does
    with subprocess.Popen([*FARSPAN, "parser", folder, f"--listen={parser}"], env=clean_env() | ours) as process:
        try:
            set_service_tls(service_tls_of(parse_command_line(COMMANDS, ["gateway"], ours)[1]))
            async with scripted_stack(folder, parser_address=parser) as stack:
                stack.worker.script = [*b"ok"]
                assert (await stack.client.generate("a")).choices[0].content == "ok"
                await asyncio.to_thread(health, ours, stack.gateway.grpc_address)  # the public port has its own flags
                strangers = [
                    environment(tmp_path / "signed by another", authority, trustme.CA()),
                    environment(tmp_path / "trusts another", trustme.CA(), authority),
                    ours | {"FARSPAN_SERVICE_SSL_SERVER_NAME": "another"},
                ]
                for address in (parser, addresses["worker"], addresses["preprocessor"]):
                    await asyncio.to_thread(health, ours, "--service-ssl", address)
                    for environ, flags in (({}, []), *((it, ["--service-ssl"]) for it in strangers)):
                        assert "no answer" in await asyncio.to_thread(refusal, environ, *flags, address)
                    assert await status_without_a_certificate(address, authority) == grpc.StatusCode.UNAVAILABLE
        finally:
            set_service_tls(None)
            process.kill()
    assert capsys.readouterr().out == "serving\n" * 4


def refusal(environ, *argv):
    with pytest.raises(SystemExit) as caught:
        health(environ, *argv)
    return caught.value.code


async def status_without_a_certificate(address, authority):
    credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    async with grpc.aio.secure_channel(address, credentials, [("grpc.ssl_target_name_override", "farspan")]) as channel:
        return await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).code()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "--service-ssl needs"),
        (["--service-ssl-certfile=a"], "needs both"),
        (["--service-ssl-server-name=a"], "needs both"),
        (["--service-ssl-certfile=absent", "--service-ssl-ca-certs=b"], "cannot read absent"),
    ],
)
def test_incomplete_settings_never_mean_no_tls(flags, cause):
    with pytest.raises(StartupError, match=cause):
        health({}, "--service-ssl", *flags, "unix:/absent")
