"""From the bytes of an image file to a `DecodedImage`."""

import io
import traceback
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from eulerdb.errors import ImageError
from eulerdb.media.decoders.base import Decoder
from eulerdb.media.detect import detect_format
from eulerdb.media.exif import read_capture_info, read_transpose
from eulerdb.media.limits import MIN_TRIM_BYTES, check_pixel_count, decode_memory, trim_heap
from eulerdb.media.normalize import estimate_normalize_bytes, normalize_image, shrink_image
from eulerdb.media.tiles import transpose_size

DECODER_VERSION = 2
WORKING_SIDE = 500  # an eighth of a 12 MP photo, which is the cheapest scale to decode JPEG at
THUMBNAIL_SIDE = 256
_MAX_FULL_QUALITY_SIDE = 64  # in so small a thumbnail, every pixel matters to copy verification


@dataclass(frozen=True)
class DecodedImage:
    """`working` is upright sRGB. `width` and `height` are those of the upright original."""

    working: Image.Image
    format: str
    width: int
    height: int
    taken: str | None = None
    camera: str | None = None

    @cached_property
    def grey(self) -> NDArray[np.uint8]:
        return np.asarray(self.working.convert("L"))

    @cached_property
    def small(self) -> Image.Image:
        return shrink_image(self.working, THUMBNAIL_SIDE, Image.Resampling.BILINEAR)

    def thumbnail(self) -> bytes:
        """Return a small JPEG that carries none of the original's metadata."""
        buffer = io.BytesIO()
        quality, subsampling = (
            (100, 0) if max(self.small.size) <= _MAX_FULL_QUALITY_SIDE else (80, 2)
        )
        self.small.save(buffer, "JPEG", quality=quality, subsampling=subsampling)
        return buffer.getvalue()


def decode_image(data: bytes, max_side: int | None = WORKING_SIDE) -> DecodedImage:
    """Decode the first frame, shrunk to at most `max_side` pixels a side (None: the full size)."""
    return run_decoder(data, max_side, partial(_create_decoded_image, max_side=max_side))


def run_decoder[Result](
    data: bytes, max_side: int | None, create_result: Callable[[Decoder], Result]
) -> Result:
    """Load the first frame and pass its decoder to `create_result`. Raise only `ImageError`.

    Blocks while the decodes of other threads leave too little of `MAX_DECODE_MEMORY`.
    """
    file_format = detect_format(data)
    try:
        decoder = file_format.create_decoder(data)
        decoder.request_size(max_side)
        size = decoder.image.size
        check_pixel_count(size)
        load_bytes = decoder.estimate_peak_bytes()
    except Exception as error:  # decoders raise many exception types
        _raise_image_error(error)
    with decode_memory.acquire(load_bytes + estimate_normalize_bytes(size, max_side)):
        try:
            with closing(decoder):
                decoder.load_pixels()
                return create_result(decoder)
        except Exception as error:
            _raise_image_error(error)
        finally:
            if load_bytes >= MIN_TRIM_BYTES:
                trim_heap()


def needs_redecoding(data: bytes, stored_version: int) -> bool:
    """Whether a file that decoder `stored_version` accepted may decode differently, or fail.

    Decodes no pixels, so some files for which it is true give the same result.
    """
    if stored_version >= DECODER_VERSION:
        return False
    try:
        with closing(detect_format(data).create_decoder(data)) as decoder:
            return decoder.may_differ_from_version_1()
    except Exception:  # `decode_image` reports the reason
        return True


def _create_decoded_image(decoder: Decoder, max_side: int | None) -> DecodedImage:
    image = decoder.image
    transpose = read_transpose(image)
    working = normalize_image(image, transpose, max_side, white_is_zero=decoder.is_white_zero())
    width, height = transpose_size(decoder.get_original_size(), transpose)
    return DecodedImage(working, str(image.format), width, height, *read_capture_info(image))


def _raise_image_error(error: Exception) -> NoReturn:
    # Callers keep the error, and its frames would keep the pixel buffers.
    traceback.clear_frames(error.__traceback__)
    if isinstance(error, ImageError):
        raise error
    reason = " ".join(str(error).split()) or type(error).__name__
    raise ImageError(f"cannot decode the image: {reason}") from error
