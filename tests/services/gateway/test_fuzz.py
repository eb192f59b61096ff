"""Spoilt requests at a real server with a random M3: none is the server's fault, and none leaves a mark on it.

Each case is a function of FUZZ_SEED and its number. For a longer run:

FUZZ_CASES=20000 FUZZ_SEED=1 pytest tests/services/gateway/test_fuzz.py --timeout 0 -s
"""

import asyncio
import json
import os
import random
import re
from collections import Counter
from contextlib import suppress

import aiohttp
import grpc
import pytest

from farspan.protos.v1.inference_pb2 import TokenizeRequest
from farspan.protos.v1.parser_pb2 import ParseResponse
from farspan.services.gateway.http.openai.requests import read_chat, read_text
from tests.support import fuzzing
from tests.support.media_files import IMAGE_ID, VIDEO_ID, write_m3_folder
from tests.support.server import serve
from tests.support.vision_checkpoints import M3, save_vision_checkpoint
from tests.support.wire import CHAT, TEXT, call, post

pytestmark = pytest.mark.slow

NUM_CASES = int(os.environ.get("FUZZ_CASES", "250"))  # of each kind
SEED = os.environ.get("FUZZ_SEED", "0")
CLIENTS = 8
GRPC_STATUSES = {"OK", "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "NOT_FOUND", "ENDED_WHILE_SENDING"}
METADATA = [
    (name, value) for name in ("x-request-id", "traceparent", "authorization") for value in ("", "%", "a" * 300)
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_m3_folder(tmp_path_factory.mktemp("m3"), generation_config={"max_new_tokens": 8})
    save_vision_checkpoint(folder, M3 | {"image_token_index": IMAGE_ID, "video_token_index": VIDEO_ID})
    with serve(folder, "--max-model-len=1024", "--kv-cache-memory-bytes=64M") as server:
        yield server


class Target:
    def __init__(self, server, session, inference, parser):
        self.server, self.session, self.inference, self.parser = server, session, inference, parser
        self.bodies, self.agent_bodies = fuzzing.valid_bodies(), fuzzing.valid_agent_bodies()

    async def http_json(self, rng):
        path, body = rng.choice(self.bodies)
        return await self._post(path, fuzzing.spoil_json(rng, body))

    async def http_agents(self, rng):
        path, body = rng.choice(self.agent_bodies)
        return await self._post(path, fuzzing.spoil_json(rng, body))

    async def http_schemas(self, rng):
        return await self._post(CHAT, fuzzing.enforcing(rng, fuzzing.random_schema(rng)))

    async def _post(self, path, body):
        outcome = await post(self.session, path, body)
        is_served = outcome.status in (200, 400, 404, 413) and not re.search('"(server|api)_error"', outcome.message)
        breaks_schema = re.search("the model's (reply|call) breaks ", outcome.message)  # which is the model's fault
        assert is_served or breaks_schema, f"{outcome} for {body!a}"
        return outcome.status

    async def http_bytes(self, rng):
        request = fuzzing.spoilt_http(rng, *rng.choice(self.bodies))
        reader, writer = await asyncio.open_connection(*self.server.http_url.removeprefix("http://").split(":"))
        writer.write(request)
        answer = b""
        with suppress(TimeoutError, ConnectionError):  # the server may be right to wait for more, so then we leave
            async with asyncio.timeout(0.3):
                while piece := await reader.read(1 << 16):
                    answer += piece
        writer.close()
        statuses = re.findall(rb"HTTP/\d\.\d (\d{3})", answer)
        assert max(statuses, default=b"") < b"500" and b'"server_error"' not in answer, f"{answer} to {request}"
        return int(statuses[0]) if statuses else "unanswered"

    async def grpc_inference(self, rng):
        path, body = rng.choice(self.bodies)
        method, read = ("Chat", read_chat) if path == CHAT else ("Generate", read_text)
        request = read(json.dumps(body).encode()).request
        if path == CHAT and rng.random() < 0.2:
            method, request = "Tokenize", TokenizeRequest(conversation=request.conversation)
        elif rng.random() < 0.05:
            method = rng.choice(["Chat", "Generate", "Tokenize", "GetModelInfo"])
        messages = fuzzing.spoilt_encodings(rng, request)
        outcome, _ = await call(self.inference, method, *messages, metadata=rng.sample(METADATA, rng.randrange(3)))
        assert outcome.status in GRPC_STATUSES, f"{outcome} for {method} {messages}"
        return outcome.status

    async def grpc_parser(self, rng):
        messages = fuzzing.spoilt_encodings(rng, fuzzing.valid_parse_request(rng))
        outcome, responses = await call(self.parser, "Parse", *messages, service="Parser")
        codes = {delta.failure.code for response in responses for delta in ParseResponse.FromString(response).deltas}
        assert outcome.status in GRPC_STATUSES and codes <= {0, 3, 8}, f"{outcome} {codes} for {messages}"
        return outcome.status


@pytest.fixture
async def target(server):
    async with (
        aiohttp.ClientSession(server.http_url) as session,
        grpc.aio.insecure_channel(server.grpc_address) as inference,
        grpc.aio.insecure_channel(server.worker_address("parser")) as parser,
    ):
        yield Target(server, session, inference, parser)


async def test_the_requests_are_valid_until_they_are_spoilt(target):
    for path, body in target.bodies + target.agent_bodies:
        assert (outcome := await post(target.session, path, body)).status == 200, outcome


@pytest.mark.parametrize(
    "kind", ["http_json", "http_agents", "http_schemas", "http_bytes", "grpc_inference", "grpc_parser"]
)
async def test_no_request_is_the_servers_fault(server, target, kind):
    numbers, statuses, faults = iter(range(NUM_CASES)), Counter(), []
    processes, log_start = server.services(), len(server.log)

    async def client():
        for number in numbers:
            try:
                statuses[await getattr(target, kind)(random.Random(f"{SEED}/{kind}/{number}"))] += 1
            except AssertionError as fault:
                faults.append(f"case {number}: {str(fault)[:2000]}")

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    print(kind, dict(statuses))
    answer = await post(target.session, TEXT, {"prompt": "q"})
    logged = [line for line in server.log[log_start:].splitlines() if " gateway: refused " not in line]
    assert not faults and not logged, "\n".join([*faults[:20], *logged[:100]])
    assert answer.status == 200 and server.services() == processes
    assert statuses.keys() >= ({200, 400} if kind.startswith("http") else {"OK", "INVALID_ARGUMENT"})
