"""Reads an image file as a viewer would show it: upright, in sRGB, on white."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from farspan.common.errors import one_line
from farspan.services.preprocessor.media import colour_tags, heif
from farspan.services.preprocessor.media.limits import LIMITS, BadMedia, MediaTooLarge, check_picture_size

_SIGNATURES = {
    "PNG": re.compile(rb"\x89PNG"),
    "JPEG": re.compile(rb"\xff\xd8\xff"),
    "WEBP": re.compile(rb"RIFF.{4}WEBP", re.DOTALL),
    "GIF": re.compile(rb"GIF8[79]a"),
    "BMP": re.compile(rb"BM"),
    # A file whose main brand is the generic one lists its codec's among the others.
    "AVIF": re.compile(rb".{4}ftyp(avi[fs]|m[is]f1(.{4}){1,12}avi[fs])", re.DOTALL),
    "HEIC": re.compile(rb".{4}ftyp(hei[cxms]|hev[cxms]|m[is]f1)", re.DOTALL),
}
_OPENERS = {"AVIF": heif.open_avif, "HEIC": heif.open_heic}


@dataclass(frozen=True, slots=True)
class Header:
    size: tuple[int, int]  # `decode` may swap width and height, since a PNG can give its rotation after its pixels
    decoded_pixels: int


def image_format(data: bytes) -> str | None:
    return next((name for name, signature in _SIGNATURES.items() if signature.match(data)), None)


def read_header(data: bytes) -> Header:
    with _opened(data) as image:
        coded_pixels = image.info["coded_pixels"] if image_format(data) in _OPENERS else 0
        return Header(image.size, max(image.width * image.height, coded_pixels))


def decode(data: bytes) -> Image.Image:
    """An RGB image; of an animation, the first frame."""
    with _opened(data) as image:
        image.load()
        with suppress(Exception):  # viewers show a picture whose metadata is broken
            ImageOps.exif_transpose(image, in_place=True)
        return flatten(image)


def flatten(image: Image.Image) -> Image.Image:
    """Any of Pillow's modes as opaque 8-bit sRGB."""
    profile = image.info.get("icc_profile")
    tags = image.info.get("nclx_profile") if image.format in ("AVIF", "HEIF") else None  # a PNG's text is in `info` too
    if image.mode.startswith("I"):
        image = _from_16_bits(image)
    if not image.has_transparency_data:
        return _to_srgb(image, profile, tags)
    image = image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(_to_srgb(image, profile, tags), mask=image)
    return page


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    name = image_format(data)
    if name is None:
        raise BadMedia("is not a PNG, JPEG, WebP, GIF, BMP, AVIF or HEIC image")
    try:
        image = _OPENERS[name](data) if name in _OPENERS else Image.open(io.BytesIO(data), formats=[name])
        check_picture_size("image", *image.size)
        yield image
    except (BadMedia, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise MediaTooLarge(f"is over the limit of {LIMITS['image'].picture_pixels:,} pixels") from None
    except UnidentifiedImageError:
        raise BadMedia(f"is a damaged {name} file: its header cannot be read") from None
    except Exception as error:  # Pillow's readers raise whatever their parsing runs into
        raise BadMedia(f"is a damaged {name} file: {one_line(error)}") from None


def _from_16_bits(image: Image.Image) -> Image.Image:
    """A 16-bit grey image as 8-bit. Pillow's own conversion clips at 255, which turns nearly everything white."""
    values = np.asarray(image)
    grey = (values >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _to_srgb(image: Image.Image, profile: bytes | None, tags: dict[str, int] | None) -> Image.Image:
    if image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGB")
    if profile:
        with suppress(OSError, ImageCms.PyCMSError):  # it is broken, or is for another mode
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "srgb" not in ImageCms.getProfileDescription(source).lower():
                return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), image.mode, "RGB").apply(image)
    elif tags:
        return colour_tags.to_srgb(image, tags["color_primaries"], tags["transfer_characteristics"])
    return image if image.mode == "RGB" else image.convert("RGB")
