"""Opens AVIF and HEIC images, whose coded pictures can be larger than the image that they make up."""

import io
import re
import struct

import av
from PIL import Image
from pillow_heif import HeifImageFile

from farspan.services.preprocessor.media.limits import LIMITS, MediaTooLarge, check_picture_size

_SPATIAL_EXTENT = re.compile(rb"\0\0\0\x14ispe\0{4}(.{8})", re.DOTALL)
_HEADERS_ONLY = {"codec_whitelist": "none", "protocol_whitelist": "none", "enable_drefs": "0"}
_MAX_CODED_PIXELS = 3 * LIMITS["image"].picture_pixels  # colour, alpha and a gain map


def open_heic(data: bytes) -> Image.Image:
    """The primary image, not yet decoded. Its `info` has "coded_pixels", and any "nclx_profile"."""
    image: Image.Image = HeifImageFile(io.BytesIO(data))
    # libheif holds each picture to its declared extent, which is its size before cropping.
    sizes = [struct.unpack(">II", match[1]) for match in _SPATIAL_EXTENT.finditer(data)]
    for size in sizes:
        check_picture_size("image", *size)
    if tiling := image.info.get("tiling"):
        sizes.append((tiling["num_columns"] * tiling["tile_width"], tiling["num_rows"] * tiling["tile_height"]))
    image.info["coded_pixels"] = _checked(max((width * height for width, height in sizes), default=0))
    return image


def open_avif(data: bytes) -> Image.Image:
    """As `open_heic`. libavif decodes a picture of any size and scales it, so sizes are read from the AV1 headers."""
    image = Image.open(io.BytesIO(data), formats=["AVIF"])
    coded_pixels = 0
    with av.open(io.BytesIO(data), "r", "mov", dict(_HEADERS_ONLY), metadata_errors="ignore") as container:
        unread = {stream.index for stream in container.streams.video}
        for packet in container.demux(container.streams.video):
            if packet.size and packet.stream.index in unread:
                width, height = _av1_size(bytes(packet))
                check_picture_size("image", width, height)
                coded_pixels = _checked(coded_pixels + width * height)
                unread.remove(packet.stream.index)
            if not unread:
                break
        tags = container.streams.video[0].codec_context
        image.info["nclx_profile"] = {
            "color_primaries": tags.color_primaries,
            "transfer_characteristics": tags.color_trc,
        }
    image.info["coded_pixels"] = coded_pixels
    return image


def _av1_size(packet: bytes) -> tuple[int, int]:
    """The size in a packet's sequence header, which the decoder reads as it opens."""
    decoder = av.CodecContext.create("libdav1d", "r")
    assert isinstance(decoder, av.VideoCodecContext)
    decoder.extradata, decoder.thread_count = packet, 1
    decoder.open()
    return decoder.width, decoder.height


def _checked(coded_pixels: int) -> int:
    if coded_pixels > _MAX_CODED_PIXELS:
        raise MediaTooLarge(f"has tiles and layers that are over the limit of {_MAX_CODED_PIXELS:,} pixels together")
    return coded_pixels
