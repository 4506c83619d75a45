"""The steps of decoding that a file format can override."""

from collections.abc import Callable
from types import FunctionType

import PIL.ImageFile
from PIL.ImageFile import ImageFile

from eulerdb.errors import ImageError

_ROW_POINTER_BYTES = 8

# Pillow's loading loop ignores missing data and decoder errors if the host application has set
# LOAD_TRUNCATED_IMAGES. The host's threads share that global, so the loop gets a private copy.
load_strictly: Callable[[ImageFile], object] = FunctionType(
    ImageFile.load.__code__, vars(PIL.ImageFile) | {"LOAD_TRUNCATED_IMAGES": False}
)


class TruncatedImageError(ImageError):
    def __init__(self, message: str = "cannot decode the image: the file is truncated") -> None:
        super().__init__(message)


class Decoder:
    """Decodes one file. Construction reads only the headers."""

    buffer_bytes_per_pixel = 0  # the codec's peak memory, in addition to the Pillow image

    def __init__(self, data: bytes, open_image: Callable[[bytes], ImageFile]) -> None:
        self.data = data
        self.open_image = open_image
        self.image = self.read_header()

    def read_header(self) -> ImageFile:
        return self.open_image(self.data)

    def request_size(self, max_side: int | None) -> None:
        """Let a codec that can decode at a reduced scale do so, down to `max_side`."""

    def estimate_peak_bytes(self) -> int:
        """Return the peak memory of `load_pixels`."""
        width, height = self.image.size
        buffer_bytes = width * height * self.buffer_bytes_per_pixel
        return self.compute_image_bytes() + buffer_bytes + len(self.data)

    def compute_image_bytes(self) -> int:
        """Return the size of the loaded Pillow image."""
        mode, (width, height) = self.image.mode, self.image.size
        bytes_per_pixel = 1 if mode in ("1", "L", "P") else 2 if mode.startswith("I;16") else 4
        return (width * bytes_per_pixel + _ROW_POINTER_BYTES) * height

    def load_pixels(self) -> None:
        """Load `self.image`. Raise if the file is truncated or corrupt."""
        if self.image.tile:
            load_strictly(self.image)
        else:  # the reader has its own loading code
            self.image.load()

    def get_original_size(self) -> tuple[int, int]:
        """Return the size at full scale, in the orientation of the loaded `self.image`."""
        return self.image.size

    def is_white_zero(self) -> bool:
        """Whether the loaded image is greyscale of more than 8 bits in which 0 means white."""
        return False

    def may_differ_from_version_1(self) -> bool:
        """See `needs_redecoding`. With LOAD_TRUNCATED_IMAGES, version 1 took truncated files."""
        return False

    def close(self) -> None:
        self.image.close()
