"""Detection of tissue by its speckle, on a grid of cells."""

import numpy as np
from numpy.typing import NDArray

from mmdet_wsal.imaging.grayscale import GrayImage

WORKING_SIZE = 400  # a larger image is subsampled until its shorter side is between this and twice this
CELL_SIZE = 12  # in subsampled pixels
MIN_CELL_SPECKLE_FRACTION = 0.6  # for a cell to be tissue
MIN_TISSUE_FRACTION = 0.01  # of the image
_WINDOW_SIZE = 2 * CELL_SIZE  # larger than the line spacing of ordinary text
_MIN_LINE_ACTIVITY_RATIO = 0.25  # of a window's least textured row or column, to its average one
_BACKGROUND_TOLERANCE = 6  # gray levels that capture noise and JPEG ringing add to a uniform background
_MIN_BACKGROUND_FRACTION = 0.35  # of a window of text


def contains_tissue(pixels: GrayImage) -> bool:
    """Return True if at least `MIN_TISSUE_FRACTION` of the image has a texture that text and noise don't explain.

    Tissue varies along every row and column of a window, whereas text and drawings leave some lines blank.
    Where noise fills those lines, text still lies on a background whose level adjacent windows share.
    """
    step = compute_sampling_step(pixels)
    sampled = pixels[::step, ::step].astype(np.int16)
    if min(sampled.shape) < 2 * _WINDOW_SIZE:  # too small for the grid, and for a form
        return bool(np.ptp(sampled) > 0)
    rows, columns = (side // _WINDOW_SIZE for side in sampled.shape)
    cropped = sampled[: rows * _WINDOW_SIZE, : columns * _WINDOW_SIZE]
    windows = cropped.reshape(rows, _WINDOW_SIZE, columns, -1).swapaxes(1, 2)
    is_textured = np.ones((rows, columns), dtype=bool)
    for lines in (windows, windows.swapaxes(2, 3)):
        line_activity = np.abs(np.diff(lines)).mean(-1, dtype=np.float32)
        is_textured &= line_activity.min(-1) > _MIN_LINE_ACTIVITY_RATIO * line_activity.mean(-1)
    samples = windows[:, :, ::2, ::2].reshape(rows, columns, -1)
    medians = np.sort(samples, kind="stable")[..., samples.shape[-1] // 2]
    contrast = np.abs(samples - medians[..., None])
    background_fraction = (contrast <= _BACKGROUND_TOLERANCE).mean(-1)
    has_strokes = contrast.max(-1) > 3 * _BACKGROUND_TOLERANCE
    padded = np.pad(medians, 1, mode="reflect")
    neighbors = np.stack([padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]])
    level_tolerance = np.where(has_strokes, 2, np.minimum(2, medians // 16))  # a dark scan varies by single levels
    shares_level = (np.abs(neighbors - medians) <= level_tolerance).sum(0) >= 2
    is_on_background = shares_level & (background_fraction > np.where(has_strokes, _MIN_BACKGROUND_FRACTION, 0.8))
    return bool((is_textured & ~is_on_background).mean() >= MIN_TISSUE_FRACTION)


def erode_cells(is_tissue: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Erode by 2×2 cells: text lines and grayscale bars are thinner than that."""
    return is_tissue[1:, 1:] & is_tissue[1:, :-1] & is_tissue[:-1, 1:] & is_tissue[:-1, :-1]


def compute_sampling_step(pixels: GrayImage) -> int:
    """Return a stride that reaches `WORKING_SIZE` and skips the pixels repeated by nearest-neighbor upscaling."""
    rows = pixels[:: max(1, len(pixels) // 16)]
    gaps = np.sort(np.diff(np.flatnonzero((rows[:, 1:] != rows[:, :-1]).any(0))))
    upscale_factor = int(gaps[len(gaps) // 4]) if len(gaps) >= 4 * CELL_SIZE else 1
    return max(1, min(pixels.shape) // WORKING_SIZE, upscale_factor)


def compute_speckle_mask(pixels: GrayImage) -> NDArray[np.bool_]:
    """Mark pixels with a nonzero gradient in both x and y, which excludes drawn lines and banner edges."""
    speckle = np.zeros(pixels.shape, dtype=bool)
    speckle[1:-1, 1:-1] = (pixels[1:-1, 2:] != pixels[1:-1, :-2]) & (pixels[2:, 1:-1] != pixels[:-2, 1:-1])
    return speckle
