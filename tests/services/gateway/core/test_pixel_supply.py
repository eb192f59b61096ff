"""Pixels go to a worker only if it needs them."""

import asyncio

import pytest
from PIL import Image

from farspan.services.client import RequestError
from farspan.services.preprocessor.media import processor, reader
from tests.support.media_files import saved, texture, url_part, user, write_m3_folder
from tests.support.scripted import PAUSE, scripted_stack, until

PICTURES = [texture(224, 224, seed) for seed in range(3)]
PARTS = [url_part("image", saved(picture)) for picture in PICTURES]
PIXELS = [picture.tobytes() for picture in PICTURES]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_m3_folder(tmp_path_factory.mktemp("m3"))


@pytest.fixture
async def stack(folder):
    async with scripted_stack(folder, max_model_len=1 << 18, has_tower=True, failover_timeout_s=60) as stack:
        stack.worker.script = [*b"ok"]
        yield stack


@pytest.fixture
def decoded(monkeypatch):
    """The items that the preprocessor has made."""
    items, make = [], processor.Item.of
    monkeypatch.setattr(
        processor.Item, "of", lambda *args, **options: items.append(make(*args, **options)) or items[-1]
    )
    return items


async def test_a_turn_decodes_and_sends_only_its_new_picture_and_only_once_for_all_choices(stack, decoded, monkeypatch):
    monkeypatch.setattr(reader.ByteCache, "put", _only_layouts(reader.ByteCache.put))
    for count in (1, 2, 3):
        before = stack.worker.num_received_bytes
        await stack.client.chat(user(*PARTS[:count]), n=8)
        assert len(decoded) == count and len(PIXELS[0]) < stack.worker.num_received_bytes - before < 1.1 * len(
            PIXELS[0]
        )


def _only_layouts(put):
    """As if the pixels had been evicted at once."""
    return lambda cache, key, value: None if isinstance(value, bytes) else put(cache, key, value)


@pytest.mark.parametrize("is_cached", [True, False])
async def test_a_worker_that_takes_over_gets_the_pixels_that_it_asks_for(stack, folder, decoded, is_cached):
    await stack.client.chat(user(*PARTS))
    stack.worker.script, stack.worker.is_paused = [65, PAUSE, 66], True
    stream = stack.client.chat_stream(user(*PARTS[::-1], PARTS[0]))
    while not (await anext(stream)).choices:
        pass
    await stack.stop("worker")
    if not is_cached:
        await stack.stop("preprocessor")
        stack.load("preprocessor", folder)
        await stack.start("preprocessor")
    stack.worker.is_paused, stack.worker.encodes_media = False, True
    await stack.start("worker")
    assert "".join([delta.content async for reply in stream for delta in reply.choices]) == "B"
    assert stack.worker.encoded == [*PIXELS[::-1], PIXELS[0]] and len(decoded) == (3 if is_cached else 6)


async def test_a_file_that_gives_other_pixels_the_second_time_is_an_error(stack, decoded, monkeypatch):
    monkeypatch.setattr(reader.ByteCache, "put", _only_layouts(reader.ByteCache.put))
    await stack.client.chat(user(PARTS[0]))
    make = processor.Item.of
    monkeypatch.setattr(processor.Item, "of", lambda frames, *args, **options: make(PICTURES[1:2], *args, **options))
    stack.worker.encodes_media = True
    with pytest.raises(RequestError, match=r"messages\[0\].content\[1\] gave another picture"):
        await stack.client.chat(user({"type": "text", "text": "See."}, PARTS[0]))
    await until(lambda: not stack.worker.running)


@pytest.mark.slow
async def test_200_screenshots_are_served_in_small_messages(stack):
    files = await asyncio.to_thread(lambda: [saved(Image.new("L", (1280, 720), shade)) for shade in range(200)])
    stack.worker.encodes_media, stack.worker.encoded = True, _LastBytes()
    body = {"messages": user(*(url_part("image", file) for file in files))}
    async with stack.http.post("/v1/chat/completions", json=body) as response:
        reply = await response.json()
    assert reply["choices"][0]["message"]["content"] == "ok" and reply["usage"]["prompt_tokens"] > 200 * 46 * 26
    assert stack.worker.encoded == list(range(200)) and stack.worker.requests[0].ByteSize() < 20 << 20


class _LastBytes(list):
    def append(self, pixels):
        super().append(pixels[-1])
