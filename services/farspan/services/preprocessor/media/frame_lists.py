"""A video that is sent as a list of images, as in `data:video/jpeg;base64,FRAME,FRAME`."""

from collections.abc import Iterator, Sequence

from PIL import Image

from farspan.services.preprocessor.media import images
from farspan.services.preprocessor.media.limits import BadMedia, check_picture_size, in_frame
from farspan.services.preprocessor.time_slice import check_time


class FrameList:
    def __init__(self, files: Sequence[bytes]) -> None:
        """Reads each frame's header and checks it against the limits."""
        self._files = files
        headers = []
        for index, data in enumerate(files):
            with in_frame(index):
                headers.append(header := images.read_header(data))
                check_picture_size("video", *header.size)
                if sorted(header.size) != sorted(headers[0].size):  # either may yet be rotated
                    raise _unlike_first(header.size, headers[0].size)
        self.decoded_pixels = sum(header.decoded_pixels for header in headers)
        self.size = headers[0].size
        """Width and height, before any rotation."""

    def frames(self) -> Iterator[Image.Image]:
        """Every frame, upright and in RGB."""
        first_size = None
        for index, data in enumerate(self._files):
            check_time()
            with in_frame(index):
                frame = images.decode(data)
                if frame.size != (first_size := first_size or frame.size):
                    raise _unlike_first(frame.size, first_size)
            yield frame


def _unlike_first(size: tuple[int, int], first: tuple[int, int]) -> BadMedia:
    return BadMedia(f"is {size[0]}x{size[1]}, but the first is {first[0]}x{first[1]}")
