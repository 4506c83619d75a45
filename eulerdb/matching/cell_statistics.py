"""Summaries of a registered pair's cells. All are symmetric in the two images."""

import math
from typing import NamedTuple

import numpy as np

from eulerdb.arrays import Bytes, Doubles, Floats
from eulerdb.jit import kernel, leaf_kernel
from eulerdb.matching.geometry import transform_points
from eulerdb.matching.photometric import (
    AXIS_CORRELATION,
    BACKGROUND,
    CELL_SIDE,
    CLIPPED,
    CONTRAST,
    CORRELATION,
    COVERAGE,
    FLOW,
    FLOW_CORRELATION,
    MEAN,
    get_agreement,
    get_flow_weight,
    get_joint_weight,
    get_union_weight,
    multiply_flows,
)

_BIN_COUNT = 64
_LOG_RANGE = 7.0  # histograms cover natural logarithms from -6 to 1
_LOG_MINIMUM = -6.0
_ONE_SIDED_RATIO = 1.8  # of contrasts, above which only one image has a cell's structure
_FAINT_WEIGHTS = (0.03, 0.4)
_TONE_BINS = 16
_EPSILON = 1e-6


class LevelStatistics(NamedTuple):
    """Of one pyramid level. `error` is log(1 - correlation), and `_qN` its Nth percentile."""

    log_texture: float  # weight of the cells that have texture in both images
    log_agreeing: float  # weight of those that also correlate
    agreeing_share: float
    log_differing_share: float
    error_q10: float
    error_q30: float
    error_q50: float
    error_q75: float
    error_q90: float
    error_q98: float
    axis_error_q50: float
    axis_error_q90: float
    compensated_error_q50: float  # after compensating for the flow
    compensated_error_q90: float
    faint_error_q50: float  # in cells of low contrast, where clouds and water move
    faint_error_q80: float
    log_flow_q50: float
    log_flow_q90: float
    log_coherent_flow: float  # the part that adjacent cells share: parallax, but not noise
    flow_coherence: float
    gain: float  # absolute log ratio of the contrasts in agreeing cells
    log_gain_spread: float
    log_added_min: float  # share of the cells whose structure only one image has, by image
    log_added_max: float
    log_replaced: float  # share of the cells that differ at a similar contrast
    log_peak_added_min: float  # the largest residual among each of those, over the mean contrast
    log_peak_added_max: float
    log_peak_replaced: float


class RegionStatistics(NamedTuple):
    """Where the images agree and differ, and what they show there."""

    centre_agreement: float
    border_agreement: float
    pictorial_agreement: float  # in cells without a flat background
    graphic_agreement: float
    graphic_share_agreeing: float
    graphic_share_differing: float
    background_min: float
    background_max: float
    log_contrast_agreeing: float
    log_contrast_differing_min: float
    log_contrast_differing_max: float
    clipped_agreeing: float
    clipped_differing_min: float
    clipped_differing_max: float
    differing_compactness: float  # how much the neighbours of differing cells differ too
    agreeing_compactness: float
    log_agreeing_radius: float
    log_differing_radius: float
    log_tone_shift: float  # mean absolute difference of the agreeing cells' grey levels
    log_tone_error_q50: float  # residual from the best global tone curve
    log_tone_error_q90: float
    log_tone_error_q98: float
    log_differing_tone_error: float
    differing_tone_bias: float  # 0 if content has only moved, 1 if an overlay has one sign
    log_chroma_min: float
    log_chroma_shift: float
    log_differing_chroma_shift: float
    log_differing_chroma_bias: float


@leaf_kernel
def _add_to_histogram(histogram: Doubles, value: float, weight: float) -> None:
    position = (math.log(max(value, 0.0) + math.exp(_LOG_MINIMUM)) - _LOG_MINIMUM) / _LOG_RANGE
    histogram[min(max(int(position * _BIN_COUNT), 0), _BIN_COUNT - 1)] += weight


@leaf_kernel
def _get_log_quantile(histogram: Doubles, quantile: float) -> float:
    """Return 0, the logarithm of 1, for an empty histogram."""
    remaining = 0.0
    for index in range(_BIN_COUNT):
        remaining += quantile * histogram[index]
    for index in range(_BIN_COUNT):
        if histogram[index] > remaining:
            position = (index + remaining / histogram[index]) / _BIN_COUNT
            return float(_LOG_MINIMUM + _LOG_RANGE * position)
        remaining -= histogram[index]
    return 0.0


@kernel
def summarize_level(cells: Floats) -> LevelStatistics:
    rows, columns = cells.shape[:2]
    errors, axis_errors, flows = np.zeros(_BIN_COUNT), np.zeros(_BIN_COUNT), np.zeros(_BIN_COUNT)
    compensated, faint_errors = np.zeros(_BIN_COUNT), np.zeros(_BIN_COUNT)
    texture = union = agreeing = gain_sum = gain_squares = contrast_sum = _EPSILON
    flow_products = flow_squares = flow_weight = _EPSILON
    for row in range(rows):
        for column in range(columns):
            cell = cells[row, column]
            weight, union = get_joint_weight(cell), union + get_union_weight(cell)
            if weight < 0.01:
                continue
            _add_to_histogram(errors, 1 - cell[CORRELATION], weight)
            if _FAINT_WEIGHTS[0] < weight < _FAINT_WEIGHTS[1] and cell[COVERAGE] == 1:
                _add_to_histogram(faint_errors, 1 - cell[FLOW_CORRELATION], 1.0)
            _add_to_histogram(axis_errors, 1 - cell[AXIS_CORRELATION], weight)
            _add_to_histogram(compensated, 1 - cell[FLOW_CORRELATION], weight)
            x, y, reliability = cell[FLOW], cell[FLOW + 1], get_flow_weight(cell)
            squared_flow = max(multiply_flows(cell, x, y, x, y), 0.0)
            _add_to_histogram(flows, math.sqrt(squared_flow), reliability)
            for other_row, other_column in ((row - 1, column), (row, column - 1)):
                if min(other_row, other_column) >= 0:
                    other = cells[other_row, other_column]
                    other_x, other_y = other[FLOW], other[FLOW + 1]
                    other_squared = multiply_flows(cell, other_x, other_y, other_x, other_y)
                    mean_square = (squared_flow + other_squared) / 2
                    pair_weight = reliability * get_flow_weight(other) / (1 + mean_square)
                    flow_products += pair_weight * multiply_flows(cell, x, y, other_x, other_y)
                    flow_squares += pair_weight * mean_square
                    flow_weight += pair_weight
            texture += weight
            weight *= get_agreement(cell)
            log_gain = math.log(cell[CONTRAST] / cell[CONTRAST + 1])
            agreeing, gain_sum = agreeing + weight, gain_sum + weight * log_gain
            gain_squares += weight * log_gain**2
            contrast_sum += weight * math.sqrt(cell[CONTRAST] * cell[CONTRAST + 1])
    log_gain = gain_sum / (agreeing + 0.01)
    gain, mean_contrast = math.exp(log_gain / 2), contrast_sum / agreeing + 1

    # Index 0: structure in the reference only; 1: in the moving image only; 2: in both.
    shares, peaks = np.zeros(3), np.zeros(3)
    for row in range(rows):
        for column in range(columns):
            cell = cells[row, column]
            a, b = cell[CONTRAST] / gain, cell[CONTRAST + 1] * gain
            kind = 0 if a > _ONE_SIDED_RATIO * b else 1 if b > _ONE_SIDED_RATIO * a else 2
            shares[kind] += get_union_weight(cell) * (1 - get_agreement(cell)) / union
            residual = cell[COVERAGE] * max(a * a + b * b - 2 * a * b * cell[CORRELATION], 0.0)
            peaks[kind] = max(peaks[kind], math.sqrt(residual) / mean_contrast)
    return LevelStatistics(
        math.log(texture + 0.3),
        math.log(agreeing + 0.3),
        agreeing / (union + 0.01),
        math.log(shares[0] + shares[1] + shares[2] + 0.003),
        _get_log_quantile(errors, 0.1),
        _get_log_quantile(errors, 0.3),
        _get_log_quantile(errors, 0.5),
        _get_log_quantile(errors, 0.75),
        _get_log_quantile(errors, 0.9),
        _get_log_quantile(errors, 0.98),
        _get_log_quantile(axis_errors, 0.5),
        _get_log_quantile(axis_errors, 0.9),
        _get_log_quantile(compensated, 0.5),
        _get_log_quantile(compensated, 0.9),
        _get_log_quantile(faint_errors, 0.5),
        _get_log_quantile(faint_errors, 0.8),
        _get_log_quantile(flows, 0.5),
        _get_log_quantile(flows, 0.9),
        math.log(max(flow_products / (flow_weight + 0.01), 0.0) + 1e-4),
        flow_products / (flow_squares + 1e-3),
        abs(log_gain),
        math.log(max(gain_squares / (agreeing + 0.01) - log_gain**2, 0.0) + 1e-4),
        math.log(min(shares[0], shares[1]) + 0.002),
        math.log(max(shares[0], shares[1]) + 0.002),
        math.log(shares[2] + 0.002),
        math.log(min(peaks[0], peaks[1]) + 0.05),
        math.log(max(peaks[0], peaks[1]) + 0.05),
        math.log(peaks[2] + 0.05),
    )


@kernel
def compute_cell_weights(cells: Floats) -> Doubles:
    """Return the weight of agreement and of difference, in the shape (2, rows, columns)."""
    weights = np.empty((2, cells.shape[0], cells.shape[1]))
    for row in range(cells.shape[0]):
        for column in range(cells.shape[1]):
            cell = cells[row, column]
            weights[0, row, column] = get_joint_weight(cell) * get_agreement(cell)
            weights[1, row, column] = get_union_weight(cell) * (1 - get_agreement(cell))
    return weights


@kernel
def sample_chroma(cells: Floats, colours: Bytes, extent: Doubles, grid: Doubles) -> Doubles:
    """Return (R - G, B - G) at each cell's centre. `grid` maps pixel indices to the image."""
    rows, columns = cells.shape[:2]
    centres, chroma = np.empty((rows * columns, 2)), np.empty((rows, columns, 2))
    for index in range(len(centres)):
        centres[index, 0] = CELL_SIDE * (index % columns + 0.5) - 0.5
        centres[index, 1] = CELL_SIDE * (index // columns + 0.5) - 0.5
    centres = transform_points(grid, centres)
    for index in range(len(centres)):
        x = int(min(max(0.0, centres[index, 0] / extent[0]), 0.999) * colours.shape[1])
        y = int(min(max(0.0, centres[index, 1] / extent[1]), 0.999) * colours.shape[0])
        for channel in range(2):
            value = float(colours[y, x, 2 * channel]) - float(colours[y, x, 1])
            chroma[index // columns, index % columns, channel] = value
    return chroma


@kernel
def _compute_tone_errors(cells: Floats, weights: Doubles) -> Doubles:
    """Return each cell's residual from a tone curve that is fitted where the images do not differ.

    The curve is piecewise linear, and maps the mean of the two grey levels to their difference.
    """
    knots, errors = np.zeros((2, _TONE_BINS + 2)), np.zeros(cells.shape[:2])
    for is_fitted in (False, True):
        for row in range(cells.shape[0]):
            for column in range(cells.shape[1]):
                cell = cells[row, column]
                position = (cell[MEAN] + cell[MEAN + 1]) * _TONE_BINS / 512
                knot, difference = int(position), cell[MEAN] - cell[MEAN + 1]
                weight = cell[COVERAGE] * (1.001 - weights[1, row, column]) ** 2
                for index, share in ((knot, knot + 1 - position), (knot + 1, position - knot)):
                    if is_fitted:
                        offset = knots[0, index] / (knots[1, index] + 0.02)
                        errors[row, column] += share * (difference - offset)
                    else:
                        knots[0, index] += share * weight * difference
                        knots[1, index] += share * weight
    return errors


@kernel
def summarize_regions(
    cells: Floats, weights: Doubles, reference_chroma: Doubles, moving_chroma: Doubles
) -> RegionStatistics:
    rows, columns = cells.shape[:2]
    tone_errors, tone_histogram = _compute_tone_errors(cells, weights), np.zeros(_BIN_COUNT)
    covered = centre_x = centre_y = spread_x = spread_y = _EPSILON
    for row in range(rows):
        for column in range(columns):
            coverage = cells[row, column, COVERAGE]
            covered += coverage
            centre_x, spread_x = centre_x + coverage * column, spread_x + coverage * column**2
            centre_y, spread_y = centre_y + coverage * row, spread_y + coverage * row**2
    centre_x, centre_y = centre_x / covered, centre_y / covered
    spread_x = math.sqrt(max(spread_x / covered - centre_x**2, 0.1))
    spread_y = math.sqrt(max(spread_y / covered - centre_y**2, 0.1))

    # Sums of `values`, weighted by agreement (row 0), difference (row 1) and coverage (row 2).
    sums, totals = np.zeros((3, 21)), np.full(3, 0.01)
    for row in range(rows):
        for column in range(columns):
            cell = cells[row, column]
            if cell[COVERAGE] == 0:
                continue
            x, y = (column - centre_x) / spread_x, (row - centre_y) / spread_y
            tone_error = tone_errors[row, column]
            _add_to_histogram(tone_histogram, abs(tone_error) / 64, cell[COVERAGE])
            a, b = reference_chroma[row, column], moving_chroma[row, column]
            above, before = max(row - 1, 0), max(column - 1, 0)
            values = (
                min(max(1.5 - max(abs(x), abs(y)), 0.0) * 2, 1.0),  # 0: centrality
                min(min(cell[BACKGROUND], cell[BACKGROUND + 1]) * 5.0, 1.0),  # 1: graphic
                np.float64(cell[BACKGROUND]),
                np.float64(cell[BACKGROUND + 1]),
                np.float64(cell[CONTRAST]),  # 4
                np.float64(cell[CONTRAST + 1]),
                np.float64(cell[CLIPPED]),  # 6
                np.float64(cell[CLIPPED + 1]),
                (weights[0, above, column] + weights[0, row, before]) / 2,  # 8
                (weights[1, above, column] + weights[1, row, before]) / 2,
                x,  # 10
                y,
                x * x + y * y,
                np.float64(abs(cell[MEAN] - cell[MEAN + 1])),  # 13
                tone_error,
                abs(tone_error),
                abs(a[0]) + abs(a[1]),  # 16
                abs(b[0]) + abs(b[1]),
                abs(a[0] - b[0]) + abs(a[1] - b[1]),
                a[0] - b[0],  # 19
                a[1] - b[1],
            )
            for kind in range(3):
                weight = weights[kind, row, column] if kind < 2 else np.float64(cell[COVERAGE])
                totals[kind] += weight
                for index in range(len(values)):
                    sums[kind, index] += weight * values[index]
    central, graphic = sums[0, 0] + sums[1, 0], sums[0, 1] + sums[1, 1]
    total = totals[0] + totals[1]
    agreements = (  # each with a prior of one half, for regions without texture
        (sums[0, 0] + 0.25) / (central + 0.5),
        (totals[0] - sums[0, 0] + 0.25) / (total - central + 0.5),
        (totals[0] - sums[0, 1] + 0.25) / (total - graphic + 0.5),
        (sums[0, 1] + 0.25) / (graphic + 0.5),
    )
    for kind in range(3):
        for index in range(sums.shape[1]):
            sums[kind, index] /= totals[kind] + 0.2
    same, other, whole = sums[0], sums[1], sums[2]
    return RegionStatistics(
        centre_agreement=agreements[0],
        border_agreement=agreements[1],
        pictorial_agreement=agreements[2],
        graphic_agreement=agreements[3],
        graphic_share_agreeing=same[1],
        graphic_share_differing=other[1],
        background_min=min(whole[2], whole[3]),
        background_max=max(whole[2], whole[3]),
        log_contrast_agreeing=math.log(same[4] + same[5] + 1),
        log_contrast_differing_min=math.log(min(other[4], other[5]) + 0.5),
        log_contrast_differing_max=math.log(max(other[4], other[5]) + 0.5),
        clipped_agreeing=min(same[6], same[7]),
        clipped_differing_min=min(other[6], other[7]),
        clipped_differing_max=max(other[6], other[7]),
        differing_compactness=other[9],
        agreeing_compactness=same[8],
        log_agreeing_radius=math.log(max(same[12] - same[10] ** 2 - same[11] ** 2, 0.0) + 0.02),
        log_differing_radius=math.log(max(other[12] - other[10] ** 2 - other[11] ** 2, 0.0) + 0.02),
        log_tone_shift=math.log(same[13] + 0.5),
        log_tone_error_q50=_get_log_quantile(tone_histogram, 0.5),
        log_tone_error_q90=_get_log_quantile(tone_histogram, 0.9),
        log_tone_error_q98=_get_log_quantile(tone_histogram, 0.98),
        log_differing_tone_error=math.log(other[15] + 0.5),
        differing_tone_bias=abs(other[14]) / (other[15] + 0.5),
        log_chroma_min=math.log(min(whole[16], whole[17]) + 3),
        log_chroma_shift=math.log(same[18] + 2),
        log_differing_chroma_shift=math.log(other[18] + 2),
        log_differing_chroma_bias=math.log(
            abs(other[19] - same[19]) + abs(other[20] - same[20]) + 2
        ),
    )
