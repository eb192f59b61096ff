import base64
import random
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile, ImageOps

from farspan.rpc.errors import RequestError
from tests.support.media_files import (
    CORNERS,
    corner_colours,
    frames_of,
    image_part,
    quadrants,
    request_for,
    saved,
    texture,
    url_part,
)

WHITE = (255, 255, 255)
FORMATS = ["PNG", "JPEG", "WEBP", "GIF", "BMP", "AVIF", "HEIF"]


def seen(builder, source):
    (item,) = builder.prepare(request_for([image_part(source) if isinstance(source, bytes) else source])).media
    return frames_of(item)[0]


def assert_corners(pixels, expected=CORNERS, tolerance=4):
    assert np.abs(corner_colours(pixels) - np.array(expected, int)).max() <= tolerance


def png_chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def png(width, height, depth, colour_type, rows=b"", before=b"", after=b""):
    """Pillow cannot write every kind."""
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    body = png_chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + before + body + after + png_chunk(b"IEND", b"")


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *((kind, "RGB", {}) for kind in FORMATS),
        ("PNG", "P", {}),
        ("BMP", "P", {}),
        ("JPEG", "CMYK", {}),
        ("JPEG", "RGB", {"progressive": True}),
        ("MPO", "RGB", {"save_all": True, "append_images": [Image.new("RGB", (112, 56))]}),
        *(
            (kind, "RGB", {"save_all": True, "append_images": [Image.new("RGB", (112, 56))], "lossless": True})
            for kind in ("GIF", "WEBP", "PNG")
        ),
    ],
)
def test_formats_and_modes_show_the_same_picture(m3, kind, mode, options):
    image = quadrants().quantize() if mode == "P" else quadrants().convert(mode)
    pixels = seen(m3, saved(image, kind, **options))
    assert pixels.shape == (56, 112, 3)
    assert_corners(pixels)


@pytest.mark.parametrize(("kind", "mode"), [("PNG", "L"), ("JPEG", "L"), ("PNG", "LA"), ("PNG", "1"), ("BMP", "1")])
def test_grey_stays_grey(m3, kind, mode):
    image = quadrants().convert(mode, dither=Image.Dither.NONE)
    assert_corners(seen(m3, saved(image, kind)), corner_colours(np.array(image.convert("RGB"))), 2)


@pytest.mark.parametrize(("colour_type", "mode"), [(0, "L"), (2, "RGB"), (4, "LA"), (6, "RGBA")])
def test_16_bits_are_scaled_and_not_clipped(m3, colour_type, mode):
    image = quadrants().convert(mode)
    rows = (np.array(image).astype(int) * 257).astype(">u2")
    assert_corners(seen(m3, png(112, 56, 16, colour_type, rows)), corner_colours(np.array(image.convert("RGB"))), 0)


def test_a_transparent_16_bit_grey_is_white(m3):
    rows = np.full((56, 112), 0x2000, ">u2")
    rows[:28] = 0x2001
    pixels = seen(m3, png(112, 56, 16, 0, rows, before=png_chunk(b"tRNS", b"\x20\x01")))
    assert_corners(pixels, [WHITE, WHITE, (32,) * 3, (32,) * 3], 0)


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_alpha_is_blended_with_white(m3, kind):
    image = quadrants()
    image.putalpha(Image.fromarray(np.array([[0, 128], [255, 255]], np.uint8)).resize(image.size, 0))
    half = (CORNERS[1].astype(int) + 255) // 2
    assert_corners(seen(m3, saved(image, kind, lossless=True)), [WHITE, half, *CORNERS[2:]], 1)


@pytest.mark.parametrize(("kind", "mode"), [("PNG", "P"), ("GIF", "P"), ("PNG", "RGB"), ("PNG", "L")])
def test_a_transparent_colour_is_white(m3, kind, mode):
    image = quadrants().quantize() if mode == "P" else quadrants().convert(mode)
    others = corner_colours(np.array(image.convert("RGB")))[1:]
    assert_corners(seen(m3, saved(image, kind, transparency=image.getpixel((0, 0)))), [WHITE, *others], 0)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(m3, kind, orientation):
    stored = quadrants()
    stored.info["exif"] = exif(orientation).tobytes()
    upright = np.array(ImageOps.exif_transpose(stored))
    pixels = seen(m3, saved(quadrants(), kind, exif=exif(orientation).tobytes()))
    assert pixels.shape == upright.shape
    assert_corners(pixels, corner_colours(upright))


def test_orientation_may_follow_a_pngs_pixels(m3):
    late = png_chunk(b"eXIf", exif(6).tobytes().removeprefix(b"Exif\0\0"))
    pixels = seen(m3, png(112, 56, 8, 2, np.array(quadrants()), after=late))
    assert pixels.shape == (112, 56, 3)
    assert_corners(pixels, CORNERS[[2, 0, 3, 1]], 0)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("metadata", [{"exif": b"Exif\0\0II*\0\xff\xff"}, {"icc_profile": b"not a profile"}])
def test_broken_metadata_is_ignored(m3, metadata):
    assert_corners(seen(m3, saved(quadrants(), "JPEG", **metadata)))


@pytest.mark.parametrize(("kind", "loss"), [("PNG", 0), ("AVIF", 3), ("HEIF", 3)])
def test_a_colour_profile_is_applied(m3, kind, loss):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert_corners(seen(m3, saved(quadrants(), kind, icc_profile=srgb)), tolerance=loss)
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "BGR ".encode("utf-16-be"))
    assert_corners(seen(m3, saved(quadrants(), kind, icc_profile=swapped)), CORNERS[:, ::-1], 2 + loss)


def test_data_urls_as_clients_write_them(m3):
    data = saved(texture(112, 56))
    data += b"\0" * ((1 - len(data)) % 3)  # so that there is padding
    text = base64.b64encode(data).decode()
    assert "+" in text and "/" in text and text.endswith("==")
    for url in (
        f"data:image/jpeg;base64,{text}",
        f"data:application/octet-stream;base64,{text}",
        f" DATA:image/PNG;charset=utf-8;BASE64, {text}\n",
        f"data:;base64,{text.rstrip('=')}",
        f"data:image/png;base64,{base64.encodebytes(data).decode()}".replace("\n", "\r\n"),
        f"data:image/png;base64,{base64.urlsafe_b64encode(data).decode()}",
        f"data:image/png;base64,{quote(text, safe='')}",
    ):
        assert np.array_equal(seen(m3, url_part("image", url)), texture(112, 56))
    assert np.array_equal(seen(m3, {"type": "image_url", "image_url": f"data:;base64,{text}"}), texture(112, 56))


@pytest.mark.parametrize(
    ("part", "problem"),
    [
        (image_part(b""), "empty"),
        (image_part(b"<svg></svg>"), "is not a PNG, JPEG, WebP, GIF, BMP, AVIF or HEIC"),
        (image_part(saved(quadrants(), "TIFF")), "is not a PNG"),
        (image_part(b"\x89PNG\r\n\x1a\n"), "damaged PNG"),
        (image_part(saved(quadrants(402, 2))), "200 times"),
        (image_part(saved(quadrants()) + bytes(32 << 20)), "32 MiB"),
        (url_part("image", "data:image/png;base64,iVBO*w0K"), "not valid base64"),
        (url_part("image", "data:image/png;base64,iVBOé"), "not valid base64"),
        (url_part("image", "data:image/png,raw"), "data:TYPE;base64,DATA"),
        (url_part("image", b"x", detail="ultra"), "must be one of auto, default, low, high"),
        ({"type": "image_url", "image_url": {}}, "url is required"),
        ({"type": "image", "data": "aGk="}, "must be image_url"),
        ({"type": "input_audio"}, "image_url or video_url, not"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_images_are_refused_by_name(refusal, part, problem):
    assert problem in refusal(part)


@pytest.mark.parametrize("kind", FORMATS)
def test_half_a_file_is_refused(refusal, kind):
    data = saved(texture(224, 224), kind)
    assert f"damaged {kind.replace('HEIF', 'HEIC')}" in refusal(image_part(data[: len(data) // 2]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", FORMATS)
def test_random_damage_gives_a_picture_or_a_refusal(m3, kind):
    rng, whole, refused = random.Random(kind), saved(texture(40, 30), kind), 0
    for _ in range(60):
        data = bytearray(whole)
        for _ in range(3):
            data[rng.randrange(rng.choice([60, len(data)]))] = rng.randrange(256)
        try:
            seen(m3, bytes(data))
        except RequestError as error:
            refused += 1
            assert error.param == "messages[0].content[0]"
    assert refused


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_limits_are_checked_before_anything_is_decoded(m3, monkeypatch):
    good, large = image_part(saved(quadrants())), image_part(png(8000, 8000, 8, 0))
    wide = image_part(png(2016, 2016, 8, 0))
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("a file was decoded"))
    for parts, target, param, problem in [
        ([good, image_part(png(9000, 9000, 8, 2))], {}, "messages[0].content[1]", "9000x9000"),
        ([good, image_part(png(10**4, 10**4, 8, 2))], {}, "messages[0].content[1]", "67,108,864 pixels"),
        ([good, image_part(png(10**6, 10**6, 8, 2))], {}, "messages[0].content[1]", "67,108,864 pixels"),
        ([good] * 501, {}, "messages[0].content[500]", "500 images"),
        ([large] * 70, {}, "messages[0].content[67]", "pixels to decode"),
        ([wide | {"detail": "high"}] * 90, {}, "messages[0].content[88]", "1,024 MiB"),
        ([good, large], {"max_model_len": 500}, "messages", "maximum context length is 500"),
    ]:
        with pytest.raises(RequestError, match=problem) as caught:
            m3.prepare(request_for(parts, **target))
        assert caught.value.param == param
