"""What an evaluation harness asks for: echo, prompt logprobs, lists of prompts and the tokenizer's routes.

The scripted worker gives token t the logprob -t and the rank t + 1.
"""

import asyncio
import json
from importlib.metadata import version

import pytest

from farspan.services.client import RequestError
from tests.support.agents import post
from tests.support.byte_tokenizer import BEGIN, END, TEMPLATE
from tests.support.scripted import PAUSE, until

PATH = "/v1/completions"


async def test_lm_evals_request_gets_an_entry_for_each_token_even_an_end_of_sequence(stack):
    stack.worker.script, prompts = [END], [[72, 105], [97, 98, 99]]
    _, body = await post(stack, PATH, {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1, "n": 2})
    assert [(it["index"], it["text"]) for it in body["choices"]] == list(enumerate(["Hi", "Hi", "abc", "abc"]))
    assert body["usage"]["prompt_tokens"] == 5 and body["usage"]["completion_tokens"] == 4
    last = body["choices"][3]["logprobs"]
    assert (last["token_logprobs"], last["text_offset"]) == ([None, -98, -99, -END], [0, 1, 2, 3])
    assert last["top_logprobs"][:2] == [None, {"\x00": -9999, "b": -98}]
    assert [it.sampling.HasField("num_prompt_logprobs") for it in stack.worker.requests] == [True, False] * 2
    assert {it.sampling.seed for it in stack.worker.requests[::2]} == {body["seed"]}


async def test_a_long_echo_streams_in_pieces_that_join_to_the_whole(stack):
    stack.worker.script = [65, 66]
    request = {"prompt": "xyz" * 1000, "echo": True, "logprobs": 0, "add_special_tokens": False}
    (whole,) = (await post(stack, PATH, request))[1]["choices"]
    async with stack.http.post(PATH, json=request | {"stream": True}) as response:
        chunks = [json.loads(it[6:])["choices"][0] for it in (await response.text()).split("\n\n")[:-2]]
    assert "".join(it["text"] for it in chunks) == whole["text"] == "xyz" * 1000 + "AB" and len(chunks) > 4
    for key, values in whole["logprobs"].items():
        assert [value for it in chunks for value in it["logprobs"][key]] == values and len(values) == 3002


async def test_max_tokens_zero_gives_only_prompt_logprobs_in_vllms_form(stack):
    stack.worker.script, settings = [65], {"max_tokens": 0, "prompt_logprobs": 1}
    _, text = await post(stack, PATH, {"prompt": [72, 105], **settings})
    _, chat = await post(stack, "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], **settings})
    (choice,), best = text["choices"], {"logprob": -9999, "rank": 1, "decoded_token": "\x00"}
    assert choice["prompt_logprobs"] == [None, {"105": {"logprob": -105, "rank": 106, "decoded_token": "i"}, "0": best}]
    assert (choice["text"], choice["finish_reason"], text["usage"]["completion_tokens"]) == ("", "length", 0)
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"] == chat["usage"]["total_tokens"]


async def test_grpc_has_all_of_it(stack):
    stack.worker.script = [65]
    options = {"echo": True, "prompt_logprobs": 0, "max_tokens": 0, "return_token_ids": True}
    reply = await stack.client.generate(["Hi", "abc"], add_special_tokens=False, **options)
    assert [(it.content, bytes(list(it.prompt_token_ids))) for it in reply.choices] == [("Hi", b"Hi"), ("abc", b"abc")]
    assert [(it.logprob, it.rank) for it in reply.choices[1].prompt_logprobs] == [(0, 0), (-98, 99), (-99, 100)]
    assert await stack.client.detokenize([BEGIN, 72]) == "]~!b[H"


async def test_a_failover_neither_repeats_nor_loses_a_prompt_logprob(stack):
    stack.worker.script, stack.worker.is_paused = [65, PAUSE, 66], True
    reply = asyncio.create_task(stack.client.generate([1, 2, 3], prompt_logprobs=0))
    await until(lambda: any(it.num_generated for it in stack.worker.running.values()))
    await stack.stop("worker")
    stack.worker.is_paused = False
    await stack.start("worker")
    assert [it.logprob for it in (await reply).choices[0].prompt_logprobs] == [0, -2, -3]


async def test_one_bad_prompt_is_named_and_cancels_the_others(stack):
    with pytest.raises(RequestError, match=r"prompt\[2\] has token id 999"):
        await stack.client.generate([[1], [2], [999]])
    await until(lambda: len(stack.worker.requests) == 2 and not stack.worker.running)
    await asyncio.wait_for(stack.gateway.pipeline.drain(), 60)


@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        ({"prompt": ["a", None]}, 400, "prompt[1]"),
        ({"prompt": ["a"] * 1025}, 413, "prompt"),
        ({"prompt": "a" * 4000, "prompt_logprobs": 20, "n": 64}, 413, "prompt_logprobs"),
        ({"prompt": "a", "prompt_logprobs": 21}, 400, "prompt_logprobs"),
        ({"prompt": "a", "echo": True, "logprobs": 21}, 400, "logprobs"),
        ({"prompt": "a", "prompt_logprobs": 0, "stream": True}, 400, "prompt_logprobs"),
    ],
)
async def test_bad_input_is_named(stack, body, status, param):
    answer = await post(stack, PATH, body)
    assert (answer[0], answer[1]["error"]["param"]) == (status, param)


async def test_the_tokenizers_routes(stack):
    _, plain = await post(stack, "/tokenize", {"prompt": "a b", "add_special_tokens": False, "return_token_strs": True})
    assert plain == {"count": 3, "max_model_len": 4096, "tokens": [97, 32, 98], "token_strs": ["a", "Ġ", "b"]}
    messages = [{"role": "user", "content": "Hi"}]
    with_turn, without = [
        (await post(stack, "/tokenize", {"messages": messages, "add_generation_prompt": it}))[1] for it in (None, False)
    ]
    assert with_turn["tokens"] == await stack.client.tokenize(messages)
    assert with_turn["tokens"][: without["count"]] == without["tokens"] and without["count"] < with_turn["count"]
    assert await post(stack, "/detokenize", {"tokens": plain["tokens"]}) == (200, {"prompt": "a b"})
    assert (await post(stack, "/detokenize", {"tokens": [10**6]}))[1]["error"]["param"] == "tokens"
    info, own = [await (await stack.http.get(path)).json() for path in ("/tokenizer_info", "/version")]
    assert (info["eos_token"], info["chat_template"], own) == (None, TEMPLATE, {"version": version("farspan")})
