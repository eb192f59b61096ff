"""M3's vendor size rule, and max_long_side_pixel."""

import math
import random

import numpy as np
import pytest
from PIL import Image

from farspan.services.preprocessor.media.limits import MediaTooLarge
from farspan.services.preprocessor.media.minimax_m3_sizes import M3Sizes
from farspan.services.preprocessor.media.processor import MediaFile
from tests.support.media_files import IMAGE_ID, encoded, image_part, request_for, saved, url_part, video_part


def blank(*size):
    return saved(Image.new("1", size))


def size_seen(builder, part):
    (item,) = builder.prepare(request_for([part])).media
    assert item.run_length * 28**2 == item.width * item.height
    return item.width, item.height


@pytest.fixture(scope="module")
def clip():
    return encoded([Image.new("RGB", (1280, 720))], options={"preset": "ultrafast"})


def test_a_screenshots_tokens_under_each_rule(vendor_m3, m3):
    request = request_for([image_part(blank(1920, 1080))])
    counts = [np.sum(np.frombuffer(it.prepare(request).token_ids, "<i4") == IMAGE_ID) for it in (vendor_m3, m3)]
    assert counts == [2691, 576]


@pytest.mark.parametrize(
    ("size", "settings", "expected"),
    [
        ((3000, 2000), {}, (2016, 1344)),
        ((1000, 1500), {}, (1008, 1512)),
        ((400, 40), {}, (1120, 112)),
        ((1, 1), {}, (112, 112)),
        ((4032, 56), {}, (2016, 28)),
        ((3000, 2000), {"detail": "low"}, (672, 448)),
        ((4000, 500), {"detail": "high"}, (3584, 448)),
        ((1920, 1080), {"max_long_side_pixel": 280}, (280, 168)),
        ((1080, 1920), {"max_long_side_pixel": 280, "detail": "high"}, (168, 280)),
        ((1920, 1080), {"max_long_side_pixel": 1000, "detail": "low"}, (1008, 560)),
        ((5600, 280), {"max_long_side_pixel": 2**62}, (5600, 280)),
    ],
)
def test_an_images_size(vendor_m3, m3, size, settings, expected):
    part = url_part("image", blank(*size), **settings)
    assert size_seen(vendor_m3, part) == expected
    if "max_long_side_pixel" in settings:
        assert size_seen(m3, part) == expected


def test_a_frames_size_follows_each_setting_past_the_cache(vendor_m3, clip):
    for settings, expected in [
        ({}, (672, 392)),
        ({"detail": "low"}, (504, 280)),
        ({"detail": "high"}, (1288, 728)),
        ({"max_long_side_pixel": 280}, (280, 168)),
        ({"max_long_side_pixel": 1008}, (1008, 560)),
    ]:
        assert size_seen(vendor_m3, url_part("video", clip, **settings)) == expected


def test_each_long_side_has_its_own_digest_and_block_hashes(vendor_m3):
    parts = [image_part(blank(900, 900), max_long_side_pixel=side) for side in (None, 448, 476)]
    prepared = [vendor_m3.prepare(request_for([part])) for part in parts]
    assert [it.media[0].width for it in prepared] == [896, 448, 476]
    assert len({it.media[0].digest for it in prepared}) == len({it.block_hashes[:16] for it in prepared}) == 3


@pytest.mark.parametrize("kind", ["image", "video"])
@pytest.mark.parametrize("value", [0, -280, 27, 280.5, "280", True, 2**70])
def test_a_bad_long_side_is_refused_by_name(refusal, kind, value):
    assert "max_long_side_pixel" in refusal(url_part(kind, b"x", max_long_side_pixel=value))


def test_a_long_side_that_gives_too_many_pixels_is_refused(vendor_m3, refusal):
    message = refusal(image_part(blank(4000, 4000), max_long_side_pixel=4004), vendor_m3)
    assert "12,845,056 pixels for an image; lower max_long_side_pixel" in message
    frame = saved(Image.new("L", (2100, 2100)), "JPEG")
    assert "4,064,256 pixels for each of 2 frames" in refusal(video_part(frame, max_long_side_pixel=2100), vendor_m3)


def test_every_size_fits_the_tower_and_the_vendors_caps(m3_folder):
    rng, sizes = random.Random(0), M3Sizes(m3_folder, "vendor", 28, 4)
    for _ in range(3000):
        width = round(2 ** rng.uniform(0, 14))
        size = width, max(1, round(width * 2 ** rng.choice([0, rng.uniform(-7, 0)])))
        kind, num_frames = rng.choice([("image", 1), ("video", 2), ("video", 2 * rng.randint(1, 384))])
        file = MediaFile(kind, b"", rng.randrange(3), None, rng.choice([None, rng.randint(28, 6000)]))
        try:
            fitted = sizes.fit(size, file, num_frames)
        except MediaTooLarge:
            assert file.max_long_side
            continue
        assert sizes.fit(size[::-1], file, num_frames) == fitted[::-1]
        assert all(side > 0 and side % 28 == 0 for side in fitted)
        assert math.prod(fitted) <= (3584**2 if kind == "image" else min(2016**2, 301_056_000 // num_frames))
