"""Runs one server at a time on loopback for a benchmark, and watches its memory."""

import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

from farspan.services.bench import BenchConfig, BenchError, BenchResult, run_benchmark

HOST = "127.0.0.1"
GB = 1e9

_START_TIMEOUT_S = 900
_STOP_TIMEOUT_S = 20


class MemoryWatch:
    """Samples the resident memory of a process and its descendants. Pages that they share count once for each."""

    def __init__(self, pid: int) -> None:
        self.peak_bytes = 0
        self.processes = {psutil.Process(pid)}
        self._root = psutil.Process(pid)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _watch(self) -> None:
        samples = 0
        while not self._stopped.wait(0.1):
            if samples % 10 == 0:  # listing every process is the dear part, and the servers need the cores
                with suppress(psutil.Error):
                    self.processes.update(self._root.children(recursive=True))
            samples += 1
            total = 0
            for process in self.processes:
                with suppress(psutil.Error):
                    total += process.memory_info().rss
            self.peak_bytes = max(self.peak_bytes, total)


@dataclass(frozen=True, slots=True)
class Server:
    url: str
    startup_s: float
    memory: MemoryWatch


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


def farspan_command(model: str, *flags: str, grpc_port: int = 0) -> list[str]:
    """Speculation is off unless `flags` turn it on, since no peer speculates."""
    return [
        sys.executable,
        "-m",
        "farspan",
        "serve",
        model,
        f"--grpc-port={grpc_port}",
        "--speculative-config=off",
        *flags,
    ]


@contextmanager
def running(command: Sequence[str]) -> Iterator[Server]:
    """Start a server that takes `--host` and `--port`, wait for its `/health`, and leave none of its processes."""
    port = free_port()
    url = f"http://{HOST}:{port}"
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        try:
            process = subprocess.Popen([*command, "--host", HOST, "--port", str(port)], stdout=log, stderr=log)
        except OSError as error:
            raise BenchError(f"cannot run {command[0]}: {error.strerror}") from None
        memory = MemoryWatch(process.pid)
        try:
            while not _is_healthy(url):
                if process.poll() is not None or time.perf_counter() - start > _START_TIMEOUT_S:
                    log.seek(0)
                    ending = log.read()[-2000:].decode(errors="replace")
                    raise BenchError(f"{' '.join(command)} did not start. Its log ends:\n{ending}")
                time.sleep(0.1)
            yield Server(url, time.perf_counter() - start, memory)
        finally:
            memory.stop()
            process.terminate()
            for survivor in psutil.wait_procs(list(memory.processes), _STOP_TIMEOUT_S)[1]:
                with suppress(psutil.Error):
                    survivor.kill()
            process.wait()


def load(url: str, prompts: int, tokens_in: int, tokens_out: int, streams: int = 1) -> BenchResult:
    """Send new random prompts, and accept the result only if the server did all the work."""
    config = BenchConfig(
        url,
        num_prompts=prompts,
        max_concurrency=streams,
        random_input_len=tokens_in,
        random_output_len=tokens_out,
        num_warmups=0,
    )
    result = run_benchmark(config)
    if result.errors:
        raise BenchError(f"{len(result.errors)} requests to {url} failed: {result.errors[0]}")
    if result.output_tokens != prompts * tokens_out or result.cached_tokens > prompts:
        raise BenchError(
            f"{url} generated {result.output_tokens} of {prompts * tokens_out} tokens "
            f"and took {result.cached_tokens} prompt tokens from its cache"
        )
    return result


def prefill_rate(result: BenchResult) -> float:
    """Prompt tokens a second, over the median time to the first token."""
    assert result.ttft_ms
    return 1000 * result.input_tokens / result.completed / result.ttft_ms.p50


def decode_rate(result: BenchResult) -> float:
    """One stream's tokens a second after its first, in the median request."""
    assert result.tpot_ms
    return 1000 / result.tpot_ms.p50


def note(message: str) -> None:
    print(f"[{time.strftime('%H:%M:%S')}] {message}", file=sys.stderr, flush=True)


def _is_healthy(url: str) -> bool:
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False
