"""Services come and go under running requests. The workers follow scripts, so each loss falls at a known token."""

import asyncio
import struct
import time
from contextlib import asynccontextmanager

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from farspan.common import limits
from farspan.parser_service.engine.dialects import DIALECTS
from farspan.protos.v1 import inference_pb2 as pb
from farspan.protos.v1 import worker_pb2
from farspan.protos.v1.media_pb2 import MediaItem
from farspan.rpc.channels import open_channel
from farspan.services.api.deltas import ReplyJoiner
from farspan.services.client import RequestError
from farspan.services.gateway.routing import crash_guard
from farspan.services.preprocessor.service import PreprocessorServicer
from tests.support.byte_tokenizer import END, THINK, UNTHINK, write_byte_tokenizer
from tests.support.scripted import HANG, PAUSE, scripted_stack, until

QUESTION = [{"role": "user", "content": "Weather?"}]
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}, "strict": True}}
CALLS = DIALECTS["minimax_m3"].write_calls([("weather", {"city": "Tromsø"}), ("weather", {"city": "Bodø"})]).encode()
REPLY = bytes([*b"Hm, so.", 0, *b"Let me see.", *CALLS, *b" THE END and more"])
SCRIPT = [THINK, *(token or UNTHINK for token in REPLY), END]
OPTIONS = {"tools": [TOOL], "n": 2, "seed": 3, "stop": "THE END", "logprobs": 2, "return_token_ids": True}
# In the reasoning, in markup, inside a character of an argument, and inside the stop string.
CUTS = [4, REPLY.index(b"weather"), REPLY.index("ø".encode()) + 2, REPLY.index(b"END") + 1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_byte_tokenizer(tmp_path_factory.mktemp("m3"))
    (folder / "config.json").write_text('{"model_type": "minimax_m3_vl"}')
    return folder


@asynccontextmanager
async def fleet(folder, script, num_workers=2, **settings):
    async with scripted_stack(folder, num_workers=num_workers, **{"failover_timeout_s": 60} | settings) as stack:
        for worker in stack.workers.values():
            worker.script = script
        yield stack


class Reader:
    def __init__(self, stream):
        self.num_tokens, self.call_ids = 0, []
        self.task = asyncio.create_task(self._read(stream))

    async def _read(self, stream):
        joiner = ReplyJoiner()
        async for message in stream:
            self.num_tokens += sum(len(delta.token_ids) for delta in message.choices)
            self.call_ids += [call.id for delta in message.choices for call in delta.tool_calls if call.id]
            joiner.add(message)
        return joiner.whole()


def without_ids(reply):
    reply.ClearField("id")
    for choice in reply.choices:
        for call in choice.tool_calls:
            call.ClearField("id")
    return reply


def busy(stack):
    (name,) = [name for name, worker in stack.workers.items() if worker.running]
    return name


async def restart(stack, name):
    await stack.stop(name)
    await stack.start(name)


async def health(stack):
    async with open_channel(stack.gateway.grpc_address) as channel:
        answer = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    async with stack.http.get("/health") as response:
        return answer.status == health_pb2.HealthCheckResponse.SERVING, response.status


@pytest.mark.parametrize("lost", ["worker", "parser", "both"])
@pytest.mark.slow
async def test_a_reply_is_undisturbed_wherever_a_service_is_lost(folder, lost):
    async with fleet(folder, SCRIPT) as stack:
        stack.workers["worker"].num_cached_tokens = stack.workers["worker1"].num_cached_tokens = 7
        expected = without_ids(await stack.client.chat(QUESTION, **OPTIONS))
        assert [len(choice.tool_calls) for choice in expected.choices] == [2, 2] and expected.choices[1].reasoning
        for cut in CUTS:
            await stack.ready(2)
            for worker in stack.workers.values():
                worker.script, worker.is_paused, worker.num_cached_tokens = [*SCRIPT], True, 7
                worker.script.insert(cut, PAUSE)
            reader = Reader(stack.client.chat_stream(QUESTION, **OPTIONS))
            await until(lambda: reader.num_tokens == 2 * cut)  # noqa: B023
            first = stack.workers[name := busy(stack)]
            if lost != "worker":
                await stack.stop("parser")
            for worker in stack.workers.values():
                worker.num_cached_tokens = 0
                if lost == "parser" or worker is not first:
                    worker.resume()
            if lost != "parser":
                await restart(stack, name)
            if lost != "worker":
                await stack.start("parser")
            reply = await reader.task
            assert len(reader.call_ids) == len(set(reader.call_ids)) == 4
            assert without_ids(reply) == expected
            if lost != "parser":
                (second,) = [worker for worker in stack.workers.values() if worker is not first]
                for before, after in zip(first.requests[-2:], second.requests[-2:], strict=True):
                    assert after.generated_token_ids == struct.pack(f"<{cut}i", *SCRIPT[:cut])
                    before.generated_token_ids, before.age_s = after.generated_token_ids, after.age_s
                    for ours, theirs in zip(before.forks, after.forks, strict=True):
                        assert theirs.generated_token_ids == after.generated_token_ids
                        ours.generated_token_ids = theirs.generated_token_ids
                    assert after == before and after.HasField("grammar")


@pytest.mark.parametrize("sign", ["silence", "stall"])
async def test_a_hung_worker_loses_its_streams_and_is_used_again_when_it_recovers(folder, sign):
    async with fleet(folder, [*b"ab", HANG], worker_timeout_s=2) as stack:
        reader = Reader(stack.client.generate_stream("q", return_token_ids=True))
        await until(lambda: reader.num_tokens == 2)
        hung = stack.workers[busy(stack)]
        for worker in stack.workers.values():
            worker.script = [*b"abcd"]
        if sign == "silence":
            hung.is_silent = True
        else:
            hung.state = worker_pb2.WORKER_STATE_STALLED
        assert (await reader.task).choices[0].content == "abcd"
        assert len(stack.gateway.pipeline.workers) == 1
        await until(lambda: not hung.running)
        hung.is_silent, hung.state = False, worker_pb2.WORKER_STATE_SERVING
        await stack.ready(2)


async def test_a_worker_that_dies_while_compiling_a_grammar_is_replaced(folder):
    async with fleet(folder, [*b"{}", END]) as stack:
        for worker in stack.workers.values():
            worker.compiles_grammars = False
        reply = asyncio.create_task(stack.client.generate("q", response_format={"type": "json_object"}))
        await until(lambda: any(worker.grammars for worker in stack.workers.values()))
        for name, worker in stack.workers.items():
            if worker.grammars:
                dying = name
            else:
                worker.compiles_grammars = True
        await stack.stop(dying)
        assert (await reply).choices[0].content == "{}"


async def test_a_grammar_that_kills_workers_counts_against_its_request(folder):
    async with fleet(folder, [*b"{}", END], num_workers=3) as stack:
        for worker in stack.workers.values():
            worker.compiles_grammars = False
        reply = asyncio.create_task(stack.client.generate("q", response_format={"type": "json_object"}))
        alive = dict(stack.workers)
        while alive:
            await until(lambda: any(it.grammars or it.requests for it in alive.values()))
            name = next(name for name, it in alive.items() if it.grammars or it.requests)
            del alive[name]
            await stack.stop(name)
        with pytest.raises(RequestError, match="3 workers in a row"):
            await reply
        await stack.start("worker")
        await stack.ready()
        with pytest.raises(RequestError, match="identical request"):
            await stack.client.generate("q", response_format={"type": "json_object"})


async def test_a_request_that_kills_workers_fails_and_its_neighbours_do_not(folder):
    """The worker restarts each time that it gets the poison, before anything else has had a step."""
    restarts = []

    def script(request):
        if request.prompt_token_ids == struct.pack("<i", 66):
            stack.worker.has_crashed = True
            restarts.append(asyncio.create_task(crash()))
        return [*b"ab", PAUSE, *b"cd"]

    async def crash():
        await stack.stop("worker")
        stack.worker.has_crashed = False
        stack.worker.resume()
        await stack.start("worker")

    async with fleet(folder, script, num_workers=1) as stack:
        stack.worker.is_paused = True
        readers = [Reader(stack.client.generate_stream([token], return_token_ids=True)) for token in range(5)]
        await until(lambda: all(reader.num_tokens == 2 for reader in readers))
        for problem in ("3 workers in a row", "refused"):
            await stack.ready()
            with pytest.raises(RequestError, match=problem) as caught:
                await stack.client.generate([66])
            assert (caught.value.status, caught.value.reason) == (grpc.StatusCode.INTERNAL, "worker_crashed")
        assert [(await reader.task).choices[0].content for reader in readers] == ["abcd"] * 5
        assert len(await asyncio.gather(*restarts)) == 3


def test_only_consecutive_crashes_are_blamed_on_a_request():
    crowded, unlucky = crash_guard.CrashRecord(), crash_guard.CrashRecord()
    assert [bool(crowded.add_crash(was_alone=False)) for _ in range(4)] == [False, False, False, True]
    for _ in range(crash_guard.MAX_CRASHES - 1):
        assert unlucky.add_crash(was_alone=True) is None
        unlucky.num_consecutive_crashes = 0
    assert unlucky.add_crash(was_alone=True).status == grpc.StatusCode.UNAVAILABLE


async def test_a_stream_never_moves_to_other_weights(folder):
    async with fleet(folder, [*b"ab", HANG], num_workers=3, failover_timeout_s=0.3) as stack:
        stranger = stack.workers["worker2"]
        await stack.stop("worker2")
        await until(lambda: len(stack.gateway.pipeline.workers) == 2)
        stranger.info.model_identity, stranger.script = "other", [*b"xyz"]
        await stack.start("worker2")
        await stack.ready(3)
        readers = [Reader(stack.client.generate_stream("q", return_token_ids=True)) for _ in range(4)]
        await until(lambda: all(reader.num_tokens == 2 for reader in readers))
        await asyncio.gather(stack.stop("worker"), stack.stop("worker1"))
        for reader in readers:
            with pytest.raises(RequestError, match="no other took over") as caught:
                await reader.task
            assert caught.value.status == grpc.StatusCode.UNAVAILABLE
        assert not stranger.requests
        assert (await stack.client.generate("q")).choices[0].content == "xyz"


@pytest.mark.parametrize("name", ["worker", "parser", "preprocessor"])
async def test_a_service_that_stays_away_fails_requests_and_is_found_again(folder, name):
    async with fleet(folder, [HANG], num_workers=1, failover_timeout_s=0.2) as stack:
        running = stack.client.generate_stream("q")
        await anext(running)
        await until(lambda: stack.worker.running)
        await stack.stop(name)
        await until(lambda: not stack.gateway.pipeline.is_ready)
        assert await health(stack) == (False, 503)
        for stream in [stack.client.generate_stream("q")] + [running] * (name != "preprocessor"):
            with pytest.raises(RequestError, match=name) as caught:
                await Reader(stream).task
            assert caught.value.status == grpc.StatusCode.UNAVAILABLE
        async with stack.http.post("/v1/completions", json={"prompt": "q", "stream": True}) as response:
            assert response.status == 503
        await running.aclose()
        await until(lambda: not stack.worker.running)

        await stack.start(name)
        await stack.ready()
        stack.worker.script = [*b"back"]
        assert (await stack.client.generate("q")).choices[0].content == "back"
        assert await health(stack) == (True, 200)


async def test_with_no_worker_a_new_request_does_not_wait(folder):
    async with fleet(folder, [65], num_workers=1, failover_timeout_s=3600) as stack:
        await stack.stop("worker")
        await until(lambda: not stack.gateway.pipeline.is_ready)
        with pytest.raises(RequestError, match="no worker is available"):
            await stack.client.generate("q")


async def test_a_preprocessor_that_dies_under_a_request_is_asked_again(folder, monkeypatch):
    prepare, texts, restarts = PreprocessorServicer.Prepare, [], []

    async def deadly(self, request, context):
        texts.append(request.text)
        if request.text == "poison" or len(texts) == 1:
            restarts.append(asyncio.create_task(restart(stack, "preprocessor")))
            await asyncio.Event().wait()
        return await prepare(self, request, context)

    monkeypatch.setattr(PreprocessorServicer, "Prepare", deadly)
    async with fleet(folder, [*b"ok"], num_workers=1) as stack:
        assert (await stack.client.generate("q")).choices[0].content == "ok"
        with pytest.raises(RequestError, match="preprocessor stopped 3 times"):
            await stack.client.generate("poison")
        assert texts == ["q"] * 2 + ["poison"] * 3
        await asyncio.gather(*restarts)


async def test_pixels_follow_a_stream_and_count_toward_the_gateways_memory(folder, monkeypatch):
    prepare, item = PreprocessorServicer.Prepare, MediaItem(pixels=bytes(300), num_frames=1, height=10, width=10)

    async def with_pixels(self, request, context):
        prompt = await prepare(self, request, context)
        prompt.media.extend([item] * request.target.accepts_media)
        return prompt

    monkeypatch.setattr(PreprocessorServicer, "Prepare", with_pixels)
    monkeypatch.setattr(limits, "QUEUED_PIXELS", limits.Limit(500, "bytes of pixels"))
    async with fleet(folder, [65, PAUSE, 66], num_workers=1) as stack:
        stack.worker.info.accepts_media = stack.worker.is_paused = True
        await restart(stack, "worker")
        await until(lambda: any(link.info.accepts_media for link in stack.gateway.pipeline.workers))
        reader = Reader(stack.client.generate_stream("q", n=2, return_token_ids=True))
        await until(lambda: reader.num_tokens == 2)
        with pytest.raises(RequestError, match="500 bytes of pixels") as caught:
            await stack.client.generate("q")
        assert (caught.value.status, caught.value.reason) == (grpc.StatusCode.RESOURCE_EXHAUSTED, "queue_full")
        await stack.stop("worker")
        stack.worker.resume()
        await stack.start("worker")
        assert [choice.content for choice in (await reader.task).choices] == ["AB", "AB"]
        assert [request.media[:] for request in stack.worker.requests] == [[item]] * 4


async def test_draft_tokens_add_up_over_choices_and_workers(folder):
    async with fleet(folder, [*b"abc", PAUSE, *b"def"], num_workers=1) as stack:
        stack.worker.tokens_per_step, stack.worker.num_drafts_per_step, stack.worker.is_paused = 3, 5, True
        reader = Reader(stack.client.generate_stream("q", n=2, return_token_ids=True))
        await until(lambda: reader.num_tokens == 6)
        await stack.stop("worker")
        stack.worker.resume()
        await stack.start("worker")
        usage = (await reader.task).usage
        assert (usage.completion_tokens, usage.draft_tokens, usage.accepted_draft_tokens) == (12, 20, 8)


async def test_a_draining_gateway_finishes_what_it_has_and_takes_no_more(folder):
    async with fleet(folder, [65, PAUSE, 66], num_workers=1, shutdown_timeout_s=3600) as stack:
        stack.worker.is_paused, text = True, ""
        pipeline = stack.gateway.pipeline
        with pipeline.calls.open(), await pipeline.start(pb.GenerateRequest(text="q")) as generation:
            draining = asyncio.create_task(pipeline.drain())
            with pytest.raises(RequestError, match="shutting down"):
                await stack.client.generate("q")
            assert await health(stack) == (False, 503)
            stack.worker.resume()
            while not generation.is_over:
                text += (await generation.read()).choices[0].content
            assert text == "AB" and not draining.done()
        await draining


async def test_a_burst_with_one_new_prefix_shares_its_prefill(folder):
    async with fleet(folder, [HANG]) as stack:
        streams = [stack.client.generate_stream([first] * 3000 + [last]) for first in (1, 2) for last in (1, 2)]
        await asyncio.gather(*map(anext, streams))
        await until(lambda: sum(len(worker.requests) for worker in stack.workers.values()) == 4)
        firsts = [[request.prompt_token_ids[0] for request in worker.requests] for worker in stack.workers.values()]
        assert sorted(firsts) == [[1, 1], [2, 2]]
        for stream in streams:
            await stream.aclose()


async def test_many_quarantined_requests_run_in_groups(folder):
    """One at a time, each would wait out a busy worker's whole queue."""
    async with fleet(folder, [PAUSE, 65], num_workers=1) as stack:
        stack.worker.is_paused = True
        readers = [Reader(stack.client.generate_stream([token])) for token in range(24)]
        for num_running in (24, 24, 6):
            await until(lambda: len(stack.worker.running) == num_running)  # noqa: B023
            await stack.stop("worker")
            await until(lambda: not stack.worker.running)
            await stack.start("worker")
        await until(lambda: stack.worker.running)
        stack.worker.resume()
        assert [(await reader.task).choices[0].content for reader in readers] == ["A"] * 24


def test_a_request_that_the_next_crash_would_fail_runs_alone():
    quarantine, records = crash_guard.Quarantine(), [crash_guard.CrashRecord(count) for count in (3, *[2] * 11, 1)]
    worst, *suspects, bystander = records
    quarantine.form_groups(records)
    quarantine.enter("a", worst)
    for suspect in suspects[:3]:
        assert quarantine.admits("b", suspect) and not quarantine.admits("a", suspect)
        quarantine.enter("b", suspect)
        assert not quarantine.admits("b", worst)
    assert not quarantine.admits("b", suspects[3]) and quarantine.admits("a", bystander)
    assert [quarantine.leave("b", record) for record in (bystander, *suspects[:3])] == [False, False, False, True]


async def test_a_stream_moves_to_a_worker_with_the_same_numerics_or_warns(folder, caplog):
    async with fleet(folder, [65, PAUSE, 66], num_workers=3, routing_policy="round-robin") as stack:
        for name, arithmetic in zip(stack.workers, ("avx2", "avx512", "avx2"), strict=True):
            stack.workers[name].info.arithmetic, stack.workers[name].is_paused = arithmetic, True
            await restart(stack, name)
        await until(lambda: sum(bool(link.info.arithmetic) for link in stack.gateway.pipeline.workers) == 3)
        assert "the workers' numerics differ" in caplog.text
        readers = [Reader(stack.client.generate_stream("q", return_token_ids=True)) for _ in range(12)]
        await until(lambda: all(reader.num_tokens for reader in readers))
        await stack.stop("worker")
        await until(lambda: len(stack.workers["worker2"].running) == 8)
        assert "the rest of the reply may differ" not in caplog.text
        stack.workers["worker1"].resume()
        await stack.stop("worker2")
        assert [(await reader.task).choices[0].content for reader in readers] == ["AB"] * 12
        assert caplog.text.count("the rest of the reply may differ") == 8


async def test_a_resumed_request_keeps_its_place_and_priority(folder):
    async with fleet(folder, [65, PAUSE, 66], num_workers=1) as stack:
        stack.worker.is_paused = True
        reader = Reader(stack.client.generate_stream("q", n=2, priority=-3, return_token_ids=True))
        await until(lambda: reader.num_tokens == 2)
        await restart(stack, "worker")
        await until(lambda: len(stack.worker.running) == 2)
        for running in stack.worker.running.values():
            age_s = time.monotonic() - running.sequence.queued_at
            assert running.sequence.priority == -3 and age_s >= stack.worker.requests[-1].age_s
        assert [request.age_s > 0 for request in stack.worker.requests] == [False, False, True, True]
        stack.worker.resume()
        await reader.task
