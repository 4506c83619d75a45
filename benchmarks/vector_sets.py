"""Real vectors for the index benchmarks. Queries come from photos that are not indexed."""

import random

import numpy as np
from common import CACHE, DATA
from PIL import Image

QUERY_COUNT = 2000


def list_photos():
    set_names = ("bsds500", "wang1000", "ukbench400")
    paths = sorted(path for name in set_names for path in (DATA / name).rglob("*.jpg"))
    random.Random(0).shuffle(paths)
    return paths


def load_cached(name, extract_vectors, size, query_photo_count):
    cache_path = CACHE / f"{name}.npz"
    if not cache_path.exists():
        paths = list_photos()
        queries = np.concatenate([extract_vectors(path) for path in paths[:query_photo_count]])
        queries = np.random.default_rng(0).permutation(queries)[:QUERY_COUNT]
        parts, row_count = [], 0
        for path in paths[query_photo_count:]:
            parts.append(extract_vectors(path))
            row_count += len(parts[-1])
            if row_count >= size:
                break
        CACHE.mkdir(exist_ok=True)
        np.savez(cache_path, rows=np.concatenate(parts)[:size], queries=queries)
    arrays = np.load(cache_path)
    return arrays["rows"].astype(np.float32), arrays["queries"].astype(np.float32)


def _extract_sift(path, mirrored=False):
    import cv2

    grey = np.asarray(Image.open(path).convert("L"))
    descriptors = cv2.SIFT_create().detectAndCompute(
        grey[:, ::-1].copy() if mirrored else grey, None
    )[1]
    return np.empty((0, 128), np.uint8) if descriptors is None else descriptors.astype(np.uint8)


def load_sift():
    """1M OpenCV SIFT descriptors, 128 integers each."""
    return load_cached("sift", _extract_sift, 1_000_000, 100)


def load_spare_sift():
    """500,000 more, from the photos' mirror images."""
    return load_cached("spare_sift", lambda path: _extract_sift(path, mirrored=True), 500_000, 100)[
        0
    ]


def load_dino():
    """200,000 DINOv2-small patch tokens, 384 floats each."""
    models = []

    def extract_vectors(path):
        import torch
        from transformers import AutoModel

        if not models:
            models.append(AutoModel.from_pretrained("facebook/dinov2-small"))
        pixels = np.asarray(Image.open(path).convert("RGB").resize((224, 224))) / 255
        pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        with torch.inference_mode():
            batch = torch.tensor(pixels.transpose(2, 0, 1)[None], dtype=torch.float32)
            return models[0](batch).last_hidden_state[0, 1:].numpy()

    return load_cached("dino", extract_vectors, 200_000, 100)


def load_euler():
    """1M Euler vectors of the photos, resampled with jitter of a tenth of each axis's deviation."""
    from eulerdb import euler_vector

    def extract_vectors(path):
        return np.array([euler_vector(np.asarray(Image.open(path).convert("L")))])

    indexed, held_out = load_cached("euler", extract_vectors, 10**6, 100)
    rng = np.random.default_rng(0)

    def resample_with_jitter(source, size):
        jitter = rng.normal(0, indexed.std(axis=0) / 10, (size, 4))
        return (rng.choice(source, size) + jitter).astype(np.float32)

    return resample_with_jitter(indexed, 1_000_000), resample_with_jitter(held_out, QUERY_COUNT)
