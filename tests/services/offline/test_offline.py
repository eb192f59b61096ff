"""`LLM` and `run-batch`. The tests share one real server, which the last of them closes."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import nullcontext

import grpc
import numpy as np
import psutil
import pytest

from farspan.services import offline
from farspan.services.offline import LLM, RequestError, StartupError
from farspan.services.offline.batch import run_batch
from farspan.services.offline.concurrency import as_completed
from tests.support.byte_tokenizer import write_byte_tokenizer
from tests.support.pages import page_named
from tests.support.server import TINY_CONFIG, clean_env, has_ended, wait_until

pytestmark = pytest.mark.slow

SETTINGS = {"load_format": "dummy", "device": "cpu", "enforce_eager": True, "kv_cache_memory_bytes": "16M"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_byte_tokenizer(tmp_path_factory.mktemp("model"))
    (folder / "config.json").write_text(json.dumps(TINY_CONFIG))
    return folder


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, served_model_name="tiny", max_num_queued_reqs=16, max_concurrency=8, **SETTINGS) as llm:
        yield llm


def ids(reply):
    return list(reply.choices[0].token_ids)


def have_ended(processes):
    return all(map(has_ended, processes))


def test_replies_are_in_order_and_equal_those_to_single_prompts(llm, capsys):
    prompts = ["a", [1, 2, 3], np.array([4, 5]), *("b" * length for length in range(1, 10))]
    lengths = [{"max_tokens": 13 - index} for index in range(12)]
    options = {"seed": 1, "ignore_eos": True, "return_token_ids": True, "max_tokens": 1}
    replies = llm.generate(prompts, lengths, **options)
    assert [len(ids(reply)) for reply in replies] == list(range(13, 1, -1))
    assert "12/12" in capsys.readouterr().err
    for index in range(3):
        [alone] = llm.generate(prompts[index], lengths[index], progress=False, **options)
        assert ids(alone) == ids(replies[index])
    assert llm.generate([]) == [] and capsys.readouterr() == ("", "")


def test_requests_wait_out_a_full_queue(llm):
    replies = llm.chat([[{"role": "user", "content": "Hi"}]] * 3, n=8, max_tokens=8)
    assert [len(reply.choices) for reply in replies] == [8] * 3


def test_a_failure_names_its_prompt_or_takes_its_place(llm):
    prompts = ["a", "b" * 9000, "c"]
    with pytest.raises(RequestError, match="maximum context length") as raised:
        llm.generate(prompts, max_tokens=1)
    assert raised.value.__notes__ == ["in the request for prompts[1]"]
    first, error, last = llm.generate(prompts, max_tokens=1, return_exceptions=True)
    assert first.choices and last.choices and error.reason == "context_length_exceeded"
    with pytest.raises(TypeError, match="unknown option 'max_token'"):
        llm.generate("a", max_token=1, return_exceptions=True)
    with pytest.raises(TypeError, match=r"prompts\[0\] must be text"):
        llm.generate([{"role": "user", "content": "Hi"}])
    with pytest.raises(ValueError, match="1 entries for 3"):
        llm.generate(prompts, [{}])


@pytest.mark.timeout(120)
def test_ctrl_c_cancels_a_call_and_the_model_stays(llm, request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores SIGINT
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))

    def interrupt():
        wait_until(lambda: any(thread.name == "farspan-request" for thread in threading.enumerate()))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def is_idle():
        return not any(thread.name == "farspan-request" for thread in threading.enumerate())

    wait_until(is_idle)
    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        llm.generate(["a"] * 1000, max_tokens=8000, ignore_eos=True)
    wait_until(is_idle)
    assert llm.generate("a", max_tokens=1)[0].usage.completion_tokens == 1


def test_a_request_is_sent_again_when_a_service_is_lost(llm):
    outcomes = iter([RequestError(grpc.StatusCode.UNAVAILABLE, "lost"), "reply"])

    def send():
        if isinstance(outcome := next(outcomes), Exception):
            raise outcome
        return outcome

    assert llm._server.with_retries(send) == "reply"


def test_the_example_in_the_docs(llm, monkeypatch, capsys):
    monkeypatch.setattr(offline, "LLM", lambda model, **settings: nullcontext(llm))
    [example] = [block.text for block in page_named("offline.md").blocks if block.language == "python"]
    exec(example, {})
    assert capsys.readouterr().out.count("\n") >= 3


def request(custom_id, url="/v1/completions", **body):
    body = {"model": "tiny", "prompt": "é\u2028", "max_tokens": 2, "seed": 0} | body
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


@pytest.fixture
def batch(llm, tmp_path):
    """Runs a batch, and returns its results and the number of requests that it sent."""

    def run(data, model="tiny", output="out.jsonl"):
        sent = []

        class Counting:
            with_retries = llm._server.with_retries

            def http(self, *args):
                sent.append(args)
                return llm._server.http(*args)

        (tmp_path / "in.jsonl").write_bytes("\n".join(data).encode() if isinstance(data, list) else data)
        num_failed = run_batch(tmp_path / "in.jsonl", tmp_path / output, model, lambda: nullcontext(Counting()), 4)
        results = [json.loads(line) for line in (tmp_path / output).read_bytes().splitlines()]
        assert num_failed == sum(bool(result["error"]) for result in results)
        return results, len(sent)

    return run


def test_bad_lines_are_reported_by_number_and_can_be_fixed(batch, capsys):
    chat = request("chat", "/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], max_tokens=40)
    bad = {
        '{"custom_id": "cut': "not valid JSON",
        "[1]": "must be an object",
        request(7): "custom_id must be a string",
        request("chat"): "custom_id 'chat' is already used on line 1",
        request("a", "/v1/embeddings"): "url must be one of",
        request("b", stream=True): "body.stream",
        request("c", top_p=2): "top_p",
        request("d", "/v1/messages"): "messages",
    }
    (first, *failures, last), _ = batch([chat, "", *bad, request("last")])
    printed = capsys.readouterr().err
    assert first["response"]["body"]["object"] == "chat.completion" and first["response"]["status_code"] == 200
    assert last["custom_id"] == "last" and last["error"] is None
    assert [it["custom_id"] for it in failures] == [None] * 4 + list("abcd")
    for line, (failure, cause) in enumerate(zip(failures, bad.values(), strict=True), 3):
        message = failure["error"]["message"]
        assert message.startswith(f"line {line}: ") and cause in message and message in printed
    results, num_sent = batch([request("c"), request("last"), chat])
    assert num_sent == 1 and results[0]["error"] is None and results[1:] == [last, first]


def test_a_run_resumes_from_wherever_its_output_was_cut(batch, tmp_path):
    lines, output = [request(name) for name in "abc"], tmp_path / "out.jsonl"
    whole, _ = batch(lines)
    a, _, c = output.read_bytes().splitlines(keepends=True)
    for kept, num_missing in [(b"", 2), (a[:1], 2), (a[:40], 2), (a[:9] + b"\0" * 9, 2), (a[:-1], 1), (a + c, 1)]:
        output.write_bytes(c + kept)
        results, num_sent = batch(lines)
        assert num_sent == num_missing and results[2] == whole[2]
        assert [it["id"] for it in results] == [it["id"] for it in whole]
    assert batch(lines) == (results, 0)
    assert sorted(os.listdir(tmp_path)) == ["in.jsonl", "out.jsonl"]


def test_an_input_is_read_however_it_was_saved(batch):
    lines = [request("a"), request("b")]
    expected, _ = batch(lines)
    for data in (
        "\r\n".join([*lines, "", ""]).encode("utf-16"),
        "\r".join(lines).encode("utf-8-sig"),
        b"".join(f"{line}\n".encode("utf-8-sig") for line in lines),
        json.dumps([*map(json.loads, lines)], indent=2).encode(),
    ):
        assert batch(data) == (expected, 0)


def test_an_output_that_is_not_this_batchs_is_refused_and_kept(batch, tmp_path):
    batch([request("a")])
    (tmp_path / "notes").write_text("my notes")
    (tmp_path / "link").symlink_to(tmp_path / "in.jsonl")
    before = (tmp_path / "out.jsonl").read_bytes()
    for lines, settings, cause in [
        ([request("a", prompt="other")], {}, r"line 1, answers a request that the input lacks or has changed \('a'\)"),
        ([request("a")], {"model": "other"}, "from another model"),
        ([request("a")], {"output": "notes"}, "is not a result"),
        ([request("a")], {"output": "link"}, "is the input file"),
        ([request("a")], {"output": "."}, "not a regular file"),
        ([request("a")], {"output": "missing/out"}, "cannot write"),
        (["a,b"], {}, "line 1: not valid JSON"),
        ([], {}, "has no requests"),
    ]:
        with pytest.raises(StartupError, match=cause):
            batch(lines, **settings)
    assert (tmp_path / "out.jsonl").read_bytes() == before and (tmp_path / "notes").read_text() == "my notes"


def test_closing_ends_every_process(llm):
    processes = psutil.Process(llm._server._child._process.pid).children(recursive=True)
    folder = llm._server._gateway.path.parent
    folders = [folder.parent, folder.resolve()]
    assert len(processes) >= 4 and all(it.exists() for it in folders)
    llm.close()
    wait_until(lambda: have_ended(processes))
    assert not any(it.exists() for it in folders)
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("a")


def test_the_services_end_with_a_killed_run_which_locks_its_output_until_then(model, tmp_path):
    (tmp_path / "in.jsonl").write_text(request("a"))
    argv = ["run-batch", "-i", str(tmp_path / "in.jsonl"), "-o", str(tmp_path / "out.jsonl"), "--model", str(model)]
    argv += ["--load-format=dummy"]
    with psutil.Popen([sys.executable, "-m", "farspan", *argv], env=clean_env(), stderr=subprocess.DEVNULL) as run:
        try:
            wait_until(lambda: len(run.children(recursive=True)) >= 5)
            processes = run.children(recursive=True)
            with pytest.raises(StartupError, match="another run is writing"):
                run_batch(tmp_path / "in.jsonl", tmp_path / "out.jsonl", str(model), None, 1)
        finally:
            run.kill()
    wait_until(lambda: have_ended(processes))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_model_len": "long"}, "--max-model-len: 'long'"),
        ({"max_modle_len": 1}, "max-modle-len"),
        ({"port": 8000}, "takes no port"),
        ({"workers": 0}, "--workers must be from 1"),
    ],
)
def test_a_start_up_error_is_raised_with_its_cause(model, settings, cause):
    before = psutil.Process().children()
    with pytest.raises(StartupError, match=cause):
        LLM(model, **settings)
    assert psutil.Process().children() == before


def test_calls_are_bounded():
    barrier, running, counts = threading.Barrier(3), set(), []

    def call(index):
        running.add(index)
        barrier.wait(60)
        counts.append(len(running))
        running.remove(index)
        return -index

    assert dict(as_completed(call, 30, 3, False)) == {index: -index for index in range(30)}
    assert max(counts) == 3
