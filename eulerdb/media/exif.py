"""Orientation, capture time and camera from EXIF. Corrupt EXIF counts as absent."""

import datetime
import re
from contextlib import suppress

from PIL import ExifTags, Image

_MAX_TEXT_LENGTH = 500
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_transpose(image: Image.Image) -> Image.Transpose | None:
    """Return the operation that makes a loaded image upright, if it needs one.

    The TIFF and HEIF readers transpose the pixels while loading, and clear the tag.
    """
    with suppress(Exception):
        return _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def read_capture_info(image: Image.Image) -> tuple[str | None, str | None]:
    """Return `(taken, camera)`: the camera's local time in ISO 8601, and its make and model."""
    taken = camera = None
    with suppress(Exception):
        if not (exif := image.getexif()):
            return None, None
        make, model = (
            _decode_text(exif.get(tag)) for tag in (ExifTags.Base.Make, ExifTags.Base.Model)
        )
        model_has_make = model.lower().startswith(make.lower().partition(" ")[0])
        camera = (model if model_has_make else f"{make} {model}".strip()) or None
        timestamp = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.DateTimeOriginal)
        fields = re.findall(r"\d+", _decode_text(timestamp))
        year, month, day, hour, minute, second = map(int, fields[:6])
        taken = datetime.datetime(year, month, day, hour, minute, second).isoformat()
    return taken, camera


def _decode_text(value: object) -> str:
    """Pillow reads EXIF strings as Latin-1, but programs also write UTF-8, and cameras pad them."""
    text = value.decode("latin-1") if isinstance(value, bytes) else str(value or "")
    with suppress(UnicodeError):
        text = text.encode("latin-1").decode()
    return text.strip("\0 ")[:_MAX_TEXT_LENGTH]
