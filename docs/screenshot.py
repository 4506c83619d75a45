"""Write page.jpg for the README, from public-domain and CC0 photos that scikit-image ships."""

import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from PIL import Image, ImageOps
from playwright.sync_api import sync_playwright
from skimage import data

import eulerdb

PHOTO_NAMES = (
    "astronaut",
    "chelsea",
    "coffee",
    "rocket",
    "hubble_deep_field",
    "camera",
    "brick",
    "grass",
)

with tempfile.TemporaryDirectory() as directory, eulerdb.connect(directory) as db:
    images = {name: Image.fromarray(getattr(data, name)()).convert("RGB") for name in PHOTO_NAMES}
    coffee, collage = images["coffee"], Image.new("RGB", (900, 675), "white")
    for index, name in enumerate(("rocket", "coffee", "chelsea", "hubble_deep_field")):
        collage.paste(ImageOps.fit(images[name], (444, 331)), (index % 2 * 452, index // 2 * 340))
    images |= {
        "collage": collage,
        "mirrored": ImageOps.mirror(coffee),
        "tilted": coffee.rotate(-20, Image.Resampling.BICUBIC),
        "old print": ImageOps.expand(coffee.convert("L").resize((300, 200)), 25, "white"),
    }
    db.collection("photos").ingest({f"{name}.png": image for name, image in images.items()})
    coffee.crop((130, 10, 470, 320)).save(query := Path(directory) / "crop.jpg")
    command = [sys.executable, "-m", "eulerdb", "serve", "--db", directory, "--json"]
    with ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(server.terminate)
        driver = stack.enter_context(sync_playwright())
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 940, "height": 600})
        url = json.loads(server.stdout.readline())["url"]
        for _ in ("cold", "warm"):
            page.goto(f"{url}?k=10")
            page.set_input_files("#file", query)
            page.wait_for_selector("h3")
        page.screenshot(path=Path(__file__).with_name("page.jpg"), full_page=True, quality=85)
