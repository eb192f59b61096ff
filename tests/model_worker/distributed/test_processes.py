"""Workers of several ranks as users start them: by themselves, and under torchrun."""

import ipaddress
import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import grpc
import psutil
import pytest

from farspan.checkpoint.files import resolve_checkpoint
from farspan.protos.v1 import worker_pb2, worker_pb2_grpc
from farspan.services.cli.commands import DEFAULT_MODEL
from farspan.services.client import Client
from tests.support.checkpoints import CONFIGS, write_config
from tests.support.server import FARSPAN, clean_env, has_ended, serve, wait_until

pytestmark = pytest.mark.slow

EXIT_WITHIN_S = 20  # it takes a fraction of a second on an idle machine


@pytest.fixture
def worker_argv(tmp_path):
    folder = write_config(tmp_path / "model", CONFIGS["llama3"])
    flags = ["--device=cpu", "--load-format=dummy", "--tensor-parallel-size=2", f"--listen=unix:{tmp_path}/socket"]
    return ["worker", str(folder), *flags]


@contextmanager
def started(argv, log_path, env=None):
    with log_path.open("w") as log:
        process = psutil.Popen(argv, stdout=log, stderr=log, env=clean_env() | (env or {}))
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in (*process.children(recursive=True), process):
                member.kill()
        process.wait()


def wait_until_serving(process, tmp_path):
    def is_listening():
        assert process.poll() is None, (tmp_path / "log").read_text()
        return (tmp_path / "socket").exists()

    wait_until(is_listening, 600)
    with grpc.insecure_channel(f"unix:{tmp_path}/socket") as channel:
        request = worker_pb2.GetWorkerInfoRequest()
        return worker_pb2_grpc.WorkerStub(channel).GetInfo(request, timeout=60, wait_for_ready=True)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_granite_answers_on_two_ranks_and_a_rank_that_dies_in_a_step_ends_the_worker():
    resolve_checkpoint(DEFAULT_MODEL, weights=True)  # or the leader would keep a connection to the hub
    with serve(DEFAULT_MODEL, "--device=cpu", "--tensor-parallel-size=2", "--max-model-len=4096") as server:
        leader = server.services()["worker"]
        (follower,) = leader.children()
        assert re.search(r"Loading 1\.[23] GiB of granitemoe weights on each of 2 ranks", server.log)  # of 2.5
        for rank in (leader, follower):
            assert 1.2 < rank.memory_info().rss / 2**30 < 2.4
            for connection in rank.net_connections("inet"):
                address = ipaddress.ip_address(connection.laddr.ip)
                assert (getattr(address, "ipv4_mapped", None) or address).is_loopback

        with Client(server.grpc_address) as client:
            question = [{"role": "user", "content": "What is the capital of France?"}]
            assert "Paris" in client.chat(question, temperature=0, max_tokens=12).choices[0].content
            stream = client.generate_stream("Once upon a time", max_tokens=2000, ignore_eos=True)
            next(stream)
            follower.kill()
            wait_until(lambda: has_ended(leader), EXIT_WITHIN_S)
            stream.close()
        assert "rank 1 has died" in server.log


def test_an_idle_worker_ends_when_a_follower_dies(worker_argv, tmp_path):
    with started([*FARSPAN, *worker_argv], tmp_path / "log") as leader:
        wait_until_serving(leader, tmp_path)
        (follower,) = leader.children()
        follower.kill()
        assert leader.wait(EXIT_WITHIN_S) == 1
    assert "rank 1 has died" in (tmp_path / "log").read_text()


def test_a_worker_ends_when_a_follower_dies_before_it_has_joined(worker_argv, tmp_path):
    with started([*FARSPAN, *worker_argv], tmp_path / "log") as leader:
        (follower,) = wait_until(leader.children, 600)
        follower.kill()
        assert leader.wait(EXIT_WITHIN_S) == 1
    assert "rank 1 ended: Killed" in (tmp_path / "log").read_text()


def test_under_torchrun_the_ranks_join_and_stop_in_good_order(worker_argv, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    with started([*torchrun, f"--master-port={free_port()}", "-m", "farspan", *worker_argv], tmp_path / "log") as agent:
        assert wait_until_serving(agent, tmp_path).vocab_size == 515
        ranks = agent.children(recursive=True)
        assert len(ranks) == 2
        for rank in sorted(ranks, key=lambda rank: rank.environ()["RANK"], reverse=True):
            rank.terminate()  # the follower waits for the leader
        assert agent.wait(60) == 0


@contextmanager
def ranks_by_hand(tmp_path, leader_argv, follower_argv):
    """With no launcher to clean up after them, as when each is on a machine of its own."""
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with (
        started([*FARSPAN, *leader_argv], tmp_path / "log", shared | {"RANK": "0", "LOCAL_RANK": "0"}) as leader,
        started([*FARSPAN, *follower_argv], tmp_path / "other", shared | {"RANK": "1", "LOCAL_RANK": "1"}) as follower,
    ):
        yield leader, follower


def test_a_follower_ends_when_the_leader_dies(worker_argv, tmp_path):
    with ranks_by_hand(tmp_path, worker_argv, worker_argv) as (leader, follower):
        wait_until_serving(leader, tmp_path)
        leader.kill()
        assert follower.wait(EXIT_WITHIN_S) == 1
    assert "rank 0 has died" in (tmp_path / "other").read_text()


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--dtype=float32", "farspan: ranks 0 and 1 differ in --dtype"),
        ("--kv-cache-memory-bytes=900T", "rank 1 failed: too little memory"),
    ],
)
def test_the_leader_says_why_a_follower_cannot_start(worker_argv, tmp_path, flag, cause):
    with ranks_by_hand(tmp_path, worker_argv, [*worker_argv, flag]) as (leader, follower):
        assert leader.wait(600) == 1
        follower.wait(EXIT_WITHIN_S)
    assert cause in (tmp_path / "log").read_text()


def test_a_launcher_with_another_size_is_refused(worker_argv):
    variables = {"RANK": "1", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
    result = subprocess.run([*FARSPAN, *worker_argv], env=os.environ | variables, capture_output=True, text=True)
    assert result.stderr == "farspan: --tensor-parallel-size is 2, but the launcher's WORLD_SIZE is 4\n"
