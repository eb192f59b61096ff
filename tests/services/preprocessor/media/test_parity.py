"""Token ids and pixels beside transformers' processors."""

import io
import random

import av
import numpy as np
import pytest
from PIL import Image
from transformers import AutoTokenizer
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.idefics3.processing_idefics3 import Idefics3Processor
from transformers.video_utils import VideoMetadata

from farspan.checkpoint.files import resolve_checkpoint
from farspan.services.preprocessor.generation_config import read_eos_ids
from farspan.services.preprocessor.media import images
from farspan.services.preprocessor.media.families import load_processor
from farspan.services.preprocessor.media.processor import MediaFile
from farspan.services.preprocessor.prompts import PromptBuilder
from tests.support.m3_processor import m3_processor
from tests.support.media_files import (
    IMAGE_ID,
    SMOL_VLM,
    VIDEO_ID,
    builder_for,
    encoded,
    frames_of,
    image_part,
    request_for,
    saved,
    text_part,
    texture,
    video_part,
)

# Pillow and torch round the same bicubic filter's weights differently.
M3_TOLERANCE = 2


@pytest.fixture(scope="module")
def m3_oracle(m3_folder):
    with m3_processor(m3_folder) as processor:
        yield processor


@pytest.fixture(scope="module")
def smol():
    folder = resolve_checkpoint(SMOL_VLM, weights=False)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tiler = Idefics3ImageProcessorPil.from_pretrained(folder)
    return builder_for(folder), Idefics3Processor(tiler, tokenizer, 64, tokenizer.chat_template)


def compare(builder, oracle, messages, **inputs):
    """Ours and theirs, once their ids agree."""
    prepared = builder.prepare(request_for(messages))
    text = oracle.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    expected = oracle(text=[text], return_tensors="np", add_special_tokens=False, **inputs)
    assert np.frombuffer(prepared.token_ids, "<i4").tolist() == expected["input_ids"][0].tolist()
    return prepared, expected


def turn(*parts):
    return {"role": "user", "content": list(parts)}


def filled_places(prepared):
    return [
        place for item in prepared.media for start in item.run_starts for place in range(start, start + item.run_length)
    ]


def m3_frames(values, grids, processor):
    """Undoes the patching and the normalizing."""
    segments = np.split(values, np.cumsum(grids.prod(axis=1))[:-1])
    for patches, (t, h, w) in zip(segments, grids, strict=True):
        frames = patches.reshape(t, h // 2, w // 2, 2, 2, 3, 2, 14, 14).transpose(0, 6, 1, 3, 7, 2, 4, 8, 5)
        yield np.rint(255 * (frames.reshape(2 * t, 14 * h, 14 * w, 3) * processor.image_std + processor.image_mean))


def test_m3_images_match(m3, m3_oracle):
    sizes = [(640, 480), (1920, 1080), (42, 70), (10, 7), (1, 1), (2400, 13), (672, 672), (690, 700)]
    pictures = [texture(*size, seed) for seed, size in enumerate(sizes)]
    parts = [image_part(saved(picture, "BMP")) for picture in pictures]
    messages = [
        turn(parts[0], text_part("What is this?"), *parts[1:3]),
        {"role": "assistant", "content": "Noise."},
        turn(text_part("And "), *parts[3:]),
    ]
    prepared, expected = compare(m3, m3_oracle, messages, images=pictures)
    assert filled_places(prepared) == np.flatnonzero(expected["input_ids"][0] == IMAGE_ID).tolist()
    theirs = m3_frames(expected["pixel_values"], expected["image_grid_thw"], m3_oracle.image_processor)
    for item, frames in zip(prepared.media, theirs, strict=True):
        assert frames.shape == (2, item.height, item.width, 3)
        assert np.abs(frames_of(item) - frames).max() <= M3_TOLERANCE


def test_m3s_area_rule_matches_at_any_size(m3_folder, m3_oracle, monkeypatch):
    rng, processor = random.Random(0), load_processor(m3_folder, "area")
    for _ in range(2000):
        width = round(2 ** rng.uniform(0, 13))
        size = width, max(1, round(width * 2 ** rng.uniform(-7, 0)))
        monkeypatch.setattr(images, "read_header", lambda data, size=size: images.Header(size, 0))
        num_patches = m3_oracle.image_processor.get_number_of_image_patches(*size[::-1])
        assert processor.plan(MediaFile("image", b"", 0, None)).cost.num_tokens == num_patches // 4, size


@pytest.mark.parametrize(
    ("size", "rate", "count", "fps", "indices"),
    [
        ((120, 90), 8, 77, 2, [*range(0, 77, 4)]),  # segments of 4, 4 and 2 pairs
        ((120, 90), 25, 40, 4, [0, 7, 14, 21, 28, 35, 39]),
        ((1280, 720), 1, 1, 1, [0]),
    ],
)
def test_m3_videos_match(m3, m3_oracle, size, rate, count, fps, indices):
    frames = (texture(*size, seed) for seed in range(count))
    data = encoded(frames, "mov", "qtrle", rate, format="rgb24")
    decoded = [frame.to_ndarray(format="rgb24") for frame in av.open(io.BytesIO(data)).decode()]
    picture = texture(60, 60)
    messages = [turn(text_part("Compare"), video_part(data, fps=fps), image_part(saved(picture)))]
    metadata = VideoMetadata(total_num_frames=count, fps=rate, frames_indices=indices)
    inputs = {"videos": [np.stack(decoded)[indices]], "video_metadata": [metadata], "images": [picture]}
    prepared, expected = compare(
        m3, m3_oracle, messages, videos_kwargs={"do_resize": True, "do_convert_rgb": False}, **inputs
    )
    assert filled_places(prepared) == np.flatnonzero(np.isin(expected["input_ids"][0], (IMAGE_ID, VIDEO_ID))).tolist()
    theirs = m3_frames(expected["pixel_values_videos"], expected["video_grid_thw"], m3_oracle.video_processor)
    for item, segment in zip(prepared.media[:-1], theirs, strict=True):
        assert segment.shape == frames_of(item).shape
        assert np.abs(frames_of(item) - segment).max() <= M3_TOLERANCE


@pytest.mark.parametrize(
    ("size", "detail", "expected"),
    [
        ((3000, 2000), "high", (2016, 1344)),
        ((1000, 1500), "high", (1008, 1512)),
        ((400, 40), "high", (1120, 112)),
        ((3000, 2000), "low", (504, 336)),
        ((300, 200), "low", (308, 196)),
    ],
)
def test_m3s_detail_under_the_area_rule(m3, size, detail, expected):
    (item,) = m3.prepare(request_for([image_part(saved(Image.new("1", size)), detail=detail)])).media
    assert (item.width, item.height) == expected
    assert item.run_length == item.width * item.height // 28**2


@pytest.mark.parametrize(
    ("size", "detail"),
    [((640, 480), None), ((301, 1203), None), ((3000, 1), None), ((90, 90), "high"), ((640, 480), "low")],
)
@pytest.mark.slow
def test_smolvlm_matches_exactly(smol, size, detail):
    builder, oracle = smol
    picture = texture(*size)
    part = image_part(saved(picture, "BMP"), detail=detail)
    messages = [turn(part, text_part("Is it 1  2?")) if size[0] == 640 else turn(text_part("See\n"), part)]
    prepared, expected = compare(builder, oracle, messages, images=[picture], do_image_splitting=detail != "low")
    assert filled_places(prepared) == np.flatnonzero(expected["input_ids"][0] == oracle.image_token_id).tolist()
    tiles = np.rint(127.5 * (expected["pixel_values"][0] + 1)).transpose(0, 2, 3, 1)
    assert np.array_equal(np.concatenate([frames_of(item) for item in prepared.media]), tiles)


@pytest.mark.parametrize(("long_side", "num_views"), [(280, 1), (1001, 5), (10**9, 13)])
@pytest.mark.slow
def test_smolvlm_takes_max_long_side_pixel_as_its_longest_edge(smol, long_side, num_views):
    builder, oracle = smol
    picture = texture(640, 480)
    messages = [turn(image_part(saved(picture, "BMP"), detail="low", max_long_side_pixel=long_side))]
    prepared, expected = compare(
        builder, oracle, messages, images=[picture], size={"longest_edge": min(long_side, 2048)}
    )
    tiles = np.rint(127.5 * (expected["pixel_values"][0] + 1)).transpose(0, 2, 3, 1)
    assert len(tiles) == num_views
    assert np.array_equal(np.concatenate([frames_of(item) for item in prepared.media]), tiles)


@pytest.mark.slow
def test_smolvlm_stops_at_the_end_of_an_utterance_and_reads_no_video(smol, refusal):
    folder = resolve_checkpoint(SMOL_VLM, weights=False)
    assert PromptBuilder(folder, read_eos_ids(folder)).eos_ids == {49279}
    assert "reads only text and images" in refusal(video_part(b"x"), smol[0])
