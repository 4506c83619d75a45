"""Labelled pairs of images from the scenes, and the statistics of their alignments."""

import itertools
import pickle
import zlib
from typing import NamedTuple

import numpy as np
from edits import choose
from training_scenes import load_scenes

from eulerdb.matching.alignment import align_keypoints
from eulerdb.matching.geometry import compute_area, find_overlap, transform_points
from eulerdb.matching.originality import compute_originality_statistics
from eulerdb.matching.verification import measure_alignment

# Whether each of the two images is a thumbnail: in a search, in `duplicates`, in `compare_images`.
SETTINGS = [(False, True)] * 5 + [(True, True)] * 4 + [(False, False)]
MAX_ALIGNMENT_ERROR = 0.03
MIN_COPY_OVERLAP = 0.25
MAX_CAPTURE_PAIRS = 80
MIN_CHANGED_SHARE = 0.002
# Pairs with an edit, for each pair of captures. Real second shots are scarce, so they get most.
EDITED_PAIR_COUNTS = {
    "holidays": 8,
    "receipts": 16,
    "ukbench": 2,
    "fixed camera": 0,
    "exposures": 0,
}
UNRELATED_ATTEMPTS = 2
MAX_EDITED_PAIRS = 4


class Pair(NamedTuple):
    """`rows` has the statistics of each alignment. A copy's wrong alignments are left out."""

    data_set: str
    scene: str
    fold: int
    relation: str | None
    kinds: tuple[str, ...]
    is_with_original: bool
    rows: list[np.ndarray]


def is_correct(transform, expected):
    """Whether `transform` agrees with the Overlap `expected`, halfway to each of its corners."""
    points = (expected.first_polygon + expected.first_polygon.mean(axis=0)) / 2
    errors = transform_points(transform, points) - transform_points(expected.transform, points)
    return np.linalg.norm(errors, axis=1).mean() < MAX_ALIGNMENT_ERROR


def measure_pair(first, second, relation, setting):
    """Return a row for each alignment, or None for copies that hardly overlap."""
    mirrorings = (False, True)
    if relation == "copy":
        transform = second.transform @ np.linalg.inv(first.transform)
        mirrorings = (bool(np.linalg.det(transform) < 0),)
    alignments = [
        alignment
        for is_mirrored in mirrorings
        for alignment in align_keypoints(first.keypoints, second.keypoints, is_mirrored)
    ]
    if not alignments and relation != "copy":
        return []
    images = first.to_match_image(setting[0]), second.to_match_image(setting[1])
    if relation == "copy":
        expected = find_overlap(transform, images[0].corners, images[1].extent)
        polygons = (expected.first_polygon, expected.second_polygon) if expected else ()
        shares = [compute_area(polygon) / image.area for polygon, image in zip(polygons, images)]
        if max(shares, default=0) < MIN_COPY_OVERLAP:
            return None
    rows = []
    for alignment in sorted(alignments, key=lambda alignment: -alignment.inlier_count)[:2]:
        if measured := measure_alignment(*images, alignment):
            registration, statistics = measured
            overlap = registration.overlap
            transform = overlap.inverse if registration.is_swapped else overlap.transform
            if relation != "copy" or is_correct(transform, expected):
                rows.append(statistics.to_vector().astype(np.float32))
    return rows


def differ_visibly(first, second):
    """Pairs that are equal at thumbnail size would only be label noise."""
    pixels, other_pixels = (sample.to_match_image(True).grey.pixels for sample in (first, second))
    return pixels.shape != other_pixels.shape or (
        np.mean(np.abs(pixels - other_pixels) > 32) > MIN_CHANGED_SHARE
    )


def iter_scene_pairs(data_set, scene, rng):
    """Yield (sample, sample, relation)."""
    for original, *edits in scene.captures:
        yield from ((edit, original, "copy") for edit in edits)
        if data_set != "bsds500":
            yield from ((*pair, "copy") for pair in list(itertools.pairwise(edits))[::2])
    capture_pairs = list(itertools.combinations(scene.captures, 2))
    for index in rng.permutation(len(capture_pairs))[:MAX_CAPTURE_PAIRS]:
        first, second = capture_pairs[index]
        if data_set in ("screenshots", "receipts") and not differ_visibly(first[0], second[0]):
            continue
        yield first[0], second[0], scene.relation
        yield second[0], first[0], scene.relation
        edited = [(edit, second[0]) for edit in first[1:]] + [(e, first[0]) for e in second[1:]]
        for choice in rng.permutation(len(edited))[: EDITED_PAIR_COUNTS.get(data_set, 1)]:
            yield *edited[choice], scene.relation


def generate_pairs(data_set, cache_directory):
    rng, earlier_samples = np.random.default_rng(zlib.crc32(data_set.encode())), {}
    for scene in load_scenes(data_set, cache_directory):
        pairs = list(iter_scene_pairs(data_set, scene, rng))
        samples = [sample for capture in scene.captures for sample in capture]
        # In the other data sets, different scenes can show the same objects.
        if data_set in ("wang", "holidays", "receipts", "products", "forms", "screenshots"):
            others = earlier_samples.setdefault(scene.fold, [])
            for sample in samples * UNRELATED_ATTEMPTS if others else ():
                pairs.append((sample, choose(rng, others[-200:]), None))
            others += [sample._replace(working=None) for sample in samples]
        for first, second, relation in pairs:
            if second.working and first.kinds and rng.random() < 0.3 and data_set != "bsds500":
                first, second = second, first
            is_first_thumbnail, is_second_thumbnail = choose(rng, SETTINGS)
            setting = is_first_thumbnail, is_second_thumbnail or not second.working
            rows = measure_pair(first, second, relation, setting)
            if rows or (rows is not None and relation):
                kinds, has_original = first.kinds + second.kinds, not (first.kinds and second.kinds)
                yield Pair(data_set, scene.name, scene.fold, relation, kinds, has_original, rows)


def load_cached(path, items):
    if not path.exists():
        path.write_bytes(pickle.dumps(list(items)))
    return pickle.loads(path.read_bytes())


def load_pairs(data_set, cache_directory):
    path = cache_directory / f"{data_set}.pairs"
    return load_cached(path, generate_pairs(data_set, cache_directory))


class EditedPair(NamedTuple):
    """`rows` is the input of the originality model, with the original first and then second."""

    data_set: str
    fold: int
    kinds: tuple[str, ...]
    rows: np.ndarray


def generate_edited_pairs(data_set, cache_directory):
    for scene in load_scenes(data_set, cache_directory):
        for original, *edits in scene.captures:
            first = original.to_match_image(True)
            for edit in edits[:MAX_EDITED_PAIRS]:
                second = edit.to_match_image(True)
                overlap = find_overlap(edit.transform, first.corners, second.extent)
                rows = compute_originality_statistics(first, second, overlap) if overlap else None
                if rows is not None:
                    yield EditedPair(data_set, scene.fold, edit.kinds, rows)


def load_edited_pairs(data_set, cache_directory):
    path = cache_directory / f"{data_set}.edited"
    return load_cached(path, generate_edited_pairs(data_set, cache_directory))
