"""How often a group of copies keeps the original, rather than its edit.

Each BSDS500 photo gets one edit from edits.py. The argument is the seed.
"""

import io
import itertools
import sys
import tempfile
from collections import Counter

import numpy as np
from common import DATA, print_table
from edits import EDIT_KINDS, apply_edits
from PIL import Image

import eulerdb


def main(seed):
    rng = np.random.default_rng(seed)
    paths = rng.permutation(sorted((DATA / "bsds500").rglob("*.jpg"))).tolist()
    kinds = dict(zip(paths, itertools.cycle(EDIT_KINDS)))
    with tempfile.TemporaryDirectory() as directory, eulerdb.connect(directory) as db:
        photos = db.collection("photos")
        for path, kind in kinds.items():
            edited = apply_edits(Image.open(path).convert("RGB"), [kind], rng)[0]
            edited.save(buffer := io.BytesIO(), "JPEG", quality=int(rng.integers(80, 100)))
            photos.add(buffer.getvalue(), f"{path.stem}/edit")
            photos.add(path.read_bytes(), f"{path.stem}/original")
        keepers = {
            key: group.keep for group in photos.duplicates(relation="copy") for key in group.keys
        }
    grouped, wrong = Counter(), Counter()
    for path, kind in kinds.items():
        keeper = keepers.get(f"{path.stem}/original")
        grouped[kind] += keeper is not None
        wrong[kind] += keeper == f"{path.stem}/edit"
    rows = [
        (kind, grouped[kind], wrong[kind]) for kind in EDIT_KINDS if wrong[kind] or "crop" in kind
    ]
    rows.append(("all kinds", grouped.total(), wrong.total()))
    print_table("The keeper of a pair", ["Edit", "Pairs grouped", "Edit kept"], rows)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 0)
