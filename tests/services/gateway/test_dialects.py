"""Dialects whose markup is special tokens, through the whole stack."""

import re

import pytest

from farspan.checkpoint.vocabulary import Vocabulary
from farspan.parser_service.engine.dialects import get_dialect
from farspan.protos.v1.common_pb2 import FINISH_REASON_TOOL_CALLS
from farspan.services.api.deltas import ReplyJoiner
from tests.support.agents import CHAT_TOOL, last_prompt, post
from tests.support.family_templates import HARMONY, HY3, MISTRAL, write_family
from tests.support.scripted import PAUSE, scripted_stack

QUESTION = [{"role": "user", "content": "Weather?"}]
NEXT = "<|end|><|start|>assistant"


def token_ids(folder, text):
    vocabulary = Vocabulary.load(folder)
    special = {vocabulary.token_bytes[index].decode(): index for index in vocabulary.special_ids}
    pieces = re.split(f"({'|'.join(map(re.escape, special))})", text)
    return [index for piece in pieces for index in ([special[piece]] if piece in special else piece.encode())]


@pytest.mark.parametrize(
    ("template", "name", "reply"),
    [
        (
            HARMONY,
            "openai",
            f"<|channel|>analysis<|message|>Hm{NEXT}<|channel|>commentary<|message|>So.{NEXT}@<|call|>",
        ),
        (MISTRAL, "mistral", "Hm[/THINK]So.@</s>"),
        (HY3, "hy_v3:v1", "Hm</think:v1>So.@<eos:v1>"),
    ],
    ids=["harmony", "mistral", "hy3"],
)
async def test_a_call_survives_the_loss_of_the_parser(tmp_path, template, name, reply):
    folder = write_family(tmp_path, template)
    script = token_ids(folder, reply.replace("@", get_dialect(name).write_calls([("weather", {"city": "Bodø"})])))
    cut = script.index("ø".encode()[1])
    async with scripted_stack(folder, failover_timeout_s=60) as stack:
        assert (await stack.client.model_info()).dialect == name
        stack.worker.script, stack.worker.is_paused = [*script[:cut], PAUSE, *script[cut:]], True
        joiner, num_tokens = ReplyJoiner(), 0
        options = {"tools": [CHAT_TOOL], "reasoning_effort": "low", "return_token_ids": True}
        async for message in stack.client.chat_stream(QUESTION, **options):
            num_tokens += sum(len(delta.token_ids) for delta in message.choices)
            joiner.add(message)
            if num_tokens == cut and stack.worker.is_paused:
                await stack.stop("parser")
                stack.worker.resume()
                await stack.start("parser")
    (choice,) = joiner.whole().choices
    assert (choice.reasoning, choice.content, choice.finish_reason) == ("Hm", "So.", FINISH_REASON_TOOL_CALLS)
    assert [(call.name, call.arguments_json) for call in choice.tool_calls] == [("weather", '{"city": "Bodø"}')]


async def test_every_protocol_sets_the_effort_and_turns_thinking_off(tmp_path):
    folder = write_family(tmp_path, HY3)
    chat, responses = {"messages": QUESTION, "max_tokens": 9}, {"input": QUESTION}
    async with scripted_stack(folder) as stack:
        stack.worker.script = token_ids(folder, "a<eos:v1>")
        for path, body, level in [
            ("chat/completions", chat | {"reasoning_effort": "minimal"}, "low"),
            ("chat/completions", chat | {"thinking": {"type": "enabled"}}, "high"),
            ("responses", responses | {"reasoning": {"effort": "medium"}}, "high"),
            ("responses", responses | {"reasoning": {"effort": "none"}}, "no_think"),
            ("messages", chat | {"output_config": {"effort": "low"}}, "low"),
            ("messages", chat | {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "high"),
            ("messages", chat | {"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}, "no_think"),
        ]:
            status, reply = await post(stack, f"/v1/{path}", {"model": "tiny", **body})
            assert status == 200 and last_prompt(stack, folder).startswith(f"effort {level}"), (body, reply)
