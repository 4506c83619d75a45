"""From loaded pixels of any mode and orientation to an upright, opaque, 8-bit sRGB image."""

import io
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms, ImageStat

from eulerdb.media.depth import find_sample_range, scale_to_8_bits
from eulerdb.media.tiles import TILE_SIDE, crop_tile, iter_boxes, iter_tiles, transpose_size

type TileConverter = Callable[[Image.Image], Image.Image]

_MAX_LUMA_ON_WHITE = 208  # visible pixels with a higher mean are composited on black
_MAX_TILE_BYTES_PER_PIXEL = 32  # all temporary copies of one tile
_MAX_OUTPUT_BYTES_PER_PIXEL = 12  # the reduced image, and its resampled and sRGB copies


def normalize_image(
    image: Image.Image,
    transpose: Image.Transpose | None,
    max_side: int | None,
    *,
    white_is_zero: bool = False,
) -> Image.Image:
    """Return a new RGB image. `white_is_zero` inverts greyscale of more than 8 bits."""
    # The power-of-two reduction matches a JPEG decoder's, so that all formats give like results.
    factor = compute_reduction_factor(image.size, max_side)
    mode = _choose_opaque_mode(image)
    needs_conversion = image.mode != mode or image.has_transparency_data
    if not needs_conversion and factor == 1:
        reduced = image if transpose is None else image.transpose(transpose)
    elif not needs_conversion and transpose is None:
        reduced = image.reduce(factor)
    else:
        convert_tile = _create_tile_converter(image, white_is_zero)
        width, height = size = transpose_size(image.size, transpose)
        reduced = Image.new(mode, (-(-width // factor), -(-height // factor)))
        for box in iter_boxes(size, max(TILE_SIDE, factor)):
            tile = convert_tile(crop_tile(image, box, transpose))
            reduced.paste(tile.reduce(factor), (box[0] // factor, box[1] // factor))
    if max_side is not None:
        reduced = shrink_image(reduced, max_side)
    result = _convert_to_srgb(reduced, image.info.get("icc_profile"))
    result.info = {}
    return result


def estimate_normalize_bytes(size: tuple[int, int], max_side: int | None) -> int:
    """Return the peak memory of `normalize_image`, without that of its input."""
    pixel_count = size[0] * size[1]
    output_pixel_count = pixel_count // compute_reduction_factor(size, max_side) ** 2
    return (
        min(pixel_count, TILE_SIDE**2) * _MAX_TILE_BYTES_PER_PIXEL
        + output_pixel_count * _MAX_OUTPUT_BYTES_PER_PIXEL
    )


def compute_reduction_factor(size: tuple[int, int], max_side: int | None) -> int:
    """Return the largest power of two that leaves the longer side at least `max_side`."""
    return 1 if max_side is None else 1 << max(0, (max(size) // max_side).bit_length() - 1)


def shrink_image(
    image: Image.Image, max_side: int, method: Image.Resampling = Image.Resampling.BICUBIC
) -> Image.Image:
    scale = max_side / max(image.size)
    if scale >= 1:
        return image
    width, height = (max(1, round(length * scale)) for length in image.size)
    return image.resize((width, height), method)


def _has_deep_samples(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _choose_opaque_mode(image: Image.Image) -> str:
    if image.mode in ("1", "L", "LA") or _has_deep_samples(image):
        return "L"
    return "CMYK" if image.mode == "CMYK" else "RGB"


def _create_tile_converter(image: Image.Image, white_is_zero: bool) -> TileConverter:
    """Return a function from a tile to opaque L, RGB or CMYK, by statistics of the whole image."""
    mode = _choose_opaque_mode(image)
    tile_mode = mode + "A" if image.has_transparency_data else mode
    sample_range = None
    if _has_deep_samples(image):
        sample_range = find_sample_range(map(np.asarray, iter_tiles(image)))

    def convert_to_8_bits(tile: Image.Image) -> Image.Image:
        if sample_range is not None:
            samples = np.asarray(tile)
            scaled = scale_to_8_bits(samples, sample_range)
            tile = Image.fromarray(255 - scaled if white_is_zero else scaled)
            if image.has_transparency_data:
                tile.putalpha(Image.fromarray(samples != image.info["transparency"]))
        return tile if tile.mode == tile_mode else tile.convert(tile_mode)

    if not image.has_transparency_data:
        return convert_to_8_bits

    luma_sum = alpha_sum = 0.0
    for tile in map(convert_to_8_bits, iter_tiles(image)):
        alpha, visible_luma = tile.getchannel("A"), Image.new("L", tile.size)
        visible_luma.paste(tile.convert("L"), mask=alpha)
        luma_sum += ImageStat.Stat(visible_luma).sum[0]
        alpha_sum += ImageStat.Stat(alpha).sum[0]
    background = "black" if 255 * luma_sum > _MAX_LUMA_ON_WHITE * alpha_sum else "white"

    def composite_tile(tile: Image.Image) -> Image.Image:
        tile = convert_to_8_bits(tile)
        opaque = Image.new(mode, tile.size, background)
        opaque.paste(tile.convert(mode), mask=tile.getchannel("A"))
        return opaque

    return composite_tile


def _convert_to_srgb(image: Image.Image, profile: object) -> Image.Image:
    transform = _build_srgb_transform(profile, image.mode) if isinstance(profile, bytes) else None
    return image.convert("RGB") if transform is None else transform.apply(image)


@lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None for a `profile` that is corrupt, does not fit `mode`, or is already sRGB."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except OSError, ImageCms.PyCMSError:
        return None
    # Converting between two sRGB profiles would only add rounding noise.
    grid = (np.indices((6, 6, 6)).reshape(3, 1, -1).T * 51).astype(np.uint8)
    colours = Image.fromarray(grid).convert(mode)
    difference = np.asarray(transform.apply(colours), int) - np.asarray(colours.convert("RGB"))
    return transform if np.abs(difference).mean() > 1 else None
