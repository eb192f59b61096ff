import asyncio
import math

import grpc
import numpy as np
import pytest

from farspan.kv_store.block_hash import hash_blocks, root_hash
from farspan.protos.v1 import inference_pb2 as pb
from farspan.protos.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from farspan.services.client import Client, RequestError
from tests.support.byte_tokenizer import END
from tests.support.scripted import FAIL, HANG, PAUSE, scripted_stack, until

HELLO = [{"role": "user", "content": "hello"}]


async def test_a_chat_streams_whole_characters_then_usage(stack):
    stack.worker.script, stack.worker.num_cached_tokens = [*"né🙂".encode(), END], 3
    first, *rest = [message async for message in stack.client.chat_stream(HELLO, return_token_ids=True)]
    deltas = [delta for message in rest for delta in message.choices]
    assert first.id and first.model == "tiny" and first.seed == stack.worker.requests[0].sampling.seed < 2**53
    assert first.prompt_token_ids == await stack.client.tokenize(HELLO)
    assert "".join(delta.content for delta in deltas) == "né🙂"
    assert [token for delta in deltas for token in delta.token_ids] == stack.worker.script
    assert [delta.finish_reason for delta in deltas] == [0] * (len(deltas) - 1) + [FINISH_REASON_STOP]
    assert rest[-1].usage == pb.Usage(prompt_tokens=len(first.prompt_token_ids), completion_tokens=8, cached_tokens=3)


async def test_the_blocking_client(stack):
    stack.worker.script = [*b"ok", END]

    def use():
        with Client(stack.gateway.grpc_address) as client:
            assert client.chat(HELLO).choices[0].content == client.generate((1, 2)).choices[0].content == "ok"
            assert client.tokenize("a[e~[") == [97, END]
            assert client.model_info().eos_token_ids == [END]
            with pytest.raises(RequestError, match="top_p"):
                client.generate("a", top_p=2)
            with pytest.raises(TypeError, match="temprature"):
                client.generate("a", temprature=1)

    await asyncio.to_thread(use)


async def test_the_worker_gets_defaults_filled_in_and_limits_clamped(stack):
    stack.worker.script = [65]
    await stack.client.generate([1] * 96, max_tokens=10**12, stop_token_ids=[7], seed=-1)
    await stack.client.generate([1], temperature=0, top_k=-1, ignore_eos=True, logit_bias={5: -1.5}, logprobs=0)
    first, second = (request.sampling for request in stack.worker.requests)
    assert (first.temperature, first.top_k, first.top_p, first.repetition_penalty) == (0.7, 20, 1, 1)
    assert (first.max_tokens, first.stop_token_ids, first.seed) == (4000, [7, END], 2**64 - 1)
    assert (second.temperature, second.top_k, second.stop_token_ids, second.logit_bias) == (0, 0, [], {5: -1.5})
    assert second.HasField("num_logprobs") and not first.HasField("num_logprobs")


async def test_choices_have_their_own_repeatable_seeds(stack):
    stack.worker.script = [*b"ab"]
    reply = await stack.client.generate("q", n=3, seed=5)
    await stack.client.generate("q", n=3, seed=5)
    await stack.client.generate("q", n=3, seed=6)
    seeds = [request.sampling.seed for request in stack.worker.requests]
    assert seeds[0] == 5 and seeds[:3] == seeds[3:6] and len(set(seeds)) == 6
    assert [(choice.index, choice.content) for choice in reply.choices] == [(0, "ab"), (1, "ab"), (2, "ab")]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (1, 6)


@pytest.mark.parametrize("tokens_per_step", [1, 2, 3, 100])
@pytest.mark.parametrize("ending", [HANG, FAIL, END])
async def test_everything_ends_at_the_token_that_completes_a_stop_string(stack, tokens_per_step, ending):
    stack.worker.script, stack.worker.tokens_per_step = [*b"xy.axyzzz", ending], tokens_per_step
    reply = await stack.client.generate("q", stop="xy", min_tokens=2, logprobs=1, return_token_ids=True)
    (choice,) = reply.choices
    assert (choice.content, bytes(choice.token_ids[:]), reply.usage.completion_tokens) == ("xy.a", b"xy.axy", 6)
    assert [entry.logprob for entry in choice.logprobs] == [-token for token in b"xy.axy"]
    assert choice.finish_reason == FINISH_REASON_STOP
    await until(lambda: not stack.worker.running)


async def test_held_text_is_released_at_the_limit_and_a_stop_token_has_none(stack):
    stack.worker.script = [*b"abx.z"]
    (cut,) = (await stack.client.generate("q", stop="xy", max_tokens=3)).choices
    (stopped,) = (await stack.client.generate("q", stop_token_ids=[ord(".")])).choices
    assert (cut.content, cut.finish_reason) == ("abx", FINISH_REASON_LENGTH)
    assert (stopped.content, stopped.finish_reason) == ("abx", FINISH_REASON_STOP)


async def test_bad_settings_are_refused_by_field_and_never_reach_the_worker(stack):
    stack.worker.script = [END]
    bad = {
        "temperature": [-1, math.nan, math.inf],
        "top_k": [-2],
        "top_p": [-0.1, 1.01, math.nan],
        "min_p": [-0.1, 2, math.nan],
        "repetition_penalty": [0, math.inf, math.nan],
        "presence_penalty": [3, math.nan],
        "frequency_penalty": [-3, math.nan],
        "logit_bias": [{400: 1}, {1: math.nan}, {1: 101}],
        "min_tokens": [-1, 11],
        "max_tokens": [-1],
        "stop": [[""]],
        "stop_token_ids": [[400]],
        "n": [0],
        "logprobs": [-1, 21],
        "prompt": [[], "", [400], [2**32 - 1], [1] * 4096, "a" * 4096],
    }
    for param, values in bad.items():
        for value in values:
            with pytest.raises(RequestError) as caught:
                await anext(stack.client.generate_stream(**{"prompt": "q", "max_tokens": 10, param: value}))
            assert (caught.value.status, caught.value.param) == (grpc.StatusCode.INVALID_ARGUMENT, param)
            assert param in caught.value.message
    assert not stack.worker.requests


async def test_a_failed_request_gets_its_output_and_error_and_others_go_on(stack):
    other = stack.client.generate_stream("q")
    await anext(other)
    await until(lambda: stack.worker.running)
    stack.worker.script, text = [*b"ab", FAIL], ""
    with pytest.raises(RequestError, match="NaN") as caught:
        async for message in stack.client.generate_stream("q"):
            text += "".join(delta.content for delta in message.choices)
    assert (text, caught.value.status, len(stack.worker.running)) == ("ab", grpc.StatusCode.INTERNAL, 1)
    await other.aclose()
    await until(lambda: not stack.worker.running)


async def test_a_reader_that_falls_behind_gets_merged_deltas_and_holds_nobody_up(stack):
    stack.worker.script = [97 + index % 26 for index in range(1500)]
    request = pb.GenerateRequest(text="q", return_token_ids=True)
    with await stack.gateway.pipeline.start(request) as slow:
        fast = await stack.client.generate("q")
        messages = [await slow.read(), await slow.read()]
        assert slow.is_over
    assert [len(message.choices[0].token_ids) for message in messages] == [1024, 476]
    assert "".join(message.choices[0].content for message in messages) == fast.choices[0].content


async def test_many_streams_share_each_step(stack):
    stack.worker.script, stack.worker.is_paused = [PAUSE, *b"0123456789" * 10], True
    replies = asyncio.gather(*(stack.client.generate([1] * (i + 1), max_tokens=i + 1) for i in range(100)))
    await until(lambda: len(stack.worker.running) == 100)
    stack.worker.resume()
    for size, reply in enumerate(await replies, 1):
        assert (reply.choices[0].content, reply.usage.prompt_tokens) == (("0123456789" * 10)[:size], size)
    assert stack.worker.num_steps < sum(range(101)) / 4


async def test_a_million_token_prompt_with_no_tokenizer(tmp_path):
    prompt = np.random.default_rng(0).integers(200_064, size=1 << 20).tolist()
    async with scripted_stack(tmp_path, vocab_size=200_064, max_model_len=(1 << 20) + 2) as stack:
        stack.worker.script = [5, 6, 7]
        reply = await stack.client.generate(prompt, return_token_ids=True, logprobs=0, cache_salt="s")
        with pytest.raises(RequestError, match=r"no tokenizer\.json"):
            await stack.client.chat(HELLO)
    (request,) = stack.worker.requests
    assert reply.prompt_token_ids[:] == np.frombuffer(request.prompt_token_ids, "<i4").tolist() == prompt
    assert request.block_hashes == b"".join(hash_blocks(root_hash("script", "s"), prompt))
    assert (reply.choices[0].token_ids, reply.choices[0].content) == ([5, 6], "")
