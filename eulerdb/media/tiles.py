"""Access to a large image in tiles, which bounds the size of every temporary copy."""

from collections.abc import Iterator

from PIL import Image

type Box = tuple[int, int, int, int]  # left, top, right, bottom

TILE_SIDE = 512  # a power of two, so that tile borders align with the blocks of `Image.reduce`

# For each operation: whether the output's (x, y) runs against the source axis that it comes from.
_REVERSED_AXES = {
    None: (False, False),
    Image.Transpose.FLIP_LEFT_RIGHT: (True, False),
    Image.Transpose.FLIP_TOP_BOTTOM: (False, True),
    Image.Transpose.ROTATE_180: (True, True),
    Image.Transpose.TRANSPOSE: (False, False),
    Image.Transpose.ROTATE_270: (True, False),
    Image.Transpose.ROTATE_90: (False, True),
    Image.Transpose.TRANSVERSE: (True, True),
}


def swaps_axes(transpose: Image.Transpose | None) -> bool:
    return transpose in (
        Image.Transpose.TRANSPOSE,
        Image.Transpose.TRANSVERSE,
        Image.Transpose.ROTATE_90,
        Image.Transpose.ROTATE_270,
    )


def transpose_size(size: tuple[int, int], transpose: Image.Transpose | None) -> tuple[int, int]:
    return (size[1], size[0]) if swaps_axes(transpose) else size


def iter_boxes(size: tuple[int, int], side: int = TILE_SIDE) -> Iterator[Box]:
    width, height = size
    for top in range(0, height, side):
        for left in range(0, width, side):
            yield left, top, min(left + side, width), min(top + side, height)


def iter_tiles(image: Image.Image) -> Iterator[Image.Image]:
    return (crop_tile(image, box) for box in iter_boxes(image.size))


def crop_tile(
    image: Image.Image, box: Box, transpose: Image.Transpose | None = None
) -> Image.Image:
    """Return `image.transpose(transpose).crop(box)` without transposing the whole image."""
    width, height = transpose_size(image.size, transpose)
    left, top, right, bottom = box
    is_x_reversed, is_y_reversed = _REVERSED_AXES[transpose]
    if is_x_reversed:
        left, right = width - right, width - left
    if is_y_reversed:
        top, bottom = height - bottom, height - top
    box = (top, left, bottom, right) if swaps_axes(transpose) else (left, top, right, bottom)
    # `Image.crop` would apply the host application's pixel limit.
    tile = image if box == (0, 0, *image.size) else image._new(image.im.crop(box))
    return tile if transpose is None else tile.transpose(transpose)
