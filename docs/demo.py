"""`make demo`: load some photos into a database in `.demo`, and search them."""

import io
import os
import shlex
import subprocess
import sys
from pathlib import Path

from PIL import Image, ImageOps
from skimage import data

import eulerdb

DEMO_DIRECTORY = Path(".demo")
# scikit-image's wheel includes these. Its other samples would need a download.
SAMPLE_NAMES = ["astronaut", "brick", "camera", "chelsea", "coffee", "coins", "grass", "rocket"]


def write_samples(output_directory):
    output_directory.mkdir(parents=True, exist_ok=True)
    for name in SAMPLE_NAMES:
        Image.fromarray(getattr(data, name)()).save(output_directory / f"{name}.png")
    return output_directory


def write_query(thumbnail, path):
    with Image.open(io.BytesIO(thumbnail)) as image:
        crop = image.crop((image.width // 8, 0, image.width, image.height * 7 // 8 + 1))
        ImageOps.mirror(crop).save(path, quality=60)


def run_command(collection, command, *arguments):
    words = ["eulerdb", command, "--db", DEMO_DIRECTORY, "--collection", collection, *arguments]
    print(f"\n$ {shlex.join(map(str, words))}", flush=True)
    if status := subprocess.call([sys.executable, "-m", *map(str, words)]):
        sys.exit(status)


def run_demo(user_photos):
    name = "photos" if user_photos else "samples"
    source = os.path.expanduser(user_photos or write_samples(DEMO_DIRECTORY / "samples"))
    print("The first run compiles the kernels, which takes about a minute.")
    with eulerdb.connect(DEMO_DIRECTORY) as db:
        photos = db.collection(name)
        report = photos.ingest(source)
        print(f"Loaded {source}: {report}")
        for failure in report.failed:
            print(f"  {failure.key!r}: {failure.reason}")
        if not report.added + report.updated + report.unchanged:
            sys.exit(f"There is no image in {source} to search for.")
        key = next(photos.keys({"$key": {"$prefix": os.path.abspath(source)}}))
        write_query(photos.thumbnail(key), query_path := DEMO_DIRECTORY / "query.jpg")
        print(f"The query is a small, cropped, mirrored copy of {key!r}.")
        run_command(name, "search", query_path, "-k", 5, "--html", DEMO_DIRECTORY / "report.html")
        sql = (
            "SELECT cluster, size, low, high FROM eulerdb.clusters "
            f"WHERE feature = 'euler' AND collection = '{name}' LIMIT 10"
        )
        run_command(name, "psql", "--", "-P", "pager=off", "-c", sql)


if __name__ == "__main__":
    run_demo(os.environ.get("PHOTOS"))
