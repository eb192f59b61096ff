"""Stop strings beside reasoning, and the places of calls, under any chunking and after a replay."""

import random

import pytest

from farspan.checkpoint.vocabulary import Vocabulary
from farspan.parser_service.engine.dialects import DIALECTS
from farspan.parser_service.server.lead import MAX_LEAD_LENGTH
from farspan.parser_service.server.session import ParseSession
from farspan.protos.v1.parser_pb2 import ParseRequest, ParseSettings, ParseStream, ParseText
from tests.support.parsing import at_random

BYTES = Vocabulary([bytes([byte]) for byte in range(256)], frozenset())
CALL = DIALECTS["hermes"].write_calls([("f", {"a": "b"})])


def deltas_of(pieces, stop, parsing, vocabulary=BYTES, finish=True, **settings):
    """Each piece is text or token ids, and is answered before the next is sent."""
    requests = [ParseRequest(open=[ParseStream(id=1, stop=stop, parsing=parsing, **settings)])]
    for piece in pieces:
        if isinstance(piece, str):
            requests.append(ParseRequest(texts=[ParseText(stream_id=1, text=piece)]))
        else:
            requests.append(ParseRequest(stream_ids=[1], token_counts=[len(piece)], token_ids=piece))
    session, deltas = ParseSession(vocabulary, None), []
    for request in requests + [ParseRequest(finish=[1])] * finish:
        session.accept(request)
        while session.has_work:
            deltas += session.next_response().deltas
    assert session.backlog_chars == 0
    return deltas


def total(deltas, field):
    return sum(getattr(delta, field) for delta in deltas)


def summary(deltas):
    offsets = [call.content_offset for delta in deltas for call in delta.tool_calls if call.id]
    reasoning, content = ("".join(getattr(delta, field) for delta in deltas) for field in ("reasoning", "content"))
    return reasoning, content, deltas[-1].matched_stop, offsets


def read_every_way(text, stop, **settings):
    """The summary and the count of tokens read, which text, tokens, and a replay from any token must agree on."""
    parsing, tokens, rng = ParseSettings(**{"dialect": "hermes"} | settings), list(text.encode()), random.Random(text)
    whole = deltas_of([tokens], stop, parsing)
    for pieces in ([text], text, at_random(text, rng), at_random(tokens, rng)):
        assert summary(deltas_of(pieces, stop, parsing)) == summary(whole)
    for cut in range(len(tokens)):
        deltas = deltas_of([tokens[:cut]], stop, parsing, finish=False)
        if not any(delta.finished for delta in deltas):
            deltas += deltas_of([tokens], stop, parsing, num_replayed_tokens=total(deltas, "num_tokens"))
        assert summary(deltas) == summary(whole)
        assert all(total(deltas, field) == total(whole, field) for field in ("num_tokens", "num_reasoning_tokens"))
    return summary(whole), total(whole, "num_tokens")


@pytest.mark.parametrize(
    ("text", "stop", "settings", "reasoning", "content", "unread"),
    [
        ("<think>a END b</think>c END d", "END", {}, "a END b", "c ", " d"),
        ("a END b</think>c END d", "END", {"starts_in_reasoning": True}, "a END b", "c ", " d"),
        ("<think>a END</think>c END d", "END", {"reasoning_only": True}, "a END", "c ", " d"),
        ("\n<think>a\n</think>b\nc", "\n", {}, "a\n", "b", "c"),
        ("<think>a</think>b > c", ">", {}, "a", "b ", " c"),
        ("</think>b > c", ">", {}, "", "b ", " c"),
        ("<think>a</think>b>bc", ">b", {}, "a", "b", "c"),
        ("<think>a</think>bc", "b", {}, "a", "", "c"),
        ("\n\nNo reasoning", "\n", {}, "", "", "\nNo reasoning"),
        ("<thin air", "th", {}, "", "<", "in air"),
        ("<thi", "th", {}, "", "<", "i"),
        ("<think>a END b", "END", {"starts_in_content": True}, "", "<think>a ", " b"),
        ("<think>a END b", "END", {"dialect": "granite"}, "", "<think>a ", " b"),
        ("<|channel>thought\na\n<channel|>b\nc", "\n", {"dialect": "gemma4"}, "a\n", "b", "c"),
        ("<|channel>tt<channel|>btc", "t", {"dialect": "gemma4"}, "tt", "b", "c"),
    ],
)
def test_a_stop_string_applies_only_after_the_reasoning(text, stop, settings, reasoning, content, unread):
    assert read_every_way(text, [stop], **settings) == ((reasoning, content, stop, []), len(text) - len(unread))


def test_a_stop_string_applies_in_a_call_that_ends_the_reasoning():
    assert read_every_way("<think>b" + CALL, ["b"])[0] == ("b", "", "b", [0])


def test_reasoning_that_never_ends_is_not_stopped():
    assert read_every_way("<think>a END", ["END", "END!"])[0] == ("a END", "", "", [])


def test_one_token_may_end_the_reasoning_and_complete_a_stop_string():
    vocabulary = Vocabulary([b"<think>", b"a.", b".</think>b.c"], frozenset())
    deltas = deltas_of([[0, 1, 2, 1]], ["."], ParseSettings(dialect="hermes"), vocabulary)
    assert (summary(deltas), total(deltas, "num_tokens")) == (("a..", "b", ".", []), 3)


def test_endless_whitespace_does_not_put_off_a_stop_string_for_ever():
    deltas = deltas_of("\n" * MAX_LEAD_LENGTH, ["\n"], ParseSettings(dialect="hermes"), finish=False)
    assert deltas[-1].matched_stop == "\n"


@pytest.mark.parametrize("stop", [[], ["🙂!"]])
def test_a_call_has_the_length_of_the_content_before_it(stop):
    text = f"<think>hm</think>\n{CALL}é🙂{CALL}\n{CALL}and{CALL}."
    assert read_every_way(text, stop)[0] == ("hm", "é🙂\nand.", "", [0, 2, 2, 6])


HARMONY = "<|channel|>analysis<|message|>a plan<|end|><|start|>assistant<|channel|>final<|message|>Yes, and no"


@pytest.mark.parametrize("start", [0, HARMONY.rindex("<|channel|>")])
@pytest.mark.parametrize("as_tokens", [False, True])
def test_stop_strings_do_not_apply_to_the_headers_before_an_answer(start, as_tokens):
    text = HARMONY[start:]
    for pieces in ([text], text):
        deltas = deltas_of([list(it.encode()) if as_tokens else it for it in pieces], ["an"], {"dialect": "openai"})
        assert "".join(delta.content for delta in deltas) == "Yes, "
        assert "".join(delta.reasoning for delta in deltas) == "a plan" * (not start)
