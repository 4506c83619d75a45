"""The first paper's Tables 1 and 2 on COIL-20, through the database, and its claim on noise."""

import io
import tempfile

import numpy as np
from common import DATA, print_table, time_calls
from PIL import Image

import eulerdb

TABLE_1 = {
    16: ((2, -1, -14, -87), 51, 41),
    17: ((-1, -3, -18, -40), 33, 24),
    18: ((3, -8, -32, -71), 10, 9),
    19: ((0, 0, -5, -110), 16, 9),
    20: ((6, -11, -42, -71), 3, 3),
}
# MinSize, MaxSize, clusters, % from the cluster, time ratio
TABLE_2 = [
    (20, 30, 100, 59, 14.5),
    (30, 50, 44, 58, 7.66),
    (25, 50, 45, 60, 8.3),
    (40, 100, 26, 58, 14),
    (40, 80, 29, 56, 24),
]


def count_matches(key, hits):
    return sum(hit.key.split("__")[0] == key.split("__")[0] for hit in hits)


def format_precision(keys, hit_lists):
    return f"{10 * np.mean([count_matches(*pair) for pair in zip(keys, hit_lists)]):.1f}"


def print_table_1(photos):
    rows = []
    for number, (paper_vector, retrieved, matched) in TABLE_1.items():
        key = str((DATA / "coil20" / f"obj{number}__0.png").absolute())
        hits = photos.range(key, alpha=0.1)
        actual_vector = tuple(map(int, photos.get(key).vectors["euler"]))
        match_count = count_matches(key, hits)
        percentages = f"{100 * match_count / len(hits):.0f} ({100 * matched / retrieved:.0f})"
        rows.append(
            (
                number,
                actual_vector,
                paper_vector,
                f"{len(hits)} ({retrieved})",
                f"{match_count} ({matched})",
                percentages,
            )
        )
    header = ["Object", "Euler vector", "The paper's", "Retrieved", "Matched", "%"]
    print_table("Table 1, α = 0.1; the paper's figures in brackets", header, rows)


def print_table_2(photos, keys, vectors):
    rows = []
    for min_size, max_size, paper_cluster_count, paper_precision, paper_ratio in TABLE_2:
        photos.reindex(min_size=min_size, max_size=max_size, dist_threshold=300)
        cluster_hits, cluster_ms = time_calls(
            lambda vector: photos.search(vector, plan="cluster"), vectors
        )
        scan_hits, scan_ms = time_calls(lambda vector: photos.search(vector, plan="scan"), vectors)
        rows.append(
            (
                f"{min_size}, {max_size}, 300",
                f"{photos.info()['features'][0]['clusters']} ({paper_cluster_count})",
                f"{format_precision(keys, cluster_hits)} ({paper_precision})",
                f"{format_precision(keys, scan_hits)} (59)",
                format_precision(keys, photos.search_many(vectors)),
                f"{scan_ms.mean() / cluster_ms.mean():.1f} ({paper_ratio})",
            )
        )
    header = [
        "MinSize, MaxSize, DistThreshold",
        "Clusters",
        "% by cluster",
        "% by scan",
        "% by default plan",
        "Scan's time over cluster's",
    ]
    print_table("Table 2, without a leaf cache; the paper's figures in brackets", header, rows)


def print_noise_table(photos, keys, vectors):
    rng = np.random.default_rng(0)

    def add_salt_and_pepper(grey, fraction):
        uniform = rng.random(grey.shape)
        return np.where(uniform < fraction / 2, 0, np.where(uniform > 1 - fraction / 2, 255, grey))

    def recompress_jpeg(grey, quality):
        Image.fromarray(grey).save(buffer := io.BytesIO(), "JPEG", quality=quality)
        return np.asarray(Image.open(buffer))

    def add_gaussian_noise(grey, sigma):
        return (grey + rng.normal(0, sigma, grey.shape)).round().clip(0, 255)

    edits = [
        ("Salt and pepper, share", add_salt_and_pepper, (0.01, 0.05)),
        ("Gaussian, σ", add_gaussian_noise, (2, 10)),
        ("JPEG, quality", recompress_jpeg, (90, 50)),
    ]
    grey_images, rows = [np.asarray(Image.open(key)) for key in keys], []
    rows.append(["Another image", *format_changes(vectors, rng.permutation(vectors)), ""])
    for name, edit, strengths in edits:
        for strength in strengths:
            edited = np.array(
                [eulerdb.euler_vector(edit(grey, strength).astype("u1")) for grey in grey_images]
            )
            rows.append(
                [
                    f"{name} {strength}",
                    *format_changes(vectors, edited),
                    format_precision(keys, photos.search_many(edited)),
                ]
            )
    header = ["Edit", "E7", "E6", "E5", "E4", "Distance", "% of the same object in ten"]
    print_table("Mean change of the Euler vector; distance in standard deviations", header, rows)


def format_changes(vectors, edited_vectors):
    change = np.abs(vectors - edited_vectors)
    distance = np.linalg.norm(change / vectors.std(axis=0), axis=1).mean()
    return [*(f"{mean:.1f}" for mean in change.mean(axis=0)), f"{distance:.2f}"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, eulerdb.connect(directory, cache_mb=0) as db:
        coil = db.collection("coil", ["euler"])
        coil.ingest(DATA / "coil20")
        all_keys = list(coil)
        all_vectors = np.array([coil.get(key).vectors["euler"] for key in all_keys])
        print_table_1(coil)
        print_table_2(coil, all_keys, all_vectors)
        print_noise_table(coil, all_keys, all_vectors)
