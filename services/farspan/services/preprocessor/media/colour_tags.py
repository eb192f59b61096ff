"""Converts an image to sRGB by its colour tags (ITU-T H.273), which AVIF and HEIC may have in place of a profile."""

from functools import cache

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc
from PIL import Image, ImageFilter

_WIDE_GAMUTS = (ColorPrimaries.BT2020, ColorPrimaries.SMPTE432)  # the second is Display P3
_HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
_LEVELS = np.arange(0, 256, 5, dtype=np.uint8)


def to_srgb(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    """An RGB image with a wide gamut or HDR mapped to sRGB. Any other is taken to be sRGB already."""
    is_wide, is_hdr = primaries in _WIDE_GAMUTS, transfer in _HDR_TRANSFERS
    if not (is_wide or is_hdr):
        return image
    return image.filter(
        _lookup_table(primaries if is_wide else ColorPrimaries.BT709, transfer if is_hdr else ColorTrc.IEC61966_2_1)
    )


@cache
def _lookup_table(primaries: int, transfer: int) -> ImageFilter.Color3DLUT:
    """FFmpeg's mapping of a grid of colours. It takes seconds to set up, so it is not run on each image."""
    blue, green, red = np.meshgrid(_LEVELS, _LEVELS, _LEVELS, indexing="ij")
    frame = av.VideoFrame.from_ndarray(np.stack([red, green, blue], -1).reshape(len(_LEVELS), -1, 3), "rgb24")
    frame.color_primaries, frame.color_trc = primaries, transfer
    mapped = frame.reformat(dst_color_primaries=ColorPrimaries.BT709, dst_color_trc=ColorTrc.IEC61966_2_1, threads=1)
    return ImageFilter.Color3DLUT(len(_LEVELS), (mapped.to_ndarray() / 255).astype(np.float32).ravel())
