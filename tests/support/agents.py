"""One tool loop in each protocol's own words, and the real SDKs that speak them."""

import json
import struct

import anthropic
import openai

from farspan.checkpoint.vocabulary import Vocabulary
from farspan.parser_service.engine.dialects import DIALECTS
from tests.support.byte_tokenizer import END, THINK, UNTHINK

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
WEATHER = {"name": "weather", "description": "The forecast."}
ANTHROPIC_TOOL = WEATHER | {"input_schema": PARAMETERS}
RESPONSES_TOOL = WEATHER | {"type": "function", "parameters": PARAMETERS}
CHAT_TOOL = {"type": "function", "function": WEATHER | {"parameters": PARAMETERS}}
CALLS = [("weather", {"city": "Tromsø", "days": 3}), ("weather", {"city": "Bergen"})]


def written(*calls):
    return DIALECTS["minimax_m3"].write_calls(calls).encode()


REPLY = [THINK, *b"Hmm", UNTHINK, *b"Let me see.", *written(*CALLS), END]


def anthropic_sdk(stack, **options):
    return anthropic.AsyncAnthropic(base_url=stack.gateway.http_url, max_retries=0, **{"api_key": "none"} | options)


def openai_sdk(stack):
    return openai.AsyncOpenAI(base_url=f"{stack.gateway.http_url}/v1", api_key="none", max_retries=0)


def last_prompt(stack, folder):
    packed, tokens = stack.worker.requests[-1].prompt_token_ids, Vocabulary.load(folder).token_bytes
    return b"".join(tokens[index] for (index,) in struct.iter_unpack("<i", packed)).decode()


async def post(stack, path, body, **options):
    async with stack.http.post(path, json=body, **options) as response:
        return response.status, await response.json()


async def events_of(response):
    """Each event's body, after checking that it is named after its type."""
    async for line in response.content:
        if line.startswith(b"event: "):
            body = json.loads((await response.content.readline()).removeprefix(b"data: "))
            assert line == f"event: {body['type']}\n".encode()
            yield body
        else:
            assert line == b"\n"
