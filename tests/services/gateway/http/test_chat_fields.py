"""Fields of Chat Completions that MiniMax's and OpenAI's newer clients send."""

import pytest

from tests.support.agents import CHAT_TOOL, REPLY, last_prompt, post, written
from tests.support.byte_tokenizer import END

PATH = "/v1/chat/completions"
QUESTION = {"role": "user", "content": "Weather?"}
SHELL = {"type": "custom", "custom": {"name": "shell", "description": "Runs it."}}


async def prompt_of(m3, folder, *history, **fields):
    m3.worker.script = [END]
    status, body = await post(m3, PATH, {"messages": [QUESTION, *history], **fields})
    assert status == 200, body
    return last_prompt(m3, folder)


async def test_minimaxs_switch_is_the_thinking_mode(m3, m3_folder):
    prompts = [
        {await prompt_of(m3, m3_folder, **it) for it in ({"thinking": {"type": mode}}, {"thinking_mode": mode})}
        for mode in ("enabled", "disabled")
    ]
    assert list(map(len, prompts)) == [1, 1] and prompts[0] != prompts[1]


@pytest.mark.parametrize(
    "form",
    [
        {"reasoning_details": [{"type": "reasoning.text", "text": "Try "}, {"type": "reasoning.text", "text": "it."}]},
        {"reasoning_details": [{"type": "reasoning.encrypted", "data": "x"}, {"summary": "Try it."}]},
        {"content": [{"type": "thinking", "thinking": "Try it."}, {"type": "text", "text": "No."}]},
    ],
)
async def test_past_reasoning_reaches_the_prompt_in_every_form(m3, m3_folder, form):
    answer = {"role": "assistant", "content": "No."}
    expected = await prompt_of(m3, m3_folder, answer | {"reasoning": "Try it."}, QUESTION)
    assert await prompt_of(m3, m3_folder, answer | form, QUESTION) == expected and "Try it." in expected


async def test_strict_is_shown_only_if_it_was_written(m3, m3_folder):
    loose = CHAT_TOOL | {"function": CHAT_TOOL["function"] | {"strict": False}}
    assert '"strict": false' in await prompt_of(m3, m3_folder, tools=[loose])
    assert "strict" not in await prompt_of(m3, m3_folder, tools=[CHAT_TOOL])


async def test_a_custom_tool_takes_text_and_can_be_the_only_one_allowed(m3, m3_folder):
    m3.worker.script = [*written(("shell", {"input": 'echo "ø"'})), END]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [SHELL]}}
    request = {"model": "tiny", "messages": [QUESTION], "tools": [CHAT_TOOL, SHELL], "tool_choice": allowed}
    message = (await m3.chat.create(**request)).choices[0].message
    (streamed,) = [
        it
        async for chunk in await m3.chat.create(**request, stream=True)
        for it in chunk.choices[0].delta.tool_calls or ()
    ]
    assert message.tool_calls[0].custom.input == streamed.model_dump()["custom"]["input"] == 'echo "ø"'
    assert "weather" in last_prompt(m3, m3_folder) and "weather" not in m3.worker.grammars[-1].lark
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "ø"}
    assert '<input>echo "ø"</input>' in await prompt_of(m3, m3_folder, message.model_dump(), result, tools=[SHELL])


async def test_a_top_p_of_zero_is_greedy_and_reasoning_can_be_left_out(m3):
    m3.worker.script = REPLY
    _, body = await post(
        m3, PATH, {"messages": [QUESTION], "tools": [CHAT_TOOL], "top_p": 0, "include_reasoning": False}
    )
    assert m3.worker.requests[-1].sampling.temperature == 0
    assert body["choices"][0]["message"].keys() == {"role", "content", "tool_calls"}


async def test_a_final_message_is_continued_with_vllms_two_fields(m3, m3_folder):
    start = {"role": "assistant", "content": "One, two,"}
    prompt = await prompt_of(m3, m3_folder, start, continue_final_message=True, add_generation_prompt=False)
    assert prompt.endswith("One, two,")


@pytest.mark.parametrize("field", [{"best_of": 2}, {"web_search_options": {}}])
async def test_a_field_that_is_not_served_is_refused_by_name(m3, field):
    status, body = await post(m3, PATH, {"messages": [QUESTION], **field})
    assert (status, body["error"]["param"]) == (400, *field)
