"""Edited copies of BSDS500, scored by the top hit's `copy`, against pHash and OpenCV's SIFT.

The arguments are seeds. The first is also run with the other photo sets in the library.
"""

import csv
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import cv2
import faiss
import imagehash
import numpy as np
from common import DATA, print_table
from PIL import Image

import eulerdb


def generate_copies(seed, output_directory):
    tool = DATA.parent / "tools" / "make_copies.py"
    subprocess.run(
        [sys.executable, tool, DATA / "bsds500", output_directory, "--seed", seed], check=True
    )
    with (output_directory / "truth.csv").open() as file:
        return list(csv.DictReader(file))


def search_eulerdb(photos, queries):
    top_hits = [photos.search(query, k=1)[0] for query in queries]
    return [Path(hit.key).name if hit.copy else None for hit in top_hits]


def search_phash(library, queries):
    library_hashes, query_hashes = (
        [imagehash.phash(Image.open(path)).hash.ravel() for path in paths]
        for paths in (library, queries)
    )
    distances = (np.array(query_hashes)[:, None] != np.array(library_hashes)).sum(axis=2)
    return distances.argmin(axis=1), -distances.min(axis=1)


def search_opencv_sift(library, queries):
    """Vote by exact 1-NN of 500 keypoints and of the mirror image's; run RANSAC on the top five."""
    detector = cv2.SIFT_create(500)

    def extract_root_sift(grey):
        points, descriptors = detector.detectAndCompute(np.ascontiguousarray(grey), None)
        descriptors = np.ones((1, 128), "f4") if descriptors is None else descriptors
        points = cv2.KeyPoint_convert(points) if points else np.zeros((1, 2), "f4")
        return points, np.sqrt(descriptors / descriptors.sum(axis=1, keepdims=True))

    library_features = [extract_root_sift(cv2.imread(str(path), 0)) for path in library]
    image_indices = np.repeat(
        np.arange(len(library_features)), [len(points) for points, _ in library_features]
    )
    all_descriptors = np.concatenate([descriptors for _, descriptors in library_features])
    best_matches = []
    for path in queries:
        grey, scores = cv2.imread(str(path), 0), [(0, 0)]
        for points, descriptors in (extract_root_sift(grey), extract_root_sift(grey[:, ::-1])):
            votes = np.bincount(image_indices[faiss.knn(descriptors, all_descriptors, 1)[1][:, 0]])
            for image_index in np.argsort(-votes)[:5]:
                distances, nearest = faiss.knn(descriptors, library_features[image_index][1], 2)
                match_indices = np.flatnonzero(distances[:, 0] < 0.64 * distances[:, 1])
                match_indices = match_indices[
                    np.unique(nearest[match_indices, 0], return_index=True)[1]
                ]
                if len(match_indices) >= 4:
                    inliers = cv2.estimateAffine2D(
                        points[match_indices],
                        library_features[image_index][0][nearest[match_indices, 0]],
                    )[1]
                    scores.append((int(inliers.sum()), image_index))
        best_matches.append(max(scores))
    return np.array(best_matches)[:, 1], np.array(best_matches)[:, 0]


def apply_best_threshold(ground_truth, names, indices, scores):
    """Return a peer's predictions at the lowest threshold that keeps 99% precision."""
    for threshold in np.unique(scores):
        predictions = [
            names[index] if score >= threshold else None for index, score in zip(indices, scores)
        ]
        if score_predictions(ground_truth, predictions)["precision"] >= 0.99:
            break
    return predictions


def score_predictions(ground_truth, predictions):
    is_correct_by_edit = defaultdict(list)
    for row, prediction in zip(ground_truth, predictions):
        if row["original"]:
            is_correct_by_edit[row["edit"]].append(prediction == row["original"])
    is_correct = np.concatenate(list(is_correct_by_edit.values()))
    worst_edit = min(is_correct_by_edit, key=lambda edit: np.mean(is_correct_by_edit[edit]))
    precision = is_correct.sum() / max(1, sum(prediction is not None for prediction in predictions))
    return {
        "recall": is_correct.mean(),
        "precision": precision,
        "worst": f"{np.mean(is_correct_by_edit[worst_edit]):.3f} ({worst_edit})",
    }


def main(seeds, with_peers):
    rows = []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as directory, eulerdb.connect(directory) as db:
            output_directory, photos = Path(directory) / "copies", db.collection("photos")
            ground_truth = generate_copies(seed, output_directory)
            library = sorted((output_directory / "library").iterdir())
            queries = [output_directory / "queries" / row["query"] for row in ground_truth]
            photos.ingest(library)
            results = {"eulerdb": search_eulerdb(photos, queries)}
            if seed == seeds[0]:
                photos.ingest([DATA / name for name in ("wang1000", "ukbench400", "coil20")])
                results["eulerdb, 2,840 more in the library"] = search_eulerdb(photos, queries)
                for name, peer in (
                    (("pHash", search_phash), ("OpenCV SIFT", search_opencv_sift))
                    if with_peers
                    else ()
                ):
                    results[name] = apply_best_threshold(
                        ground_truth, [path.name for path in library], *peer(library, queries)
                    )
            for name, predictions in results.items():
                score = score_predictions(ground_truth, predictions)
                rows.append(
                    (
                        name,
                        seed,
                        f"{score['recall']:.3f}",
                        f"{score['precision']:.3f}",
                        score["worst"],
                    )
                )
                for row, prediction in (
                    zip(ground_truth, predictions) if name.startswith("eulerdb") else ()
                ):
                    if (prediction or "") != row["original"]:
                        print(f"{name}, seed {seed}: {prediction} for {row}", file=sys.stderr)
    print_table("Edited copies", ["Method", "Seed", "Recall", "Precision", "Worst edit"], rows)


if __name__ == "__main__":
    main(
        [argument for argument in sys.argv[1:] if argument.isdigit()] or ["0", "1", "2"],
        "--no-peers" not in sys.argv,
    )
