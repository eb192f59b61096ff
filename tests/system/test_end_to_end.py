"""SmolLM2 behind `farspan serve`."""

import asyncio
import json
import os
import pty
import random
import subprocess

import openai
import pytest

from farspan.services.client import AsyncClient, Client
from tests.support.server import FARSPAN, SMOL, clean_env, serve, wait_until

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
BYTES_PER_BLOCK = 128 * 30 * 2 * 3 * 64 * 2  # tokens, layers, K and V, heads, head size, bfloat16


@pytest.fixture(scope="module")
def server():
    with serve(SMOL, "--kv-cache-memory-bytes", 96 * BYTES_PER_BLOCK) as server:
        yield server


@pytest.fixture
def sdk(server):
    with openai.OpenAI(base_url=f"{server.http_url}/v1", api_key="none", max_retries=0) as sdk:
        yield sdk


def test_the_openai_client_gets_a_sensible_answer_and_grpc_the_same(server, sdk):
    options = {"model": SMOL, "messages": QUESTION, "temperature": 0, "max_tokens": 100}
    (choice,) = sdk.chat.completions.create(**options).choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    chunks = sdk.chat.completions.create(**options, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    with Client(server.grpc_address) as client:
        assert client.chat(**options).choices[0].content == choice.message.content
        assert client.chat(**options, stop=" Paris").choices[0].content == choice.message.content.split(" Paris")[0]


def test_the_told_seed_replays_a_reply_and_choice_zero_stands_alone(sdk):
    def choices(**options):
        story = [{"role": "user", "content": "Tell me a story."}]
        reply = sdk.chat.completions.create(model=SMOL, messages=story, max_tokens=12, logprobs=True, **options)
        return reply.seed, [(choice.message.content, choice.logprobs) for choice in reply.choices]

    seed, first = choices(n=3, temperature=2)
    assert len({text for text, _ in first}) == 3
    assert choices(n=3, temperature=2, seed=seed) == (seed, first)
    assert choices(temperature=2, seed=seed) == (seed, first[:1])


def test_sampling_settings_reach_the_model(server):
    with Client(server.grpc_address) as client:
        (eos,) = client.model_info().eos_token_ids

        def tokens(**options):
            reply = client.chat(QUESTION, max_tokens=6, return_token_ids=True, seed=0, **options)
            return reply.choices[0].token_ids[:]

        assert tokens(logit_bias={eos: 100}) == [eos]
        assert tokens(logit_bias={eos: 100}, ignore_eos=True) == [eos] * 6
        assert tokens(logit_bias={eos: 100}, min_tokens=3).index(eos) == 3
        greedy = tokens(temperature=0)
        assert tokens(temperature=5) != greedy
        for narrow in ({"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}):
            assert tokens(temperature=5, **narrow) == greedy
        assert tokens(temperature=1e-300) == greedy
        assert tokens(temperature=0, stop_token_ids=[greedy[2]]) == greedy[:3]


def test_a_client_that_leaves_frees_its_blocks(server, sdk):
    with sdk.chat.completions.create(model=SMOL, messages=QUESTION, stream=True, extra_body={"ignore_eos": True}):
        wait_until(lambda: server.worker_stats().num_running == 1)
    wait_until(lambda: (stats := server.worker_stats()).num_free_blocks == stats.num_blocks)


def test_bench_and_chat_commands(server):
    def run(*argv, **kwargs):
        return subprocess.check_output([*FARSPAN, *argv], env=clean_env(), text=True, timeout=120, **kwargs)

    sizes = ["--num-prompts=3", "--random-input-len=20", "--random-output-len=4"]
    result = json.loads(run("bench", "--base-url", server.http_url, *sizes, "--json"))
    assert (result["input_tokens"], result["output_tokens"]) == (60, 12)
    assert "60 in (0 cached), 12 out" in run("bench", "--base-url", f"grpc://{server.grpc_address}", *sizes)

    chat = ["chat", "--grpc-port", server.grpc_address.split(":")[1], "--temperature=0", "--max-tokens=24"]
    assert "Paris" in run(*chat, input=QUESTION[0]["content"])
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"What is the capital of France?\nAnd of Italy?\n\x04")
    conversation = run(*chat, stdin=terminal, stderr=subprocess.DEVNULL)
    os.close(keyboard), os.close(terminal)
    assert "Paris" in conversation and "Rome" in conversation


def random_prompt(seed, length):
    return random.Random(seed).choices(range(100, 49_000), k=length)


# Each crosses a block edge while it generates.
PROBES = [
    (random_prompt(0, 250), {"temperature": 1.0, "top_p": 0.9, "seed": 1}),
    (random_prompt(1, 252), {"temperature": 0.8, "top_k": 40, "repetition_penalty": 1.2, "seed": 2}),
    (random_prompt(2, 248), {"temperature": 1.2, "min_p": 0.02, "frequency_penalty": 0.5, "seed": 3}),
]


async def ask(client, probe, salt):
    prompt, options = probe
    shared = {"max_tokens": 24, "ignore_eos": True, "logprobs": 3, "return_token_ids": True}
    return await client.generate(prompt, cache_salt=salt, **options, **shared)


def exact(replies):
    assert all(len(reply.choices[0].logprobs) == 24 for reply in replies)
    return [reply.choices[0].SerializeToString() for reply in replies]  # the tokens, and every logprob's bits


async def test_seeded_replies_are_bit_identical_however_the_work_is_cut(server):
    async with AsyncClient(server.grpc_address) as client:
        alone = [await ask(client, probe, "alone") for probe in PROBES]
        assert [reply.usage.cached_tokens for reply in alone] == [0, 0, 0]

        cached = [await ask(client, probe, "alone") for probe in PROBES]
        assert [reply.usage.cached_tokens for reply in cached] == [128, 128, 128]
        assert exact(cached) == exact(alone)

        crowd = [client.generate_stream(random_prompt(10 + i, 1 + i), top_p=0.5, ignore_eos=True) for i in range(32)]
        await asyncio.gather(*map(anext, crowd))
        await asyncio.to_thread(wait_until, lambda: server.worker_stats().num_running == 32)
        crowded = await asyncio.gather(*(ask(client, probe, "crowded") for probe in PROBES))
        assert server.worker_stats().num_running >= 32
        await asyncio.gather(*(stream.aclose() for stream in crowd))
        assert [reply.usage.cached_tokens for reply in crowded] == [0, 0, 0]
        assert exact(crowded) == exact(alone)
    assert server.worker_stats().num_preemptions == 0

    # Two of the prompts fit in four blocks, but not once their output needs a third block each.
    with serve(SMOL, "--max-num-batched-tokens=97", "--kv-cache-memory-bytes", 4 * BYTES_PER_BLOCK) as tight:
        async with AsyncClient(tight.grpc_address) as client:
            chunked = [await ask(client, probe, "chunked") for probe in PROBES]
            assert tight.worker_stats().num_preemptions == 0
            assert exact(chunked) == exact(alone)

            preempted = await asyncio.gather(*(ask(client, probe, "preempted") for probe in PROBES))
            assert tight.worker_stats().num_preemptions > 0
            assert exact(preempted) == exact(alone)
