"""Functions of one image, which need no database."""

import io
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from eulerdb.arrays import Array
from eulerdb.errors import InputError
from eulerdb.features import euler, registry
from eulerdb.features.keypoints import unpack_keypoints
from eulerdb.media.decode import DecodedImage, decode_image
from eulerdb.media.normalize import shrink_image
from eulerdb.media.sources import ImageSource, decode_source, read_image_bytes

_MAX_RENDITION_BYTES = 8 * 2**20
_MAX_RENDITION_SIDE = 32_000  # browsers draw no larger image
_MAX_LOSSLESS_PIXELS = 4_000_000
_RENDITION_QUALITIES = (92, 75)
_RENDITION_SHRINK_FACTOR = 0.7


class Keypoints(NamedTuple):
    """The keypoints of one image, strongest first.

    Attributes:
        frames: A row for each: x, y and σ in upright pixels, and the direction in degrees.
        codes: A row for each: the 16 bytes of its binary descriptor.

    Example:
        >>> x, y, sigma, degrees = eulerdb.extract_features("cat.jpg")["sift"].frames[0]
    """

    frames: NDArray[np.float64]
    codes: NDArray[np.uint8]


class BitPlane(NamedTuple):
    """One bit plane of an image's Gray code.

    Attributes:
        pixels: A boolean array of shape (height, width), at most 500 pixels a side.
        euler_number: The number of its 8-connected objects, less the number of their holes.

    Example:
        >>> Image.fromarray(eulerdb.compute_bit_planes("cat.jpg")[0].pixels).show()
    """

    pixels: NDArray[np.bool_]
    euler_number: int


class Rendition(NamedTuple):
    """An image in a format that every browser shows.

    Attributes:
        data: The encoded image.
        format: "png" or "jpeg".
        width, height: The upright size of the original, in pixels.
        scale: The resolution of `data` relative to the original; 1 unless it was reduced.

    Example:
        >>> eulerdb.create_rendition("cat.heic").format
    """

    data: bytes
    format: str
    width: int
    height: int
    scale: float


def extract_features(
    image: ImageSource, features: str | Iterable[str] | None = None
) -> dict[str, Array | Keypoints]:
    """Compute built-in features of an image, as `Collection.add` would.

    Args:
        image: A path, bytes, a binary file, a Pillow image or an array.
        features: One or more names from `BUILT_IN_FEATURES`. The default is all.

    Returns:
        Each feature by name: a 1-d array, or for "sift" the `Keypoints`.

    Raises:
        InputError: A name is not that of a built-in feature.
        ImageError: `image` cannot be read or decoded.

    Example:
        >>> eulerdb.extract_features("cat.jpg", ["euler", "colour"])["euler"]
    """
    requested = [features] if isinstance(features, str) else features
    names = list(registry.REGISTRY if requested is None else requested)
    for name in names:
        if registry.resolve_feature(name).name != name:
            raise InputError(f"features must be names of built-in features, not {name!r}")
    _, decoded = decode_source(image, decode_image)
    return {
        name: _to_keypoints(values, decoded) if registry.REGISTRY[name].has_keypoints else values
        for name, values in registry.extract_features(decoded, names).items()
    }


def compute_bit_planes(image: ImageSource) -> list[BitPlane]:
    """Return the bit planes 7 to 4, whose Euler numbers are the image's feature "euler".

    Args:
        image: A path, bytes, a binary file, a Pillow image or an array.

    Raises:
        ImageError: `image` cannot be read or decoded.

    Example:
        >>> [plane.euler_number for plane in eulerdb.compute_bit_planes("cat.jpg")]
    """
    _, decoded = decode_source(image, decode_image)
    return [BitPlane(*plane) for plane in euler.compute_bit_planes(decoded.grey)]


def create_thumbnail(image: ImageSource) -> bytes:
    """Return an upright JPEG of at most 256 pixels a side, without EXIF.

    Args:
        image: A path, bytes, a binary file, a Pillow image or an array.

    Raises:
        ImageError: `image` cannot be read or decoded.

    Example:
        >>> Path("small.jpg").write_bytes(eulerdb.create_thumbnail("cat.heic"))
    """
    _, decoded = decode_source(image, decode_image)
    return decoded.thumbnail()


def create_rendition(image: ImageSource) -> Rendition:
    """Return an upright sRGB image without EXIF, at full resolution if that fits in 8 MiB.

    Args:
        image: A path, bytes, a binary file, a Pillow image or an array.

    Raises:
        ImageError: `image` cannot be read or decoded.

    Example:
        >>> rendition = eulerdb.create_rendition("scan.tiff")
        >>> Path(f"scan.{rendition.format}").write_bytes(rendition.data)
    """
    decoded = decode_image(read_image_bytes(image), _MAX_RENDITION_SIDE)
    pixels = decoded.working
    while (encoded := _encode_within_limit(pixels)) is None:
        pixels = shrink_image(decoded.working, int(max(pixels.size) * _RENDITION_SHRINK_FACTOR))
    scale = max(pixels.size) / max(decoded.width, decoded.height)
    return Rendition(*encoded, decoded.width, decoded.height, scale)


def _encode_within_limit(pixels: Image.Image) -> tuple[bytes, str] | None:
    encodings = [
        ("jpeg", {"quality": quality, "subsampling": 0}) for quality in _RENDITION_QUALITIES
    ]
    if pixels.width * pixels.height <= _MAX_LOSSLESS_PIXELS:
        encodings.insert(0, ("png", {"compress_level": 3}))
    for image_format, options in encodings:
        pixels.save(buffer := io.BytesIO(), image_format, **options)
        if buffer.tell() <= _MAX_RENDITION_BYTES:
            return buffer.getvalue(), image_format
    return None


def _to_keypoints(rows: Array, image: DecodedImage) -> Keypoints:
    frames, codes = unpack_keypoints(rows)
    long_side = max(image.width, image.height)
    return Keypoints(frames * [long_side, long_side, long_side, 360], codes.view(np.uint8))
