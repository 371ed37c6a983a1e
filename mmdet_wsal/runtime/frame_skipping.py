"""Detect near-duplicate consecutive frames, so that inference can reuse the previous prediction."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mmdet_wsal.imaging.frame import Frame
from mmdet_wsal.runtime.predictions import get_frame_duration

GRID_SIZE = (16, 16)  # cells are large enough to average out speckle
RELATIVE_TOLERANCE = 0.3  # maximum change of any cell, in standard deviations of the cell means
ABSOLUTE_TOLERANCE = 2  # gray levels; the lower bound on the tolerance, for low-contrast frames
MAX_REUSE_SECONDS = 0.24  # of one prediction; bounds the delay in detecting a change that is below the tolerance

CellMeans = NDArray[np.int16]  # shape GRID_SIZE


class DuplicateFrameFilter:
    """Compares each frame of one clip, in order, with the last non-duplicate frame, so that slow drift accumulates."""

    def __init__(self) -> None:
        self._keyframe: tuple[Frame, CellMeans] | None = None
        self._elapsed_seconds = 0.0  # from the start of the keyframe to the end of the latest frame

    def is_duplicate(self, frame: Frame) -> bool:
        """Return True if `frame` can be skipped. Otherwise it becomes the keyframe for later comparisons."""
        if frame.frame_count == 1:
            return False
        downsampled = Image.fromarray(frame.region_pixels).resize(GRID_SIZE, Image.Resampling.BOX)
        cells = np.asarray(downsampled, dtype=np.int16)
        duration = get_frame_duration(frame)
        self._elapsed_seconds += duration or 0
        if (
            self._keyframe
            and self._elapsed_seconds <= MAX_REUSE_SECONDS
            and _matches_keyframe(frame, cells, *self._keyframe)
        ):
            return True
        self._keyframe = (frame, cells)
        self._elapsed_seconds = duration or 0
        return False


def _matches_keyframe(frame: Frame, cells: CellMeans, keyframe: Frame, keyframe_cells: CellMeans) -> bool:
    if frame.pixels.shape != keyframe.pixels.shape:
        return False
    if get_frame_duration(frame) is None:  # the file may be a stack of unrelated images
        return np.array_equal(frame.pixels, keyframe.pixels)
    tolerance = max(ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE * keyframe_cells.std())
    return bool(np.abs(cells - keyframe_cells).max() <= tolerance)
