"""Random edits that turn an RGB image into a copy of it. `rng` is a NumPy generator.

Text is drawn in Pillow's default font and in DejaVu (Debian's fonts-dejavu).
"""

import io
import math
import string
from functools import cache

import numpy as np
from common import DATA
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps
from scipy import ndimage
from skimage.transform import ProjectiveTransform

FONTS = [None, "DejaVuSans", "DejaVuSans-Bold", "DejaVuSerif", "DejaVuSansMono", "DejaVuSerif-Bold"]
PIXEL_EDITS, GEOMETRIC_EDITS = {}, {}


def register_in(registry):
    def register(function):
        registry[function.__name__] = function
        return function

    return register


pixel_edit = register_in(PIXEL_EDITS)  # returns an image of the same size
geometric_edit = register_in(GEOMETRIC_EDITS)  # returns an image, and the 3×3 transform to it


def apply_edits(image, kinds, rng, is_strong=False):
    """Return the edited image, and the transform from the input's pixel coordinates to its own."""
    transform = np.eye(3)
    for kind in kinds:
        strong_edit = STRONG_EDITS.get(kind) if is_strong else None
        if kind in PIXEL_EDITS:
            image = (strong_edit or PIXEL_EDITS[kind])(image.copy(), rng)
        else:
            image, step = (strong_edit or GEOMETRIC_EDITS[kind])(image, rng)
            transform = step @ transform
    return image, transform


def choose(rng, options):
    return options[rng.integers(len(options))]


@cache
def load_font(name, size):
    size = max(size, 6)
    return ImageFont.truetype(f"{name}.ttf", size) if name else ImageFont.load_default(size)


def choose_font(rng, size):
    return load_font(choose(rng, FONTS), round(size))


def choose_color(rng):
    return tuple(rng.integers(256, size=3).tolist())


def choose_fill(rng):
    return choose(rng, [(0, 0, 0), (0, 0, 0), (255, 255, 255), (255, 255, 255), choose_color(rng)])


def choose_box(rng, size, min_area, max_area):
    area, aspect = rng.uniform(min_area, max_area), math.exp(rng.uniform(-0.4, 0.4))
    shares = np.minimum([math.sqrt(area) * aspect, math.sqrt(area) / aspect], 1)
    width, height = (max(round(length), 1) for length in shares * size)
    left, top = int(rng.integers(size[0] - width + 1)), int(rng.integers(size[1] - height + 1))
    return left, top, left + width, top + height


@cache
def list_filler_photos():
    return sorted((DATA / "captions" / "images").glob("*.jpg"))


def choose_photo(rng, size):
    """An unrelated photo to paste or to paste onto. These photos are never edited themselves."""
    return Image.open(choose(rng, list_filler_photos())).convert("RGB").resize(size)


def generate_text(rng, word_count, alphabet=None):
    alphabet = list(alphabet or choose(rng, [string.ascii_lowercase, string.ascii_uppercase]))
    return " ".join("".join(rng.choice(alphabet, rng.integers(2, 9))) for _ in range(word_count))


def generate_field(rng, size, cell_count):
    """A smooth random array of the image `size`, with a standard deviation near 1."""
    values = rng.standard_normal((cell_count, cell_count)).astype(np.float32)
    return np.asarray(Image.fromarray(values).resize(size, Image.Resampling.BICUBIC))


def generate_blob(rng, size):
    """An irregular mask."""
    angles = np.sort(rng.uniform(0, math.tau, 14))
    offsets = rng.uniform(0.3, 0.5, (14, 1)) * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    mask = Image.new("L", size)
    ImageDraw.Draw(mask).polygon(((0.5 + offsets) * size).ravel().tolist(), 255)
    return mask


def to_image(values):
    return Image.fromarray(np.clip(values, 0, 255).astype(np.uint8))


def to_array(image):
    return np.asarray(image, np.float32)


def remap_image(image, xs, ys):
    bands = (
        ndimage.map_coordinates(np.asarray(band), [ys, xs], order=1, mode="nearest")
        for band in image.split()
    )
    return Image.merge("RGB", [Image.fromarray(band) for band in bands])


def create_transform(x_scale=1.0, y_scale=1.0, x=0.0, y=0.0):
    return np.array([[x_scale, 0, x], [0, y_scale, y], [0, 0, 1]])


def warp_image(image, transform, size, fill):
    inverse = np.linalg.inv(transform)
    coefficients = (inverse / inverse[2, 2]).ravel()[:8].tolist()
    method = Image.Transform.PERSPECTIVE
    warped = image.transform(size, method, coefficients, Image.Resampling.BILINEAR, fillcolor=fill)
    return warped, transform


def resize_image(image, x_scale, y_scale, method=Image.Resampling.BICUBIC):
    width, height = max(round(image.width * x_scale), 8), max(round(image.height * y_scale), 8)
    transform = create_transform(width / image.width, height / image.height)
    return image.resize((width, height), method), transform


def paste_image(canvas, image, rng):
    left, top = (int(rng.integers(a - b + 1)) for a, b in zip(canvas.size, image.size))
    canvas.paste(image, (left, top))
    return canvas, create_transform(x=left, y=top)


def scale_size(size, x_scale, y_scale):
    return round(size[0] * x_scale), round(size[1] * y_scale)


@pixel_edit
def recompress(image, rng):
    buffer = io.BytesIO()
    image.save(buffer, choose(rng, ["JPEG", "JPEG", "WEBP"]), quality=int(rng.integers(7, 45)))
    return Image.open(buffer).convert("RGB")


@pixel_edit
def desaturate(image, rng):
    return image.convert("L").convert("RGB")


@pixel_edit
def adjust_levels(image, rng):
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast):
        image = enhancer(image).enhance(rng.uniform(0.5, 1.55))
    return image


@pixel_edit
def apply_tone_curve(image, rng):
    levels = np.linspace(0, 1, 256) ** math.exp(rng.uniform(-0.8, 0.8))
    levels -= rng.uniform(-0.08, 0.13) * np.sin(math.tau * levels)
    return image.point((255 * levels).round().astype(int).tolist() * 3)


@pixel_edit
def equalize(image, rng):
    return ImageOps.equalize(image) if rng.random() < 0.5 else ImageOps.autocontrast(image, 4)


@pixel_edit
def shift_hue(image, rng):
    hue, *others = image.convert("HSV").split()
    offset = int(rng.integers(10, 246))
    hue = hue.point([(level + offset) % 256 for level in range(256)])
    return ImageEnhance.Color(Image.merge("HSV", [hue, *others]).convert("RGB")).enhance(
        rng.uniform(0.6, 1.8)
    )


@pixel_edit
def apply_color_filter(image, rng):
    dark, light = rng.integers(70, size=3), rng.integers(170, 256, size=3)
    tinted = ImageOps.colorize(image.convert("L"), tuple(dark.tolist()), tuple(light.tolist()))
    return Image.blend(image, tinted, rng.uniform(0.4, 1))


@pixel_edit
def recolor_object(image, rng):
    pixels = to_array(image)
    color = np.median(to_array(image.crop(choose_box(rng, image.size, 0.05, 0.1))), axis=(0, 1))
    selection = np.clip(2 - np.abs(pixels - color).sum(axis=2, keepdims=True) / 70, 0, 1)
    return to_image(pixels + selection * rng.uniform(-70, 70, 3).astype(np.float32))


@pixel_edit
def add_vignette(image, rng):
    radius = to_array(Image.radial_gradient("L").resize(image.size))[..., None] / 255
    return to_image(to_array(image) * (1.05 - rng.uniform(0.3, 0.9) * radius**2))


@pixel_edit
def reduce_palette(image, rng):
    if rng.random() < 0.5:
        return ImageOps.posterize(image, int(rng.integers(2, 5)))
    palette = image.reduce(4).quantize(int(rng.integers(8, 48)))
    return image.quantize(palette=palette).convert("RGB")


@pixel_edit
def add_noise(image, rng):
    shape = (image.height, image.width, choose(rng, [1, 3]))
    pixels = to_array(image) + rng.uniform(4, 22) * rng.standard_normal(shape, np.float32)
    impulses = rng.random(shape[:2]) < choose(rng, [0, 0.01, 0.03])
    pixels[impulses] = 255 * rng.integers(2, size=(impulses.sum(), 1))
    return to_image(pixels)


@pixel_edit
def blur(image, rng):
    return image.filter(ImageFilter.GaussianBlur(max(image.size) * 0.002 * 7 ** rng.random()))


@pixel_edit
def add_motion_blur(image, rng):
    length = max(image.size) * rng.uniform(0.003, 0.01)
    return image.filter(ImageFilter.BoxBlur(choose(rng, [(length, 0), (0, length)])))


@pixel_edit
def sharpen(image, rng):
    return image.filter(ImageFilter.UnsharpMask(rng.uniform(1, 8), int(rng.integers(80, 300)), 0))


@pixel_edit
def denoise(image, rng):
    return image.filter(ImageFilter.MedianFilter(3)).filter(ImageFilter.SMOOTH)


@pixel_edit
def pixelate(image, rng):
    scale = min(rng.uniform(90, 200) / max(image.size), 0.7)
    return resize_image(image, scale, scale)[0].resize(image.size, Image.Resampling.NEAREST)


@pixel_edit
def add_caption(image, rng):
    draw, font = ImageDraw.Draw(image), choose_font(rng, image.height * rng.uniform(0.05, 0.15))
    fill, stroke = choose(rng, ["white", "white", choose_color(rng)]), int(rng.integers(4))
    for y in choose(rng, [(0.1, 0.9), (0.13, 0.87), (0.88,), (rng.uniform(0.1, 0.9),)]):
        position, text = (image.width / 2, image.height * y), generate_text(rng, rng.integers(1, 5))
        draw.text(position, text, fill, font, "mm", stroke_width=stroke, stroke_fill="black")
    return image


@pixel_edit
def add_banner(image, rng):
    height = image.height * rng.uniform(0.08, 0.28)
    top = (image.height - height) * choose(rng, [0, 1, 1, rng.random()])
    draw, fill = ImageDraw.Draw(image, "RGBA"), choose_fill(rng)
    draw.rectangle((0, top, image.width, top + height), (*fill, choose(rng, [140, 200, 255])))
    ink, font = "black" if sum(fill) > 380 else "white", choose_font(rng, height * 0.45)
    draw.text((10, top + height / 2), generate_text(rng, 4), ink, font, "lm")
    return image


def draw_watermark(image, rng, text_height, opacity, spacing):
    """One text in the center, or a grid of them at `spacing` times the text's size."""
    side = math.ceil(math.hypot(*image.size))
    font, text = choose_font(rng, text_height), "©" + generate_text(rng, rng.integers(1, 3))
    stamp = Image.new("L", font.getbbox(text)[2:])
    ImageDraw.Draw(stamp).text((0, 0), text, round(255 * opacity), font)
    layer = Image.new("L", (side, side))
    if spacing:
        x_step, y_step = scale_size(stamp.size, *spacing)
        for y in range(0, side, y_step):
            for x in range(-(y // y_step % 2) * x_step // 2, side, x_step):
                layer.paste(stamp, (x, y))
    else:
        layer.paste(stamp, ((side - stamp.width) // 2, (side - stamp.height) // 2))
    layer = layer.rotate(choose(rng, [0, 30, rng.uniform(-45, 45)]), Image.Resampling.BILINEAR)
    left, top = (side - image.width) // 2, (side - image.height) // 2
    mask = layer.crop((left, top, left + image.width, top + image.height))
    image.paste(choose(rng, ["white", "white", "white", "gray", "black"]), mask=mask)
    return image


@pixel_edit
def add_watermark(image, rng):
    text_height = min(image.size) * rng.uniform(0.1, 0.28)
    return draw_watermark(image, rng, text_height, rng.uniform(0.3, 0.9), None)


@pixel_edit
def tile_watermark(image, rng):
    spacing = rng.uniform(1.1, 1.7), rng.uniform(1.5, 3.5)
    text_height = min(image.size) * rng.uniform(0.04, 0.11)
    return draw_watermark(image, rng, text_height, rng.uniform(0.25, 0.7), spacing)


@pixel_edit
def add_stickers(image, rng):
    draw = ImageDraw.Draw(image)
    for _ in range(rng.integers(1, 5)):
        size = min(image.size) * rng.uniform(0.1, 0.33)
        x, y = rng.uniform(0.1, 0.9, 2) * image.size
        if rng.random() < 0.6:
            draw.circle((x, y), size / 2, choose_color(rng))
        symbol, font = choose(rng, "☺★♥☎✿✔☀♫"), load_font("DejaVuSans", round(size))
        draw.text((x, y), symbol, choose_color(rng), font, "mm")
    return image


@pixel_edit
def scribble(image, rng):
    for _ in range(rng.integers(1, 4)):
        points = (rng.random((rng.integers(2, 7), 2)) * image.size).ravel().tolist()
        width = math.ceil(max(image.size) * rng.uniform(0.004, 0.02))
        ImageDraw.Draw(image).line(points, choose_color(rng), width, "curve")
    return image


@pixel_edit
def occlude(image, rng):
    image.paste(choose_fill(rng), choose_box(rng, image.size, 0.03, 0.28))
    return image


@pixel_edit
def insert_photo(image, rng):
    left, top, right, bottom = choose_box(rng, image.size, 0.04, 0.2)
    image.paste(choose_photo(rng, (right - left, bottom - top)), (left, top))
    return image


@pixel_edit
def blend_photo(image, rng):
    return Image.blend(image, choose_photo(rng, image.size), rng.uniform(0.1, 0.3))


@pixel_edit
def inpaint(image, rng):
    """A region is blurred or pixelated, as when an object is erased or a face is hidden."""
    box = choose_box(rng, image.size, 0.02, 0.18)
    region = image.crop(box)
    method = choose(rng, [Image.Resampling.BICUBIC, Image.Resampling.NEAREST])
    filled = region.resize((int(rng.integers(2, 8)),) * 2).resize(region.size, method)
    image.paste(filled, box, generate_blob(rng, region.size) if rng.random() < 0.5 else None)
    return image


@pixel_edit
def warp_locally(image, rng):
    """A wave, a lens distortion or a bulge."""
    ys, xs = np.indices(image.size[::-1], np.float32)
    side, kind = max(image.size), rng.integers(3)
    if kind == 0:
        amplitude, period = side * rng.uniform(0.003, 0.011), side * rng.uniform(0.05, 0.16)
        x_offsets = amplitude * np.sin(ys / period + rng.uniform(0, 6))
        y_offsets = amplitude * np.sin(xs / period) * rng.integers(2)
        return remap_image(image, xs + x_offsets, ys + y_offsets)
    x, y = (0.5 if kind == 1 else rng.uniform(0.3, 0.7, 2)) * np.array(image.size)
    squared_radius = ((xs - x) ** 2 + (ys - y) ** 2) / side**2
    profile = squared_radius if kind == 1 else np.exp(-squared_radius / rng.uniform(0.005, 0.03))
    factor = 1 + choose(rng, [-1, 1]) * rng.uniform(0.08, 0.25) * profile
    return remap_image(image, x + (xs - x) * factor, y + (ys - y) * factor)


@pixel_edit
def round_corners(image, rng):
    mask, radius = Image.new("L", image.size), min(image.size) * rng.uniform(0.1, 0.5)
    ImageDraw.Draw(mask).rounded_rectangle((0, 0, *image.size), radius, 255)
    image.paste(choose_fill(rng), mask=ImageChops.invert(mask))
    return image


@geometric_edit
def shrink(image, rng):
    scale = min(math.exp(rng.uniform(math.log(90), math.log(400))) / max(image.size), 0.9)
    return resize_image(image, scale, scale, choose(rng, list(Image.Resampling)))


@geometric_edit
def enlarge(image, rng):
    scale = rng.uniform(1.1, 1.7)
    return resize_image(image, scale, scale, choose(rng, list(Image.Resampling)))


@geometric_edit
def stretch(image, rng):
    return resize_image(image, *rng.permutation([1, rng.uniform(0.6, 0.95)]))


@geometric_edit
def mirror(image, rng):
    return ImageOps.mirror(image), create_transform(-1, x=image.width)


def crop_image(image, box):
    return image.crop(box), create_transform(x=-box[0], y=-box[1])


@geometric_edit
def crop_lightly(image, rng):
    return crop_image(image, choose_box(rng, image.size, 0.65, 0.98))


@geometric_edit
def crop_heavily(image, rng):
    return crop_image(image, choose_box(rng, image.size, 0.25, 0.65))


def rotate_image(image, degrees, size, zoom, fill):
    cos, sin = zoom * math.cos(math.radians(degrees)), zoom * math.sin(math.radians(degrees))
    transform = (
        create_transform(x=size[0] / 2, y=size[1] / 2)
        @ np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
        @ create_transform(x=-image.width / 2, y=-image.height / 2)
    )
    return warp_image(image, transform, size, fill)


@geometric_edit
def rotate_right_angle(image, rng):
    degrees = choose(rng, [90, 180, 270])
    return rotate_image(image, degrees, image.size[:: 1 if degrees == 180 else -1], 1, None)


@geometric_edit
def rotate(image, rng):
    degrees = choose(rng, [-1, 1]) * rng.uniform(2, 45)
    cos, sin = math.cos(math.radians(degrees)), abs(math.sin(math.radians(degrees)))
    expanded = tuple(round(cos * a + sin * b) for a, b in (image.size, image.size[::-1]))
    return rotate_image(image, degrees, choose(rng, [image.size, expanded]), 1, choose_fill(rng))


@geometric_edit
def straighten(image, rng):
    """A small rotation, cropped so that no fill shows."""
    degrees = rng.uniform(1, 10)
    zoom = 1 + math.radians(degrees) * max(image.size) / min(image.size)
    return rotate_image(image, choose(rng, [-1, 1]) * degrees, image.size, zoom, None)


@geometric_edit
def shear(image, rng):
    factor = choose(rng, [-1, 1]) * rng.uniform(0.05, 0.3)
    transform = np.array([[1, factor, -factor * image.height / 2], [0, 1, 0], [0, 0, 1]])
    return warp_image(image, transform, image.size, choose_fill(rng))


@geometric_edit
def change_perspective(image, rng):
    """The corners move inwards, outwards or both, independently or as a keystone."""
    corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], float)
    strength, kind = rng.uniform(0.05, 0.22), rng.integers(4)
    offsets = rng.uniform(-0.7 if kind == 0 else 0, 1, (4, 2)) * strength
    if kind == 1:
        offsets = np.zeros((4, 2))
        side = rng.integers(4)
        offsets[[side, (side + 1) % 4], side % 2] = strength
    points = [corners * image.size, (corners + offsets * (1 - 2 * corners)) * image.size]
    transform = ProjectiveTransform.from_estimate(*points[:: choose(rng, [1, -1])]).params
    return warp_image(image, transform, image.size, choose_fill(rng))


@geometric_edit
def translate(image, rng):
    x, y = (rng.uniform(-0.2, 0.2, 2) * image.size).round()
    return warp_image(image, create_transform(x=x, y=y), image.size, choose_fill(rng))


@geometric_edit
def add_border(image, rng):
    x, y = scale_size(image.size, *rng.uniform(0.02, 0.25, 2))
    return ImageOps.expand(image, (x, y, x, y), choose_fill(rng)), create_transform(x=x, y=y)


@geometric_edit
def letterbox(image, rng):
    size = scale_size(image.size, *rng.permutation([1, rng.uniform(1.15, 1.8)]))
    canvas = Image.new("RGB", size, choose_fill(rng))
    if rng.random() < 0.4:
        canvas = image.resize((12, 12)).resize(size, Image.Resampling.BICUBIC)
    x, y = (size[0] - image.width) // 2, (size[1] - image.height) // 2
    canvas.paste(image, (x, y))
    return canvas, create_transform(x=x, y=y)


@geometric_edit
def add_meme_header(image, rng):
    height = round(image.height * rng.uniform(0.15, 0.4))
    canvas = ImageOps.expand(image, (0, height, 0, 0), "white")
    text = "\n".join(generate_text(rng, 5) for _ in range(2))
    ImageDraw.Draw(canvas).text((8, height // 8), text, "black", choose_font(rng, height / 3.2))
    return canvas, create_transform(y=height)


@geometric_edit
def paste_on_photo(image, rng):
    size = scale_size(image.size, *rng.uniform(1.15, 1.7, 2))
    return paste_image(choose_photo(rng, size), image, rng)


@geometric_edit
def make_collage(image, rng):
    columns, rows = choose(rng, [(2, 1), (1, 2), (2, 2), (3, 1)])
    x_step, y_step = np.add(image.size, choose(rng, [0, 6])).tolist()
    canvas = Image.new("RGB", (columns * x_step, rows * y_step), choose_fill(rng))
    for index in rng.permutation(columns * rows).tolist():
        position = index % columns * x_step, index // columns * y_step
        canvas.paste(choose_photo(rng, image.size), position)
    canvas.paste(image, position)
    return canvas, create_transform(x=position[0], y=position[1])


@geometric_edit
def paste_in_screenshot(image, rng):
    size = scale_size(image.size, *rng.permutation([rng.uniform(1, 1.4), rng.uniform(1.4, 2.2)]))
    paper, ink = choose(rng, [("white", "#222"), ("#f0f2f5", "#444"), ("#15202b", "#ddd")])
    canvas, line_height = Image.new("RGB", size, paper), round(size[1] / rng.uniform(14, 32))
    draw, font = ImageDraw.Draw(canvas), choose_font(rng, line_height * 0.65)
    draw.rectangle((0, 0, size[0], line_height * 1.5), choose_color(rng))
    for y in range(2 * line_height, size[1], line_height):
        draw.text((10, y), generate_text(rng, rng.integers(1, 11)), ink, font)
    return paste_image(canvas, image, rng)


def change_perspective_strongly(image, rng):
    """Each image shows something that the other lacks, as between two shots."""
    corners, strength = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], float), rng.uniform(0.06, 0.22)
    if rng.random() < 0.6:
        moved = corners + rng.uniform(-strength, strength, (4, 2))
    else:  # random coefficients, which keep the top left corner nearly in place
        ranges = np.array([[0.8, 0.8, 0.4], [0.8, 0.8, 0.4], [1.6, 1.6, 0]]) * strength
        moved = ProjectiveTransform(np.eye(3) + rng.uniform(-ranges, ranges))(corners)
    transform = ProjectiveTransform.from_estimate(moved * image.size, corners * image.size).params
    return warp_image(image, transform, image.size, choose_fill(rng))


def tile_watermark_densely(image, rng):
    spacing = rng.uniform(1.05, 1.3), rng.uniform(1.2, 2)
    text_height = min(image.size) * rng.uniform(0.05, 0.13)
    return draw_watermark(image, rng, text_height, rng.uniform(0.4, 0.8), spacing)


# Harder forms of two kinds, which are only for testing.
STRONG_EDITS = {
    "change_perspective": change_perspective_strongly,
    "tile_watermark": tile_watermark_densely,
}
EDIT_KINDS = [*PIXEL_EDITS, *GEOMETRIC_EDITS]
