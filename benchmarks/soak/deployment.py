"""`farspan serve` with two workers and a Redis, on loopback, and ways to look inside its processes."""

import asyncio
import json
import os
import re
import signal
import subprocess
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import grpc
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness.servers import HOST, farspan_command, free_port
from benchmarks.soak.checkpoint import write_checkpoint
from farspan.kv_store.index.redis import RedisIndex
from farspan.protos.v1.worker_pb2 import GetWorkerStatsRequest, WorkerStats
from farspan.protos.v1.worker_pb2_grpc import WorkerStub

WORKERS = ("worker-0", "worker-1")
SERVICES = ("gateway", "preprocessor", "parser", *WORKERS)
MAX_MODEL_LEN = 1024
PATIENCE_S = 240.0  # for what should take seconds: past it, something hangs

_FLAGS = (
    f"--workers={len(WORKERS)}",
    "--load-format=dummy",
    "--device=cpu",
    f"--max-model-len={MAX_MODEL_LEN}",
    "--kv-cache-memory-bytes=8M",  # 51 blocks, for about 20 of a worker's 128 requests
    "--max-num-batched-tokens=300",
    f"--failover-timeout={PATIENCE_S}",
    f"--shutdown-timeout={PATIENCE_S}",
)
_LISTEN = re.compile(r"--listen=(\S*/([\w-]+)\.sock)")


class SoakError(Exception):
    """The soak cannot go on."""


async def until(condition: Callable[[], bool | Awaitable[bool]], what: str, timeout_s: float = PATIENCE_S) -> None:
    try:
        async with asyncio.timeout(timeout_s):
            while not (holds if isinstance(holds := condition(), bool) else await holds):
                await asyncio.sleep(0.1)
    except TimeoutError:
        raise SoakError(f"waited {timeout_s:g} s for {what}") from None


class Deployment:
    def __init__(self, folder: Path) -> None:
        self.http_url = self.grpc_address = ""
        self._folder = folder
        self._redis_url = f"unix://{folder}/redis"
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    @property
    def log(self) -> str:
        return (self._folder / "log").read_text(errors="replace")

    def start_redis(self) -> None:
        if old := self._children.get("redis"):
            old.wait()
        flags = ["--port", "0", "--unixsocket", f"{self._folder}/redis", "--save", "", "--dir", str(self._folder)]
        self._children["redis"] = subprocess.Popen(["redis-server", *flags], stdout=subprocess.DEVNULL)

    def start_server(self, flags: Sequence[str]) -> None:
        write_checkpoint(self._folder / "model")
        port, grpc_port = free_port(), free_port()
        self.http_url, self.grpc_address = f"http://{HOST}:{port}", f"{HOST}:{grpc_port}"
        flags = [*_FLAGS, f"--port={port}", f"--redis-url={self._redis_url}", *flags]
        env = {name: value for name, value in os.environ.items() if not name.startswith(("FARSPAN_", "OTEL_"))}
        paths = [str(Path(__file__).with_name("probe")), *filter(None, [env.get("PYTHONPATH")])]
        env |= {"PYTHONPATH": os.pathsep.join(paths), "SOAK_PROBES": str(self._folder)}
        with (self._folder / "log").open("wb") as log:
            command = farspan_command(str(self._folder / "model"), *flags, grpc_port=grpc_port)
            self._children["serve"] = subprocess.Popen(command, stdout=log, stderr=log, env=env)

    def stop(self) -> None:
        for process in self.processes().values():
            with suppress(psutil.NoSuchProcess):
                process.resume()
        for child in reversed(self._children.values()):
            child.send_signal(signal.SIGINT)
            child.wait()

    def processes(self) -> dict[str, psutil.Process]:
        """Those that live, by their names in `SERVICES`, and "redis"."""
        found = {name: psutil.Process(child.pid) for name, child in self._children.items() if child.poll() is None}
        for child in found.pop("serve").children() if "serve" in found else ():
            with suppress(psutil.NoSuchProcess):
                command = " ".join(child.cmdline())
                if listen := _LISTEN.search(command):
                    found[listen[2]] = child
                elif "farspan gateway" in command:
                    found["gateway"] = child
        return found

    async def is_whole(self) -> bool:
        """Whether every service is up, the gateway has found them all, and the workers hold leases."""
        if self._children["serve"].poll() is not None:
            raise SoakError(f"farspan serve has ended:\n{self.log[-2000:]}")
        try:
            await self._get("/health")
            if await self.metric("num_workers") != len(WORKERS):
                return False
        except aiohttp.ClientError:
            return False
        index = RedisIndex(self._redis_url)
        try:
            return len(await index.addresses() or ()) == len(WORKERS)
        finally:
            await index.close()

    async def metric(self, name: str) -> int:
        samples = (
            it for family in text_string_to_metric_families(await self._get("/metrics")) for it in family.samples
        )
        return round(sum(sample.value for sample in samples if sample.name == f"farspan:{name}"))

    async def worker_stats(self, name: str) -> WorkerStats:
        listen = _LISTEN.search(" ".join(self.processes()[name].cmdline()))
        assert listen
        async with grpc.aio.insecure_channel(listen[1]) as channel:
            return await WorkerStub(channel).GetStats(GetWorkerStatsRequest(), timeout=PATIENCE_S)

    async def census(self, name: str) -> Counter[str]:
        """A service's objects by class and tasks by name, with its "heap blocks", "files" and "resident bytes"."""
        process = self.processes()[name]
        reader, writer = await asyncio.open_unix_connection(self._folder / str(process.pid))
        counts = json.loads(await reader.read())
        writer.close()
        return Counter(counts | {"files": process.num_fds(), "resident bytes": process.memory_info().rss})

    async def _get(self, path: str) -> str:
        async with aiohttp.request("GET", self.http_url + path, raise_for_status=True) as response:
            return await response.text()


@asynccontextmanager
async def deployed(flags: Sequence[str]) -> AsyncIterator[Deployment]:
    async with AsyncExitStack() as exits:
        deployment = Deployment(Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="soak-"))))
        exits.callback(deployment.stop)
        deployment.start_redis()
        deployment.start_server(flags)
        await until(deployment.is_whole, "the server to start", 600)  # a first start compiles the kernels
        yield deployment
