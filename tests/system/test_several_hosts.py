"""Two gateways, Redis, a prefill worker and a decode worker that spans two hosts, each in a network namespace."""

import json
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from http.client import HTTPConnection
from itertools import count

import psutil
import pytest

from tests.support.byte_tokenizer import write_byte_tokenizer
from tests.support.checkpoints import CONFIGS, write_config
from tests.support.engines import random_tokens
from tests.support.metrics import Samples
from tests.support.network import INTERFACE, private_network
from tests.support.programs import require
from tests.support.server import FARSPAN, clean_env, signal_all, transport_flags, wait_until, while_crawling

PROMPT, NUM_BLOCKS = random_tokens(700), 5
REQUEST = {"prompt": PROMPT, "seed": 1, "temperature": 1, "max_tokens": 16, "ignore_eos": True, "logprobs": 2}
HOSTS = ("front", "edge", "redis", "prefill", "rank0", "rank1")


class Cluster:
    """The gateways are on "front" and "edge". Each has a client on its own host."""

    def __init__(self, network, exits, folder):
        self.network, self.processes, self._exits, self._folder = network, {}, exits, folder
        self._clients = {host: exits.enter_context(network.threads(host)) for host in ("front", "edge")}
        self._salts = map(str, count())
        model, at = write_byte_tokenizer(write_config(folder / "model", CONFIGS["m3_short"])), network.addresses
        self._environ = clean_env() | {
            "FARSPAN_MODEL": str(model),
            "FARSPAN_SERVICE_SECRET": "s" * 32,
            "FARSPAN_REDIS_URL": f"redis://:password@{at['redis']}",
            "GLOO_SOCKET_IFNAME": INTERFACE,
            "UCX_NET_DEVICES": INTERFACE,
            "UCX_TLS": "tcp",  # the hosts share a kernel, and must not talk through its memory
        }
        self._start("redis", "redis", "redis-server", "--requirepass", "password", "--save", "", "--dir", folder)
        worker = ["worker", "--load-format=dummy", "--kv-cache-memory-bytes=16M", "--max-model-len=1024"]
        worker += ["--tensor-parallel-size=2", "--enforce-eager", "--speculative-config=off", "--max-num-seqs=4"]
        worker += ["--kv-lease-timeout=3", *transport_flags(folder / "kv")]
        self._start("prefill", "prefill", *FARSPAN, *worker, "--role=prefill", f"--listen={at['prefill']}:50052")
        for rank, host in enumerate(("rank0", "rank1")):
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={rank}"]
            own = ["--role=decode", "--listen=0.0.0.0:50052", f"--advertise-address={at[host]}:50052"]
            self._start(host, host, *torchrun, f"--master-addr={at['rank0']}", "--module", "farspan", *worker, *own)
        gateway = ["gateway", "--disaggregation-min-tokens=256", "--worker-timeout=4", "--failover-timeout=60"]
        for name, port in (("preprocessor", 50053), ("parser", 50054)):
            self._start(name, "front", *FARSPAN, name, f"--listen=0.0.0.0:{port}")
            gateway.append(f"--{name}-address={at['front']}:{port}")
        for host in self._clients:
            self._start(host, host, *FARSPAN, *gateway)

    def _start(self, name, host, *argv):
        with (self._folder / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(self.network.command(host, *argv), env=self._environ, stdout=log, stderr=log)
        self.processes[name] = process
        self._exits.callback(process.wait)
        self._exits.callback(process.kill)

    def log(self, name):
        return (self._folder / f"{name}.log").read_text()

    def metrics(self, gateway="front"):
        return self._clients[gateway].submit(Samples.fetch, "http://127.0.0.1:8000").result()

    def roles(self, gateway):
        with suppress(OSError):
            return set(self.metrics(gateway).by("role", "worker_info"))

    def until_it_has(self, gateway, *roles):
        wait_until(lambda: self.roles(gateway) == set(roles))

    def until_it_serves(self, gateway):
        def is_ready():
            assert all(process.poll() is None for process in self.processes.values())
            return "ready:" in self.log(gateway) and self.roles(gateway) == {"prefill", "decode"}

        wait_until(is_ready, 600)

    def stream(self, gateway, **options):
        """Sends a prompt that no worker has cached, and returns an iterator of its tokens' text and logprobs."""

        def send():
            connection = HTTPConnection("127.0.0.1", 8000, timeout=90)
            self._exits.callback(connection.close)
            body = REQUEST | {"stream": True, "cache_salt": next(self._salts)} | options
            connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
            return connection.getresponse()

        response = self._clients[gateway].submit(send).result()
        assert response.status == 200, response.read()
        chunks = (json.loads(line[5:]) for line in response if line.startswith(b"data: {"))
        scores = (choice["logprobs"] for chunk in chunks for choice in chunk["choices"] if choice["logprobs"])
        return (token for it in scores for token in zip(it["token_logprobs"], it["top_logprobs"], strict=True))

    def num_received(self):
        """Without NIXL, blocks move through a folder, where they may be found without a pull."""
        metrics, names = self.metrics(), ("kv_transfer_pulled_blocks_total", "kv_offload_disk_restored_blocks_total")
        return max(sum(metrics.by("engine", name).values()) for name in names)

    def until_count(self, name, value):
        wait_until(lambda: self.metrics().total(name) == value)


@pytest.fixture
def cluster(tmp_path):
    require("redis-server")
    with private_network(*HOSTS) as network, ExitStack() as exits:
        cluster = Cluster(network, exits, tmp_path)
        yield cluster
        for name in cluster.processes:
            print(f"--- {name}", cluster.log(name), sep="\n")


@pytest.mark.slow
def test_replies_are_the_same_through_partitions_and_hosts_that_vanish(cluster):
    network = cluster.network
    for gateway in ("front", "edge"):
        cluster.until_it_serves(gateway)
    expected = list(cluster.stream("front"))
    assert len(expected) == 16 and list(cluster.stream("edge")) == expected
    wait_until(lambda: cluster.num_received() == 2 * NUM_BLOCKS)

    # The gateways reach both pools, which cannot reach each other.
    with network.partition("prefill", "rank0"):
        assert list(cluster.stream("front")) == expected
        cluster.until_count("kv_transfer_failed_pulls_total", 1)
        cluster.until_count("kv_transfer_leases", 0)

    # One gateway loses Redis, and then the decode worker, when it gives its streams to the prefill worker.
    with network.partition("edge", "redis"):
        assert list(cluster.stream("edge")) == expected
    with network.partition("edge", "rank0"):
        assert list(cluster.stream("edge")) == expected
        assert cluster.roles("edge") == {"prefill"} and cluster.roles("front") == {"prefill", "decode"}
    cluster.until_it_has("edge", "prefill", "decode")

    # That gateway's host vanishes. By and by, the decode worker tries the prefill worker again.
    assert network.is_connected("prefill", "edge")
    network.unplug("edge")

    def moves_blocks():
        assert list(cluster.stream("front")) == expected
        time.sleep(1)
        return cluster.num_received() > 2 * NUM_BLOCKS

    wait_until(moves_blocks)

    # The decode worker's second host vanishes in the middle of a reply. Both ranks exit, and the stream moves.
    whole = list(cluster.stream("front", max_tokens=64))
    stream = cluster.stream("front", max_tokens=64)
    ranks = psutil.Process(cluster.processes["rank1"].pid).children()
    first = while_crawling(ranks, lambda: next(stream))
    network.unplug("rank1")
    signal_all(ranks, signal.SIGCONT)
    assert [first, *stream] == whole and whole[:16] == expected
    assert cluster.metrics().total("request_failovers_total") == 1
    assert [cluster.processes[host].wait(60) for host in ("rank0", "rank1")] == [1, 1]
    cluster.until_it_has("front", "prefill")

    wait_until(lambda: not network.is_connected("prefill", "edge"))  # or the worker would keep that gateway's requests
    for name in ("kv_transfer_leases", "kv_cache_usage_perc", "num_requests_running"):
        cluster.until_count(name, 0)
    assert not any("Traceback" in cluster.log(name) for name in ("front", "edge", "prefill"))
