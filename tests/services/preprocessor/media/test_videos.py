import contextvars
import io
import itertools
import random
import re
import struct
import tracemalloc
from dataclasses import replace
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image

from farspan.rpc.errors import RequestError
from farspan.services.preprocessor import time_slice
from farspan.services.preprocessor.media import limits, videos
from tests.support.media_files import (
    CORNERS,
    builder_for,
    corner_colours,
    encoded,
    frame_number,
    frames_of,
    numbered_frames,
    quadrants,
    request_for,
    saved,
    texture,
    url_part,
    video_part,
    write_m3_folder,
)

QUIET_X265 = "log-level=none:pools=none"
FAST_VPX = {"deadline": "realtime", "cpu-used": "8"}


def watched(builder, data, **settings):
    """The frames that the model gets, and the time written before each pair."""
    prepared = builder.prepare(request_for([video_part(data, **settings)]))
    text = bytes(int(token) for token in np.frombuffer(prepared.token_ids, "<i4") if token < 256).decode()
    return np.concatenate([frames_of(item) for item in prepared.media]), re.findall(r"\]<\](\S+) seconds", text)


def numbers(builder, data, **settings):
    return [frame_number(frame) for frame in watched(builder, data, **settings)[0]]


def assert_corners(pixels, expected=CORNERS, tolerance=5):
    assert np.abs(corner_colours(pixels) - np.array(expected, int)).max() <= tolerance


def remuxed(data, container="mp4", change=lambda packet: packet):
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", container) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size and (packet := change(packet)) is not None:
                packet.stream = stream
                output.mux(packet)
    return file.getvalue()


@pytest.mark.parametrize(
    "how",
    [
        {"options": {"x264-params": "keyint=7:bframes=3:b-adapt=0:scenecut=0"}},
        {"options": {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0:open-gop=1"}},
        {"options": {"x264-params": "keyint=8:intra-refresh=1:scenecut=0"}},
        {"muxer": {"movflags": "frag_keyframe+empty_moov"}, "options": {"g": "9"}},
        {"container": "mov"},
        {"container": "mov", "codec": "libx265", "options": {"x265-params": f"keyint=12:scenecut=0:{QUIET_X265}"}},
        {"container": "mov", "codec": "prores", "format": "yuv422p10le"},
        {"container": "mov", "codec": "mjpeg", "format": "yuvj420p"},
        {"codec": "mpeg4", "options": {"bf": "2"}},
        {"container": "matroska"},
        {"container": "webm", "codec": "libvpx", "options": FAST_VPX | {"g": "8"}},
        {"container": "webm", "codec": "libvpx-vp9", "options": FAST_VPX | {"g": "8"}},
        {"container": "webm", "codec": "libvpx-vp9", "options": FAST_VPX, "muxer": {"live": "1"}},
        {"container": "webm", "codec": "libsvtav1", "options": {"preset": "12", "g": "16"}},
        {"container": "gif", "codec": "gif", "format": "rgb8"},
    ],
    ids=str,
)
def test_each_format_gives_a_frame_a_second_and_the_last(m3, how):
    data = encoded(numbered_frames(45, (64, 64)), **how)
    frames, times = watched(m3, data)
    assert [frame_number(frame) for frame in frames] == [0, 10, 20, 30, 40, 44]
    assert times == ["0.0", "2.0", "4.0"]


@pytest.mark.parametrize(
    ("count", "fps", "expected"),
    [
        (1, None, [0, 0]),
        (2, None, [0, 1]),
        (21, None, [0, 10, 20, 20]),
        (11, 5, [0, 2, 4, 6, 8, 10]),
        (11, 3, [0, 4, 8, 10]),
        (60, 0.2, [0, 50, 59, 59]),
    ],
)
def test_short_and_odd_videos_end_in_a_whole_pair(m3, count, fps, expected):
    assert numbers(m3, encoded(numbered_frames(count)), fps=fps) == expected


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_rounded_times_do_not_make_the_sample_drift(m3, container):
    assert numbers(m3, encoded(numbered_frames(51), container, rate=30), fps=3) == [0, 10, 20, 30, 40, 50]


@pytest.mark.parametrize("how", [{}, {"container": "webm", "codec": "libvpx", "options": FAST_VPX}])
def test_a_variable_frame_rate_is_sampled_by_time(m3, how):
    times_ms = [0, 100, 200, 900, 1100, 1200, 7300, 7400, 8300, 8350, 8400, 9900, 20_000]
    frames, times = watched(m3, encoded(numbered_frames(13), times_ms=times_ms, **how))
    assert [frame_number(frame) for frame in frames] == [0, 4, 6, 8, 11, 12]
    assert times == ["0.0", "7.3", "9.9"]


@pytest.mark.parametrize(("shift_s", "expected"), [(-1.5, [15, 25, 35, 39]), (100, [0, 10, 20, 30, 39, 39])])
def test_time_starts_at_the_first_frame_shown(m3, shift_s, expected):
    def shift(packet):
        packet.pts += int(shift_s / packet.time_base)
        packet.dts += int(shift_s / packet.time_base)
        return packet

    frames, times = watched(m3, remuxed(encoded(numbered_frames(40)), change=shift))
    assert [frame_number(frame) for frame in frames] == expected
    assert times[:2] == ["0.0", "2.0"]


def test_a_recording_may_begin_between_key_frames(m3):
    data = encoded(numbered_frames(31), options={"x264-params": "keyint=10:bframes=0:scenecut=0"})
    late = remuxed(data, "matroska", lambda packet: packet if packet.pts * packet.time_base > 0.45 else None)
    assert numbers(m3, late) == [10, 20, 30, 30]


@pytest.mark.parametrize("container", ["mp4", "mov", "matroska"])
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_rotation_metadata_is_applied(m3, container, degrees, mirrored):
    data = encoded([quadrants()] * 2, container, setup=lambda s: s.set_display_rotation(degrees, hflip=mirrored))
    upright = np.rot90(np.array(quadrants()), degrees // 90)[:, :: -1 if mirrored else 1]
    for frame in watched(m3, data)[0]:
        assert frame.shape == upright.shape
        assert_corners(frame, corner_colours(upright))


def test_wide_pixels_are_shown_wide(m3):
    data = encoded([quadrants(56, 56)], setup=lambda s: setattr(s.codec_context, "sample_aspect_ratio", Fraction(2)))
    assert watched(m3, data)[0].shape == (2, 56, 112, 3)


@pytest.mark.parametrize(
    ("size", "tags", "how"),
    [
        ((112, 56), {"colorspace": 1}, {"dst_colorspace": "ITU709"}),
        ((112, 56), {"color_range": 2}, {"dst_color_range": "JPEG"}),
        ((112, 56), {}, {"format": "yuv420p10le"}),
        ((1280, 720), {"colorspace": 2}, {"dst_colorspace": "ITU709"}),
    ],
)
def test_colours_follow_the_streams_tags(m3, size, tags, how):
    def tag(stream):
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)

    how = {"dst_color_range": "MPEG"} | how
    assert_corners(watched(m3, encoded([quadrants(*size)], setup=tag, **how))[0][0])


def test_hdr_is_mapped_to_srgb(m3):
    def tag(stream):
        context = stream.codec_context
        context.colorspace, context.color_primaries, context.color_trc = 9, 9, 16  # BT.2020 and PQ

    # In PQ, 58% of the range is the white of paper, and 10% is nearly black.
    greys = Image.fromarray(np.array([[148, 26], [26, 148]], np.uint8)).resize((56, 56), 0).convert("RGB")
    data = encoded([greys], setup=tag, format="yuv420p10le", dst_color_range="MPEG")
    white, black = corner_colours(watched(m3, data)[0][0])[:2]
    assert white.min() > 170 and black.max() < 26


def test_a_transparent_gif_plays_on_white(m3):
    image = quadrants().quantize()
    data = saved(image, "GIF", transparency=image.getpixel((0, 0)))
    assert_corners(watched(m3, data)[0][0], [(255, 255, 255), *CORNERS[1:]], 0)


def test_sound_is_ignored_and_is_not_a_video(m3, refusal):
    def with_sound(video):
        file = io.BytesIO()
        with av.open(file, "w", "mp4") as output:
            sound = output.add_stream("aac", rate=8000, layout="mono")
            if video:
                source = av.open(io.BytesIO(video))
                picture = output.add_stream_from_template(source.streams.video[0])
                for packet in source.demux():
                    packet.stream = picture
                    output.mux([packet] if packet.size else [])
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 40_000), np.float32), "fltp", "mono")
            silence.sample_rate = 8000
            output.mux([*sound.encode(silence), *sound.encode()])
        return file.getvalue()

    assert numbers(m3, with_sound(encoded(numbered_frames(11)))) == [0, 10]
    assert "has no video track" in refusal(video_part(with_sound(None)))


def test_a_long_video_is_thinned_and_shrunk_to_the_checkpoints_budget(tmp_path, refusal):
    budget = {"max_frames": 10, "total_pixels": 10 * 84 * 84}
    builder = builder_for(write_m3_folder(tmp_path, video_preprocessor_config=budget), "area")
    data = encoded(numbered_frames(100, (112, 112)), rate=2)
    frames, _ = watched(builder, data)
    shown = [frame_number(frame) for frame in frames]
    assert frames.shape == (10, 84, 84, 3)
    assert shown[0] == 0 and shown[-1] == 99 and max(np.diff(shown)) <= 13
    assert "51 frames at 1 fps, and the model takes 10" in refusal(video_part(data, fps=1), builder)


def test_memory_follows_the_frames_sampled_and_not_the_length(m3):
    def peak_bytes(count):
        data = encoded(numbered_frames(count, (168, 168)), rate=count // 10, options={"preset": "ultrafast"})
        tracemalloc.start()
        try:
            assert len(watched(m3, data)[0]) == 12
            return tracemalloc.get_traced_memory()[1] - 2 * len(data)
        finally:
            tracemalloc.stop()

    assert peak_bytes(1000) < 1.2 * peak_bytes(50)


def test_only_the_frames_that_the_sample_needs_are_decoded(m3, monkeypatch):
    decoded, decode = [], videos.Video._decode
    monkeypatch.setattr(videos.Video, "_decode", lambda *args: (decoded.append(f) or f for f in decode(*args)))
    data = encoded(numbered_frames(200), rate=20, options={"x264-params": "keyint=8:bframes=0:scenecut=0"})
    assert numbers(m3, data, fps=0.2) == [0, 100, 199, 199]
    assert [frame_number(frame.to_ndarray(format="rgb24")) for frame in decoded] == [
        *(0, *range(96, 101)),
        *range(192, 200),
    ]


def test_decoding_stops_when_the_caller_has_gone(m3, monkeypatch):
    context, ticks = contextvars.copy_context(), itertools.count()
    context.run(time_slice.current.set, time_slice.TimeSlice(ends_at=10))
    monkeypatch.setattr(time_slice, "time", SimpleNamespace(thread_time=lambda: next(ticks)))
    with pytest.raises(time_slice.Interrupted) as caught:
        context.run(m3.prepare, request_for([video_part(encoded(numbered_frames(50)))]))
    assert caught.traceback[-2].name == "_decode_packets"


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_half_a_file_is_refused(refusal, container):
    frames = (texture(112, 112, seed) for seed in range(30))
    muxer = {"movflags": "frag_keyframe+empty_moov"} if container == "mp4" else {}
    data = encoded(frames, container, options={"g": "3"}, muxer=muxer)
    assert "cut off" in refusal(video_part(data[: len(data) // 2]))


def test_bad_videos_are_refused_by_name(refusal):
    good = encoded(texture(112, 112, seed) for seed in range(11))
    middle = len(good) // 2
    for part, problem in [
        (video_part(saved(quadrants())), "is not an MP4, MOV, WebM"),
        (video_part(encoded(numbered_frames(2), "avi", "mpeg4")), "is not an MP4, MOV, WebM"),
        (video_part(encoded(numbered_frames(2), "matroska", "ffv1")), "is encoded in ffv1"),
        (video_part(good[: good.index(b"moov") - 4]), "damaged"),
        (video_part(good[:middle] + bytes(2000) + good[middle + 2000 :]), "damaged"),
        (url_part("video", good, fps=0), "fps from 0.2 to 5"),
        (url_part("video", good, fps=100), "fps from 0.2 to 5"),
        (url_part("video", good, fps=float("nan")), "fps from 0.2 to 5"),
        (url_part("video", good, fps="2"), "must be a number"),
    ]:
        assert problem in refusal(part)


@pytest.mark.parametrize("how", [{}, {"container": "webm", "codec": "libvpx", "options": FAST_VPX}])
def test_random_damage_gives_frames_or_a_refusal(m3, how):
    rng, whole, refused = random.Random(0), encoded(numbered_frames(12), **how), 0
    for _ in range(150):
        data = bytearray(whole)
        for _ in range(4):
            data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            watched(m3, bytes(data))
        except RequestError as error:
            refused += 1
            assert error.param == "messages[0].content[0]"
    assert refused


def test_limits_are_checked_before_anything_is_decoded(m3, refusal, monkeypatch):
    monkeypatch.setattr(videos.Video, "frames", lambda *args: pytest.fail("a file was decoded"))
    hours = {"frames": list(numbered_frames(4)), "times_ms": [0, 3_000_000, 6_000_000, 9_000_000]}
    with_no_stated_length = {"container": "matroska", "muxer": {"live": "1"}}
    for how in ({}, with_no_stated_length):
        assert "limit of 7,200 s" in refusal(video_part(encoded(**hours, **how)))
    gif = saved(quadrants(), "GIF")
    assert "35,389,440 pixels" in refusal(video_part(gif[:6] + struct.pack("<HH", 9000, 9000) + gif[10:]))
    wide = encoded([quadrants(64, 1024)], setup=lambda s: setattr(s.codec_context, "sample_aspect_ratio", 1000))
    assert "64000x1024" in refusal(video_part(wide))
    with pytest.raises(RequestError, match=r"content\[20\] is over the limit of 20 videos"):
        m3.prepare(request_for([video_part(gif)] * 21))
    monkeypatch.setattr(limits, "MAX_VIDEO_FRAMES", 3)
    assert "limit of 3 frames" in refusal(video_part(encoded(numbered_frames(4), **with_no_stated_length)))


def test_frames_that_grow_midway_are_scaled_and_counted(m3, refusal, monkeypatch):
    how = {"codec": "libvpx", "container": "webm", "options": FAST_VPX}
    small, large = (encoded([quadrants(*size)] * 10, **how) for size in ((112, 56), (448, 224)))
    later = iter(av.open(io.BytesIO(large)).demux())

    def second_half_larger(packet):
        if packet.pts < 500:
            return packet
        other = next(later)
        other.pts = other.dts = packet.pts
        return other

    data = remuxed(small, "webm", second_half_larger)
    frames = watched(m3, data)[0]
    assert frames.shape == (2, 56, 112, 3)
    assert_corners(frames[1])
    monkeypatch.setitem(limits.LIMITS, "video", replace(limits.LIMITS["video"], decoded_pixels=20 * 112 * 56))
    assert "pixels to decode" in refusal(video_part(data), cache_salt="anew")


def test_a_file_cannot_name_another_to_be_read(tmp_path, refusal):
    other = tmp_path / "other.ts"
    other.write_bytes(encoded(numbered_frames(5), "mpegts"))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{other}\n#EXT-X-ENDLIST\n"
    for text in (playlist, f"ffconcat version 1.0\nfile '{other}'\n"):
        assert "is not an MP4" in refusal(video_part(text.encode()))
        assert "damaged" in refusal(video_part(b"\0\0\0\x08free" + text.encode()))
