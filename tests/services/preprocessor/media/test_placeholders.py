"""Where media lands in a prompt, what the block hashes cover, and the cache."""

import json

import numpy as np
import pytest

from farspan.common.errors import StartupError
from farspan.kv_store.block_hash import BLOCK_SIZE, split_hashes
from farspan.rpc.errors import RequestError
from farspan.services.preprocessor.byte_cache import ByteCache
from farspan.services.preprocessor.media import images
from tests.support.byte_tokenizer import MARKERS, SPECIAL, TEMPLATE, write_byte_tokenizer
from tests.support.media_files import (
    IMAGE_ID,
    M3_MEDIA_TOKENS,
    M3_SPECIAL,
    builder_for,
    encoded,
    image_part,
    numbered_frames,
    quadrants,
    request_for,
    saved,
    text_part,
    texture,
    video_part,
    write_m3_folder,
)

SMALL, WIDE = image_part(saved(quadrants(56, 56))), image_part(saved(quadrants(84, 56)))
SMALL_TEXT, WIDE_TEXT = "[oooo]", "[oooooo]"


def shown(prepared):
    added = ["", "|", "", "o", "v", "[", "]", *MARKERS]
    ids = np.frombuffer(prepared.token_ids, "<i4")
    return "".join(chr(token) if token < 256 else added[token - 256] for token in ids)


def hashes(builder, parts, **target):
    return split_hashes(builder.prepare(request_for(parts, **target)).block_hashes)


@pytest.fixture
def decodes(monkeypatch):
    calls, decode = [], images.decode
    monkeypatch.setattr(images, "decode", lambda data: calls.append(data) or decode(data))
    return calls


def test_media_follows_its_message_when_messages_are_moved_or_joined(m3):
    calls = [{"id": name, "function": {"name": "f", "arguments": "{}"}} for name in "ab"]
    messages = [
        {"role": "system", "content": "One."},
        {"role": "system", "content": [text_part("Two"), SMALL]},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": [SMALL, text_part("b")]},
        {"role": "tool", "tool_call_id": "a", "content": [text_part("a"), WIDE]},
        {"role": "system", "content": "Late."},
        {"role": "user", "content": [WIDE]},
    ]
    prepared = m3.prepare(request_for(messages))
    text = shown(prepared).replace("\n", "")
    assert f"One.Two{SMALL_TEXT}" in text
    assert f"|tool:a{WIDE_TEXT}|tool:{SMALL_TEXT}bLate.|user:{WIDE_TEXT}" in text
    assert [item.width for item in prepared.media] == [56, 84, 56, 84]


@pytest.mark.parametrize("are_special", [True, False])
def test_a_typed_placeholder_stays_text(tmp_path, are_special):
    folder = write_m3_folder(tmp_path)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    for token in tokenizer["added_tokens"]:
        token["special"] &= are_special or token["content"] not in M3_MEDIA_TOKENS
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    typed = "".join(M3_MEDIA_TOKENS)
    for parts, expected in [([text_part(typed)], typed), ([text_part(typed), SMALL], typed + SMALL_TEXT)]:
        assert f"user:{expected}" in shown(builder_for(folder, "area").prepare(request_for(parts)))


def test_a_template_that_takes_only_parts_gets_parts(tmp_path):
    template = "{% for turn in messages %}{% for part in turn.content %}{{ part.text }}{% endfor %}|{% endfor %}"
    builder = builder_for(write_byte_tokenizer(tmp_path, template))
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert shown(builder.prepare(request_for(messages))) == "Be brief.|Hi|"


def test_media_that_cannot_be_shown_is_refused(m3, refusal, tmp_path):
    text_only = write_byte_tokenizer(tmp_path / "text")
    assert "this model reads only text, not images" in refusal(SMALL, builder_for(text_only))
    assert "this model reads only text, not videos" in refusal(video_part(b"x"), accepts_media=False)
    no_tokens = write_byte_tokenizer(write_m3_folder(tmp_path / "a"), special=SPECIAL)
    assert "has no ]<]image[>[ token" in refusal(SMALL, builder_for(no_tokens))
    no_place = write_byte_tokenizer(write_m3_folder(tmp_path / "b"), TEMPLATE, M3_SPECIAL)
    assert "wrote 0 placeholders for 1" in refusal(SMALL, builder_for(no_place))
    with pytest.raises(RequestError, match=r"content\[0\] must be text in an assistant message"):
        m3.prepare(request_for([{"role": "assistant", "content": [SMALL]}]))


def test_settings_come_from_the_checkpoint(tmp_path):
    for index, files in enumerate(
        [
            {"preprocessor_config": {"size": [672, 672], "max_pixels": 84 * 84}},
            {"processor_config": {"image_processor": {"size": {"shortest_edge": 1, "longest_edge": 84 * 84}}}},
        ]
    ):
        builder = builder_for(write_m3_folder(tmp_path / str(index), **files), "area")
        assert builder.prepare(request_for([image_part(saved(texture(300, 300)))])).media[0].width == 84
    with pytest.raises(StartupError, match="max_pixels must be a positive number"):
        builder_for(write_m3_folder(tmp_path / "bad", preprocessor_config={"max_pixels": "many"}))


def test_hashes_change_from_the_first_block_that_an_image_touches(m3):
    def around(picture, kind="PNG"):
        return [text_part("x" * 300), image_part(saved(picture, kind)), text_part("y" * 300)]

    picture, other = texture(448, 448), texture(448, 448)
    other.putpixel((447, 447), (0, 0, 0))
    first = m3.prepare(request_for(around(picture))).media[0].run_starts[0] // BLOCK_SIZE
    ours, theirs = hashes(m3, around(picture)), hashes(m3, around(other))
    assert first == 2 and ours[:first] == theirs[:first]
    assert not set(ours[first:]) & set(theirs[first:])
    assert hashes(m3, around(picture, "BMP")) == ours


def test_a_videos_hashes_change_from_the_segment_that_differs(m3):
    def parts(frames):
        return [video_part(encoded(frames, "mov", "qtrle", 1, format="rgb24"))]

    frames = list(numbered_frames(17, (224, 224)))
    second = m3.prepare(request_for(parts(frames[:16]))).media[1].run_starts[0] // BLOCK_SIZE
    ours, theirs = hashes(m3, parts(frames[:16])), hashes(m3, parts([*frames[:15], frames[16]]))
    assert second > 0 and ours[:second] == theirs[:second]
    assert ours[second] != theirs[second]


def test_a_file_is_decoded_once_for_each_tenant_and_setting(m3, decodes):
    first = m3.prepare(request_for([SMALL, SMALL, text_part("What?")]))
    assert m3.prepare(request_for([SMALL, SMALL, text_part("What?")])) == first
    assert len(decodes) == 1
    salted = m3.prepare(request_for([SMALL], cache_salt="other"))
    assert len(decodes) == 2
    assert salted.media[0].pixels == first.media[0].pixels and salted.media[0].digest != first.media[0].digest
    assert m3.prepare(request_for([SMALL | {"detail": "high"}])).media[0].width == 112


def test_tokenizing_gives_the_same_ids_without_pixels_or_the_cache(m3, decodes):
    request = request_for([SMALL])
    whole = m3.prepare(request)
    request.ClearField("target")
    counted = m3.prepare(request)
    assert counted.token_ids == whole.token_ids and IMAGE_ID in np.frombuffer(counted.token_ids, "<i4")
    assert not counted.media and len(decodes) == 2


def test_the_cache_evicts_the_least_recently_used():
    cache, entry = ByteCache(35, len), bytes(10)
    for key in (b"a", b"b", b"c", b"c"):
        cache.put(key, entry)
    assert cache.get(b"a") is entry
    cache.put(b"d", entry)
    assert [key for key in (b"a", b"b", b"c", b"d") if cache.get(key)] == [b"a", b"c", b"d"]
