"""What is particular to AVIF and HEIC. test_images.py covers their orientation, profiles and damage."""

import io
import struct

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageFile

from farspan.services.preprocessor.media import images
from tests.support.media_files import (
    CORNERS,
    corner_colours,
    encoded,
    frames_of,
    image_part,
    quadrants,
    request_for,
    saved,
    texture,
)

KINDS = ["AVIF", "HEIF"]
LOSSLESS_HEIC = {"quality": -1, "chroma": 444, "matrix_coefficients": 0}


def prepared(builder, data):
    return builder.prepare(request_for([image_part(data)]))


def assert_corners(builder, data, expected=CORNERS, tolerance=4):
    pixels = frames_of(prepared(builder, data).media[0])[0]
    assert np.abs(corner_colours(pixels) - np.array(expected, int)).max() <= tolerance


def patched(data, marker, skip, value):
    start = data.index(marker) + len(marker) + skip
    return data[:start] + value + data[start + len(value) :]


def declaring(data, width, height):
    return patched(data, b"ispe", 4, struct.pack(">II", width, height))


@pytest.mark.parametrize("options", [{}, {"thumbnails": [64]}, {"tile_size": 64}])
@pytest.mark.parametrize("orientation", [1, 6])
def test_a_lossless_heic_gives_the_prompt_of_its_png(vendor_m3, options, orientation):
    picture, tags = texture(200, 150), Image.Exif()
    tags[0x0112] = orientation
    data = saved(picture, "HEIF", exif=tags.tobytes(), **LOSSLESS_HEIC, **options)
    assert (b"grid" in data, b"irot" in data) == ("tile_size" in options, orientation == 6)
    assert prepared(vendor_m3, data) == prepared(vendor_m3, saved(picture, exif=tags))


@pytest.mark.parametrize("kind", KINDS)
def test_alpha_and_grey(m3, kind):
    image = quadrants()
    assert_corners(m3, saved(image.convert("L"), kind), corner_colours(np.array(image.convert("L").convert("RGB"))))
    image.putalpha(Image.fromarray(np.array([[0, 128], [255, 255]], np.uint8)).resize(image.size, 0))
    expected = [(255,) * 3, (CORNERS[1].astype(int) + 255) // 2, *CORNERS[2:]]
    assert_corners(m3, saved(image, kind), expected)
    premultiplied = saved(image, kind, alpha_premultiplied=True) if kind == "AVIF" else heic_of(image.convert("RGBa"))
    assert_corners(m3, premultiplied, expected)


def heic_of(image, mode=None, data=None):
    file = io.BytesIO()
    pillow_heif.from_bytes(mode or image.mode, image.size, data or image.tobytes()).save(file, quality=90)
    return file.getvalue()


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
def test_10_bit_heic(m3, mode):
    image = quadrants().convert(mode)
    data = heic_of(image, f"{mode};16", (np.array(image).astype("<u2") * 257).tobytes())
    assert pillow_heif.open_heif(io.BytesIO(data)).info["bit_depth"] == 10
    assert_corners(m3, data, corner_colours(np.array(image.convert("RGB"))))


def test_10_bit_avif(m3):
    def tag(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = 1, 2

    how = {"format": "yuv420p10le", "dst_colorspace": "ITU709", "dst_color_range": "JPEG", "options": {"crf": "1"}}
    assert_corners(m3, encoded([quadrants(112, 84)], "avif", "libsvtav1", setup=tag, **how), tolerance=5)


@pytest.mark.parametrize("kind", KINDS)
def test_the_generic_brand_and_a_file_of_several_pictures(m3, kind):
    assert_corners(m3, patched(saved(quadrants(), kind), b"ftyp", 0, b"mif1"))
    file = pillow_heif.from_pillow(quadrants().rotate(180))
    file.add_from_pillow(quadrants())
    file.save(heic := io.BytesIO(), primary_index=1, quality=90)
    avif = saved(quadrants(), "AVIF", save_all=True, append_images=[quadrants().rotate(180)])
    assert_corners(m3, avif if kind == "AVIF" else heic.getvalue())


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_display_p3_and_hdr_tags_are_applied(m3, kind):
    def tagged(colours, primaries, transfer):
        image = Image.fromarray(np.array(colours, np.uint8).reshape(2, 2, 3)).resize((112, 112), 0)
        return patched(saved(image, kind), b"colrnclx", 0, struct.pack(">HH", primaries, transfer))

    # CORNERS in Display P3, by the two spaces' matrices.
    linear = ((CORNERS / 255 + 0.055) / 1.055) ** 2.4
    linear = linear @ np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]]).T
    assert_corners(m3, tagged(np.rint(255 * (1.055 * linear ** (1 / 2.4) - 0.055)), 12, 13), tolerance=8)
    # In PQ, 58% of the range is the white of paper, and 10% is nearly black.
    pixels = frames_of(prepared(m3, tagged([(148,) * 3, (26,) * 3] * 2, 9, 16)).media[0])[0]
    white, black = corner_colours(pixels)[:2]
    assert white.min() > 170 and black.max() < 26


@pytest.mark.parametrize("kind", KINDS)
def test_the_pixel_limit_is_checked_before_decoding(refusal, monkeypatch, kind):
    data = declaring(saved(quadrants(128, 128), kind), 9000, 9000)
    for reader in (ImageFile.ImageFile, pillow_heif.HeifImageFile):
        monkeypatch.setattr(reader, "load", lambda self: pytest.fail("a file was decoded"))
    assert "9000x9000, which is over the limit" in refusal(image_part(data))


def test_pixels_count_as_they_are_coded_whatever_the_header_shows(refusal):
    assert images.read_header(declaring(saved(quadrants(512, 512), "AVIF"), 64, 64)) == images.Header((64, 64), 512**2)
    assert "damaged HEIC" in refusal(image_part(declaring(saved(quadrants(512, 512), "HEIF"), 64, 64)))
    assert images.read_header(saved(quadrants(130, 70), "HEIF", tile_size=64)).decoded_pixels == 6 * 64**2
    cropped = saved(quadrants(31, 31), "HEIF")
    assert b"clap" in cropped and "9000x9000" in refusal(image_part(declaring(cropped, 9000, 9000)))
