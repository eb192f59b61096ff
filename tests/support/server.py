"""Starts `farspan serve` for a test, on free loopback ports."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent import futures
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
import psutil

from farspan.protos.v1 import worker_pb2, worker_pb2_grpc

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FARSPAN = (sys.executable, "-m", "farspan")
TINY_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 384,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
}

_READY = re.compile(r"ready: .* at (https?://\S+)/v1 and gRPC (\S+)")
_SERVICE = re.compile(r"farspan (gateway|preprocessor|worker|parser)\b(?: --listen=\S*/([\w-]+)\.sock)?")


def clean_env():
    """Servers run on the CPU even where there is a GPU, unless a flag says otherwise."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("FARSPAN_", "OTEL_"))}
    return kept | {"FARSPAN_DEVICE": "cpu"}


def transport_flags(folder):
    """What workers with roles need to exchange blocks: nothing if NIXL is installed, or else a shared folder."""
    from farspan.model_worker.transfer import nixl  # it imports torch

    return [] if nixl.installed_package() else [f"--kv-offload-dir={folder}"]


def wait_until(condition, timeout_s=60):
    """The first true value of `condition()`. The timeout only keeps a failing test from hanging."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def signal_all(processes, number):
    for process in processes:
        process.send_signal(number)


def nudge(processes):
    """Let them run for a moment, and leave them stopped."""
    signal_all(processes, signal.SIGCONT)
    time.sleep(0.01)
    signal_all(processes, signal.SIGSTOP)


def while_crawling(processes, function):
    """The result of `function`, during which workers barely run, so that no reply ends first. They are left stopped."""
    nudge(processes)
    with futures.ThreadPoolExecutor(1) as thread:
        result = thread.submit(function)
        while not futures.wait([result], 0.06).done:
            nudge(processes)
    if result.exception():
        signal_all(processes, signal.SIGCONT)
    return result.result()


class Server:
    def __init__(self, process, log_path):
        self.process = process
        self._log_path = log_path
        self.http_url = self.grpc_address = None

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_until_ready(self, timeout_s=600):
        def ready():
            assert self.process.poll() is None, f"the server ended:\n{self.log}"
            return _READY.search(self.log)

        self.http_url, self.grpc_address = wait_until(ready, timeout_s).groups()

    def services(self):
        """The child processes, by the supervisor's names: worker or worker-0 and so on, prefill-worker, parser..."""
        found = {}
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                if match := _SERVICE.search(" ".join(child.cmdline())):
                    found[match[2] or match[1]] = child
        return found

    def worker_address(self, name="worker"):
        return next(word for word in self.services()[name].cmdline() if "--listen=" in word).partition("=")[2]

    def worker_stats(self, name="worker"):
        with grpc.insecure_channel(self.worker_address(name)) as channel:
            return worker_pb2_grpc.WorkerStub(channel).GetStats(worker_pb2.GetWorkerStatsRequest(), timeout=60)


@contextmanager
def serve(model, *flags, command=FARSPAN, env=None, cwd=None, wait=True):
    with tempfile.TemporaryDirectory() as folder:
        log_path = Path(folder) / "log"
        with log_path.open("wb") as log:
            argv = [*command, "serve", str(model), "--port=0", "--grpc-port=0", *map(str, flags)]
            process = subprocess.Popen(argv, stdout=log, stderr=log, env=clean_env() | (env or {}), cwd=cwd)
        server = Server(process, log_path)
        try:
            if wait:
                server.wait_until_ready()
            yield server
        finally:
            process.send_signal(signal.SIGINT)  # SIGTERM would wait for a failed test's open requests
            process.wait(60)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
