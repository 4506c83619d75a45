"""Which of two equivalent rasters holds all of the other's real detail.

File size, pixel count and quality setting are no evidence: re-encoding can raise all three. The
main evidence is whether one raster reproduces the other: its pixels, or a JPEG's coefficients.
Without clear evidence, there is no verdict.
"""

import enum

import numpy as np
from PIL import Image

from eulerdb.matching.differences import Plane, smooth_plane
from eulerdb.matching.equivalence import Equivalence, explains_target
from eulerdb.matching.quantization import (
    QuantizationFit,
    count_distinct_blocks,
    fit_quantization,
    has_block_artefacts,
    measure_sparsity_gain,
)
from eulerdb.matching.rasters import BLOCK_SIDE, Raster, compute_rms, split_blocks
from eulerdb.matching.resampling import Resampling, fit_resampling


class Derivation(enum.Enum):
    """How a raster relates to one that holds all of its detail."""

    SAME_PIXELS = enum.auto()
    CONVERSION = enum.auto()  # a lossless file of a lossy file's pixels
    RECOMPRESSION = enum.auto()
    REDUCTION = enum.auto()
    ENLARGEMENT = enum.auto()


# Throughout, `forward` predicts the copy from the source, and `backward` the source from the copy.
_MIN_DISTINCT_BLOCK_COUNT = 16  # a lossy encoder can reproduce a simpler picture exactly
_MAX_DECODER_ERROR = 0.6  # RMS, between two decoders of one file
_MAX_DITHER_ERROR = 2.0
_MAX_RESAMPLER_ERROR = 0.15  # RMS, between two implementations of one resampler

# Recompression
_MAX_MISS_RATIO, _MIN_MISS_RATIO = 0.2, 0.65  # of the misses, to those by chance
_MAX_REVERSE_MISS_RATIO = 0.03  # of the misses, to those in the other direction
_MIN_MISS_COUNT = 50
_MAX_TIGHT_DISPERSION = 0.13
_MIN_DISPERSION_MARGIN = 0.05
_MIN_NOVELTY_MARGIN = 0.06
_MAX_DIRECT_ERROR = 0.008  # the share of unexplained coefficients
_MAX_CHAIN_NOVELTY = 0.25
_MIN_CHAIN_ERROR_RATIO = 2.5  # of the backward error ratio, to the forward one
_MIN_REAL_NOVELTY = 0.07
_MAX_TRACED_DISPERSION = 0.245
_MAX_DETAILED_DISPERSION = 0.28  # a blurry picture has more
_SPARSITY_LIMITS = (0.11, 1.55), (0.14, 1.2)  # the minimum gain, and its minimum error ratio
_MAX_SPARSITY_LOSS = 0.03
_MIN_SMOOTH_ERROR_RATIO = 1.35
_MIN_NOVELTY_PER_LOSS = 1.5

# Reduction
_MIN_CERTAIN_BLOCK_COUNT = 100
_MAX_REDUCTION_NOVELTY = 0.35
_MAX_CLOSE_NOVELTY = 0.1
_MAX_CLOSE_ERROR_RATIO = 1.06
# Ratios of the error of enlarging the smaller raster, to that of reducing the larger.
_MIN_ENLARGING_RATIO = 1.3
_MIN_UNAIDED_ENLARGING_RATIO = 2.0  # where neither raster's quantization is evidence
_MIN_CLEAR_ENLARGING_RATIO = 3.5
_MIN_UNEXPLAINED_ERROR_RATIO = 2.0
# The RMS detail above the smaller raster's resolution: in levels, and relative to the top octave.
_MIN_DETAIL = 1.5
_MIN_OTHER_CODEC_DETAIL = 2.0
_MAX_GRAIN_DETAIL = 8.0
_MIN_OCTAVE_RATIO = 0.3
_MIN_CLEAR_OCTAVE_RATIO = 0.48
_MIN_EDGE_DETAIL_RATIO = 1.6  # of the detail along edges, to that in smooth blocks
_MIN_PERIODICITY = 0.35  # of that of an exact nearest-neighbour enlargement


def find_derivations(equivalence: Equivalence) -> tuple[Derivation | None, Derivation | None]:
    """Return how the first raster derives from the second, and the reverse.

    None means that the raster may hold detail that the other lacks.
    """
    first, second, resampling = equivalence
    if resampling is None:
        return _order_equal_pixels(first, second)
    if resampling.is_resized:
        derivations = _order_sizes(fit_quantization(resampling))
    else:
        reverse = fit_resampling(resampling.target, resampling.source)
        fits = fit_quantization(resampling), fit_quantization(reverse)
        derivations = _find_reencoding(*fits), _find_reencoding(*fits[::-1])
    if all(derivations):
        return None, None
    return derivations if resampling.target is first else derivations[::-1]


def _order_equal_pixels(
    first: Raster, second: Raster
) -> tuple[Derivation | None, Derivation | None]:
    is_lossless = [raster.is_lossless or raster.has_palette for raster in (first, second)]
    if is_lossless[0] == is_lossless[1]:
        return Derivation.SAME_PIXELS, Derivation.SAME_PIXELS
    if count_distinct_blocks(first) < _MIN_DISTINCT_BLOCK_COUNT:
        return None, None
    return (Derivation.CONVERSION, None) if is_lossless[0] else (None, Derivation.CONVERSION)


def _find_reencoding(forward: QuantizationFit, backward: QuantizationFit) -> Derivation | None:
    source, copy = forward.resampling.source, forward.resampling.target
    if copy.is_lossless:
        is_converted = backward.is_clustered and forward.resampling.rms_error < _MAX_DECODER_ERROR
        return Derivation.CONVERSION if is_converted else None
    if copy.luma_steps is None:
        is_recompressed = _is_other_recompression(forward, backward)
    elif source.luma_steps is None or source.grid_origin is None:
        is_recompressed = forward.is_exact or (
            forward.is_reproduced
            and forward.is_dispersed
            and not (source.is_lossless and has_block_artefacts(source))
        )
    else:
        is_recompressed = _is_jpeg_recompression(forward, backward)
    return Derivation.RECOMPRESSION if is_recompressed else None


def _is_stripped(resampling: Resampling) -> bool:
    return resampling.source.has_capture_time and not resampling.target.has_capture_time


def _is_jpeg_recompression(forward: QuantizationFit, backward: QuantizationFit) -> bool:
    if forward.is_reproduced:
        # A finer copy stays at the source's multiples, where its own source would not.
        if _MIN_MISS_COUNT + forward.miss_count < _MAX_MISS_RATIO * forward.chance_miss_count:
            return True
        # A source that is finer, or as fine, has coefficients that the copy does not give back.
        min_miss_count = _MIN_MISS_COUNT + forward.miss_count / _MAX_REVERSE_MISS_RATIO
        if backward.miss_count > max(min_miss_count, _MIN_MISS_RATIO * backward.chance_miss_count):
            return True
        # After another decoder or encoder, only the statistics hold.
        max_dispersion = min(_MAX_TIGHT_DISPERSION, forward.dispersion - _MIN_DISPERSION_MARGIN)
        is_finer = forward.mean_step < backward.mean_step
        if is_finer and backward.dispersion < _MAX_TIGHT_DISPERSION:
            return np.isnan(forward.dispersion) or backward.dispersion < max_dispersion
        if forward.is_clustered and not backward.dispersion <= forward.dispersion:
            return False
        is_poorer = backward.novelty >= forward.novelty + _MIN_NOVELTY_MARGIN
        # A source that was itself recompressed may descend from the copy, through a third JPEG.
        is_direct = (
            not backward.is_recompressed or forward.novelty + forward.loss < _MAX_DIRECT_ERROR
        )
        if is_poorer and is_direct and forward.is_dispersed:
            return True
        if _is_stripped(forward.resampling):
            return True
    # Another lossy step may lie between the two.
    return (
        forward.novelty <= _MAX_CHAIN_NOVELTY
        and forward.is_dispersed
        and backward.error_ratio > _MIN_CHAIN_ERROR_RATIO * forward.error_ratio
        and backward.novelty > 2 * forward.novelty
        and not backward.is_recompressed
    )


def _is_other_recompression(forward: QuantizationFit, backward: QuantizationFit) -> bool:
    """Whether a WebP, AVIF, HEIC or palette image was made from the source."""
    source, copy = forward.resampling.source, forward.resampling.target
    if backward.is_clustered:
        return True
    if backward.is_reproduced:
        return False
    if _is_stripped(forward.resampling):
        return True
    if source.is_lossless:
        # A lossless file may hold the copy's pixels: decoded, dithered or compressed once more.
        luma, rms_error = copy.window_luma, forward.resampling.rms_error
        is_lossy = rms_error > _MAX_DITHER_ERROR or (
            rms_error > _MAX_DECODER_ERROR
            and _follows_edges(forward.resampling.predicted_luma - luma, luma - smooth_plane(luma))
        )
        return is_lossy and not source.is_indexed and not has_block_artefacts(source)
    if not backward.novelty > _MIN_REAL_NOVELTY:
        return False
    if copy.has_palette or backward.dispersion < _MAX_TRACED_DISPERSION:
        return True
    # The JPEG may also come from a lossy copy of the other file, whose noise passes for detail.
    sparsity_gain = measure_sparsity_gain(backward.resampling)
    if any(
        sparsity_gain > gain and backward.error_ratio > ratio for gain, ratio in _SPARSITY_LIMITS
    ):
        return True
    # HEVC and AV1 smooth the picture. Phones write HEIC, so a capture time speaks against a copy.
    return (
        copy.format != "WEBP"
        and backward.novelty > _MIN_NOVELTY_PER_LOSS * backward.loss
        and backward.error_ratio > _MIN_SMOOTH_ERROR_RATIO
        and backward.dispersion < _MAX_DETAILED_DISPERSION
        and sparsity_gain > -_MAX_SPARSITY_LOSS
        and not copy.has_capture_time
    )


def _order_sizes(reducing: QuantizationFit) -> tuple[Derivation | None, Derivation | None]:
    """Return the derivations of the smaller raster and of the larger."""
    larger, smaller = reducing.resampling.source, reducing.resampling.target
    is_certain = reducing.is_exact and not reducing.resampling.sharpening
    if is_certain and count_distinct_blocks(smaller) >= _MIN_CERTAIN_BLOCK_COUNT:
        return Derivation.REDUCTION, None
    enlarging = fit_quantization(fit_resampling(smaller, larger))
    # A change may be visible only at the larger size.
    is_enlarged = _is_enlargement(enlarging, reducing) and explains_target(enlarging.resampling)
    return (
        Derivation.REDUCTION if _is_reduction(reducing, enlarging) else None,
        Derivation.ENLARGEMENT if is_enlarged else None,
    )


def _is_reduction(forward: QuantizationFit, backward: QuantizationFit) -> bool:
    """Whether the source has real detail beyond the copy's resolution, and all of that below."""
    source, copy = forward.resampling.source, forward.resampling.target
    enlarging_error, reducing_error = backward.resampling.rms_error, forward.resampling.rms_error
    if forward.is_exact and enlarging_error > max(reducing_error, _MAX_DECODER_ERROR):
        return not backward.is_exact
    if enlarging_error < max(_MIN_ENLARGING_RATIO * reducing_error, _MAX_DECODER_ERROR):
        return False
    if forward.is_undispersed or forward.novelty > _MAX_REDUCTION_NOVELTY:
        return False
    scale, luma = copy.image.width / source.image.width, source.window_luma
    is_exact = copy.is_lossless and reducing_error < _MAX_RESAMPLER_ERROR
    if is_exact and forward.resampling.is_smooth:
        return True
    if _repeats_columns(luma, scale):
        return False
    if is_exact:
        return True
    # An enlargement has only noise above the top octave of its source: its encoder's, or grain.
    low_pass = _remove_detail(luma, scale)
    high_pass, top_octave = luma - low_pass, low_pass - _remove_detail(luma, scale / 2)
    detail = min(compute_rms(high_pass), enlarging_error)
    if detail < _MAX_GRAIN_DETAIL and not _follows_edges(high_pass, top_octave):
        return False
    is_noise = backward.error_ratio < _MIN_UNEXPLAINED_ERROR_RATIO
    is_close = forward.novelty <= _MAX_CLOSE_NOVELTY and forward.is_uniform
    if is_close and forward.error_ratio <= _MAX_CLOSE_ERROR_RATIO and not is_noise:
        return True
    if detail < (_MIN_OTHER_CODEC_DETAIL if source.has_other_codec else _MIN_DETAIL):
        return False
    if enlarging_error >= _MIN_CLEAR_ENLARGING_RATIO * reducing_error:
        return detail >= _MIN_OCTAVE_RATIO * compute_rms(top_octave)
    if detail < _MIN_CLEAR_OCTAVE_RATIO * compute_rms(top_octave) or is_noise:
        return False
    is_aided = source.grid_origin is not None
    return is_aided or enlarging_error >= _MIN_UNAIDED_ENLARGING_RATIO * reducing_error


def _is_enlargement(forward: QuantizationFit, backward: QuantizationFit) -> bool:
    """Whether enlarging reproduces the copy, and the source is provably not its reduction."""
    enlarging_error, reducing_error = forward.resampling.rms_error, backward.resampling.rms_error
    if forward.resampling.target.luma_steps is None:
        return enlarging_error < _MAX_DECODER_ERROR and (
            backward.is_clustered
            or reducing_error > _MIN_CLEAR_ENLARGING_RATIO * enlarging_error + _MAX_DECODER_ERROR
        )
    return forward.is_exact and (
        backward.is_undispersed or backward.novelty >= forward.novelty + _MIN_NOVELTY_MARGIN
    )


def _remove_detail(luma: Plane, scale: float) -> Plane:
    image = Image.fromarray(luma)
    size = [max(1, round(side * scale)) for side in image.size]
    reduced = image.resize(size, Image.Resampling.LANCZOS)
    return np.asarray(reduced.resize(image.size, Image.Resampling.LANCZOS))


def _follows_edges(residual: Plane, edge_band: Plane) -> bool:
    """Whether `residual` is strongest where `edge_band` is. Added grain is even."""
    detail, edges = (split_blocks(band**2, (0, 0)).mean(axis=1) for band in (residual, edge_band))
    if len(detail) < BLOCK_SIDE:
        return False
    detail = detail[edges.argsort()]
    on_edges, elsewhere = detail[-len(detail) // 8 :].mean(), detail[: len(detail) // 2].mean()
    return bool(on_edges > _MIN_EDGE_DETAIL_RATIO**2 * (elsewhere + 1 / 12))  # 1/12: rounding


def _repeats_columns(luma: Plane, scale: float) -> bool:
    """Whether `luma` looks like a nearest-neighbour enlargement, whose steps pass for detail."""
    changes = np.abs(np.diff(luma, axis=1)).mean(axis=0)
    # Dividing by the local mean keeps a few vertical lines from dominating.
    changes /= np.convolve(changes, np.ones(BLOCK_SIDE))[3 : 3 + len(changes)] + 1e-3
    # Its columns change in a pulse train whose frequency and duty cycle are both `scale`.
    amplitude = abs(changes @ np.exp(2j * np.pi * scale * np.arange(len(changes))))
    return bool(amplitude > _MIN_PERIODICITY * np.sinc(scale) * changes.sum())
