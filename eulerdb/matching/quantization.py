"""What a JPEG's DCT coefficients say about the image that it was made from.

The coefficients are multiples of the JPEG's quantization steps. If the JPEG was made from a
source, quantizing the source reproduces them, and the source's own coefficients lie anywhere
between the multiples. If the source was made from the JPEG, they cluster at the multiples.
"""

from typing import NamedTuple

import numpy as np

from eulerdb.matching.differences import Plane
from eulerdb.matching.rasters import JPEG_DCT, WEBP_DCT, Raster, compute_rms, split_blocks
from eulerdb.matching.resampling import Resampling

_ROUNDING_ERROR = 0.5  # of a coefficient, through the rounding of pixels
_TRANSFORM_ERROR = 0.2  # of a coefficient, in libjpeg's integer DCT
_MIN_COEFFICIENT_COUNT = 60
_MIN_MEASURABLE_STEP = 3  # a cluster at a smaller step is lost in the rounding of pixels
_MIN_RECOVERABLE_STEP = 2
_MAX_EXACT_NOVELTY = 0.02
_MAX_REPRODUCED_NOVELTY = 0.045  # another decoder, or the finest steps, cause some
# A uniform distribution has a dispersion of 0.25.
_MAX_CLUSTERED_DISPERSION = 0.19
_MIN_DISPERSION = 0.225
_MIN_UNIFORM_DISPERSION = 0.245
_MAX_ZERO_COEFFICIENT = 0.6
_MAX_ZERO_SHARE_EXCESS = np.array([0.022, 0.033])  # JPEG, WebP


class QuantizationFit(NamedTuple):
    """How a source predicts a JPEG's coefficients. NaN, which fails every test, means unknown."""

    resampling: Resampling
    # The shares of the JPEG's coefficients that are too large, and too small, for the source.
    novelty: float = np.nan
    loss: float = np.nan
    # The mean distance, in steps, from the source's coefficients to the multiples.
    dispersion: float = np.nan
    # The RMS error, relative to that of quantizing the source.
    error_ratio: float = np.nan
    mean_step: float = np.nan
    # Whether the JPEG's coefficients skip multiples, as after an earlier, coarser quantization.
    is_recompressed: bool = False
    # For two JPEGs on one grid: how many coefficients libjpeg would not reproduce from the
    # source, and how many it would miss if the source had been made from the JPEG.
    miss_count: float = np.nan
    chance_miss_count: float = np.nan

    @property
    def is_exact(self) -> bool:
        """Whether the JPEG was certainly made from the source, as resampled."""
        return self.novelty <= _MAX_EXACT_NOVELTY and self.is_uniform

    @property
    def is_reproduced(self) -> bool:
        # Optimizing encoders round further towards zero, so `loss` is no evidence.
        return self.novelty <= _MAX_REPRODUCED_NOVELTY

    @property
    def is_clustered(self) -> bool:
        return self.dispersion < _MAX_CLUSTERED_DISPERSION

    @property
    def is_undispersed(self) -> bool:
        return self.dispersion < _MIN_DISPERSION

    @property
    def is_dispersed(self) -> bool:
        return self.dispersion >= _MIN_DISPERSION

    @property
    def is_uniform(self) -> bool:
        return self.dispersion >= _MIN_UNIFORM_DISPERSION


def fit_quantization(resampling: Resampling) -> QuantizationFit:
    """Measure in the `detail_window` of the target."""
    source, target = resampling.source, resampling.target
    if target.luma_steps is None or target.grid_origin is None:
        return QuantizationFit(resampling)
    steps = target.luma_steps.ravel()
    # An encoder rounds luma, which also undoes most of a decoder's rounding of R, G and B.
    blocks = split_blocks(resampling.predicted_luma.round(), target.grid_origin)
    predicted = (blocks - 128) @ JPEG_DCT / steps
    quantized = predicted.round()
    actual = (_recover_coefficients(target, target.grid_origin, quantized * steps) / steps).round()
    actual[:, 0] = predicted[:, 0] = quantized[:, 0] = 0
    errors, magnitudes = actual - predicted, np.abs(actual)
    is_unexplained = np.abs(errors) > 0.5 + _ROUNDING_ERROR / steps
    novel_count = np.count_nonzero(is_unexplained & (actual * errors > 0))
    lost_count = np.count_nonzero(is_unexplained) - novel_count
    active_count = np.count_nonzero((actual != 0) | (quantized != 0))
    divisor = active_count if active_count >= _MIN_COEFFICIENT_COUNT else np.nan
    # Flat graphics repeat a few blocks, which could cluster by chance.
    values = np.unique(predicted[(quantized != 0) & (steps >= _MIN_MEASURABLE_STEP)])
    quantization_error = compute_rms((predicted - quantized) * steps)
    is_recoverable = steps >= _MIN_RECOVERABLE_STEP
    one_count, two_count = (
        np.count_nonzero((magnitudes == value) & is_recoverable) for value in (1, 2)
    )
    fit = QuantizationFit(
        resampling,
        novel_count / divisor,
        lost_count / divisor,
        np.abs(values - values.round()).mean() if len(values) >= _MIN_COEFFICIENT_COUNT else np.nan,
        resampling.rms_error / np.hypot(quantization_error, _ROUNDING_ERROR),
        float(steps.mean()),
        bool(one_count <= two_count),
    )
    is_aligned = not resampling.is_resized and source.grid_origin == target.grid_origin
    if source.luma_steps is None or not is_aligned:
        return fit
    tolerance = 0.5 + _TRANSFORM_ERROR / steps
    miss_count = np.count_nonzero((np.abs(errors) > tolerance) & is_recoverable)
    # A nonzero coefficient of the source could have come from anywhere within its own step.
    step_ratios = source.luma_steps.ravel() / steps
    uncertain_counts = (np.abs(predicted) > step_ratios / 2).sum(axis=0) * is_recoverable
    chance = uncertain_counts @ np.maximum(1 - 2 * tolerance / step_ratios, 0)
    return fit._replace(miss_count=int(miss_count), chance_miss_count=float(chance))


def has_block_artefacts(raster: Raster) -> bool:
    """Whether coefficients are zero more often on the grid of JPEG or WebP than beside it."""
    zero_shares = []
    for origin in ((0, 0), (2, 2)):
        blocks = split_blocks(raster.window_luma, origin)
        blocks = blocks[blocks.std(axis=1) > 1]
        is_zero = np.abs(blocks @ [JPEG_DCT, WEBP_DCT]) < _MAX_ZERO_COEFFICIENT
        zero_shares.append(is_zero.sum(axis=(1, 2)) / max(blocks.size, 1))
    return bool((zero_shares[0] - zero_shares[1] > _MAX_ZERO_SHARE_EXCESS).any())


def measure_sparsity_gain(resampling: Resampling) -> float:
    """Return how much sparser the source is than the target in WebP's transform.

    The result is relative to their difference. Quantization makes coefficients sparser.
    """
    source, target = resampling.predicted_luma, resampling.target.window_luma
    source_norm, target_norm, error_norm = (
        np.sqrt(np.abs(split_blocks(luma, (0, 0)) @ WEBP_DCT)).sum(dtype=float)
        for luma in (source, target, source - target)
    )
    return float((target_norm - source_norm) / max(error_norm, 1))


def count_distinct_blocks(raster: Raster) -> int:
    """Return about how many different blocks of `detail_window` are not flat."""
    blocks = split_blocks(raster.window_luma, (0, 0))
    return len(np.unique(blocks.var(axis=1).round(2))) - 1


def _recover_coefficients(raster: Raster, origin: tuple[int, int], estimates: Plane) -> Plane:
    """Return a JPEG's coefficients. `estimates` of them restore the pixels that were clipped."""
    luma, pixels = split_blocks(raster.window_luma.round(), origin) - 128, raster.window_pixels
    red, green, blue = pixels.transpose(2, 0, 1)
    is_white = split_blocks(np.maximum(np.maximum(red, green), blue) == 255, origin)
    is_black = split_blocks(np.minimum(np.minimum(red, green), blue) == 0, origin)
    if is_white.any() or is_black.any():
        unclipped = estimates @ JPEG_DCT.T
        luma = np.where(np.where(unclipped > luma, is_white, is_black), unclipped, luma)
    return luma @ JPEG_DCT
