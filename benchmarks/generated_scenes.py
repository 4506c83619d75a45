"""Sets of images that share content, but of which none is a copy of another.

A `draw_*` function takes two generators: `template` fixes the layout, and `rng` the contents.
"""

import math
import string

import numpy as np
from edits import (
    apply_edits,
    choose,
    choose_box,
    choose_color,
    choose_font,
    choose_photo,
    generate_blob,
    generate_field,
    generate_text,
    load_font,
    remap_image,
    to_array,
    to_image,
)
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter
from scipy.spatial.transform import Rotation

OVERLAY_KINDS = [
    "add_caption", "add_banner", "add_watermark", "tile_watermark", "add_stickers", "scribble",
    "insert_photo", "add_meme_header", "paste_on_photo", "paste_in_screenshot", "add_border",
]  # fmt: skip
SCANNED_SHARES = {"draw_form": 0.5, "draw_receipt": 0.85}
SYMBOLS = "♥♦♣♠★●■▲✿☎☀♫✔✈☂⚑"


def draw_form(template, rng):
    """A receipt, a form or a page of text."""
    size = choose(template, [(300, 700), (380, 700), (500, 700), (500, 700)])
    image, line_height = Image.new("RGB", size, "white"), int(template.integers(13, 30))
    draw, font = ImageDraw.Draw(image), choose_font(template, line_height * 0.7)
    draw.text((25, 15), generate_text(template, 2), "black", choose_font(template, 30))
    variable_share, is_prose = template.uniform(0.3, 1), template.random() < 0.25
    for y in range(75, int(template.integers(400, 680)), line_height):
        label, kind = generate_text(template, template.integers(1, 4)), template.random()
        fixed_source = np.random.default_rng(template.integers(2**32))
        source = rng if template.random() < variable_share else fixed_source
        if is_prose:
            draw.text((25, y), generate_text(source, 12, string.ascii_lowercase), "black", font)
        elif kind < 0.12:
            draw.line((20, y + 6, size[0] - 20, y + 6), "black")
        elif kind < 0.85:
            draw.text((25, y), label, "black", font)
            value = generate_text(source, source.integers(1, 3), string.digits)
            draw.text((size[0] - 25, y), value, "black", font, "ra")
    return image


def draw_screen(template, rng):
    """A list in an app."""
    size = choose(template, [(330, 700), (330, 700), (700, 440)])
    paper, ink = choose(template, [("white", "#222"), ("#eee", "#333"), ("#202124", "#eee")])
    image, row_height = Image.new("RGB", size, paper), int(template.integers(40, 90))
    draw, font = ImageDraw.Draw(image), choose_font(template, row_height * 0.3)
    draw.rectangle((0, 0, size[0], 60), choose_color(template))
    draw.text((20, 20), generate_text(template, 2), "white", font)
    icon_font, variable_share = load_font("DejaVuSans", row_height // 2), template.uniform(0.2, 0.9)
    for index, y in enumerate(range(75, size[1] - 60, row_height)):
        draw.text((15, y), choose(template, SYMBOLS), choose_color(template), icon_font)
        fixed_text, is_variable = generate_text(template, 3), template.random() < variable_share
        text = generate_text(rng, rng.integers(1, 4)) if is_variable or index == 1 else fixed_text
        draw.text((20 + row_height * 0.7, y + 5), text, ink, font)
        draw.line((0, y + row_height - 8, size[0], y + row_height - 8), "gray")
    return image


def draw_card(template, rng):
    """A playing card or a ticket: a number, and a count of symbols on fixed positions."""
    size = choose(template, [(240, 340), (400, 560), (500, 320)])
    image = Image.new("RGB", size, choose(template, ["white", "white", "#fdf6e3", "#123"]))
    draw, color = ImageDraw.Draw(image), choose_color(template)
    symbol, side = choose(template, SYMBOLS), min(size)
    font, number = choose_font(template, side * 0.16), str(rng.integers(2, 100))
    for position, anchor in (((8, 5), "la"), ((size[0] - 8, size[1] - 5), "rd")):
        draw.text(position, number, color, font, anchor)
    symbol_font = load_font("DejaVuSans", round(side * template.uniform(0.2, 0.33)))
    for index in range(9):
        position = size[0] * (0.27 + 0.23 * (index % 3)), size[1] * (0.24 + 0.26 * (index // 3))
        if index % 3 != 1 or rng.random() < 0.5:
            draw.text(position, symbol, color, symbol_font, "mm")
    return image


def draw_chart(template, rng):
    image = Image.new("RGB", (640, 440), choose(template, ["white", "white", "#eef", "#111"]))
    draw, font, color = ImageDraw.Draw(image), choose_font(template, 15), choose_color(template)
    draw.text((70, 10), generate_text(template, 3), "gray", choose_font(template, 26))
    for y in range(60, 401, int(template.integers(40, 90))):
        draw.line((60, y, 620, y), "gray")
        draw.text((15, y - 8), str(400 - y), "gray", font)
    xs, is_bar_chart = np.linspace(90, 590, template.integers(5, 14)), template.random() < 0.5
    ys = template.uniform(130, 330, len(xs)) + rng.uniform(-60, 60, len(xs))
    for x, y in zip(xs, ys):
        draw.text((x, 410), generate_text(template, 1)[:4], "gray", font, "ma")
        draw.rectangle((x - 14, y, x + 14, 400) if is_bar_chart else (x, y, x + 4, y + 4), color)
    if not is_bar_chart:
        draw.line(list(zip(xs, ys)), color, 3)
    return image


def draw_logo(template, rng):
    """A shape on a plain background, from a few pixels to half of the image."""
    image = Image.new("RGB", (700, 400), choose(template, ["black", "white", "#246"]))
    radius = math.exp(template.uniform(math.log(8), math.log(140)))
    side_count, rotation = int(rng.integers(3, 9)), rng.uniform(0, 360)
    draw = ImageDraw.Draw(image)
    draw.regular_polygon((350, 200, radius), side_count, rotation, choose_color(rng))
    draw.text((350, 200), generate_text(rng, 1)[:2], "gray", choose_font(rng, radius * 0.7), "mm")
    return image


def simulate_scan(image, rng):
    """The paper is skewed, fed unevenly and printed unevenly, and is cropped anew."""
    margins = rng.normal(0, choose(rng, [1, 3, 10]), 4) * choose(rng, [1, 1, [1, 1, 1, 0]])
    size = tuple(np.add(image.size, margins[2:].round().astype(int)).tolist())
    ys, xs = np.indices(size[::-1], np.float32)
    angle, unevenness = rng.normal(0, math.exp(rng.uniform(-7.5, -4))), rng.uniform(0.05, 0.5)
    feed = generate_field(rng, (1, size[1]), int(rng.integers(4, 14)))
    xs, ys = (
        xs
        + margins[0]
        + angle * (ys - size[1] / 2)
        + unevenness * generate_field(rng, size, 4) / 2,
        ys + margins[1] - angle * (xs - size[0] / 2) + unevenness * feed,
    )
    ink = rng.uniform(0.7, 1) + rng.uniform(0.02, 0.12) * generate_field(rng, size, 8)[..., None]
    return to_image(255 - (255 - to_array(remap_image(image, xs, ys))) * ink)


def generate_instances(draw_instance, count, rng):
    seed, is_scanned = (
        rng.integers(2**32),
        rng.random() < SCANNED_SHARES.get(draw_instance.__name__, 0),
    )
    images = [draw_instance(np.random.default_rng(seed), rng) for _ in range(count)]
    return [simulate_scan(image, rng) for image in images] if is_scanned else images


def simulate_handheld_shots(photo, rng):
    """Two views of `photo` through a rotating camera, with parallax and lens distortion."""
    side, (width, height) = max(photo.size), photo.size
    ys, xs = np.indices((round(height * 0.8), round(width * 0.8)), np.float32)
    xs, ys = (xs - xs.mean()) / side, (ys - ys.mean()) / side
    focal_length, distortion = rng.uniform(0.7, 1.5), rng.uniform(-0.1, 0.1)
    undistort = 1 + distortion * (xs**2 + ys**2)
    rays = np.stack([xs * undistort, ys * undistort, np.full_like(xs, focal_length)], axis=2)
    depth = np.tanh(rng.uniform(1, 4) * generate_field(rng, xs.shape[::-1], rng.integers(3, 7)))
    angle, direction = math.exp(rng.uniform(-5.3, -3.2)), rng.uniform(0, math.tau)
    baseline = side * math.exp(rng.uniform(-6.9, -5.2))
    shots = []
    for sign in (-1, 1):
        rotated = rays @ Rotation.from_rotvec(rng.normal(0, angle, 3)).as_matrix()
        points = rotated[..., :2] * (side * focal_length / rotated[..., 2:])
        shot = remap_image(
            photo,
            points[..., 0] + width / 2 + sign * baseline * math.cos(direction) * depth,
            points[..., 1] + height / 2 + sign * baseline * math.sin(direction) * depth,
        )
        shots.append(ImageEnhance.Brightness(shot).enhance(math.exp(rng.normal(0, 0.08))))
    return shots


def simulate_distant_shots(photo, rng, zoom=None):
    """Two views of a distant scene: the camera turns and may zoom, but there is no parallax."""
    side, (width, height) = max(photo.size), photo.size
    ys, xs = np.indices((round(height * 0.72), round(width * 0.72)), np.float32)
    xs, ys = (xs - xs.mean()) / side, (ys - ys.mean()) / side
    focal_length, distortion = rng.uniform(0.6, 2), rng.uniform(-0.12, 0.12)
    has_subjects, angle = rng.random() < 0.4, math.exp(rng.uniform(-4.6, -2.9)) / focal_length
    frames = simulate_moving_subjects(photo, rng) if has_subjects else [photo, photo]
    shots = []
    for frame, scale in zip(frames, (1, zoom or choose(rng, [1, 1, rng.uniform(1, 1.7)]))):
        factor = (1 + distortion * (2 - scale) * (xs**2 + ys**2)) / scale
        rays = np.stack([xs * factor, ys * factor, np.full_like(xs, focal_length)], axis=2)
        rotated = rays @ Rotation.from_rotvec(rng.normal(0, angle, 3)).as_matrix()
        points = rotated[..., :2] * (side * focal_length / rotated[..., 2:])
        shot = remap_image(frame, points[..., 0] + width / 2, points[..., 1] + height / 2)
        gains = np.exp(rng.normal(0, 0.1) + rng.normal(0, 0.03, 3))
        falloff = 1 - rng.uniform(0, 0.5) * (xs**2 + ys**2)
        shots.append(to_image(to_array(shot) * gains * falloff[..., None]))
    return shots


def simulate_zoomed_shots(photo, rng):
    """A wide shot and a close one, for which the camera has metered anew."""
    wide, close = simulate_distant_shots(photo, rng, math.exp(rng.uniform(0.4, 1.4)))
    return [wide, ImageEnhance.Brightness(close).enhance(math.exp(rng.normal(0, 0.25)))]


def simulate_moving_subjects(photo, rng):
    """Two frames from a tripod, between which some subjects have moved."""
    shots = [photo.copy(), photo.copy()]
    for _ in range(rng.integers(1, 4)):
        left, top, right, bottom = box = choose_box(rng, photo.size, 0.01, 0.14)
        size = (right - left, bottom - top)
        subject = photo.crop(box).rotate(180) if rng.random() < 0.5 else choose_photo(rng, size)
        mask = generate_blob(rng, size).filter(ImageFilter.GaussianBlur(1))
        for shot in shots:
            x, y = (rng.normal(0, 0.35, 2) * size).astype(int).tolist()
            angle = rng.uniform(-25, 25)
            shot.paste(subject.rotate(angle), (left + x, top + y), mask.rotate(angle))
    return shots


def share_overlay(photos, rng):
    """Unrelated `photos` with the same watermark, caption or frame."""
    seed, kinds = rng.integers(2**32), rng.choice(OVERLAY_KINDS, choose(rng, [1, 1, 2])).tolist()
    return [
        apply_edits(photo.resize(photos[0].size), kinds, np.random.default_rng(seed))[0]
        for photo in photos
    ]


def cut_out(photo, rng):
    """Part of `photo` on transparency, flattened on white and on black. These two are copies."""
    scale = rng.uniform(0.25, 0.95)
    side = round(math.exp(rng.uniform(math.log(100), math.log(600))))
    size = (round(side * scale),) * 2
    subject = photo.crop(choose_box(rng, photo.size, 0.2, 0.6)).resize(size)
    mask, images = generate_blob(rng, (256, 256)).resize(size), []
    position = tuple(rng.integers(side - size[0] + 1, size=2).tolist())
    for color in ("white", "black"):
        images.append(Image.new("RGB", (side, side), color))
        images[-1].paste(subject, position, mask)
    return images


def draw_receipt(template, rng):
    """A long receipt in small print, in which only some amounts vary."""
    line_height = int(template.integers(11, 20))
    size = (int(template.integers(260, 380)), int(template.integers(560, 760)))
    image = Image.new("RGB", size, "white")
    draw, font = ImageDraw.Draw(image), choose_font(template, line_height * 0.78)
    header_height, variable_share = template.integers(120, 260), template.uniform(0.2, 0.8)
    for y in range(int(template.integers(20, 70)), size[1] - 30, line_height):
        label, kind = generate_text(template, template.integers(1, 5)), template.random()
        amount = f"{math.exp(template.uniform(0, 7)):.2f}"
        if template.random() < variable_share:
            amount = f"{float(amount) * rng.uniform(0.3, 2):.2f}"
        if kind < 0.15:
            continue
        if y < header_height or kind < 0.25:
            draw.text((size[0] / 2, y), label, "black", font, "ma")
        elif kind < 0.35:
            draw.line((12, y + 5, size[0] - 12, y + 5), "black")
        else:
            draw.text((15, y), label[:22], "black", font)
            draw.text((size[0] - 15, y), amount, "black", font, "ra")
    return image


def simulate_reprints(document, rng):
    """Scans of two documents of one template, made by moving a few words within a real one."""
    darkness = 255 - to_array(document.convert("L").reduce(8)).ravel()
    weights = np.maximum(darkness - np.median(darkness), 0) ** 0.5
    columns, scans = math.ceil(document.width / 8), []
    for _ in range(2):
        image, height = document.copy(), int(rng.integers(6, 12))
        for _ in range(rng.integers(2, 9)):
            source, target = rng.choice(len(weights), 2, p=weights / weights.sum()).tolist()
            x, y, width = source % columns * 8, source // columns * 8, int(rng.integers(8, 30))
            word = document.crop((x, y, min(x + width, image.width), min(y + height, image.height)))
            image.paste(word, (target % columns * 8, target // columns * 8))
        scans.append(simulate_scan(image, rng))
    return scans
