"""Sample photos, edits of them, and synthetic images that resemble copies but are not."""

import io
import random

import numpy as np
from helpers import encode_image
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps
from skimage import data as samples

WORDS = "the of and to in is that for it with from which would their"
PHOTOS = {
    name: Image.fromarray(getattr(samples, name)()).convert("RGB").resize((480, 360))
    for name in ("astronaut", "coffee", "chelsea", "rocket", "camera", "coins")
}


def recompress_jpeg(image, quality=15):
    return Image.open(io.BytesIO(encode_image(image, "JPEG", quality=quality)))


def add_caption(image):
    image = image.copy()
    for y in (10, image.height - 60):
        ImageDraw.Draw(image).text(
            (15, y),
            "WHEN THE INDEX",
            "white",
            ImageFont.load_default(44),
            stroke_width=2,
            stroke_fill="black",
        )
    return image


def add_watermark(image):
    layer = Image.new("RGBA", image.size)
    ImageDraw.Draw(layer).text(
        (40, 140), "© STOCK", (255, 255, 255, 170), ImageFont.load_default(90)
    )
    return Image.alpha_composite(image.convert("RGBA"), layer).convert("RGB")


def paste_on_background(image):
    background = Image.fromarray(samples.immunohistochemistry()).resize((600, 480))
    background.paste(image, (60, 60))
    return background


def draw_text_page(seed):
    rng, canvas = random.Random(seed), Image.new("RGB", (600, 800), "white")
    draw, vocabulary = ImageDraw.Draw(canvas), WORDS.split()
    draw.text((40, 25), "Annual report", "black", ImageFont.load_default(36))
    for y in range(100, 760, 22):
        draw.text(
            (40, y), " ".join(rng.choices(vocabulary, k=17)), "black", ImageFont.load_default(15)
        )
    return canvas


def paste_in_screenshot(image):
    screen = draw_text_page(99)
    screen.paste(image, (60, 220))
    return screen


def draw_polyline(seed):
    canvas, rng = Image.new("RGBA", (200, 200)), random.Random(seed)
    ImageDraw.Draw(canvas).line(
        [(rng.randrange(200), rng.randrange(200)) for _ in range(6)], "black", 6
    )
    return canvas


def make_collage(*images):
    canvas = Image.new("RGB", (480 * len(images), 360))
    for index, image in enumerate(images):
        canvas.paste(image, (480 * index, 0))
    return canvas


def warp_rows(image):
    rows = np.asarray(image)
    return Image.fromarray(
        np.stack([np.roll(row, round(4 * np.sin(y / 45)), 0) for y, row in enumerate(rows)])
    )


EDITS = {
    "jpeg": recompress_jpeg,
    "small": lambda image: image.resize((120, 90)),
    "large": lambda image: image.resize((2400, 1800)),
    "stretched": lambda image: image.resize((340, 360)),
    "grey and dark": lambda image: ImageEnhance.Brightness(image.convert("L")).enhance(0.5),
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(3)),
    "tilted": lambda image: image.rotate(25, Image.Resampling.BICUBIC),
    "perspective": lambda image: image.transform(
        image.size,
        Image.Transform.PERSPECTIVE,
        (1.2, 0.1, -40, 0.05, 1.2, -30, 4e-4, 1e-4),
        Image.Resampling.BICUBIC,
    ),
    "cropped": lambda image: image.crop((120, 70, 400, 300)),
    "bordered": lambda image: ImageOps.expand(image, 70),
    "captioned": add_caption,
    "watermarked": add_watermark,
    "framed": paste_on_background,
    "screenshot": paste_in_screenshot,
    "repost": lambda image: recompress_jpeg(
        add_caption(ImageOps.mirror(image).crop((30, 20, 450, 340)))
    ),
}
