"""Pictures and encodings for the tests of equivalence."""

import io
from functools import cache

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageDraw, ImageFont
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag
from skimage import data as samples

from eulerdb.duplicates.keeper import compare_originals
from eulerdb.media.originals import decode_original


@cache
def load_photo(name="astronaut"):
    """Cropped, so that any JPEG grid in the sample's history is out of phase."""
    return Image.fromarray(getattr(samples, name)()[3:291, 5:389]).convert("RGB")


def encode_image(image, image_format="JPEG", **options):
    buffer = io.BytesIO()
    if image_format == "HEIF":
        pillow_heif.from_pillow(image).save(buffer, enc_params={"preset": "ultrafast"}, **options)
    else:
        image.save(buffer, image_format, **options)
    return buffer.getvalue()


def open_image(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def scale_image(image, factor, method=Image.Resampling.LANCZOS):
    return image.resize([round(side * factor) for side in image.size], method)


def add_noise(image, sigma, seed=0):
    noise = np.random.default_rng(seed).normal(0, sigma, (image.height, image.width, 1))
    return Image.fromarray((np.asarray(image) + noise).round().clip(0, 255).astype(np.uint8))


def draw_text(image, text, position=(40, 40), size=14, fill="white"):
    image = image.copy()
    ImageDraw.Draw(image, "RGBA").text(position, text, fill, ImageFont.load_default(size))
    return image


def draw_invoice(total, size=(480, 640)):
    page = Image.new("RGB", size, "white")
    for top in range(20, 500, 24):
        page = draw_text(page, f"Item {top * 37} at {top / 7:.2f} each", (20, top), fill="black")
    return draw_text(page, f"Total {total}", (size[0] - 160, size[1] - 60), fill="black")


def create_exif(subseconds="10", has_gps=False):
    exif = Image.Exif()
    exif[Tag.Make], exif[Tag.Model] = "Example", "Model 1"
    exif.get_ifd(IFD.Exif).update(
        {Tag.DateTimeOriginal: "2021:06:10 10:00:00", Tag.SubsecTimeOriginal: subseconds}
    )
    if has_gps:
        exif.get_ifd(IFD.GPSInfo).update({1: "N", 2: (48.0, 51.0, 29.0)})
    return exif.tobytes()


def create_wide_profile():
    """Return sRGB's profile with the red and green primaries of Display P3."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, xyz in ((b"rXYZ", (0.5151, 0.2412, -0.0011)), (b"gXYZ", (0.292, 0.6922, 0.0419))):
        entry = profile.index(tag)
        start = int.from_bytes(profile[entry + 4 : entry + 8]) + 8
        profile[start : start + 12] = (np.array(xyz) * 65536).astype(">i4").tobytes()
    return bytes(profile)


def compare_files(first, second):
    return compare_originals(decode_original(first), decode_original(second))


def find_removable(first, second):
    """Return "first", "second", "either", "neither", "copy" or "different", in both orders."""
    verdict, reverse = compare_files(first, second), compare_files(second, first)
    flags = verdict.is_first_removable, verdict.is_second_removable
    assert flags == (reverse.is_second_removable, reverse.is_first_removable)
    assert any(flags) or verdict.reason == reverse.reason
    if verdict.relation != "equivalent":
        return verdict.relation or "different"
    return ["neither", "second", "first", "either"][2 * flags[0] + flags[1]]
