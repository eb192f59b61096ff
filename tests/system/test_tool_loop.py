"""Granite behind `farspan serve`, calling tools."""

import json

import agents
import anthropic
import openai
import pytest

from farspan.protos.v1.common_pb2 import FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS
from farspan.services.cli.commands import DEFAULT_MODEL
from farspan.services.client import Client
from tests.support.server import serve

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": PARAMETERS}
OPTIONS = {"model": DEFAULT_MODEL, "tools": [{"type": "function", "function": FUNCTION}], "temperature": 0}
QUESTION = [{"role": "user", "content": "What is the weather in Oslo right now?"}]
RESULT = '{"temperature": "17 C", "sky": "cloudy"}'


@pytest.fixture(scope="module")
def server():
    with serve(DEFAULT_MODEL, "--max-model-len=1K", "--kv-cache-memory-bytes=256M") as server:
        yield server


@pytest.fixture
def sdk(server):
    with openai.OpenAI(base_url=f"{server.http_url}/v1", api_key="none", max_retries=0) as sdk:
        yield sdk


def test_the_openai_client_completes_a_tool_loop(sdk):
    (choice,) = sdk.chat.completions.create(messages=QUESTION, max_tokens=60, **OPTIONS).choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
    assert choice.finish_reason == "tool_calls" and not (choice.message.content or "").strip()
    history = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    chunks = sdk.chat.completions.create(messages=history, max_tokens=40, stream=True, **OPTIONS)
    assert "17" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


@pytest.mark.parametrize("is_streamed", [False, True])
async def test_openai_agents_completes_a_tool_loop_with_its_defaults(server, is_streamed):
    cities = []

    @agents.function_tool
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        return RESULT

    agents.set_tracing_disabled(True)  # it would send traces to OpenAI
    async with openai.AsyncOpenAI(base_url=f"{server.http_url}/v1", api_key="none", max_retries=0) as sdk:
        model, settings = agents.OpenAIResponsesModel("any", sdk), agents.ModelSettings(temperature=0, max_tokens=60)
        agent = agents.Agent("helper", model=model, model_settings=settings, tools=[get_weather])
        if is_streamed:
            result = agents.Runner.run_streamed(agent, QUESTION)
            assert "run_item_stream_event" in {event.type async for event in result.stream_events()}
        else:
            result = await agents.Runner.run(agent, QUESTION)
    assert cities == ["Oslo"] and "17" in result.final_output


def test_the_anthropic_client_completes_a_tool_loop_from_the_cache(server):
    tool = {"name": FUNCTION["name"], "description": FUNCTION["description"], "input_schema": PARAMETERS}
    options = {"model": "any", "max_tokens": 60, "tools": [tool], "extra_body": {"temperature": 0}}
    with anthropic.Anthropic(base_url=server.http_url, api_key="none", max_retries=0) as sdk:
        with sdk.messages.stream(messages=QUESTION, **options) as stream:
            message = stream.get_final_message()
        (call,) = message.content
        assert (message.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Oslo"})
        result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
        history = [*QUESTION, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
        answer = sdk.messages.create(messages=history, **options)
    assert "17" in answer.content[0].text and answer.usage.cache_read_input_tokens >= 128


def test_a_grpc_client_completes_a_tool_loop_with_a_forced_call(server):
    with Client(server.grpc_address) as client:
        (choice,) = client.chat(QUESTION, max_tokens=60, tool_choice="required", **OPTIONS).choices
        (call,) = choice.tool_calls
        assert json.loads(call.arguments_json) == {"city": "Oslo"} and choice.finish_reason == FINISH_REASON_TOOL_CALLS
        made = {"id": call.id, "function": {"name": call.name, "arguments": call.arguments_json}}
        history = [*QUESTION, {"role": "assistant", "tool_calls": [made]}, {"role": "tool", "content": RESULT}]
        (answer,) = client.chat(history, max_tokens=60, tool_choice="none", **OPTIONS).choices
        assert "17" in answer.content and answer.finish_reason == FINISH_REASON_STOP


def test_every_choice_fits_the_response_format_and_a_bad_one_is_refused_before_streaming(sdk):
    def ask(schema, **options):
        form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        return sdk.chat.completions.create(model=DEFAULT_MODEL, messages=QUESTION, response_format=form, **options)

    schema = {"properties": {"sky": {"enum": ["clear", "grey"]}}, "required": ["sky"]}
    for choice in ask(schema, n=3, seed=1, max_tokens=100).choices:
        assert json.loads(choice.message.content) in ({"sky": "clear"}, {"sky": "grey"})
    with pytest.raises(openai.BadRequestError) as caught:
        ask({"type": "string", "pattern": "("}, stream=True)
    assert caught.value.param == "response_format"
