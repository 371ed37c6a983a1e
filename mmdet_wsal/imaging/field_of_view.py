"""Detection of the ultrasound field of view in a screen capture, excluding borders, banners and rulers.

The cue is speckle, which covers tissue. Borders and most of a text line are uniform, at any gray level.
"""

import numpy as np
from numpy.typing import NDArray

from mmdet_wsal.imaging.frame import Frame
from mmdet_wsal.imaging.grayscale import GrayImage
from mmdet_wsal.imaging.tissue import (
    CELL_SIZE,
    MIN_CELL_SPECKLE_FRACTION,
    MIN_TISSUE_FRACTION,
    compute_sampling_step,
    compute_speckle_mask,
    erode_cells,
)
from mmdet_wsal.utils.box_ops import Region

Span = tuple[int, int]  # start, and exclusive stop

MIN_LINE_SPECKLE_FRACTION = 0.05  # for a row or column to be inside the field of view
MAX_ANECHOIC_LEVEL = 8  # the highest gray level of an area without echoes
MIN_PANE_WIDTH_RATIO = 0.6  # the narrower pane's width over the wider one's


def find_field_of_view(frame: Frame) -> Region:
    """Return the bounding rectangle of all panes."""
    lefts, tops, rights, bottoms = zip(*find_panes(frame), strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def find_panes(frame: Frame) -> list[Region]:
    """Return the one or two side-by-side panes in `frame.region`, or the whole region if no tissue is detected."""
    step = compute_sampling_step(frame.region_pixels)
    pixels = frame.region_pixels[::step, ::step]
    left, top, right, bottom = frame.region
    panes = [
        (left + x1 * step, top + y1 * step, min(left + x2 * step, right), min(top + y2 * step, bottom))
        for x1, y1, x2, y2 in (_detect_panes(pixels) if min(pixels.shape) >= 4 * CELL_SIZE else [])
    ]
    return panes or [frame.region]


def _detect_panes(pixels: GrayImage) -> list[Region]:
    speckle = compute_speckle_mask(pixels)
    row_count, column_count = (side // CELL_SIZE for side in speckle.shape)
    cells = speckle[: row_count * CELL_SIZE, : column_count * CELL_SIZE]
    counts = cells.reshape(row_count, CELL_SIZE, -1).sum(1, dtype=np.uint8)
    counts = counts.reshape(row_count, column_count, CELL_SIZE).sum(2, dtype=np.uint8)
    tissue = erode_cells(counts > MIN_CELL_SPECKLE_FRACTION * CELL_SIZE**2)
    if tissue.mean() < MIN_TISSUE_FRACTION:
        return []
    top, bottom = _find_tissue_span(tissue.sum(1))
    left, right = _find_tissue_span(tissue[top:bottom].sum(0))
    x_span = left * CELL_SIZE, (right + 1) * CELL_SIZE
    y_span = _expand_span(speckle[:, slice(*x_span)].mean(1), (top * CELL_SIZE, (bottom + 1) * CELL_SIZE))
    column_fractions = speckle[slice(*y_span)].mean(0)
    x_span = _expand_span(column_fractions, x_span)
    pane_spans = _split_into_panes(pixels[slice(*y_span)], column_fractions, x_span)
    if not pane_spans:
        # With no border on the other three sides, a black bottom is the far field and not a border.
        is_borderless = (y_span[0], *x_span) == (0, 0, pixels.shape[1])
        if is_borderless and pixels[y_span[1] :].max(initial=0) <= MAX_ANECHOIC_LEVEL:
            y_span = 0, len(pixels)
        return [(x_span[0], y_span[0], x_span[1], y_span[1])]
    panes = []
    for x1, x2 in pane_spans:
        y1, y2 = _find_extent(speckle[slice(*y_span), x1:x2].mean(1) > MIN_LINE_SPECKLE_FRACTION)
        panes.append((x1, y_span[0] + y1, x2, y_span[0] + y2))
    return panes


def find_runs(mask: NDArray[np.bool_]) -> list[Span]:
    """Return the span of each run of True in a 1-D `mask`."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _find_extent(mask: NDArray[np.bool_]) -> Span:
    runs = find_runs(mask) or [(0, len(mask))]
    return runs[0][0], runs[-1][1]


def _find_tissue_span(cell_counts: NDArray[np.integer]) -> Span:
    """Return the span of all runs with at least 15% of the largest run's cells: fluid can split tissue in two."""
    run_sizes = {run: cell_counts[slice(*run)].sum() for run in find_runs(cell_counts > 0)}
    large_runs = [run for run, size in run_sizes.items() if size >= 0.15 * max(run_sizes.values())]
    return large_runs[0][0], large_runs[-1][1]


def _expand_span(speckle_fractions: NDArray[np.floating], span: Span) -> Span:
    """Extend `span` to where the speckle ends, to include the corners of a sector and a dark far field."""
    runs = find_runs(speckle_fractions > MIN_LINE_SPECKLE_FRACTION)
    runs = [run for run in runs if run[0] < span[1] and run[1] > span[0]] or [span]
    start = runs[0][0]
    stop = runs[-1][1]
    # The speckle mask is always False on the outermost line.
    length = len(speckle_fractions)
    return 0 if start == 1 else start, length if stop == length - 1 else stop


def _split_into_panes(pixels: GrayImage, speckle_fractions: NDArray[np.floating], span: Span) -> list[Span]:
    """Return the x spans of two panes separated by a blank gutter or a seam, or [] if `span` is one pane."""
    start, stop = span

    def is_balanced(first_stop: int, second_start: int) -> bool:
        widths = first_stop - start, stop - second_start
        return min(widths) >= MIN_PANE_WIDTH_RATIO * max(widths)

    blank_runs = find_runs(speckle_fractions[start:stop] < MIN_LINE_SPECKLE_FRACTION / 2)
    gutters = [(start + run_start, start + run_stop) for run_start, run_stop in blank_runs]
    if gutters := [gutter for gutter in gutters if is_balanced(*gutter) and not _is_shadow(pixels, gutter, span)]:
        return [(start, gutters[0][0]), (gutters[-1][1], stop)]
    # Adjacent beams are strongly correlated, so a discontinuity between two columns is a seam.
    gradients = np.abs(np.diff(pixels[:, start:stop].astype(np.int16), axis=1))
    seams = [start + 1 + int(x) for x in np.flatnonzero(_find_seam_columns(gradients))]
    seams = [x for x in seams if is_balanced(x, x)]
    return [(start, seams[0]), (seams[-1], stop)] if seams and seams[-1] - seams[0] < CELL_SIZE else []


def _is_shadow(pixels: GrayImage, gap: Span, span: Span) -> bool:
    """Return True if `gap` is an acoustic shadow: tissue fades into it, whereas a pane ends at full brightness."""
    column_maxima = pixels.max(0)
    near_gap = column_maxima[max(0, gap[0] - CELL_SIZE) : gap[1] + CELL_SIZE]
    return bool(near_gap.max() < np.median(column_maxima[slice(*span)]) / 2)


def _find_seam_columns(gradients: NDArray[np.int16]) -> NDArray[np.bool_]:
    """Mark columns whose gradient is over twice that of the columns 2 pixels away, in over 40% of the rows."""
    is_seam = np.zeros(gradients.shape[1], dtype=bool)
    is_seam[2:-2] = (gradients[:, 2:-2] > 2 * np.maximum(gradients[:, :-4], gradients[:, 4:]) + 2).mean(0) > 0.4
    return is_seam
