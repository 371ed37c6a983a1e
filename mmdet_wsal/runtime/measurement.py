"""Lesion outlines from mask logits, and their diameters and area. An outline is a (V, 2) array of x, y vertices."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

Outline = NDArray[np.float64]

MAX_VERTEX_COUNT = 64
_CONTOUR_GRID_SIZE = 48  # samples per side of the search region


class Measurement(NamedTuple):
    longest_diameter: float  # the maximum Feret diameter
    perpendicular_diameter: float  # the longest chord at a right angle to the longest diameter
    area: float


def measure_outline(outline: ArrayLike, spacing: tuple[float, float] = (1.0, 1.0)) -> Measurement:
    """Measure a polygon in the unit of `spacing`, which is a pixel's width and height."""
    vertices = np.asarray(outline, dtype=np.float64) * spacing
    chords = (vertices[:, None] - vertices).reshape(-1, 2)
    dx, dy = chords[(chords**2).sum(1).argmax()]
    length = float(np.hypot(dx, dy))
    width = _find_longest_chord(vertices @ (dx, dy) / length, vertices @ (-dy, dx) / length) if length else 0.0
    return Measurement(length, width, compute_polygon_area(vertices))


def compute_polygon_area(vertices: Outline) -> float:
    x, y = vertices.T
    return abs(float(x @ np.roll(y, 1) - y @ np.roll(x, 1))) / 2


def make_inscribed_ellipse(box: ArrayLike) -> Outline:
    top_left, bottom_right = np.asarray(box, dtype=np.float64).reshape(2, 2)
    angles = np.linspace(0, 2 * np.pi, MAX_VERTEX_COUNT, endpoint=False)
    return top_left + (bottom_right - top_left) * (1 + np.column_stack([np.cos(angles), np.sin(angles)])) / 2


def trace_largest_component(logits: NDArray[np.float32], window: ArrayLike, search_box: ArrayLike) -> Outline | None:
    """Return the outer contour of the largest region of positive `logits` within `search_box`, if there is one.

    `logits` (M, M) covers the xyxy `window`, which contains `search_box`. It is interpolated bilinearly, so the contour
    has sub-cell accuracy.
    """
    from contourpy import contour_generator

    window_min, window_max = np.asarray(window, dtype=np.float64).reshape(2, 2)
    search_corners = np.asarray(search_box, dtype=np.float64).reshape(2, 2)
    left, top, right, bottom = (
        (((search_corners - window_min) / (window_max - window_min)).clip(0, 1) * logits.shape[::-1]).ravel().tolist()
    )
    if right <= left or bottom <= top:
        return None
    grid_size = (_CONTOUR_GRID_SIZE, _CONTOUR_GRID_SIZE)
    samples = Image.fromarray(logits).resize(grid_size, Image.Resampling.BILINEAR, (left, top, right, bottom))
    # A border of the opposite sign closes each contour, exactly on the edge of the search region.
    grid = np.pad(np.asarray(samples), 1, mode="edge")
    grid[[0, -1]] = -np.abs(grid[[0, -1]])
    grid[:, [0, -1]] = -np.abs(grid[:, [0, -1]])
    contours = [np.asarray(line) for line in contour_generator(z=grid, line_type="Separate").lines(0)]
    if not contours:
        return None
    contour = max(contours, key=compute_polygon_area)[:-1]  # the last vertex repeats the first
    contour = contour[np.linspace(0, len(contour), min(len(contour), MAX_VERTEX_COUNT), endpoint=False, dtype=int)]
    fractions = ((contour - 0.5) / _CONTOUR_GRID_SIZE).clip(0, 1)
    return search_corners[0] + fractions * (search_corners[1] - search_corners[0])


def _find_longest_chord(x: NDArray[np.float64], y: NDArray[np.float64]) -> float:
    """Return the greatest vertical distance between two points on a polygon. One of them is always a vertex."""
    with np.errstate(divide="ignore", invalid="ignore"):
        fractions = (x[:, None] - x) / (
            np.roll(x, -1) - x
        )  # (vertex, edge): where the vertex's vertical meets the edge
        distances = np.abs(y + fractions * (np.roll(y, -1) - y) - y[:, None])
    return float(distances.max(initial=0, where=(fractions >= 0) & (fractions <= 1)))
