"""How a request's cost grows along each axis, and how long one large request holds up another client's stream.

The gateway, preprocessor, parser and worker are real processes, with Granite's tokenizer; grammars are compiled, but
the worker's engine is scripted and computes nothing. Each axis is sent at two sizes, a factor of ten apart: the smaller
five times, the larger once. No request finds anything in a cache. Cost is the CPU time of the four services together.
All the while another client reads a stream that gets a token every 20 ms, and notes its longest silence.

Granite's template indents its tools, so there the prompt itself grows as the square of a schema's depth. Megabytes of
text in one message also pay for the fresh memory that the tokenizer takes, which the smaller requests use again.

By default Granite's template is tried over HTTP, and one in the style of M3's, with M3's dialect, over gRPC.

python -m benchmarks.services.request_cost [--all] [--axes WORD]
"""

import argparse
import asyncio
import json
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import grpc
import psutil

from benchmarks.harness.servers import HOST, free_port, running
from benchmarks.services.request_shapes import AXES, M3_STYLE_TEMPLATE, Axis
from farspan.services.cli.commands.common import DEFAULT_MODEL
from farspan.services.gateway.http.openai.requests import read_chat

TARGET_GROWTH = 15
STEP_MS = 20
SMALL_REPEATS = 5
_CHAT_METHOD = "/farspan.v1.Inference/Chat"
_WORKER = "from benchmarks.harness import scripted_worker as it; it.VOCAB_SIZE = 49_155; it.main()"


@dataclass(frozen=True, slots=True)
class Services:
    http_url: str
    grpc_address: str
    processes: list[psutil.Process]

    def cpu_s(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.processes)


@contextmanager
def services(template: str) -> Iterator[Services]:
    farspan = [sys.executable, "-m", "farspan"]
    with ExitStack() as exits:
        folder = Path(exits.enter_context(tempfile.TemporaryDirectory()))
        address = {name: f"unix:{folder}/{name}" for name in ("worker", "preprocessor", "parser")}
        commands = {name: [*farspan, name, DEFAULT_MODEL, f"--listen={address[name]}"] for name in address}
        commands["worker"] = [sys.executable, "-c", _WORKER, DEFAULT_MODEL, address["worker"], str(STEP_MS)]
        if template == "M3":
            (folder / "template").write_text(M3_STYLE_TEMPLATE)
            commands["preprocessor"] += [f"--chat-template={folder}/template", "--tool-call-parser=minimax_m3"]
        processes = []
        for command in commands.values():
            process = exits.enter_context(subprocess.Popen(command))
            exits.callback(process.terminate)
            processes.append(psutil.Process(process.pid))
        grpc_port, links = free_port(), [f"--{name}-address={where}" for name, where in address.items()]
        gateway = exits.enter_context(running([*farspan, "gateway", f"--grpc-port={grpc_port}", *links]))
        gateway.memory.stop()
        yield Services(gateway.url, f"{HOST}:{grpc_port}", [*processes, *gateway.memory.processes])


class Driver:
    def __init__(self, stack: Services, api: str, session: aiohttp.ClientSession, channel: grpc.aio.Channel) -> None:
        self._stack, self._api, self._session, self._channel = stack, api, session, channel

    async def cost(self, axis: Axis, size: int, repeats: int) -> tuple[float, float]:
        """The CPU time for one round, and the other stream's longest silence."""
        rounds = [[self._encoded(axis, size) for _ in range(size if axis.is_concurrent else 1)] for _ in range(repeats)]
        async with self._another_stream() as gaps_s:
            before_s = self._stack.cpu_s()
            for requests in rounds:
                await asyncio.gather(*map(self._send, requests))
            return (self._stack.cpu_s() - before_s) / repeats, max(gaps_s, default=0.0)

    def _encoded(self, axis: Axis, size: int) -> bytes:
        body, salt = axis.build(size), secrets.token_hex(4)
        for tool in body.get("tools", ())[:1]:
            tool["function"]["name"] += salt
        data = json.dumps(body | {"max_tokens": 1, "cache_salt": salt}).encode()
        if self._api == "HTTP":
            return data
        request = read_chat(data).request
        return request.SerializeToString() + _unknown_field(len(body.get("metadata", "")))

    async def _send(self, data: bytes) -> None:
        if self._api == "gRPC":
            chat: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = self._channel.unary_stream(_CHAT_METHOD)
            async for _ in chat(data):
                pass
            return
        async with self._session.post("/v1/chat/completions", data=_in_pieces(data)) as response:
            if (text := await response.text()) and response.status != 200:
                raise SystemExit(f"a request was refused: {text}")

    @asynccontextmanager
    async def _another_stream(self) -> AsyncIterator[list[float]]:
        gaps_s: list[float] = []

        async def read(response: aiohttp.ClientResponse) -> None:
            last = time.perf_counter()
            async for _ in response.content.iter_any():
                gaps_s.append(time.perf_counter() - last)
                last += gaps_s[-1]

        body = {"prompt": "a", "stream": True, "max_tokens": None}
        async with self._session.post("/v1/completions", json=body) as response:
            reader = asyncio.create_task(read(response))
            try:
                yield gaps_s
            finally:
                reader.cancel()


async def _in_pieces(data: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(data), 1 << 20):
        yield data[start : start + (1 << 20)]


def _unknown_field(size: int) -> bytes:
    """Field 15, with a length that is spelt in four bytes."""
    return bytes([0x7A, *(size >> shift & 127 | 128 for shift in (0, 7, 14)), size >> 21]) + bytes(size)


async def measure(stack: Services, api: str, axes: list[Axis]) -> None:
    async with (
        aiohttp.ClientSession(stack.http_url, connector=aiohttp.TCPConnector(limit=0)) as session,
        grpc.aio.insecure_channel(stack.grpc_address) as channel,
    ):
        driver = Driver(stack, api, session, channel)
        await driver.cost(next(axis for axis in AXES if axis.name == "strict tools"), 1, 1)  # loads the vocabulary
        print("| Axis | Size | CPU at a tenth, ms | CPU, ms | Growth | Longest silence, ms |\n" + "|---" * 6 + "|")
        for axis in axes:
            small_s, _ = await driver.cost(axis, axis.size // 10, SMALL_REPEATS)
            large_s, silence_s = await driver.cost(axis, axis.size, 1)
            growth = large_s / max(small_s, 1e-3)
            figures = f"{1000 * small_s:,.0f} | {1000 * large_s:,.0f} | {growth:.1f}"
            verdict = " (over)" if growth > TARGET_GROWTH else ""
            print(f"| {axis.name} | {axis.size:,} | {figures}{verdict} | {1000 * silence_s:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--all", action="store_true", help="try each template over both APIs")
    parser.add_argument("--axes", default="", help="only those with this word in their names")
    args = parser.parse_args()
    print(f"The target is a growth of about 10, and at most {TARGET_GROWTH}.")
    for template, usual_api in (("Granite", "HTTP"), ("M3", "gRPC")):
        with services(template) as stack:
            for api in ("HTTP", "gRPC") if args.all else (usual_api,):
                print(f"\n{template}'s template, over {api}:\n")
                asyncio.run(measure(stack, api, [axis for axis in AXES if args.axes in axis.name]))


if __name__ == "__main__":
    main()
