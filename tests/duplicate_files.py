"""A directory of files whose relations are unambiguous."""

import shutil

from pictures import EDITS, PHOTOS
from PIL import ExifTags, Image


def write_duplicate_files(directory):
    """Write two removable files, one crop, and one pair in which each file has its own EXIF."""
    (directory / "other").mkdir(parents=True)
    PHOTOS["astronaut"].save(directory / "a.jpg", quality=92)
    shutil.copy(directory / "a.jpg", directory / "other" / "a.jpg")
    with Image.open(directory / "a.jpg") as image:
        image.save(directory / "pixels.png")
        EDITS["cropped"](image).save(directory / "crop.png")
    for name, tag in (("artist", ExifTags.Base.Artist), ("model", ExifTags.Base.Model)):
        exif = Image.Exif()
        exif[tag] = "secret"
        PHOTOS["coffee"].save(directory / f"{name}.jpg", exif=exif)
    return directory
