"""Brute-force oracles and synthetic data."""

import io
import os
import subprocess
import sys

import numpy as np
from PIL import Image

import eulerdb


def compute_distances(rows, query, metric="l2"):
    rows, query = np.asarray(rows, np.float64), np.asarray(query, np.float64)
    if metric == "cosine":
        return 1 - rows @ query / np.linalg.norm(rows, axis=1) / np.linalg.norm(query)
    return np.linalg.norm(rows - query, 1 if metric == "hamming" else float(metric[1:]), axis=1)


def assert_nearest(hits, expected_distances, k):
    """`expected_distances` maps each eligible key to its distance. Ties may break either way."""
    assert len({hit.key for hit in hits}) == len(hits) == min(k, len(expected_distances))
    hit_distances = [hit.distance for hit in hits]
    assert hit_distances == sorted(hit_distances)
    np.testing.assert_allclose(
        hit_distances, [expected_distances[hit.key] for hit in hits], rtol=1e-5, atol=1e-6
    )
    np.testing.assert_allclose(
        hit_distances, sorted(expected_distances.values())[:k], rtol=1e-5, atol=1e-6
    )


def key_by_row_index(distances):
    return {str(row): distance for row, distance in enumerate(distances.tolist())}


def compute_recall(hit_lists, rows, queries, k, metric="l2", eligible=slice(None)):
    correct_count = 0
    for hits, query in zip(hit_lists, queries):
        distances = compute_distances(rows, query, metric)
        hit_distances = distances[[int(hit.key) for hit in hits]]
        assert len(hits) == len({hit.key for hit in hits}) == k
        np.testing.assert_allclose(
            [hit.distance for hit in hits], hit_distances, rtol=1e-4, atol=1e-6
        )
        correct_count += (
            hit_distances <= np.partition(distances[eligible], k - 1)[k - 1] + 1e-9
        ).sum()
    return correct_count / (k * len(queries))


def generate_embeddings(count, dim, seed=0, rank=10):
    """Return `count` vectors that, like real embeddings, lie near a subspace of `rank`."""
    rng = np.random.default_rng(seed)
    basis = np.random.default_rng(dim).normal(size=(rank, dim))
    return (rng.normal(size=(count, rank)) @ basis + 0.2 * rng.normal(size=(count, dim))).astype(
        "f4"
    )


def create_points(db, name, rows, metric="l2", metadata=None, **settings):
    points = db.collection(name, [eulerdb.Vector("v", rows.shape[1], metric, **settings)])
    points.add_vectors(range(len(rows)), rows, metadata)
    return points


def generate_image(seed, size=(96, 72)):
    coarse = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def write_images(directory, count):
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{index:03}.png" for index in range(count)]
    for index, path in enumerate(paths):
        generate_image(index).save(path)
    return paths


def run_cli(*args, **options):
    command = [sys.executable, "-m", "eulerdb", *map(os.fspath, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
