"""SmolVLM through `farspan serve`. A tile costs seconds, so these use few."""

import pytest
from PIL import Image, ImageDraw, ImageFont

from farspan.kv_store.block_hash import BLOCK_SIZE
from farspan.services.client import Client
from tests.support.media_files import (
    SMOL_VLM,
    image_part,
    openai_for,
    saved,
    url_part,
    user,
)
from tests.support.server import serve


def disc(colour):
    picture = Image.new("RGB", (400, 400), "white")
    ImageDraw.Draw(picture).ellipse((60, 60, 340, 340), colour)
    return picture


def sign(word, size):
    picture = Image.new("RGB", size, "white")
    font = ImageFont.load_default(size[1] // 3)
    ImageDraw.Draw(picture).text((size[0] / 2, size[1] / 2), word, "black", font, anchor="mm")
    return picture


@pytest.fixture(scope="module")
def server():
    with serve(SMOL_VLM, "--max-model-len=2048") as server:
        yield server


def test_it_tells_pictures_of_one_size_apart_and_reuses_only_the_same(server):
    def ask(colour, question):
        picture = url_part("image", saved(disc(colour), "JPEG"), detail="low")
        # The picture crosses the first block's edge, and the question is beyond it.
        reply = openai_for(server)(messages=user("Look at this. " * 20, picture, question), max_tokens=24)
        assert reply.choices[0].finish_reason == "stop"
        return reply.choices[0].message.content.lower(), reply.usage.prompt_tokens_details.cached_tokens

    answer, cached = ask("red", "What colour is the shape? Answer in one word.")
    assert "red" in answer and cached == 0
    answer, cached = ask("blue", "What colour is the shape? Answer in one word.")
    assert "blue" in answer and cached == 0
    answer, cached = ask("red", "What shape is it? Answer in one word.")
    assert "circle" in answer and cached == BLOCK_SIZE


def test_it_reads_a_tiled_photo_that_is_stored_on_its_side(server):
    tags = Image.Exif()
    tags[0x0112] = 6
    photo = saved(sign("HARBOUR", (1200, 300)).transpose(Image.Transpose.ROTATE_90), "JPEG", exif=tags)
    with Client(server.grpc_address) as client:
        reply = client.chat(user(image_part(photo), "What word is written here?"), temperature=0, max_tokens=16)
    assert "harbour" in reply.choices[0].content.lower()
    assert 5 * 64 < reply.usage.prompt_tokens < 6 * 64
