"""From each kind of image argument to the bytes of an image file."""

import io
import os
import stat
from collections.abc import Callable
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from eulerdb.errors import ImageError
from eulerdb.media.depth import find_sample_range, scale_to_8_bits
from eulerdb.media.exif import read_transpose
from eulerdb.media.limits import MAX_BYTES, check_byte_count, check_pixel_count

ImageSource = (
    str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Image.Image | NDArray[Any]
)


def decode_source[Decoded](
    source: ImageSource, decode: Callable[[bytes], Decoded]
) -> tuple[bytes, Decoded]:
    """Return the encoded and the decoded image. If `source` is a path, an error names it."""
    try:
        data = read_image_bytes(source)
        return data, decode(data)
    except ImageError as error:
        if isinstance(source, str | os.PathLike):
            raise ImageError(f"{os.fspath(source)}: {error}") from error
        raise


def read_image_bytes(source: ImageSource) -> bytes:
    """Return the encoded image. Pillow images and arrays are encoded losslessly."""
    try:
        if isinstance(source, str | os.PathLike):
            data = _read_file(os.path.expanduser(source))
        elif isinstance(source, bytes | bytearray | memoryview):
            data = bytes(source)
        elif isinstance(source, np.ndarray):
            data = _encode_image(_convert_array(source))
        elif isinstance(source, Image.Image):
            data = _encode_image(source)
        elif hasattr(source, "read") and not isinstance(source, io.TextIOBase):
            data = _read_stream(source)
        else:
            raise ImageError(
                "an image is a path, bytes, a binary file, a Pillow image or an array, "
                f"not {type(source).__name__}"
            )
    except (OSError, ValueError) as error:
        raise ImageError(getattr(error, "strerror", None) or str(error)) from error
    check_byte_count(len(data))
    return data


def _read_file(path: str) -> bytes:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise ImageError("not a regular file")
    check_byte_count(status.st_size)
    with open(path, "rb") as file:
        return file.read()


def _read_stream(file: IO[bytes]) -> bytes:
    # Rewinding, as Pillow does, lets one upload be searched for and then added.
    if hasattr(file, "seekable") and file.seekable():
        file.seek(0)
    data = bytearray()
    while len(data) <= MAX_BYTES and (chunk := file.read(2**22)):
        data += chunk
    return bytes(data)


def _convert_array(array: NDArray[Any]) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (2, 3, 4))
    if not has_image_shape or array.size == 0 or array.dtype.kind not in "buif":
        raise ImageError(
            "an image array holds numbers in the shape (height, width) or (height, width, 1 to 4), "
            f"not {array.dtype} of shape {array.shape}"
        )
    if array.dtype.kind == "b" or array.dtype == np.uint8:
        return Image.fromarray(array * np.uint8(255) if array.dtype.kind == "b" else array)
    if array.ndim == 2:
        return Image.fromarray(array.astype(np.float32))
    return Image.fromarray(scale_to_8_bits(array, find_sample_range([array])))


def _encode_image(image: Image.Image) -> bytes:
    check_pixel_count(image.size)
    image.load()
    transpose = read_transpose(image)
    upright = image if transpose is None else image.transpose(transpose)
    if upright.mode in ("YCbCr", "HSV", "RGBX", "RGBa", "La", "PA"):
        upright = upright.convert("LA" if upright.mode == "La" else "RGBA")
    buffer = io.BytesIO()
    if upright.mode in ("1", "L", "LA", "P", "RGB", "RGBA"):
        upright.save(buffer, "PNG", compress_level=1)
    else:
        upright.copy().save(buffer, "TIFF", compression="tiff_adobe_deflate")
    return buffer.getvalue()
