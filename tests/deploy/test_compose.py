"""No test builds an image. This runs what the compose file says, as local processes on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import redis
import yaml

from farspan.services.cli.commands import COMMANDS
from farspan.services.cli.flags import parse_command_line
from farspan.services.client import Client
from tests.support.byte_tokenizer import write_byte_tokenizer
from tests.support.collector import collecting
from tests.support.metrics import Samples
from tests.support.programs import require
from tests.support.server import TINY_CONFIG, clean_env, wait_until

ROOT = Path(__file__).parents[2]
OURS = ("gateway", "preprocessor", "parser", "worker")


def compose_services(*overrides, **environ):
    require("docker-compose")
    files = [f"--file={name}" for name in ("docker-compose.yml", *overrides)]
    with tempfile.NamedTemporaryFile() as empty:  # in place of a developer's own .env
        argv = ["docker-compose", "--env-file", empty.name, *files, "--profile=disaggregated", "config"]
        text = subprocess.check_output(argv, cwd=ROOT, env={"PATH": os.environ["PATH"], **environ}, text=True)
    return yaml.safe_load(text.replace("$$", "$"))["services"]


def test_what_is_published_checked_and_set():
    services = compose_services("docker-compose.gpu.yml")
    ports = {name: service["ports"] for name, service in services.items() if "ports" in service}
    assert ports.keys() == {"gateway", "grafana", "jaeger", "prometheus"}
    for port in (port for own in ports.values() for port in own):
        assert (port["host_ip"] if isinstance(port, dict) else port.split(":")[0]) == "127.0.0.1"
    assert all("healthcheck" in service for name, service in services.items() if name != "secrets")
    worker, prefill = services["worker"], services["prefill-worker"]
    assert worker["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert prefill.pop("profiles") == ["disaggregated"] and prefill["environment"].pop("CUDA_VISIBLE_DEVICES") == "1"
    assert parse_command_line(COMMANDS, prefill["command"], {})[1].role == "prefill"
    prefill["command"].remove("--role=prefill")
    assert prefill == worker
    known = {flag.variable for command in COMMANDS for flag in command.flags}
    for name in OURS:
        variables = {variable.removesuffix("_FILE") for variable in services[name]["environment"]}
        assert variables - known == {"HF_TOKEN"}


def test_the_image_is_not_root_and_is_sent_all_that_it_copies():
    lines = [line.split() for line in (ROOT / "Dockerfile").read_text().splitlines()]
    sources = {source for line in lines if line[:1] == ["COPY"] for source in line[1:-1]}
    assert sources == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert sources >= {path.parent.name for path in ROOT.glob("*/farspan") if not path.parent.name.startswith(".")}
    assert all((ROOT / source).exists() for source in sources) and ["USER", "10001:10001"] in lines


class Container:
    """A service's command, health check and environment, with its hosts, ports and volumes moved to this machine."""

    def __init__(self, service, ports, volume, log):
        self._service, self._ports, self._volume, self.log = service, ports, volume, log
        own = {name: self._local(value) for name, value in service.get("environment", {}).items() if value}
        path = os.pathsep.join([str(Path(sys.executable).parent), str(ROOT / "deploy"), os.environ["PATH"]])
        self._environ = clean_env() | own | {"PATH": path, "OTEL_BSP_SCHEDULE_DELAY": "100"}
        entrypoint = service.get("entrypoint") or (["farspan"] if "build" in service else [])
        argv = [self._local(word) for word in (*entrypoint, *service["command"])]
        with log.open("wb") as file:
            self.process = subprocess.Popen(argv, env=self._environ, cwd=log.parent, stdout=file, stderr=file)

    def is_healthy(self):
        assert self.process.poll() is None, self.log.read_text()
        kind, *words = map(self._local, self._service["healthcheck"]["test"])
        argv = ["sh", "-c", *words] if kind == "CMD-SHELL" else words
        return subprocess.run(argv, env=self._environ, capture_output=True).returncode == 0

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _local(self, text):
        if "/run/farspan" in text:
            assert "/run/farspan" in str(self._service["volumes"])
        text = text.replace("0.0.0.0", "127.0.0.1")
        for host, number in re.findall(r"(?:^|//)([a-z]+):(\d+)$", text):
            assert self._ports[number][0] == host
            text = text.replace(host, "127.0.0.1")
        text = re.sub(r"(?<![\w./-])\d{4,5}\b", lambda match: str(self._ports[match[0]][1]), text)
        return text.replace("/run/farspan", str(self._volume))


def free_ports(count):
    with ExitStack() as exits:
        return [exits.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@pytest.fixture
def exits():
    with ExitStack() as exits:
        yield exits


@pytest.mark.slow
def test_the_compose_files_own_commands_serve_and_scale(tmp_path, exits):
    require("redis-server")
    model, volume = write_byte_tokenizer(tmp_path / "model"), tmp_path / "secrets"
    (model / "config.json").write_text(json.dumps(TINY_CONFIG))
    services = compose_services(
        FARSPAN_MODEL=str(model), FARSPAN_LOAD_FORMAT="dummy", FARSPAN_KV_CACHE_MEMORY_BYTES="16M"
    )
    collector = exits.enter_context(collecting())  # in Jaeger's place
    ports = {"4317": ("jaeger", collector.endpoint.rpartition(":")[2])}
    for name in (*OURS, "redis"):
        ports |= dict.fromkeys(re.findall(r"\b\d{4,5}\b", str(services[name]["command"])), (name, None))
    second_worker_port, *free = free_ports(len(ports) + 1)
    ports = {number: (name, local or free.pop()) for number, (name, local) in ports.items()}
    containers = []

    def up(name, **more_ports):
        containers.append(Container(services[name], ports | more_ports, volume, tmp_path / f"{len(containers)}.log"))
        exits.callback(containers[-1].kill)
        return containers[-1]

    assert up("secrets").process.wait() == 0
    secrets = {name: (volume / name).read_text() for name in ("service-secret", "redis-password")}
    assert up("secrets").process.wait() == 0
    assert all((volume / name).read_text() == text and len(text) == 64 for name, text in secrets.items())
    wait_until(up("redis").is_healthy)
    with redis.Redis("127.0.0.1", ports["6379"][1]) as keyless, pytest.raises(redis.AuthenticationError):
        keyless.ping()

    gateway = up("gateway")
    assert not gateway.is_healthy()
    first_worker, *others = up("worker"), up("preprocessor"), up("parser")
    wait_until(lambda: "ready:" in gateway.log.read_text() or gateway.process.poll(), 300)
    assert all(container.is_healthy() for container in (gateway, first_worker, *others))
    client = exits.enter_context(Client(f"127.0.0.1:{ports['50051'][1]}", timeout_s=120))

    def ask():
        return client.chat([{"role": "user", "content": "hi"}], seed=1, max_tokens=8, return_token_ids=True).choices

    answer = ask()
    wait_until(lambda: {span.service for span in collector.spans} == {f"farspan-{name}" for name in OURS})

    up("worker", **{"50052": ("worker", second_worker_port)})
    wait_until(lambda: Samples.fetch(f"http://127.0.0.1:{ports['9400'][1]}").total("num_workers") == 2, 300)
    first_worker.process.terminate()
    assert first_worker.process.wait(60) == 0 and ask() == answer
    told = "".join(container.log.read_text() for container in containers) + str(collector.batches)
    assert "Traceback" not in told and not any(secret in told for secret in secrets.values())
