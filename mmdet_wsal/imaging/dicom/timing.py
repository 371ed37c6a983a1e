"""The display time of each frame of a DICOM cine."""

import math
from contextlib import suppress
from itertools import pairwise
from statistics import median

import numpy as np
import pydicom
from pydicom.tag import Tag
from pydicom.valuerep import DT

from mmdet_wsal.imaging.dicom.regions import get_numeric_tag


def read_frame_durations(header: pydicom.Dataset, frame_count: int) -> list[float] | None:
    """Return `frame_count` durations in seconds, or None if the header has no plausible timing."""
    frame_time = get_numeric_tag(header, "FrameTime") / 1000
    is_constant = frame_time > 0 and header.get("FrameIncrementPointer") == Tag("FrameTime")
    intervals = [] if is_constant else _read_intervals(header)
    if valid_intervals := [interval for interval in intervals if 0 < interval < math.inf]:
        typical = median(valid_intervals)
        durations = [interval if 0 < interval < math.inf else typical for interval in intervals[:frame_count]]
        durations += [typical] * (frame_count - len(durations))
    else:
        frame_rate = get_numeric_tag(header, "CineRate") or get_numeric_tag(header, "RecommendedDisplayFrameRate")
        durations = [frame_time or (1 / frame_rate if frame_rate else 0)] * frame_count
    return durations if sum(durations) > 0.001 * frame_count else None


def _read_intervals(header: pydicom.Dataset) -> list[float]:
    """Return the seconds between consecutive frames, from Frame Time Vector or an enhanced image's frame times."""
    with suppress(AttributeError, IndexError, TypeError, ValueError):
        if vector := header.get("FrameTimeVector"):
            # Each entry is the time since the previous frame, so the first is 0.
            return [float(value) / 1000 for value in np.ravel(vector)[1:]]
        times = [
            DT(groups.FrameContentSequence[0].FrameReferenceDateTime)
            for groups in header.PerFrameFunctionalGroupsSequence
        ]
        return [(end - start).total_seconds() for start, end in pairwise(times)]
    return []
