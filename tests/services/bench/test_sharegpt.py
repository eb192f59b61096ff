import asyncio
import json

import pytest

from farspan.common.errors import StartupError
from farspan.services.bench import BenchConfig, run_benchmark
from tests.support.byte_tokenizer import END
from tests.support.prompts import prompt_text
from tests.support.scripted import FAIL, PAUSE, until

LONG_REPLY = [65, END, *b"x" * 400]


def talk(*turns, **more):
    return {"conversations": [dict(zip(("from", "value"), turn.split(":"), strict=True)) for turn in turns], **more}


def sent(stack):
    """Each request's prompt from its system message on, and the length of its reply."""
    requests = stack.worker.requests
    return [(prompt_text(it).partition("developer:")[2].replace("\n", ""), it.sampling.max_tokens) for it in requests]


async def test_turns_go_in_order_with_the_recorded_history_and_lengths(bench, stack):
    stack.worker.script = LONG_REPLY
    records = [talk("human:a", "gpt:four", "human:b", "gpt:sixsix", "human:c", "gpt:no", "human:unanswered")]
    result = await bench("sharegpt", records, max_turns=9, max_concurrency=4)
    assert sent(stack) == [
        ("||user:a||assistant:", 4),
        ("||user:a||assistant:four||user:b||assistant:", 6),
        ("||user:a||assistant:four||user:b||assistant:sixsix||user:c||assistant:", 2),
    ]
    assert (result.completed, result.output_tokens, result.left_out, result.errors) == (3, 12, {}, [])

    result = await bench("sharegpt", records, sharegpt_output_len=7)
    assert (result.completed, result.output_tokens) == (1, 7)


async def test_a_turn_waits_for_the_one_before_and_other_conversations_do_not(bench, stack):
    stack.worker.script, stack.worker.is_paused = [PAUSE, 65], True
    records = [talk(f"human:{name}", "gpt:1", "human:more", "gpt:2") for name in "abc"]
    run = asyncio.create_task(bench("sharegpt", records, max_turns=2, max_concurrency=2))
    await until(lambda: len(stack.worker.requests) == 2)
    stack.worker.resume()
    assert (await run).completed == 6
    assert ["more" in prompt for prompt, _ in sent(stack)[:2]] == [False, False]


async def test_the_oddities_of_real_files_are_mended_or_reported(bench, stack):
    stack.worker.script = LONG_REPLY
    parts = [{"type": "text", "text": "parts"}]
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}
    records = [
        talk("gpt:the end of an earlier part", "human:starts late", "gpt:1"),
        talk("system:rules", "Human:twice", "user:over", "system:a note", "bing:22", "gpt: ", "chatgpt:3"),
        {"messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": "4444"}], "system": None},
        talk("human:half \ud83d", "bard:55", system="above"),
        talk(),  # line 5
        {"conversations": None},
        {"conversations": [{"from": "human", "value": "no reply"}, {"from": "gpt", "value": None}]},
        talk("human:before a tool", "gpt:6", "human:call it", "function_call:{}", "observation:1", "gpt:one"),
        {"messages": [{"role": "user", "content": "call it"}, call]},
        talk("human:<image>", "gpt:a cat", image="cat.jpg"),  # line 10
        talk("human:" + "long" * 128, "gpt:1"),
        talk("human:fits", "gpt:7", "human:too long a reply", "gpt:" + "long" * 128),
    ]
    result = await bench("sharegpt", records, max_turns=9)
    assert sorted(sent(stack)) == [
        ("above||user:half \ufffd||assistant:", 2),
        ("rules||user:twiceover||assistant:", 5),
        ("||user:before a tool||assistant:", 1),
        ("||user:fits||assistant:", 1),
        ("||user:parts||assistant:", 4),
        ("||user:starts late||assistant:", 1),
    ]
    lines = {word: lines for reason, lines in result.left_out.items() for word in reason.split()}
    assert (lines["reply"], lines["tool"], lines["window"]) == ([5, 6, 7], [8, 9, 10], [11, 12])
    assert (result.completed, result.errors) == (6, [])

    with pytest.raises(StartupError, match="fits a context window of 100 tokens"):
        await bench("sharegpt", records, max_model_len=100)


async def test_runs_choose_the_same_conversations_and_share_no_cache(bench, stack):
    stack.worker.script = [65]
    records = [talk(f"human:{number:0130}", "gpt:1") for number in range(30)] + [talk()] * 30
    runs = []
    for seed in (None, None, 1):
        await bench("sharegpt", records, num_prompts=4, seed=seed)
        runs.append((sent(stack), {request.block_hashes for request in stack.worker.requests}))
    assert runs[0][0] == runs[1][0] != runs[2][0] and len(set(runs[0][0])) == 4
    assert not runs[0][1] & runs[1][1]


async def test_a_failed_turn_is_named_and_the_conversation_goes_on(bench, stack):
    stack.worker.script = lambda request: [65] if "second" in prompt_text(request) else [FAIL]
    result = await bench("sharegpt", [talk("human:first", "gpt:1", "human:second", "gpt:2")], max_turns=2)
    (error,) = result.errors
    assert result.completed == 1 and "data.jsonl, line 1, turn 1: " in error and "NaN" in error


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"question": "a", "answer": "1"}, 'line 2: expected an object with "conversations"'),
        ({"conversations": "hello"}, "line 2: the conversation must be an array"),
        ({"conversations": [{"from": "human", "words": "hi"}]}, 'line 2: turn 1 must be an object with "from"'),
        (talk("alice:hi", "bob:hello"), "has no conversation in which gpt or assistant answers"),
    ],
)
def test_a_file_of_another_format_is_refused_before_anything_is_sent(tmp_path, record, words):
    (tmp_path / "data").write_text(json.dumps([talk(), record]).replace("[]},", "[]},\n"))
    with pytest.raises(StartupError) as caught:
        run_benchmark(BenchConfig("no server", dataset_name="sharegpt", dataset_path=tmp_path / "data"))
    assert words in str(caught.value)
