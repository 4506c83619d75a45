"""Train the projection that turns SIFT descriptors into 128 bits, from BSDS500's training photos.

Stored codes depend on it, so a new projection is a new version of the feature `sift`.
"""

import numpy as np
from common import DATA
from PIL import Image

from eulerdb.features import keypoints
from eulerdb.features.registry import MAX_KEYPOINTS
from eulerdb.features.sift import extract_sift

COMPONENTS = 40
WHITENING = 0.25

paths = sorted((DATA / "bsds500" / "train").glob("*.jpg"))
descriptor_arrays = [
    extract_sift(np.asarray(Image.open(path).convert("L")), MAX_KEYPOINTS).descriptors
    for path in paths
]
descriptors = np.concatenate(descriptor_arrays).astype(float)
root_descriptors = np.sqrt(descriptors / descriptors.sum(axis=1, keepdims=True))

# Mirroring reverses the order of a descriptor's cell rows and of its orientation bins.
mirror = np.arange(128).reshape(4, 4, 8)[::-1][:, :, -np.arange(8)].ravel()
mean = (root_descriptors + root_descriptors[:, mirror]).mean(axis=0) / 2
rng, halves = np.random.default_rng(0), []
for sign in (1, -1):
    component = (root_descriptors - mean + sign * (root_descriptors - mean)[:, mirror]) / 2
    variances, axes = np.linalg.eigh(component.T @ component)
    rotation = np.linalg.qr(rng.normal(size=(64, 64)))[0][:COMPONENTS]
    halves.append(axes[:, -COMPONENTS:] / variances[-COMPONENTS:] ** WHITENING @ rotation)
weights = np.hstack(halves)
weights = (weights * 1000 / np.abs(weights).max()).round()
np.save(keypoints.PROJECTION, np.vstack([weights, -mean @ weights]).round().astype(np.int16))
