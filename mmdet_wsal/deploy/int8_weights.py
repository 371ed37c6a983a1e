"""Int8 weight quantization of one layer, y = x·W + b.

A row of x has K = taps·channels values: a linear layer has 1 tap, and a 3×3 convolution has 9.

- Smoothing (as in SmoothQuant): x has one quantization scale, but its channels' ranges differ widely. A per-channel
  gain equalizes them, and W absorbs the inverse.
- Error feedback (as in GPTQ): inputs are correlated, so the weights that aren't rounded yet can compensate for the
  rounding error of the others.
- Int16 safety: without VNNI, x86 sums the products of each pair of rows in 16 bits. The sum of each weight pair is
  therefore also limited to ±127, which loses less precision than 7-bit weights.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg.blas import ssyrk

FloatArray = NDArray[np.float32]

SMOOTHING_ALPHA = 0.7  # 1 would equalize the activation ranges and move all variation into the weights
RANGE_FLOOR_QUANTILE = 0.5  # per-channel ranges are raised to at least this quantile
MAX_COVARIANCE_SIZE = 1536  # error feedback is O(K³), so a layer with a larger K uses round-to-nearest
DAMPING = 0.01  # the fraction of the mean variance that is added to the covariance's diagonal
BLOCK_SIZE = 64


class InputStatistics:
    """The running per-channel range, mean (K,) and covariance (K, K) of a layer's input rows."""

    def __init__(self, taps: int, channels: int) -> None:
        width = taps * channels
        self.minimum = np.full(channels, np.inf, np.float32)
        self.maximum = np.full(channels, -np.inf, np.float32)
        self._row_count = 0
        self._sum = np.zeros(width, np.float32)
        # The upper triangle of XᵀX, in Fortran order so that BLAS updates it in place.
        self._gram = np.zeros((width, width), np.float32, order="F") if width <= MAX_COVARIANCE_SIZE else None

    def add_rows(self, rows: FloatArray) -> None:
        by_channel = rows.reshape(-1, len(self.minimum))
        self.minimum = np.minimum(self.minimum, by_channel.min(0))
        self.maximum = np.maximum(self.maximum, by_channel.max(0))
        self._row_count += len(rows)
        self._sum += rows.sum(0)
        if self._gram is not None:
            self._gram = ssyrk(1, rows.T, beta=1, c=self._gram, overwrite_c=True)

    @property
    def mean(self) -> FloatArray:
        return self._sum / np.float32(self._row_count)

    @property
    def covariance(self) -> FloatArray | None:
        if self._gram is None:
            return None
        gram = self._gram + np.triu(self._gram, 1).T
        return gram / np.float32(self._row_count) - np.outer(self.mean, self.mean)


@dataclass(frozen=True)
class Int8Layer:
    """y ≈ ((x − shift)·gain)·(weights·scales) + bias"""

    shift: FloatArray  # (channels,)
    gain: FloatArray  # (channels,)
    weights: NDArray[np.int8]  # (K, outputs)
    scales: FloatArray  # (outputs,)
    bias: FloatArray  # (outputs,)


def quantize_layer(weights: FloatArray, bias: FloatArray, statistics: InputStatistics, *, center: bool) -> Int8Layer:
    """Quantize `weights` (K, outputs). `center` subtracts the input mean, which a preceding layer must then apply."""
    channels = len(statistics.minimum)
    taps = len(weights) // channels
    mean = statistics.mean
    shift = mean.reshape(taps, channels).mean(0) * np.float32(center)
    input_range = _apply_floor(np.maximum(statistics.maximum - shift, shift - statistics.minimum))
    weight_norm = _apply_floor(np.sqrt(np.square(weights).sum(1).reshape(taps, channels).sum(0)))
    gain = weight_norm ** (1 - SMOOTHING_ALPHA) / input_range**SMOOTHING_ALPHA
    row_gains = np.tile(gain, taps)
    smoothed = weights / row_gains[:, None]
    pair_sums = np.add.reduceat(smoothed, np.arange(0, len(smoothed), 2))
    scales = np.maximum(np.abs(np.concatenate([smoothed, pair_sums])).max(0) / 127, np.float32(1e-20))
    scaled = smoothed / scales
    if (covariance := statistics.covariance) is None:
        rounded = scaled.round()
    else:
        rounded = round_with_error_feedback(scaled, covariance * np.outer(row_gains, row_gains))
    # Bias correction: cancel the change in the mean output that rounding causes.
    bias = bias + mean @ weights - ((mean - np.tile(shift, taps)) * row_gains) @ rounded * scales
    return Int8Layer(shift, gain, rounded.astype(np.int8), scales, bias)


def round_with_error_feedback(weights: FloatArray, covariance: FloatArray) -> FloatArray:
    """Round `weights` (K, outputs) to integers, greedily minimizing the output error for inputs with `covariance`.

    Each weight and the sum of each row pair stay within ±127. With covariance = L·Lᵀ and rounding errors E, the
    squared output error is |Lᵀ·E|². Lᵀ is upper triangular, so rows are rounded from last to first, each to cancel
    the errors of the rows after it.
    """
    ridge = DAMPING * max(float(covariance.diagonal().mean()), 1e-12)
    factor = np.linalg.cholesky(covariance + ridge * np.eye(len(covariance)))
    feedback = (factor / factor.diagonal()).T.astype(np.float32)
    rounded = np.empty_like(weights)
    errors = np.zeros_like(weights)
    for stop in range(len(weights), 0, -BLOCK_SIZE):
        start = max(0, stop - BLOCK_SIZE)
        targets = weights[start:stop] + feedback[start:stop, stop:] @ errors[stop:]
        for row in reversed(range(start, stop)):
            target = targets[row - start] + feedback[row, row + 1 : stop] @ errors[row + 1 : stop]
            if row % 2 == 0 and row + 1 < len(weights):
                target = target.clip(-127 - rounded[row + 1], 127 - rounded[row + 1])
            rounded[row] = target.round().clip(-127, 127)
            errors[row] = weights[row] - rounded[row]
    return rounded


def _apply_floor(values: FloatArray) -> FloatArray:
    """Limit the gain of channels that were inactive during calibration, because other images may activate them."""
    return np.maximum(values, np.float32(max(np.quantile(values, RANGE_FLOOR_QUANTILE), values.max() * 1e-3, 1e-12)))
