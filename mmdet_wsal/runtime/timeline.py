"""A clip's frame times, and a duration-weighted rank filter over its per-frame values."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mmdet_wsal.runtime.predictions import Prediction

TIME_TOLERANCE = 1e-3  # seconds; absorbs the rounding of frame durations
MIN_EVIDENCE_SECONDS = 0.3  # above `frame_skipping.MAX_REUSE_SECONDS`, so that evidence spans two forward passes
MIN_EVIDENCE_FRACTION = 0.25  # of the clip; replaces MIN_EVIDENCE_SECONDS if it is shorter


@dataclass(frozen=True)
class Timeline:
    """Prediction i is displayed from `edges[i]` to `edges[i + 1]`, in seconds.

    A value is *sustained* if frames that reach it are displayed for `evidence_seconds` within a window of twice that.
    The highest sustained value is thus the maximum of a duration-weighted running median.
    """

    edges: NDArray[np.float64]  # (N + 1,)
    evidence_seconds: float

    @classmethod
    def from_predictions(cls, predictions: Sequence[Prediction], frame_rate: float | None) -> "Timeline | None":
        """Use each prediction's `duration`, or else `frame_rate`. Return None if the frames have no timing.

        If the predictions are a subsample of the clip's frames, each also stands for the frames omitted after it.
        """
        default_duration = 1 / frame_rate if frame_rate else np.nan
        durations = np.array([default_duration if item.duration is None else item.duration for item in predictions])
        if len(predictions) < 2 or not durations.sum() > 0:
            return None
        strides = np.diff([prediction.frame for prediction in predictions])
        edges = np.append(0, np.cumsum(durations * np.append(strides, strides[-1])))
        return cls(edges, min(MIN_EVIDENCE_SECONDS, MIN_EVIDENCE_FRACTION * edges[-1]))

    @property
    def durations(self) -> NDArray[np.float64]:
        return np.diff(self.edges)

    def crop(self, start: int, stop: int) -> "Timeline":
        return Timeline(self.edges[start : stop + 1], self.evidence_seconds)

    def find_sustained_frames(self, mask: NDArray[np.bool_]) -> NDArray[np.intp]:
        """Return the indices of the true frames in the window where they last longest, or none if not sustained."""
        elapsed = np.append(0, np.cumsum(self.durations * mask))
        window_ends = self.edges[:-1] + 2 * self.evidence_seconds
        seconds = (np.interp(window_ends, self.edges, elapsed) - elapsed[:-1]) * mask
        start = int(seconds.argmax())
        if not seconds[start] or seconds[start] < self.evidence_seconds - TIME_TOLERANCE:
            return np.zeros(0, dtype=np.intp)
        return start + np.flatnonzero(mask[start : np.searchsorted(self.edges, window_ends[start])])

    def compute_sustained_value(self, values: ArrayLike) -> float:
        """Return the highest of `values` (N,) that is sustained, or the lowest if none is."""
        array = np.asarray(values, dtype=np.float64)
        levels = np.unique(array)
        count = bisect_left(levels, True, key=lambda level: not len(self.find_sustained_frames(array >= level)))
        return float(levels[max(0, count - 1)])
