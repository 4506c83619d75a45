"""The detector and descriptor against OpenCV's SIFT on oxford-affine: one core, equal counts."""

import cv2
import numpy as np
from common import DATA, print_table, time_calls
from PIL import Image
from scipy.spatial.distance import cdist

from eulerdb.features.sift import extract_sift


def extract_with_eulerdb(grey, count):
    frames, descriptors = extract_sift(grey, count)
    return frames[:, :2], descriptors


def extract_with_opencv(grey, count):
    points, descriptors = cv2.SIFT_create(count).detectAndCompute(grey, None)
    return cv2.KeyPoint_convert(points)[:count], descriptors[:count]


def count_correct_matches(first, second, homography):
    """Count matches that pass Lowe's ratio test at 0.8 with a reprojection error under 3 pixels."""
    distances = cdist(first[1], second[1])
    two_nearest = np.sort(distances, axis=1)[:, :2]
    projected_points = cv2.perspectiveTransform(first[0][None].astype(float), homography)[0]
    is_correct = np.linalg.norm(projected_points - second[0][distances.argmin(axis=1)], axis=1) < 3
    return int((is_correct & (two_nearest[:, 0] < 0.8 * two_nearest[:, 1])).sum())


def main():
    cv2.setNumThreads(1)
    rows = []
    for count in (320, 1000):
        for scene in ("boat", "graf", "leuven"):
            directory = DATA / "oxford-affine" / scene
            images = [
                np.asarray(Image.open(directory / f"img{number}.png")) for number in (1, 2, 3, 4)
            ]
            match_counts, times = [], []
            for extract in (extract_with_eulerdb, extract_with_opencv):
                features, milliseconds = time_calls(
                    lambda grey, f=extract, n=count: f(grey, n), images * 4
                )
                homographies = [np.loadtxt(directory / f"H1to{number}p") for number in (2, 3, 4)]
                match_counts.append(
                    sum(
                        count_correct_matches(features[0], *pair)
                        for pair in zip(features[1:], homographies)
                    )
                )
                times.append(np.median(milliseconds))
            rows.append(
                (
                    scene,
                    count,
                    *match_counts,
                    *(f"{ms:.1f}" for ms in times),
                    f"{times[1] / times[0]:.1f}×",
                )
            )
    header = ["Scene", "Keypoints", "Correct", "OpenCV's", "ms", "OpenCV's", "Speed"]
    print_table("Matches from image 1 to images 2 to 4", header, rows)


if __name__ == "__main__":
    main()
