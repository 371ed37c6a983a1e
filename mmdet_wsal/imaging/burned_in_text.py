"""Detection of the rows and columns that contain burned-in text and no tissue.

The speckle test of `field_of_view` isn't sufficient: noise and JPEG ringing resemble speckle, and a dark scan has
little. Text instead has thin strokes with a high contrast to the uniform background of its line.
"""

import numpy as np
from numpy.typing import NDArray

from mmdet_wsal.imaging.field_of_view import find_runs
from mmdet_wsal.imaging.grayscale import GrayImage
from mmdet_wsal.imaging.tissue import CELL_SIZE, compute_sampling_step
from mmdet_wsal.utils.box_ops import Region

BoolArray = NDArray[np.bool_]

# Contrast is the absolute difference in gray level from the line's median.
NOISE_CONTRAST = 3  # up to this, a pixel is background
FAINT_CONTRAST = 20  # above this, it is at least a faint mark
TEXT_CONTRAST = 60  # above this, it may be text
MIN_BACKGROUND_FRACTION = 0.4  # of the pixels of a line without tissue
MAX_THICK_FRACTION = 0.04  # of the pixels of such a line, in marks too thick to be text
DENSE_TEXT_STROKE_RATE = 0.04  # strokes per pixel of a line
STROKE_RADIUS = 4  # subsampled pixels; a text stroke is thinner than twice this
MIN_STROKE_COUNT = 8  # within `STROKE_RADIUS` lines


def find_text_free_region(pixels: GrayImage) -> Region:
    """Return the region of `pixels` bounded by the text lines nearest to the tissue on each side."""
    step = compute_sampling_step(pixels)
    sampled = pixels[::step, ::step]
    top, bottom = _find_text_free_span(*_classify_rows(sampled))
    left, right = _find_text_free_span(*_classify_rows(sampled[top:bottom].T))
    return left * step, top * step, min(right * step, pixels.shape[1]), min(bottom * step, pixels.shape[0])


def find_text_lines(pixels: GrayImage) -> tuple[BoolArray, BoolArray]:
    """Return masks of the rows (H,) and of the columns (W,) that contain text and no tissue."""
    step = compute_sampling_step(pixels)
    sampled = pixels[::step, ::step]
    rows, _ = _classify_rows(sampled)
    columns = np.zeros(sampled.shape[1], dtype=bool) if rows.all() else _classify_rows(sampled[~rows].T)[0]
    return rows.repeat(step)[: pixels.shape[0]], columns.repeat(step)[: pixels.shape[1]]


def may_contain_text(pixels: GrayImage) -> bool:
    """Return False only if no row or column has enough edges for a word, of any size or contrast."""
    levels = pixels.astype(np.int16)
    for lines in (levels, levels.T):
        is_edge = np.abs(np.diff(lines, axis=1)) > NOISE_CONTRAST
        if _count_strokes(np.ascontiguousarray(is_edge)).max(initial=0) >= MIN_STROKE_COUNT:
            return True
    return False


def _classify_rows(pixels: GrayImage) -> tuple[BoolArray, BoolArray]:
    """Return two (H,) masks: text rows, and rows with content other than text on a uniform background."""
    pixels = np.ascontiguousarray(pixels)
    width = pixels.shape[1]
    sample = np.sort(pixels[:, :: width // 100 + 1], axis=1, kind="stable")  # much faster than np.median
    background = sample[:, sample.shape[1] // 2, None]
    contrast = np.maximum(pixels, background) - np.minimum(pixels, background)
    strong = contrast > TEXT_CONTRAST
    faint = contrast > FAINT_CONTRAST
    # In dense text, JPEG ringing covers the background but stays faint, so the noise threshold is raised.
    is_dense = _count_strokes(strong) > DENSE_TEXT_STROKE_RATE * width
    is_dense &= 2 * _count_per_row(strong) > _count_per_row(faint)
    foreground = contrast > np.where(is_dense, FAINT_CONTRAST, NOISE_CONTRAST).astype(np.uint8)[:, None]
    is_plain = _count_per_row(foreground) < (1 - MIN_BACKGROUND_FRACTION) * width
    if not is_plain.any():
        return is_plain, ~is_plain
    # A morphological opening with a square removes strokes and leaves thick marks.
    thick = _dilate_rows(_dilate_rows(~_dilate_rows(_dilate_rows(~foreground).T)).T)
    is_plain &= _count_per_row(thick) < MAX_THICK_FRACTION * width
    thin = ~thick & is_plain[:, None]
    strong = strong & thin
    faint = faint & thin
    is_text = _sum_neighboring_rows(_count_strokes(strong)) >= MIN_STROKE_COUNT
    # Isolated echoes in a dark field are thin too, but most of them are faint.
    is_text &= 3 * _sum_neighboring_rows(_count_per_row(strong)) >= _sum_neighboring_rows(_count_per_row(faint))
    return _dilate_rows(_dilate_rows(is_text) & is_plain) & is_plain, ~is_plain


def _find_text_free_span(is_text: BoolArray, has_content: BoolArray) -> tuple[int, int]:
    """Return the span between the last text line before the tissue and the first one after it."""
    tissue_runs = [run for run in find_runs(has_content) if run[1] - run[0] >= 2 * CELL_SIZE]
    if not tissue_runs:
        return 0, len(has_content)
    text_indices = np.flatnonzero(is_text)
    before = text_indices[text_indices < tissue_runs[0][0]]
    after = text_indices[text_indices >= tissue_runs[-1][1]]
    return int(before.max(initial=-1)) + 1, int(after.min(initial=len(has_content)))


def _dilate_rows(mask: BoolArray) -> BoolArray:
    """Dilate `mask` by `STROKE_RADIUS` along axis 0."""
    dilated = mask.copy(order="K")
    for shift in range(1, STROKE_RADIUS + 1):
        dilated[shift:] |= mask[:-shift]
        dilated[:-shift] |= mask[shift:]
    return dilated


def _count_strokes(mask: BoolArray) -> NDArray[np.uint32]:
    """Count the rising edges in each row."""
    return _count_per_row(mask[:, 1:] & ~mask[:, :-1])


def _count_per_row(mask: BoolArray) -> NDArray[np.uint32]:
    return np.asarray(mask.view(np.uint8).sum(1, dtype=np.uint32))


def _sum_neighboring_rows(counts: NDArray[np.integer]) -> NDArray[np.integer]:
    return np.convolve(counts, np.ones(2 * STROKE_RADIUS + 1, dtype=int))[STROKE_RADIUS:-STROKE_RADIUS]
