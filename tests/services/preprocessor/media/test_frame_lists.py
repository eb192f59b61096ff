"""Video sent as `data:video/jpeg;base64,FRAME,FRAME`."""

import base64
import io
from urllib.parse import quote

import pytest
from PIL import Image, ImageFile

from tests.support.media_files import encoded, numbered_frames, quadrants, request_for, saved, url_part, video_part


def jpegs(frames, **options):
    return [saved(frame, "JPEG", **options) for frame in frames]


def listed(files):
    return ",".join(base64.b64encode(data).decode() for data in files)


def part_of(payload, **settings):
    return url_part("video", f"data:video/jpeg;base64,{payload}", **settings)


@pytest.mark.parametrize(
    ("count", "settings"), [(1, {}), (2, {}), (11, {}), (9, {"fps": 4}), (3, {"max_long_side_pixel": 140})]
)
def test_frames_give_the_prompt_of_a_video_that_holds_them(vendor_m3, count, settings):
    files = jpegs(numbered_frames(count, (200, 120)))
    frames = (Image.open(io.BytesIO(data)) for data in files)
    video = encoded(frames, "mov", "qtrle", settings.get("fps", 1), format="rgb24")
    expected = vendor_m3.prepare(request_for([video_part(video, **settings)]))
    assert sum(item.num_frames for item in expected.media) == count + count % 2
    text = listed(files)
    for payload in (text, text.replace("=", "").replace(",", ",\n"), quote(text, safe=""), text + ","):
        assert vendor_m3.prepare(request_for([part_of(payload, **settings)])) == expected


def test_the_cache_covers_every_frame_and_their_order(m3):
    a, b, c = jpegs(numbered_frames(3))
    lists = ([a, b], [b, a], [a, c], [a + b])
    assert len({m3.prepare(request_for([part_of(listed(files))])).media[0].digest for files in lists}) == 4


def test_a_bad_frame_is_named(refusal):
    good, small, upright = jpegs([quadrants(), quadrants(56, 56), quadrants(56, 112)])
    for payload, problem in [
        (listed([good, b"text"]), "number 2, that is not a PNG"),
        (listed([good, b"", good]), "number 2, that is not a PNG"),
        (listed([good, good]) + ",*", "number 3, that is not valid base64"),
        (listed([good, good[:-100]]), "number 2, that is a damaged JPEG"),
        (listed([good, small]), "number 2, that is 56x56, but the first is 112x56"),
        (listed([good, upright]), "number 2, that is 56x112, but the first is 112x56"),
        (",", "is an empty file"),
    ]:
        assert problem in refusal(part_of(payload))
    assert "not valid base64" in refusal(url_part("image", f"data:image/jpeg;base64,{listed([good, good])}"))


def test_limits_are_checked_before_any_frame_is_decoded(refusal, monkeypatch):
    good, large = saved(quadrants(), "JPEG"), saved(Image.new("1", (6000, 6000)))
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("a frame was decoded"))
    assert "769 frames, which is over the limit of 768" in refusal(part_of(listed([good] * 769)))
    assert "limit of 4,096 frames" in refusal(part_of("AA," * 100_000))
    assert "35,389,440 pixels" in refusal(part_of(listed([large, large])))
