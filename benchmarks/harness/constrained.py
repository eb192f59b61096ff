"""One request's rules, grammar, parser and checks with no model or socket. The caller writes the output."""

import threading
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farspan.checkpoint.vocabulary import Vocabulary
from farspan.model_worker.sampling.grammars.compiler import Compiler
from farspan.model_worker.sampling.grammars.thinking import BudgetedGrammar
from farspan.model_worker.sampling.params import Grammar, Matcher
from farspan.model_worker.server.codec import decode_grammar
from farspan.parser_service.engine.dialects import get_dialect
from farspan.parser_service.server.session import ParseSession
from farspan.protos.v1.inference_pb2 import ChoiceDelta
from farspan.protos.v1.parser_pb2 import ParseDelta, ParseRequest
from farspan.protos.v1.preprocessor_pb2 import PrepareRequest
from farspan.services.api.deltas import join_output
from farspan.services.api.json_fields import Fields
from farspan.services.api.openai_json import chat_request
from farspan.services.preprocessor.chat.thinking import ChatPrompt
from farspan.services.preprocessor.grammars.reply import Reasoning
from farspan.services.preprocessor.output_rules import chat_rules

# Every byte, then some markup as tokens of their own, then the stop token.
MARKUP = ["</parameter>", "\n</parameter>", "]<]minimax[>[", "]<]minimax[>[</", "</arg_value>", '<|"|>', '",', '"}']
MARKUP += ["</think>", "</mm:think>", "<channel|>"]
TOKENS = [bytes([byte]) for byte in range(256)] + [text.encode() for text in MARKUP] + [b"<end>"]
STOP = len(TOKENS) - 1
VOCABULARY = Vocabulary(TOKENS, frozenset({STOP}))


@cache
def _compiler() -> Compiler:
    return Compiler(VOCABULARY, len(TOKENS), ())


def allowed(matcher: Matcher) -> NDArray[np.uint8]:
    """1 for each token that may come next."""
    bits = np.zeros(-(-len(TOKENS) // 32), "<i4")
    matcher.fill(bits)
    return np.unpackbits(bits.view(np.uint8), bitorder="little")[: len(TOKENS)]


@dataclass(frozen=True, slots=True)
class Parsed:
    choice: ChoiceDelta
    error: str  # of the final check


class Constrained:
    """A chat request with the fields in `body`. Raises as the preprocessor or the worker would."""

    def __init__(self, body: dict[str, Any], dialect: str = "granite", reasoning: Reasoning = Reasoning.NONE) -> None:
        chat = chat_request(Fields({"messages": [], **body}))
        request = PrepareRequest(
            conversation=chat.conversation,
            response_format=chat.response_format,
            single_tool_call=body.get("parallel_tool_calls") is False,
            thinking_token_budget=body.get("thinking_token_budget"),
        )
        self.rules = chat_rules(request, get_dialect(dialect), ChatPrompt("", reasoning), ())
        source = decode_grammar(self.rules.grammar)
        self.grammar: Grammar | None = _compiler().compile(source) if source.lark else None
        if source.thinking_budget:
            self.grammar = BudgetedGrammar(self.grammar, source.thinking_budget, _compiler())

    def start(self) -> Matcher:
        assert self.grammar
        return self.grammar.start([STOP])

    def allows(self, text: str) -> bool:
        matcher = self.start()
        return all(map(matcher.accept, text.encode())) and bool(allowed(matcher)[STOP])

    def parse(self, text: str) -> Parsed:
        """What the parser makes of `text` and a stop token."""
        woken, token_ids, rules = threading.Event(), [*text.encode(), STOP], self.rules
        session = ParseSession(VOCABULARY, None, wake=woken.set)
        request = ParseRequest(stream_ids=[1], token_counts=[len(token_ids)], token_ids=token_ids, finish=[1])
        parsing = rules.parsing if rules.HasField("parsing") else None
        request.open.add(id=1, hidden_token_ids=[STOP], parsing=parsing, checks=rules.checks)
        session.accept(request)
        deltas: list[ParseDelta] = []
        while session.has_work or session.is_waiting:
            if session.has_work:
                deltas += session.next_response().deltas
            else:
                woken.wait()
                woken.clear()
                session.resume()
        join_output(deltas, choice := ChoiceDelta())
        return Parsed(choice, deltas[-1].failure.message)


def with_schema(schema: Any) -> dict[str, Any]:
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def with_forced_call(schema: Any, strict: bool = True) -> dict[str, Any]:
    """The tool is named f."""
    tool = {"function": {"name": "f", "parameters": schema, "strict": strict}}
    return {"tools": [tool], "tool_choice": {"function": {"name": "f"}}}
