"""Which file of a pair is removable: an original against its re-encodings and its subtle edits.

No file is in both the tuning split and the reporting split. `--tuning` selects the first.
"""

import io
import pickle
import random
import sys
import time
from collections import Counter, defaultdict
from functools import partial

import numpy as np
import pillow_heif
from common import CACHE, DATA, print_table
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont

from eulerdb.duplicates.keeper import compare_originals
from eulerdb.errors import ImageError
from eulerdb.media.decode import decode_image
from eulerdb.media.originals import decode_original

SOURCE_COUNTS = {  # in the reporting split; the tuning split has twice as many
    "bsds500": 30,
    "distinct/holidays": 30,
    "distinct/exposures": 8,
    "distinct/products": 8,
    "distinct/receipts": 8,
    "distinct/screenshots": 10,
    "distinct/cards": 4,
    "distinct/fixed-camera": 2,
}
MAX_SIDE = 480
PILLOW_FILTERS = [Image.LANCZOS, Image.BICUBIC, Image.BILINEAR, Image.BOX, Image.HAMMING]


def encode_image(image, image_format="JPEG", **options):
    buffer = io.BytesIO()
    if image_format == "HEIF":
        parameters = {"preset": "ultrafast", "x265:pools": "1", "x265:frame-threads": "1"}
        pillow_heif.from_pillow(image).save(buffer, enc_params=parameters, **options)
    else:
        speed = {"PNG": {"compress_level": 1}, "WEBP": {"method": 2}, "AVIF": {"speed": 10}}
        image.save(buffer, image_format, max_threads=1, **speed.get(image_format, {}), **options)
    return buffer.getvalue()


def encode_lossily(image_format, min_quality, max_quality, image, rng, **options):
    quality = rng.randint(min_quality, max_quality)
    return encode_image(image, image_format, quality=quality, **options)


def encode_commonly(image, rng):
    image_format = rng.choices(["JPEG", "WEBP", "PNG"], [7, 2, 1])[0]
    return encode_lossily(image_format, 70, 92, image, rng)


def decode_pixels(data):
    return decode_image(data, None).working


def convert_array(values):
    return Image.fromarray(values.round().clip(0, 255).astype(np.uint8))


def add_noise(image, rng, sigma):
    noise = np.random.default_rng(rng.getrandbits(32)).normal(0, sigma, (*image.size[::-1], 1))
    return convert_array(np.asarray(image) + noise)


def scale_size(image, factor):
    return [max(1, round(side * factor)) for side in image.size]


def scale_image(image, rng, min_factor, max_factor, filters=PILLOW_FILTERS):
    return image.resize(scale_size(image, rng.uniform(min_factor, max_factor)), rng.choice(filters))


def compute_weights(method, source_length, length):
    """Return the matrix of one axis for OpenCV's INTER_NEAREST, INTER_LINEAR or INTER_AREA."""
    scale, sources = source_length / length, np.arange(source_length)
    starts = np.arange(length)[:, None] * scale
    if method == "nearest":
        weights = (sources == np.floor(starts)).astype(float)
    elif method == "linear":
        weights = 1 - np.abs(sources + 0.5 - starts - scale / 2)
    else:
        weights = np.minimum(sources + 1, starts + scale) - np.maximum(sources, starts)
    weights = weights.clip(0)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def reduce_like_opencv(method, image, rng):
    size = scale_size(image, rng.uniform(0.3, 0.9))
    columns, rows = (compute_weights(method, *lengths) for lengths in zip(image.size, size))
    planes = np.asarray(image, np.float32).transpose(2, 0, 1).copy()
    return encode_commonly(convert_array((rows @ planes @ columns.T).transpose(1, 2, 0)), rng)


def reduce_in_linear_light(image, rng):
    size, method = scale_size(image, rng.uniform(0.3, 0.9)), rng.choice(PILLOW_FILTERS[:3])
    bands = [Image.fromarray((np.asarray(band, np.float32) / 255) ** 2.2) for band in image.split()]
    light = np.dstack([band.resize(size, method) for band in bands]).clip(0)
    return encode_commonly(convert_array(255 * light ** (1 / 2.2)), rng)


def encode_rotated(image, rng):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode_lossily("JPEG", 70, 95, image.transpose(Image.ROTATE_90), rng, exif=exif)


def encode_twice(first_format, second_format, image, rng):
    intermediate = decode_pixels(encode_lossily(first_format, 70, 95, image, rng))
    return encode_lossily(second_format, 70, 95, intermediate, rng)


def enlarge_image(image, rng):
    return scale_image(image, rng, 1.1, 2, [*PILLOW_FILTERS[:3], Image.NEAREST])


def sharpen_image(image, rng):
    return image.filter(ImageFilter.UnsharpMask(rng.uniform(1, 2), rng.randint(50, 120), 0))


def corrupt_file(data, rng):
    corrupt = bytearray(data)
    if rng.random() < 0.7:
        corrupt[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    else:  # the end marker stays, so that the missing rows decode as grey
        start = int(len(data) * rng.uniform(0.9, 0.999))
        corrupt[start:-2] = bytes(rng.choice([0, len(data) - 2 - start]))
    return bytes(corrupt)


def find_position(image, rng, side):
    return rng.randrange(image.width - 2 * side), rng.randrange(image.height - 2 * side)


def draw_text(text, size, opacity, image, rng):
    image, (x, y) = image.copy(), find_position(image, rng, size * len(text) // 4 + size)
    level = 0 if np.mean(image.crop((x, y, x + size, y + size))) > 128 else 255
    font = ImageFont.load_default(size)
    ImageDraw.Draw(image, "RGBA").text((x, y), text, (level, level, level, opacity), font)
    return image


def retouch_spot(image, rng, side=10):
    """Paste its neighbour over a patch that differs from it by 15 to 40 levels on average."""
    for _ in range(200):
        x, y = find_position(image, rng, side)
        spot, patch = (image.crop((x + d, y + d, x + d + side, y + d + side)) for d in (0, side))
        if 15 < np.abs(np.asarray(spot, int) - patch).mean() < 40:
            (image := image.copy()).paste(patch, (x, y))
            return image
    return None


def recolour_spot(image, rng, side=7):
    """Change the red channel of a pupil-sized disc by 80 levels."""
    (x, y), pixels = find_position(image, rng, side), np.array(image, int)
    spot = pixels[y : y + side, x : x + side, 0]
    is_inside = np.hypot(*(np.indices(spot.shape) - side // 2)) <= side / 2
    spot += is_inside * (-80 if spot.mean() > 128 else 80)
    return convert_array(pixels)


def adjust_image(enhancer, factors, image, rng, min_change=1.5):
    edited = enhancer(image).enhance(rng.choice(factors))
    return edited if np.abs(np.asarray(edited, int) - image).mean() > min_change else None


# Each function takes (image, rng). These return the bytes of a file that should be removable.
REENCODINGS = {
    "JPEG, quality 40–87": partial(encode_lossily, "JPEG", 40, 87),
    "JPEG, quality 88–100": partial(encode_lossily, "JPEG", 88, 100),
    "JPEG, progressive 4:4:4": partial(
        encode_lossily, "JPEG", 70, 98, progressive=True, subsampling=0
    ),
    "JPEG, EXIF rotation": encode_rotated,
    "WebP, quality 50–79": partial(encode_lossily, "WEBP", 50, 79),
    "WebP, quality 80–98": partial(encode_lossily, "WEBP", 80, 98),
    "HEIC": partial(encode_lossily, "HEIF", 45, 75),
    "AVIF": partial(encode_lossily, "AVIF", 50, 85),
    "GIF": lambda image, rng: encode_image(image.quantize(256, Image.Quantize.FASTOCTREE), "GIF"),
    "Reduction, Pillow's filters": lambda i, r: encode_commonly(scale_image(i, r, 0.3, 0.9), r),
    "Reduction, then WebP": lambda i, r: encode_lossily(
        "WEBP", 60, 90, scale_image(i, r, 0.3, 0.9), r
    ),
    "Reduction, nearest": partial(reduce_like_opencv, "nearest"),
    "Reduction, linear": partial(reduce_like_opencv, "linear"),
    "Reduction, area": partial(reduce_like_opencv, "area"),
    "Reduction, linear light": reduce_in_linear_light,
    "Thumbnail": lambda i, r: encode_commonly(scale_image(i, r, 0.15, 0.3), r),
    "JPEG, then JPEG": partial(encode_twice, "JPEG", "JPEG"),
}
# These need not be removable, but must never replace the original.
DECOYS = {
    "Enlargement": lambda i, r: encode_commonly(enlarge_image(i, r), r),
    "Sharpened enlargement": lambda i, r: encode_commonly(sharpen_image(enlarge_image(i, r), r), r),
    "Grainy enlargement": lambda i, r: encode_commonly(
        add_noise(enlarge_image(i, r), r, r.uniform(1, 5)), r
    ),
    "WebP, then PNG": partial(encode_twice, "WEBP", "PNG"),
    "JPEG, then PNG": partial(encode_twice, "JPEG", "PNG"),
    "WebP, then JPEG": partial(encode_twice, "WEBP", "JPEG"),
    "PNG from another decoder": lambda i, r: encode_image(add_noise(i, r, 0.4), "PNG"),
}
# These return an edited image, or None if the edit would not be visible. Both files must stay.
EDITS = {
    "One digit": partial(draw_text, "7", 12, 255),
    "Faint watermark": partial(draw_text, "(c) ann", 18, 50),
    "Retouched spot": retouch_spot,
    "Recoloured spot": recolour_spot,
    "Brightness ±3%": partial(adjust_image, ImageEnhance.Brightness, [0.97, 1.03]),
    "Contrast ±6%": partial(adjust_image, ImageEnhance.Contrast, [0.94, 1.06]),
    "Saturation ±15%": partial(adjust_image, ImageEnhance.Color, [0.85, 1.15]),
    "Black and white": partial(adjust_image, ImageEnhance.Color, [0], min_change=0.5),
}
# These turn a source into the picture of a difficult original.
DEGRADATIONS = {
    "blurry": lambda image, rng: image.filter(ImageFilter.GaussianBlur(rng.uniform(1.5, 4))),
    "dark": lambda image, rng: add_noise(ImageEnhance.Brightness(image).enhance(0.12), rng, 1.5),
    "noisy": lambda image, rng: add_noise(image, rng, 6),
    "nearly grey": lambda image, rng: ImageEnhance.Color(image).enhance(0.1),
    "few colours": lambda image, rng: image.quantize(12, Image.Quantize.FASTOCTREE).convert("RGB"),
}


def iter_sources(is_tuning):
    for directory, count in SOURCE_COUNTS.items():
        paths = sorted(p for p in (DATA / directory).rglob("*") if p.suffix in (".jpg", ".png"))
        middle = len(paths) // 2
        stride = middle // count
        if is_tuning:
            yield from paths[:middle:stride][:count] + paths[middle::stride][:count]
        else:
            yield from paths[middle + stride // 2 :: stride][:count]


def iter_originals(path, rng):
    """Yield `(is_ordinary, label, data)`: a JPEG or PNG, then a degraded or rarer original."""
    data = path.read_bytes()
    image = decode_pixels(data)
    is_small = max(image.size) <= MAX_SIDE + 1
    # An odd offset puts any JPEG grid in the source's history out of phase.
    left, top = (max(0, side - MAX_SIDE) // 2 | 3 for side in image.size)
    image = image.crop(
        (left, top, min(left + MAX_SIDE, image.width), min(top + MAX_SIDE, image.height))
    )
    if path.suffix == ".png":
        yield True, "PNG", encode_image(image, "PNG")
    else:
        yield True, "JPEG", data if is_small else encode_lossily("JPEG", 85, 96, image, rng)
    name = rng.choice([*DEGRADATIONS, "plain", "plain"])
    image = DEGRADATIONS[name](image, rng) if name in DEGRADATIONS else image
    image_format = rng.choice(["WEBP", "HEIF", "PNG", *["JPEG"] * 2 * (name != "plain")])
    qualities = (50, 70) if image_format == "HEIF" else (75, 95)
    yield False, f"{name} {image_format}", encode_lossily(image_format, *qualities, image, rng)


def iter_derived_files(data, is_ordinary, rng):
    image = decode_pixels(data)
    for kind in rng.sample(list(REENCODINGS), 9 if is_ordinary else 4):
        yield kind, REENCODINGS[kind](image, rng)
    for kind in rng.sample(list(DECOYS), 2 if is_ordinary else 3):
        yield kind, DECOYS[kind](image, rng)
    yield "Corrupt backup", corrupt_file(data, rng)
    if data.startswith(b"\xff\xd8"):
        yield "PNG of a JPEG", encode_image(image, "PNG")
    for kind in rng.sample(list(EDITS), 4 if is_ordinary else 2):
        if edited := EDITS[kind](image, rng):
            edited = scale_image(edited, rng, 0.5, 0.8) if rng.random() < 0.3 else edited
            yield kind, encode_lossily(rng.choice(["JPEG", "JPEG", "WEBP"]), 50, 90, edited, rng)


def load_cases(is_tuning):
    """Return rows of `(is_ordinary, label, original, [(kind, derived file)])`."""
    cache_path = CACHE / f"equivalence-{'tuning' if is_tuning else 'reporting'}.pickle"
    if not cache_path.exists():
        rng = random.Random(1 if is_tuning else 2)
        cases = [
            (is_ordinary, f"{path.parent.name}/{path.name}, {label}", data,
             list(iter_derived_files(data, is_ordinary, rng)))
            for path in iter_sources(is_tuning)
            for is_ordinary, label, data in iter_originals(path, rng)
        ]  # fmt: skip
        CACHE.mkdir(parents=True, exist_ok=True)
        cache_path.write_bytes(pickle.dumps(cases))
    return pickle.loads(cache_path.read_bytes())


def main(is_tuning):
    counts, cases, start = defaultdict(Counter), load_cases(is_tuning), time.process_time()
    for is_ordinary, label, data, derived_files in cases:
        original = decode_original(data)
        for kind, derived in derived_files:
            try:
                verdict = compare_originals(original, decode_original(derived))
            except ImageError:
                continue
            # Two files with the same pixels and metadata are interchangeable.
            is_lost = verdict.is_first_removable and not verdict.is_second_removable
            is_lost |= kind in EDITS and verdict.is_second_removable
            counts[kind].update({"pairs": 1, "lost": is_lost, is_ordinary: 1})
            counts[kind][is_ordinary, "removable"] += verdict.is_second_removable
            if is_lost:
                print(f"lost: {label} against {kind}: {verdict.reason}", file=sys.stderr)
    rows = [
        [kind, counts[kind]["pairs"], counts[kind]["lost"]]
        + [f"{counts[kind][key, 'removable'] / max(counts[kind][key], 1):.2f}" for key in (1, 0)]
        for kind in ["PNG of a JPEG", *REENCODINGS, *DECOYS, "Corrupt backup", *EDITS]
    ]
    header = ["Second file", "Pairs", "Lost", "Removable, ordinary", "Removable, difficult"]
    print_table(f"Equivalence, in {time.process_time() - start:.0f} s of CPU", header, rows)


if __name__ == "__main__":
    main("--tuning" in sys.argv)
