"""Services that have different tokenizers, or are of an older release, never serve one request."""

import json

import pytest

from farspan.checkpoint.vocabulary import vocabulary_id
from farspan.services.client import RequestError
from farspan.services.gateway.clients import base
from farspan.services.gateway.service import Gateway
from tests.support.byte_tokenizer import SPECIAL, write_byte_tokenizer
from tests.support.scripted import HANG, scripted_stack, until


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """A tokenizer of the same size, in which two tokens have changed places."""
    folder = write_byte_tokenizer(tmp_path_factory.mktemp("other"))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"A": ord("B"), "B": ord("A")}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


async def change(stack, name, folder):
    await stack.stop(name)
    if name in stack.workers:
        stack.workers[name].info.vocabulary_id = vocabulary_id(folder)
    else:
        stack.load(name, folder)
    await stack.start(name)


async def until_refused(stack, words):
    def is_refused():
        try:
            stack.gateway.pipeline.require_ready()
        except RequestError as error:
            return words in error.message

    await until(is_refused)
    async with stack.http.get("/health") as response:
        assert response.status == 503
    with pytest.raises(RequestError, match=words):
        await stack.client.generate("q")


def test_added_tokens_do_not_make_another_vocabulary(folder, other, tmp_path):
    extended = write_byte_tokenizer(tmp_path / "extended", special=[*SPECIAL, "<new>"])
    assert vocabulary_id(extended) == vocabulary_id(folder) != vocabulary_id(other) and not vocabulary_id(tmp_path)


async def test_a_rolling_change_of_model_is_refused_until_it_is_whole(stack, folder, other, caplog):
    stack.worker.script = [ord("A")]
    await change(stack, "worker", other)
    await until_refused(stack, "the workers have another tokenizer")
    await change(stack, "preprocessor", other)
    await until_refused(stack, "the parser has another tokenizer")
    await change(stack, "parser", other)
    await stack.ready()
    assert (await stack.client.generate("q")).choices[0].content == "B"
    assert "workers have another tokenizer" in caplog.text and "parser has another tokenizer" in caplog.text


async def test_only_the_workers_with_the_preprocessors_tokenizer_get_requests(folder, other):
    async with scripted_stack(folder, num_workers=3, routing_policy="round-robin") as stack:
        for name, worker in stack.workers.items():
            worker.script = [65]
            await change(stack, name, folder if name == "worker" else other)
        await until(lambda: sum(bool(link.info.vocabulary_id) for link in stack.gateway.pipeline.workers) == 3)
        for _ in range(3):
            await stack.client.generate("q")
        assert len(stack.worker.requests) == 3


async def test_a_stream_is_not_resumed_by_a_parser_with_another_tokenizer(stack, other):
    stack.worker.script = [65, HANG]
    stream = stack.client.generate_stream("q")
    while not (await anext(stream)).choices:
        pass
    await change(stack, "parser", other)
    with pytest.raises(RequestError, match="the parser has another tokenizer"):
        await anext(stream)


async def test_a_gateway_uses_no_service_that_is_older_than_itself(stack, monkeypatch, caplog):
    monkeypatch.setattr(base, "CONTRACT_VERSION", base.CONTRACT_VERSION + 1)
    async with Gateway(stack.config()) as newer:
        await until(lambda: caplog.text.count(base.OUTDATED) == 3)
        assert not newer.pipeline.is_ready
