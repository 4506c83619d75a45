"""The Euler kernel against the same algorithm in scikit-image and in OpenCV, on one core."""

import cv2
import numpy as np
from common import print_table, time_calls
from PIL import Image
from scipy import ndimage
from skimage import data, measure

from eulerdb import euler_vector


def build_gray_code_table(low, high):
    levels = (np.arange(256).clip(low, high) - low) * 255 // max(high - low, 1)
    return (levels ^ (levels >> 1)).astype(np.uint8)


def compute_with_scipy(grey):
    median = ndimage.median_filter(grey, 3, mode="nearest").astype(np.uint16)
    for axis in (0, 1):
        median = ndimage.correlate1d(median, [1, 1, 1], axis, mode="nearest")
    mean = (median // 9).astype(np.uint8)
    code = build_gray_code_table(int(mean.min()), int(mean.max()))[mean]
    return tuple(measure.euler_number(code & (1 << bit), connectivity=2) for bit in (7, 6, 5, 4))


def compute_gray_code(grey):
    median = cv2.medianBlur(grey, 3)
    total = cv2.boxFilter(median, cv2.CV_16U, (3, 3), None, (-1, -1), False, cv2.BORDER_REPLICATE)
    mean = cv2.convertScaleAbs(total, alpha=1 / 9, beta=-4 / 9)
    low, high, _, _ = cv2.minMaxLoc(mean)
    code = cv2.LUT(mean, build_gray_code_table(int(low), int(high)))
    return cv2.copyMakeBorder(code, 1, 1, 1, 1, cv2.BORDER_CONSTANT, value=0)


def compute_with_opencv_components(grey):
    code, euler_numbers = compute_gray_code(grey), []
    for bit in (7, 6, 5, 4):
        plane = code & (1 << bit)
        component_count = cv2.connectedComponents(plane, connectivity=8)[0] - 1
        hole_count = cv2.connectedComponents(plane ^ (1 << bit), connectivity=4)[0] - 2
        euler_numbers.append(component_count - hole_count)
    return tuple(euler_numbers)


def compute_with_opencv_quads(grey):
    """OpenCV has no Euler number. This is eulerdb's own counting method, in array operations."""
    code = compute_gray_code(grey)
    a, b, c, d = code[:-1, :-1], code[:-1, 1:], code[1:, :-1], code[1:, 1:]
    plus, minus = a & ~(b | c | d), b & c & ~d
    return tuple(
        cv2.countNonZero(plus & (1 << bit)) - cv2.countNonZero(minus & (1 << bit))
        for bit in (7, 6, 5, 4)
    )


def main():
    cv2.setNumThreads(1)
    peers = {
        "SciPy + scikit-image": compute_with_scipy,
        "OpenCV, components": compute_with_opencv_components,
        "OpenCV + NumPy, our quad method": compute_with_opencv_quads,
    }
    photos = [Image.fromarray(photo()).convert("L") for photo in (data.camera, data.astronaut)]
    rows = []
    for side, repeat_count in ((128, 200), (512, 30), (2048, 5)):
        images = [np.asarray(photo.resize((side, side))) for photo in photos] * repeat_count
        expected, eulerdb_ms = time_calls(euler_vector, images)
        rows.append([f"{side}²", f"{np.median(eulerdb_ms):.4f} ms"])
        for peer in peers.values():
            peer_vectors, peer_ms = time_calls(peer, images)
            assert peer_vectors == expected
            ratio = np.median(peer_ms) / np.median(eulerdb_ms)
            rows[-1].append(f"{np.median(peer_ms):.3f} ms ({ratio:.1f}×)")
    print_table("Euler vector, median time", ["Size", "eulerdb", *peers], rows)


if __name__ == "__main__":
    main()
