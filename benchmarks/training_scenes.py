"""The images that the classifier is trained and tested on, by data set and scene.

A scene is a list of captures with one relation between them. Each capture has edited copies.
"""

import io
import itertools
import pickle
import zlib
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import generated_scenes as generated
import numpy as np
from common import DATA
from distortions import DISTORTION_KINDS
from edits import EDIT_KINDS, apply_edits, choose
from PIL import Image
from scipy.sparse.csgraph import connected_components

from eulerdb.features import keypoints
from eulerdb.features.registry import MAX_KEYPOINTS
from eulerdb.matching.alignment import align_keypoints
from eulerdb.matching.image import MatchImage
from eulerdb.media.decode import decode_image

FOLD_COUNT = 5
TEST_FOLDS = (0, 1)
MAX_SOURCE_SIDE = 640
MIN_SHOP_INLIERS = 16
MIN_SERIES_INLIERS = 8
FREQUENT_KINDS = [
    "recompress", "shrink", "crop_lightly", "crop_heavily", "adjust_levels", "add_caption",
    "change_perspective", "tile_watermark",
]  # fmt: skip


class Sample(NamedTuple):
    """A decoded file. `transform` leads to it from its capture, in normalized coordinates."""

    working: Image.Image | None
    thumbnail: bytes
    size: tuple[int, int]
    keypoints: keypoints.BinaryKeypoints
    kinds: tuple[str, ...]
    transform: np.ndarray

    def to_match_image(self, is_thumbnail):
        image = Image.open(io.BytesIO(self.thumbnail)) if is_thumbnail else self.working
        return MatchImage(image.convert("RGB"), self.size, self.keypoints)


class Scene(NamedTuple):
    """Each of `captures` is a list: the unedited sample, then its edits."""

    name: str
    fold: int
    relation: str | None
    captures: list[list[Sample]]


def compute_fold(name):
    return zlib.crc32(str(name).encode()) % FOLD_COUNT


def create_sample(picture, kinds=(), transform=None):
    coded = keypoints.unpack_keypoints(keypoints.extract_keypoints(picture.grey, MAX_KEYPOINTS))
    size, transform = (picture.width, picture.height), np.eye(3) if transform is None else transform
    return Sample(picture.working, picture.thumbnail(), size, coded, tuple(kinds), transform)


def save_and_decode(image, rng):
    buffer = io.BytesIO()
    image.save(buffer, choose(rng, ["JPEG"] * 4 + ["BMP"]), quality=int(rng.integers(70, 96)))
    return decode_image(buffer.getvalue())


def load_photo(path):
    """A source for edits: large files are reduced, and transparency is flattened."""
    with Image.open(path) as image:
        if image.has_transparency_data:
            return decode_image(path.read_bytes()).working
        image.thumbnail((MAX_SOURCE_SIDE, MAX_SOURCE_SIDE))
        return image.convert("RGB")


def choose_kinds(rng):
    """A chain of edits. An empty one only saves the image again."""
    length = rng.choice(5, p=[0.04, 0.5, 0.24, 0.14, 0.08])
    kinds = (choose(rng, choose(rng, [EDIT_KINDS] * 2 + [FREQUENT_KINDS])) for _ in range(length))
    return list(dict.fromkeys(kinds))


def create_capture(source, chains, rng):
    """`source` is a path or an image, and `chains` has a list of edit kinds for each copy."""
    is_file = not isinstance(source, Image.Image)
    image = load_photo(source) if is_file else source
    picture = decode_image(source.read_bytes()) if is_file else save_and_decode(image, rng)
    samples = [create_sample(picture)]
    for kinds in chains:
        edited, transform = apply_edits(image, kinds, rng)
        transform = np.diag([1, 1, max(edited.size)]) @ transform
        transform = transform @ np.diag([1, 1, 1 / max(image.size)])
        samples.append(create_sample(save_and_decode(edited, rng), kinds, transform))
    return samples


def list_images(directory):
    paths = (DATA / directory).rglob("*")
    return sorted(path for path in paths if path.suffix.lower() in (".jpg", ".png"))


def group_files(directory, get_scene_name):
    groups = defaultdict(list)
    for path in list_images(directory):
        groups[str(get_scene_name(path.stem))].append(path)
    return groups


def group_holidays():
    return group_files("distinct/holidays", lambda stem: int(stem) // 100)


def cluster_by_alignment(paths, min_inliers):
    """Return a cluster label for each of `paths`, and the matrix of the pairs that align."""
    coded = [create_sample(decode_image(path.read_bytes())).keypoints for path in paths]
    adjacency = np.zeros((len(paths), len(paths)), bool)
    for first, second in itertools.combinations(range(len(paths)), 2):
        alignments = align_keypoints(coded[first], coded[second], False)
        adjacency[first, second] = any(a.inlier_count >= min_inliers for a in alignments)
    return connected_components(adjacency, directed=False)[1], adjacency


def group_receipts():
    """The data set names no shops, so receipts whose keypoints align count as one shop's."""
    paths = list_images("distinct/receipts")
    labels = cluster_by_alignment(paths, MIN_SHOP_INLIERS)[0]
    shops = [list(itertools.compress(paths, labels == label)) for label in np.unique(labels)]
    return {shop[0].stem: shop for shop in shops}


def group_animal_shots():
    """Wang's elephants and horses include series of shots between which the animals move."""
    paths = [path for path in list_images("wang1000") if int(path.stem) // 100 in (5, 7)]
    labels, adjacency = cluster_by_alignment(paths, MIN_SERIES_INLIERS)
    return {f"{labels[a]}/{a}-{b}": [paths[a], paths[b]] for a, b in np.argwhere(adjacency)}


def group_poses():
    """Four neighboring poses of an object, five degrees apart, from each of three directions."""
    return {
        f"obj{number}/{start}": [
            DATA / "coil20" / f"obj{number}__{start + step}.png" for step in (0, 1, 2, 4)
        ]
        for number in range(1, 21)
        for start in (0, 22, 48)
    }


def group_products():
    """The colors of one product, which are one photo recolored."""
    groups = group_files("distinct/products", lambda stem: stem.split("-")[0])
    mains = {name: [p for p in paths if "_main" in p.stem] for name, paths in groups.items()}
    return {name: mains[name] or paths[:1] for name, paths in groups.items()}


def generate_from_photos(generate, photo_count, scene_count, rng):
    """Scenes from Wang's photos, named after the first so that they share its fold."""
    paths = list_images("wang1000")
    for index, path in enumerate(rng.permutation(paths)[:scene_count]):
        photos = [load_photo(p) for p in (path, *rng.choice(paths, photo_count - 1))]
        yield f"{path.stem}/{index}", generate(photos if photo_count > 1 else photos[0], rng)


def generate_reprints(rng):
    for shop, paths in group_receipts().items():
        for index, path in enumerate(rng.choice(paths, 8)):
            yield f"{shop}/{index}", generated.simulate_reprints(load_photo(path), rng)


def generate_from_template(draw_instance, scene_count, rng):
    for index in range(scene_count):
        yield str(index), generated.generate_instances(draw_instance, 3, rng)


def read_groups(group, *arguments):
    return lambda rng: group(*arguments).items()


# Name: (function from a generator to named lists of sources, their relation, edits of each source)
DATA_SETS = {
    "bsds500": (read_groups(group_files, "bsds500", str), None, 3),
    "wang": (read_groups(group_files, "wang1000", str), None, 3),
    "holidays": (read_groups(group_holidays), "variant", 4),
    "ukbench": (read_groups(group_files, "ukbench400", lambda s: int(s[-5:]) // 4), "variant", 2),
    "receipts": (read_groups(group_receipts), "variant", 8),
    "coil": (read_groups(group_poses), "variant", 1),
    "exposures": (read_groups(group_files, "distinct/exposures", lambda s: s[:-2]), "variant", 2),
    "fixed camera": (
        read_groups(group_files, "distinct/fixed-camera", lambda s: s[:-2]),
        "variant",
        1,
    ),
    "cards": (read_groups(group_files, "distinct/cards", lambda s: s.split("_")[-1]), "variant", 4),
    "screenshots": (
        read_groups(group_files, "distinct/screenshots", lambda s: s.split("_")[0]),
        "variant",
        5,
    ),
    "products": (read_groups(group_products), "copy", 5),
    "handheld": (
        partial(generate_from_photos, generated.simulate_handheld_shots, 1, 300),
        "variant",
        1,
    ),
    "tripod": (
        partial(generate_from_photos, generated.simulate_moving_subjects, 1, 200),
        "variant",
        0,
    ),
    "overlays": (partial(generate_from_photos, generated.share_overlay, 3, 300), None, 1),
    "cut-outs": (partial(generate_from_photos, generated.cut_out, 1, 200), "copy", 0),
    "forms": (partial(generate_from_template, generated.draw_form, 90), "variant", 2),
    "screens": (partial(generate_from_template, generated.draw_screen, 40), "variant", 2),
    "drawn cards": (partial(generate_from_template, generated.draw_card, 40), "variant", 2),
    "charts": (partial(generate_from_template, generated.draw_chart, 30), "variant", 2),
    "logos": (partial(generate_from_template, generated.draw_logo, 160), None, 1),
    "drawn receipts": (partial(generate_from_template, generated.draw_receipt, 100), "variant", 2),
    "animals": (read_groups(group_animal_shots), "variant", 1),
    "distant": (
        partial(generate_from_photos, generated.simulate_distant_shots, 1, 600),
        "variant",
        0,
    ),
    "zoomed": (
        partial(generate_from_photos, generated.simulate_zoomed_shots, 1, 600),
        "variant",
        0,
    ),
    "reprints": (generate_reprints, "variant", 1),
    "distorted wang": (read_groups(group_files, "wang1000", str), None, 1),
    "more wang": (read_groups(group_files, "wang1000", str), None, 4),
}


def generate_scenes(data_set):
    """BSDS500 is only for testing, and has each kind of edit equally often, unchained."""
    list_sources, relation, edit_count = DATA_SETS[data_set]
    rng, single_kinds = (
        np.random.default_rng(zlib.crc32(data_set.encode())),
        itertools.cycle(EDIT_KINDS),
    )
    for name, sources in list_sources(rng):
        is_test_only = data_set == "bsds500"
        fold = TEST_FOLDS[0] if is_test_only else compute_fold(name.partition("/")[0])
        copy_count = edit_count if is_test_only or fold not in TEST_FOLDS else min(edit_count, 1)
        captures = []
        for source in sources:
            chains = [
                [next(single_kinds)] if is_test_only else choose_kinds(rng)
                for _ in range(copy_count)
            ]
            if data_set == "distorted wang":
                chains = [[choose(rng, DISTORTION_KINDS)]]
            captures.append(create_capture(source, chains, rng))
        yield Scene(name, fold, relation, captures)


def load_scenes(data_set, cache_directory):
    path = cache_directory / f"{data_set}.scenes"
    if not path.exists():
        with (partial_path := path.with_suffix(".partial")).open("wb") as file:
            for scene in generate_scenes(data_set):
                pickle.dump(scene, file)
        partial_path.rename(path)
    with path.open("rb") as file:
        while file.peek(1):
            yield pickle.load(file)
