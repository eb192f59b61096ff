"""The Parser service with dialects: alone, and with streams that compete."""

import json
import subprocess
import tempfile

import grpc
import pytest

from farspan.checkpoint.vocabulary import Vocabulary
from farspan.parser_service.server.output_stream import CHARS_PER_TURN
from farspan.parser_service.server.session import ParseSession
from farspan.parser_service.stream_parser import StreamParser
from farspan.protos.v1.common_pb2 import Tool
from farspan.protos.v1.inference_pb2 import ChoiceDelta
from farspan.protos.v1.parser_pb2 import ParseRequest, ParseSettings, ParseStream, ParseText
from farspan.protos.v1.parser_pb2_grpc import ParserStub
from farspan.rpc.channels import CHANNEL_OPTIONS
from farspan.services.api.deltas import join_output
from tests.support.server import FARSPAN, clean_env

HERMES = ParseSettings(dialect="hermes")
FILE = "x = 1\n" * 175_000
LONG_CALL = f"<tool_call>{json.dumps({'name': 'write', 'arguments': {'text': FILE}})}</tool_call>"


@pytest.fixture(scope="module")
def parser():
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix:{folder}/parser"
        process = subprocess.Popen([*FARSPAN, "parser", "--listen", address], env=clean_env())
        try:
            with grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel:
                grpc.channel_ready_future(channel).result(60)
                yield ParserStub(channel)
        finally:
            process.terminate()
            process.wait(60)


def whole(stream_id, text, parsing=HERMES, **settings):
    opened = ParseStream(id=stream_id, parsing=parsing, **settings)
    return ParseRequest(open=[opened], texts=[ParseText(stream_id=stream_id, text=text)], finish=[stream_id])


def deltas_of(parser, *requests):
    return [delta for response in parser.Parse(iter(requests), timeout=120) for delta in response.deltas]


def test_each_stream_has_its_own_dialect_and_tools(parser):
    text = "why</think>So.<tool_call>f<arg_key>n</arg_key><arg_value>7</arg_value></tool_call>"
    tools = [Tool(name="f", parameters_json='{"properties": {"n": {"type": "integer"}}}')]
    typed, untyped, stopped = deltas_of(
        parser,
        whole(1, text, ParseSettings(dialect="glm47", tools=tools, starts_in_reasoning=True)),
        whole(2, text, ParseSettings(dialect="glm")),
        whole(3, "a long story", stop=["a long st", "on"]),
    )
    assert (typed.reasoning, typed.content, typed.tool_calls[0].complete) == ("why", "So.", True)
    assert [json.loads(delta.tool_calls[0].arguments_json) for delta in (typed, untyped)] == [{"n": 7}, {"n": "7"}]
    assert (stopped.content, stopped.matched_stop) == ("a l", "on")


def test_bad_streams_are_refused_by_name_and_alone(parser):
    deltas = deltas_of(
        parser,
        whole(1, "a", ParseSettings(dialect="klingon")),
        whole(2, "a", ParseSettings(dialect="glm", tools=[Tool(name="f", parameters_json="{")])),
        ParseRequest(open=[ParseStream(id=3)], stream_ids=[3], token_counts=[1], token_ids=[5]),
        whole(4, "fine"),
    )
    for delta, cause in zip(deltas, ["klingon", "tool 'f'", "tokenizer"], strict=False):
        assert delta.finished and cause in delta.failure.message
    assert deltas[3].content == "fine"


def test_a_short_stream_overtakes_a_megabyte_argument(parser):
    request = whole(1, LONG_CALL)
    request.MergeFrom(whole(2, "short"))
    deltas = deltas_of(parser, request)
    assert [(delta.stream_id, delta.finished) for delta in deltas[:2]] == [(1, False), (2, True)]
    pieces = [call.arguments_json for delta in deltas for call in delta.tool_calls]
    assert json.loads("".join(pieces)) == {"text": FILE} and max(map(len, pieces)) < 2 * CHARS_PER_TURN


def test_a_stream_that_comes_later_waits_one_turn_and_cancelling_frees_the_backlog():
    session = ParseSession(None, None)
    session.accept(whole(1, LONG_CALL))
    session.next_response()
    session.accept(whole(2, "short"))
    assert session.next_response().deltas[1].finished
    assert session.backlog_chars == len(LONG_CALL) - 2 * CHARS_PER_TURN
    session.accept(ParseRequest(cancel=[1]))
    assert (session.backlog_chars, session.has_work) == (0, False)


def drained(session, **request):
    session.accept(ParseRequest(**request))
    deltas = []
    while session.has_work:
        deltas += session.next_response().deltas
    return deltas


def test_a_replayed_stream_goes_on_from_any_token():
    vocabulary = Vocabulary([bytes([byte]) for byte in range(256)], frozenset())
    call = json.dumps({"name": "write", "arguments": {"text": "é" * 130}}, ensure_ascii=False)
    tokens = list(f"<think>Hm</think>So. <tool_call>{call}</tool_call> THE END".encode())

    def read(count, num_replayed=0):
        opened = ParseStream(id=1, parsing=HERMES, stop=["THE END"], num_replayed_tokens=num_replayed)
        session = ParseSession(vocabulary, None)
        return drained(session, open=[opened], stream_ids=[1], token_counts=[count], token_ids=tokens[:count])

    def summary(deltas):
        joined = ChoiceDelta()
        join_output(deltas, joined)
        num_ids = sum(bool(call.id) for delta in deltas for call in delta.tool_calls)
        joined.tool_calls[0].ClearField("id")
        counts = [sum(getattr(delta, name) for delta in deltas) for name in ("num_tokens", "num_reasoning_tokens")]
        return joined, num_ids, counts, deltas[-1].matched_stop

    expected = summary(read(len(tokens)))
    assert (expected[0].reasoning, expected[1], expected[2][0], expected[3]) == ("Hm", 1, len(tokens), "THE END")
    for cut in range(1, len(tokens)):
        assert summary(read(cut) + read(len(tokens), cut)) == expected


def test_a_stream_that_breaks_the_parser_fails_alone(monkeypatch):
    monkeypatch.setattr(StreamParser, "finish", None)
    opened = [ParseStream(id=1, parsing=HERMES), ParseStream(id=2)]
    texts = [ParseText(stream_id=number, text="hi") for number in (1, 2)]
    broken, whole = drained(ParseSession(None, None), open=opened, texts=texts, finish=[1, 2])
    assert (broken.finished, broken.failure.code, whole.content) == (True, grpc.StatusCode.INTERNAL.value[0], "hi")
