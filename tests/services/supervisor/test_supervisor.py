import json
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

from farspan.common.errors import StartupError
from farspan.services.client import Client, RequestError
from farspan.services.supervisor.child import Child, Service, next_delay_s
from farspan.services.supervisor.supervisor import Supervisor
from tests.support.byte_tokenizer import END, write_byte_tokenizer
from tests.support.server import FARSPAN, TINY_CONFIG, clean_env, has_ended, serve, wait_until

ROOT = Path(__file__).parents[3]
DUMMY = ("--load-format=dummy", "--kv-cache-memory-bytes=16M")

pytestmark = pytest.mark.slow


@pytest.fixture
def config_only(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY_CONFIG))
    return tmp_path


def started_services(server):
    wait_until(lambda: len(server.services()) == 4)
    return server.services(), Path(server.worker_address().removeprefix("unix:")).parent


def test_ctrl_c_ends_open_streams_and_leaves_nothing(config_only):
    with serve(config_only, *DUMMY) as server, Client(server.grpc_address) as client:
        services, sockets = started_services(server)
        assert sockets.stat().st_mode & 0o777 == 0o700
        if sys.platform == "linux":
            processes = services | {"serve": psutil.Process(server.process.pid)}
            with_torch = [name for name, p in processes.items() if any("libtorch" in m.path for m in p.memory_maps())]
            assert with_torch == ["worker"]
        stream = client.generate_stream([1], n=64, ignore_eos=True)
        next(stream)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(RequestError, match="shutting down"):
            list(stream)
        assert server.process.wait(60) == 0
        assert all(map(has_ended, services.values())) and not sockets.exists()
        assert "Traceback" not in server.log


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_supervisor_that_ends_during_start_up_leaves_nothing(config_only, number):
    with serve(config_only, *DUMMY, wait=False) as server:
        services, sockets = started_services(server)
        server.process.send_signal(number)
        wait_until(lambda: all(map(has_ended, services.values())) and not sockets.exists())
        assert "Traceback" not in server.log


def test_a_service_that_dies_before_it_has_served_takes_the_server_down_by_name(config_only):
    with serve(config_only, *DUMMY, wait=False) as server:
        services, _ = started_services(server)
        services["worker"].kill()
        assert server.process.wait(60) == 1
        assert "farspan: the worker was killed" in server.log and all(map(has_ended, services.values()))


def test_the_services_outlast_a_cleaner_that_removes_their_folder(config_only):
    with serve(config_only, *DUMMY) as server:
        services, sockets = started_services(server)
        shutil.rmtree(sockets, ignore_errors=True)
        wait_until(lambda: server.log.count("listening there again") == 3 and (sockets / "gateway.flags").exists())
        services.pop("gateway").kill()
        wait_until(lambda: server.log.count(f"and gRPC {server.grpc_address}") == 2)
        with Client(server.grpc_address) as client:
            assert client.generate([1], max_tokens=2, ignore_eos=True).usage.completion_tokens == 2
        assert sockets.stat().st_mode & 0o777 == 0o700 and not any(map(has_ended, services.values()))


def test_a_folder_that_takes_the_name_of_the_removed_one_is_not_used(tmp_path):
    supervisor = Supervisor(drain_s=0)
    supervisor._folder = tmp_path
    tmp_path.chmod(0o777)
    with pytest.raises(StartupError, match="no longer this server's private folder"):
        supervisor._check_children([])


def test_a_frozen_service_whose_heartbeat_was_removed_is_still_silent(tmp_path):
    child = Child(Service("parser", "parser", []), tmp_path)
    (heartbeat := tmp_path / "parser.alive").touch()
    assert child.silence_s() == 0
    heartbeat.unlink()
    assert wait_until(child.silence_s) and child.has_served


SUPERVISE_A_PARSER = """
import logging, sys
from farspan.services.supervisor.child import Service
from farspan.services.supervisor.supervisor import Supervisor

logging.basicConfig()
with Supervisor(drain_s=0, max_silence_s=4) as supervisor:
    print(address := supervisor.address_of("parser"), flush=True)
    supervisor.start(Service("parser", "parser", ["--listen", address, sys.argv[1]]))
    supervisor.run()
"""


def test_a_frozen_service_is_replaced_and_a_restart_that_fails_is_tried_again(tmp_path):
    model = write_byte_tokenizer(tmp_path / "model")
    argv = [sys.executable, "-c", SUPERVISE_A_PARSER, model]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=clean_env()) as process:
        try:
            address = process.stdout.readline().strip()
            heartbeat = Path(address.removeprefix("unix:")).with_suffix(".alive")
            wait_until(heartbeat.exists)
            (first,) = psutil.Process(process.pid).children()
            first.suspend()
            moved = model.rename(tmp_path / "moved")
            assert "parser has been unhealthy" in process.stderr.readline()
            assert "(SIGKILL); restarting parser in 0.25 s" in process.stderr.readline() and has_ended(first)
            assert f"no such folder: {model}; restarting parser in 0.5 s" in process.stderr.readline()
            moved.rename(model)
            wait_until(heartbeat.exists)
            assert subprocess.check_output([*FARSPAN, "health", address], env=clean_env()) == b"serving\n"
        finally:
            process.terminate()
        assert process.wait(60) == 0


def test_restarts_back_off_until_a_service_stays_up():
    delays = [0]
    for uptime_s in [1] * 9 + [3600, 1]:
        delays.append(next_delay_s(delays[-1], uptime_s))
    assert delays[1:] == [0.25, 0.5, 1, 2, 4, 8, 16, 30, 30, 0.25, 0.5]


def test_flags_and_variables_reach_the_services_that_use_them(config_only):
    template = config_only / "other.jinja"
    template.write_text("{% for message in messages %}{{ message.content }}[e~[{% endfor %}")
    flags = ["--tokenizer", write_byte_tokenizer(config_only / "bytes"), "--chat-template", template]
    env = {"FARSPAN_SERVED_MODEL_NAME": "mine", "FARSPAN_MAX_MODEL_LEN": "1K", "FARSPAN_TOOL_CALL_PARSER": "glm47"}
    with serve(config_only, *DUMMY, *flags, env=env) as server, Client(server.grpc_address) as client:
        info = client.model_info()
        assert (info.name, info.max_model_len, info.eos_token_ids) == ("mine", 1024, [END])
        reply = client.chat(
            [{"role": "user", "content": "a"}], logit_bias={98: 100}, max_tokens=2, return_token_ids=True
        )
        assert (reply.prompt_token_ids, reply.choices[0].content) == ([97, END], "bb")
        assert info.dialect == "glm"
        form = {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}
        assert client.generate("a", response_format=form).choices[0].content == "7"  # so the worker has the tokenizer


def only_line_of_failure(*argv):
    result = subprocess.run([*FARSPAN, *map(str, argv)], capture_output=True, text=True, env=clean_env(), timeout=120)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
@pytest.mark.parametrize("command", ["serve", "gateway"])
def test_a_port_in_use_is_one_line(config_only, command, flag):
    unused = [f"--{name}-address=unix:{config_only}/none" for name in ("worker", "preprocessor", "parser")]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        more = [config_only] if command == "serve" else unused
        line = only_line_of_failure(command, *more, "--port=0", "--grpc-port=0", f"{flag}={port}")
    assert line == f"farspan: cannot listen on 127.0.0.1:{port}: Address already in use"


def test_a_failure_that_several_services_meet_is_one_line(tmp_path):
    assert "no such folder" in only_line_of_failure("serve", tmp_path / "absent", "--port=0", "--grpc-port=0")


def test_the_workers_failure_is_one_line(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY_CONFIG | {"architectures": ["Odd"], "model_type": "odd"}))
    assert "odd" in only_line_of_failure("serve", tmp_path, "--port=0", "--grpc-port=0").lower()


def test_a_wheel_serves_from_outside_the_checkout(config_only, tmp_path_factory):
    work = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", work], cwd=ROOT, check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", work / "env"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", work / "env/bin/python"]
    subprocess.run([*pip, "install", "-q", "--no-deps", "--no-index", *work.glob("*.whl")], check=True)
    # This lends our dependencies, but not the .pth file that puts the checkout on the path.
    (site,) = work.glob("env/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    env = {"PYTHONPATH": ""}

    where = [work / "env/bin/python", "-c", "import farspan; print(*farspan.__path__)"]
    assert str(ROOT / "services") not in subprocess.check_output(where, cwd=work, env=clean_env() | env, text=True)
    command = [work / "env/bin/farspan"]
    with (
        serve(config_only, *DUMMY, command=command, env=env, cwd=work) as server,
        Client(server.grpc_address) as client,
    ):
        assert client.generate([1, 2, 3], max_tokens=5, ignore_eos=True).usage.completion_tokens == 5
