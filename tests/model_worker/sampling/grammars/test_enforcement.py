"""Real llguidance on a random model, which writes JSON only if it is made to."""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import replace

import grpc
import numpy as np
import pytest

from farspan.checkpoint.vocabulary import Vocabulary
from farspan.model_worker.engine.request import FinishReason
from farspan.model_worker.models.registry import model_spec
from farspan.model_worker.sampling.grammars.compiler import Compiler
from farspan.model_worker.sampling.grammars.errors import GrammarError
from farspan.model_worker.sampling.grammars.library import GrammarLibrary, estimated_bytes
from farspan.model_worker.sampling.grammars.source import GrammarSource, ThinkingBudget
from farspan.model_worker.server.service import serve_engine
from farspan.protos.v1.worker_pb2 import Grammar, WorkerInput, WorkerRequest, WorkerSampling
from farspan.protos.v1.worker_pb2_grpc import WorkerStub
from tests.support.byte_tokenizer import END, write_byte_tokenizer
from tests.support.checkpoints import CONFIGS, write_config
from tests.support.engines import answers, random_tokens, seeded, small_engine

VOCAB_SIZE = model_spec(CONFIGS["m3_short"]).vocab_size
LARK = r'start: "[" WORD ("," " "? WORD){3} "]"' + "\n" + r'WORD: /"(yes|no|maybe)"/'
SOURCE = GrammarSource(LARK)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_byte_tokenizer(write_config(tmp_path_factory.mktemp("model"), CONFIGS["m3_short"]))


@pytest.fixture(scope="module")
def requests(folder):
    """The odd ones have the grammar. Each soon needs a second page."""
    grammar = Compiler(Vocabulary.load(folder), VOCAB_SIZE, ()).compile(SOURCE)
    settings = {"max_tokens": 50, "stop_token_ids": (END,), "frequency_penalty": 0.1}
    return [seeded(n, random_tokens(120, n), grammar=grammar if n % 2 else None, **settings) for n in range(6)]


@pytest.fixture(scope="module")
def expected(folder, requests):
    engine = small_engine(folder)
    return {request.id: answers(engine.generate([request]))[request.id] for request in requests}


def test_constrained_output_fits_the_schema_and_stops(expected):
    replies = [json.loads(bytes(expected[number][0][:-1])) for number in (1, 3, 5)]
    assert all(len(reply) == 4 and set(reply) <= {"yes", "no", "maybe"} for reply in replies)
    assert {expected[number][2] for number in (1, 3, 5)} == {FinishReason.STOP} and replies[0] != replies[1]


@pytest.mark.parametrize("overlap", [False, True])
def test_batching_preemption_and_overlap_change_nothing(folder, requests, expected, overlap):
    outputs = small_engine(folder, num_pages=5, overlap=overlap).generate(requests)
    assert any(outputs[number].num_preemptions for number in (1, 3, 5))
    assert answers(outputs) == expected


def test_a_resumed_request_continues_in_its_grammar_and_one_outside_it_fails_alone(folder, requests, expected):
    tokens, engine = expected[1][0], small_engine(folder, overlap=True)
    resumed = [replace(requests[1], id=cut, generated_ids=tokens[:cut]) for cut in (1, 7, len(tokens) - 1)]
    outputs = engine.generate([*resumed, replace(requests[1], id="astray", generated_ids=list(b"oops"))])
    assert outputs.pop("astray").finish_reason is FinishReason.SAMPLING_FAILED
    assert all(output.token_ids == tokens[cut:] for cut, output in outputs.items())


@pytest.mark.parametrize("overlap", [False, True])
def test_a_grammar_that_allows_no_token_is_the_requests_own_fault(folder, requests, overlap):
    needs_a_stop_token = replace(requests[1], params=replace(requests[1].params, stop_token_ids=(ord("["),)))
    assert (
        small_engine(folder, overlap=overlap).generate([needs_a_stop_token])[1].finish_reason
        is FinishReason.GRAMMAR_DEAD_END
    )


async def test_a_thinking_budget_gives_the_same_reply_when_resumed_or_drafted(folder):
    source = GrammarSource(thinking_budget=ThinkingBudget(9, b"", b"</think>"))
    grammar = await GrammarLibrary(str(folder), VOCAB_SIZE).get(source)
    bias = dict.fromkeys(b"ab", 100)
    request = seeded(0, [*b"ab" * 20, *b"</think>ab"], grammar=grammar, max_tokens=24, logit_bias=bias)
    tokens = small_engine(folder).generate([request])[0].token_ids
    assert re.fullmatch(b"[ab]{9}</think>[ab]{7}", bytes(tokens))
    engine = small_engine(
        folder, speculative_config='{"method": "ngram", "num_speculative_tokens": 4, "adaptive": false}'
    )
    outputs = engine.generate([replace(request, id=cut, generated_ids=tokens[:cut]) for cut in (0, 8, 9, 12, 17)])
    assert all(output.token_ids == tokens[cut:] for cut, output in outputs.items())
    assert outputs[0].num_accepted_tokens


def test_a_structural_tag_from_an_older_preprocessor_is_enforced(folder):
    def text(value):
        return {"type": "const_string", "value": value}

    def allows(output):
        matcher, bits = grammar.start([END]), np.zeros(-(-VOCAB_SIZE // 32), "<i4")
        return all(map(matcher.accept, output)) and (matcher.fill(bits) or bits[END // 32] >> END % 32 & 1)

    raw = {"type": "sequence", "elements": [text("<s>"), {"type": "any_text", "excludes": ["</s>"]}, text("</s>")]}
    number = {"type": "json_schema", "json_schema": {"type": "integer"}, "style": "json", "source": "tools"}
    call = {"type": "sequence", "elements": [{"type": "optional", "content": raw}, number, text("</call>")]}
    compiler = Compiler(Vocabulary.load(folder), VOCAB_SIZE, ())
    grammar = compiler.compile(GrammarSource(format_json=json.dumps({"type": "dispatch", "rules": [["<call>", call]]})))
    assert allows(b"a <call><s>b</ <</s>1</call> c<call>2</call>") and not allows(b"<call>x</call>")
    for unread in ("", "[]", json.dumps(number | {"style": "gemma"})):
        with pytest.raises(GrammarError):
            compiler.compile(GrammarSource(format_json=unread))


@pytest.mark.parametrize("overlap", [False, True])
def test_a_costly_mask_holds_up_only_its_own_request(folder, requests, expected, overlap):
    grammar, other_has_ended = requests[1].params.grammar, threading.Event()

    class Costly:
        is_slow = False

        def start(self, stop_token_ids):
            self.matcher, self.num_masks = grammar.start(stop_token_ids), 0
            self.accept = self.matcher.accept
            return self

        def fill(self, bits):
            self.num_masks += 1
            end_s = time.thread_time() + 0.01
            while self.num_masks == 1 and time.thread_time() < end_s:
                pass
            assert self.num_masks == 1 or other_has_ended.wait(30)
            self.matcher.fill(bits)

    engine, tokens = small_engine(folder, overlap=overlap), {0: [], 1: []}
    engine.add(replace(requests[1], params=replace(requests[1].params, grammar=Costly())))
    engine.add(requests[0])
    while engine.has_work:
        for output in engine.step():
            tokens[output.request_id] += output.token_ids
            if output.finish_reason:
                other_has_ended.set()
    assert tokens == {number: expected[number][0] for number in tokens}


def test_a_vast_grammar_gives_the_same_reply_with_its_masks_made_on_threads(folder, requests, expected):
    unused = "".join(f'\nT{number}: "{number}"' for number in range(1001))
    grammar = Compiler(Vocabulary.load(folder), VOCAB_SIZE, ()).compile(GrammarSource(LARK + unused))
    request = replace(requests[1], params=replace(requests[1].params, grammar=grammar))
    assert grammar.start([END]).is_slow and answers(small_engine(folder).generate([request]))[1] == expected[1]


async def test_other_requests_run_while_a_grammar_compiles(folder, monkeypatch):
    may_compile, compiled, compile_now = threading.Event(), [], Compiler.compile

    def compile_later(self, source):
        may_compile.wait(120)
        compiled.append(source)
        return compile_now(self, source)

    def request(number, **fields):
        sampling = WorkerSampling(top_p=1, repetition_penalty=1, max_tokens=3, stop_token_ids=[END])
        return WorkerRequest(id=number, prompt_token_ids=b"\5\0\0\0", sampling=sampling, **fields)

    monkeypatch.setattr(Compiler, "compile", compile_later)
    with tempfile.TemporaryDirectory() as sockets:
        address, stop, grammar = f"unix:{sockets}/worker", asyncio.Event(), Grammar(lark=LARK)
        serving = asyncio.create_task(
            serve_engine(small_engine(folder), GrammarLibrary(str(folder), VOCAB_SIZE), address, stop)
        )
        await asyncio.sleep(0)
        async with grpc.aio.insecure_channel(address) as channel:
            await channel.channel_ready()
            added = [request(1, grammar=grammar), request(2, grammar=grammar), request(3, grammar=grammar), request(4)]
            ended = []
            async for message in WorkerStub(channel).Run(iter([WorkerInput(add=added, cancel=[3])])):
                ended += [end.request_id for end in message.ends if end.finish_reason]
                if ended:
                    may_compile.set()
            assert ended == [4, 1, 2] and compiled == [SOURCE]
            with pytest.raises(grpc.RpcError, match="tools cannot be enforced"):
                bad = Grammar(lark="start: /(/", source="tools")
                await WorkerStub(channel).CompileGrammar(bad)
        stop.set()
        await serving


async def test_slow_compilations_keep_no_other_waiting_and_a_refusal_stays_out_of_the_log(folder, monkeypatch, caplog):
    may_compile, compile_now, library = threading.Event(), Compiler.compile, GrammarLibrary(str(folder), VOCAB_SIZE)
    monkeypatch.setattr(
        Compiler, "compile", lambda self, it: (it == SOURCE or may_compile.wait(60)) and compile_now(self, it)
    )
    slow = [asyncio.create_task(library.get(GrammarSource(f"start: /(private{n}/"))) for n in range(4)]
    await asyncio.sleep(0)
    assert await library.get(SOURCE) and not any(task.done() for task in slow)
    slow.pop().cancel()
    may_compile.set()
    assert all(isinstance(it, GrammarError) for it in await asyncio.gather(*slow, return_exceptions=True))
    assert "private" not in caplog.text


async def test_the_cache_drops_the_least_recently_used_grammar(folder):
    a, b, c = (GrammarSource(f'start: "{letter}"') for letter in "abc")
    size = estimated_bytes(a)
    library = GrammarLibrary(str(folder), VOCAB_SIZE, max_bytes=int(2.5 * size))
    first_a, first_b, _, _ = [await library.get(source) for source in (a, b, a, c)]
    assert await library.get(a) is first_a and await library.get(b) is not first_b


@pytest.mark.slow
def test_the_engine_imports_no_grpc_and_the_worker_no_transformers():
    code = (
        "import sys, farspan.model_worker.startup.build_engine;"
        "assert not {'grpc', 'google.protobuf'} & set(sys.modules);"
        "import farspan.model_worker.server.service; assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_a_fault_of_the_compiler_is_the_workers_and_its_text_stays_in_the_log(folder, monkeypatch, caplog):
    monkeypatch.setattr(Compiler, "compile", lambda *_: {}["private"])
    sampling, grammar = WorkerSampling(top_p=1, repetition_penalty=1, max_tokens=3), Grammar(lark=LARK)
    request = WorkerRequest(id=1, prompt_token_ids=b"\5\0\0\0", sampling=sampling, grammar=grammar)
    with tempfile.TemporaryDirectory() as sockets:
        address, stop, library = f"unix:{sockets}/worker", asyncio.Event(), GrammarLibrary(str(folder), VOCAB_SIZE)
        serving = asyncio.create_task(serve_engine(small_engine(folder), library, address, stop))
        async with grpc.aio.insecure_channel(address) as channel:
            call = WorkerStub(channel).Run(iter([WorkerInput(add=[request])]), wait_for_ready=True)
            (end,) = [end async for message in call for end in message.ends]
        stop.set()
        await serving
    assert end.failure.code == grpc.StatusCode.INTERNAL.value[0]
    assert "private" not in end.failure.message and "private" in caplog.text
