"""Real processes are killed and frozen in the middle of a sampled, constrained tool call."""

import asyncio
import signal
import subprocess
import tempfile

import grpc
import pytest

from farspan.services.api.deltas import ReplyJoiner
from farspan.services.client import AsyncClient, RequestError
from farspan.services.gateway.config import GatewayConfig
from farspan.services.gateway.service import Gateway
from tests.support.byte_tokenizer import write_byte_tokenizer
from tests.support.checkpoints import CONFIGS, write_config
from tests.support.scripted import until
from tests.support.server import FARSPAN, clean_env, nudge, signal_all

PARAMETERS = {
    "type": "object",
    "properties": {"text": {"type": "string", "pattern": "^[a-z]{300}$"}},
    "required": ["text"],
}
REQUEST = {
    "messages": [{"role": "user", "content": "Write something."}],
    "tools": [{"type": "function", "function": {"name": "write", "parameters": PARAMETERS, "strict": True}}],
    "tool_choice": {"type": "function", "function": {"name": "write"}},
    "thinking_mode": "disabled",
    "n": 2,
    "seed": 7,
    "temperature": 1,
    "frequency_penalty": 0.3,
    "logprobs": 2,
    "max_tokens": 500,
    "return_token_ids": True,
}


class Processes:
    def __init__(self, folder, sockets):
        self._folder, self._sockets, self.running = folder, sockets, {}

    def address(self, name):
        return f"unix:{self._sockets}/{name}"

    def start(self, name):
        service = name.rstrip("012")
        flags = ["--load-format=dummy", "--device=cpu", "--kv-cache-memory-bytes=50000000", "--max-model-len=4096"]
        argv = [*FARSPAN, service, self._folder, f"--listen={self.address(name)}", *flags * (service == "worker")]
        self.running[self.address(name)] = subprocess.Popen(argv, env=clean_env())

    def workers(self):
        return [it for address, it in self.running.items() if address[:-1].endswith("worker") and it.poll() is None]

    def kill(self, address):
        process = self.running.pop(address)
        process.kill()
        process.wait()


@pytest.fixture
def processes(tmp_path):
    with tempfile.TemporaryDirectory() as sockets:
        processes = Processes(write_byte_tokenizer(write_config(tmp_path, CONFIGS["m3_short"])), sockets)
        try:
            yield processes
        finally:
            for address in list(processes.running):
                processes.kill(address)


async def crawl(workers):
    while True:
        nudge(workers)
        await asyncio.sleep(0.03)


async def chat(client, workers=(), disturb=None):
    """`disturb` runs once a call's arguments have begun. Until then `workers` crawl, or the reply could end first."""
    joiner, crawling = ReplyJoiner(), asyncio.create_task(crawl(workers)) if workers else None
    async for message in client.chat_stream(**REQUEST):
        if disturb and any(call.arguments_json for delta in message.choices for call in delta.tool_calls):
            crawling.cancel()
            signal_all(workers, signal.SIGCONT)
            disturb = disturb()
        joiner.add(message)
    reply = joiner.whole()
    assert disturb is None and len({choice.tool_calls[0].id for choice in reply.choices}) == 2
    for choice in reply.choices:
        choice.tool_calls[0].ClearField("id")
    return reply.choices


async def test_the_reply_is_the_same_whatever_is_killed_or_frozen(processes):
    for name in ("worker1", "worker2", "parser", "preprocessor"):
        processes.start(name)
    config = GatewayConfig(
        worker_addresses=(processes.address("worker1"), processes.address("worker2")),
        parser_address=processes.address("parser"),
        preprocessor_address=processes.address("preprocessor"),
        worker_timeout_s=5,
        failover_timeout_s=120,
        shutdown_timeout_s=0,
    )
    async with Gateway(config) as gateway, AsyncClient(gateway.grpc_address, timeout_s=300) as client:
        pipeline, victims = gateway.pipeline, []

        def strike(number):
            (link,) = [link for link in pipeline.workers if link.choice_ids]
            victims.append(processes.running[link.address])
            victims[-1].send_signal(number)

        def restart_helpers():
            for name in ("parser", "preprocessor"):
                processes.kill(processes.address(name))
                processes.start(name)

        async with asyncio.timeout(600):  # a first start compiles the kernels
            while not pipeline.is_ready or len(pipeline.workers) < 2:
                assert all(process.poll() is None for process in processes.running.values())
                await asyncio.sleep(0.05)
        expected = await chat(client)
        assert expected[0].token_ids != expected[1].token_ids and len(expected[0].tool_calls[0].arguments_json) > 300

        assert await chat(client, processes.workers(), restart_helpers) == expected
        assert await chat(client, processes.workers(), lambda: strike(signal.SIGSTOP)) == expected
        assert len(pipeline.workers) == 1
        victims[-1].send_signal(signal.SIGCONT)
        await until(lambda: len(pipeline.workers) == 2)
        assert await chat(client, processes.workers(), lambda: strike(signal.SIGKILL)) == expected
        assert len(pipeline.workers) == 1

        assert await chat(client, processes.workers(), lambda: strike(signal.SIGTERM)) == expected
        assert await asyncio.to_thread(victims[-1].wait, 60) == 0
        with pytest.raises(RequestError, match="no worker") as caught:
            await chat(client)
        assert caught.value.status == grpc.StatusCode.UNAVAILABLE
