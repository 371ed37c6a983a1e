"""Simulates clips from still images, since no labeled real clips are available.

A segment is one second generated from one still: the probe drifts, the speckle changes, and the lesion fades in and
out. Concatenated segments form a sweep. The tissue changes completely between segments, so a detector has more
opportunities for false positives than in a real sweep.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import gaussian_filter

from mmdet_wsal.imaging.grayscale import GrayImage
from mmdet_wsal.utils.box_ops import XYXY

FRAME_SIZE = (600, 460)
FRAME_RATE = 30
MAX_DRIFT = 0.03  # maximum probe translation per segment, as a fraction of the image size
SPECKLE_STD = 0.08  # standard deviation of the multiplicative noise
FADE_FRAMES = 3  # duration of the lesion's fade-in, and of its fade-out


def simulate_segment(still: GrayImage, lesions: Sequence[XYXY], seed: int) -> Iterator[GrayImage]:
    """Yield FRAME_RATE frames of size FRAME_SIZE. `lesions` are boxes in `still`'s pixel coordinates."""
    rng = np.random.default_rng(seed)
    scale = np.tile(np.divide(FRAME_SIZE, still.shape[::-1]), 2)
    with_lesions = np.asarray(Image.fromarray(still).resize(FRAME_SIZE, Image.Resampling.BILINEAR), dtype=np.float32)
    without_lesions = _inpaint_lesions(with_lesions, [np.multiply(box, scale) for box in lesions])
    speckle = gaussian_filter(rng.standard_normal(np.multiply(with_lesions.shape, 2), dtype=np.float32), (1, 2))
    speckle *= SPECKLE_STD / speckle.std()
    start, end = rng.uniform(0, MAX_DRIFT, (2, 2)) * FRAME_SIZE
    for frame_index in range(FRAME_RATE):
        lesion_opacity = min(1, (1 + min(frame_index, FRAME_RATE - 1 - frame_index)) / (1 + FADE_FRAMES))
        y, x = rng.integers(with_lesions.shape)
        pixels = (without_lesions + lesion_opacity * (with_lesions - without_lesions)) * (
            1 + speckle[y : y + FRAME_SIZE[1], x : x + FRAME_SIZE[0]]
        )
        left, top = start + (end - start) * frame_index / FRAME_RATE
        window = (left, top, left + (1 - MAX_DRIFT) * FRAME_SIZE[0], top + (1 - MAX_DRIFT) * FRAME_SIZE[1])
        moved = Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).resize(
            FRAME_SIZE, Image.Resampling.BILINEAR, window
        )
        yield np.asarray(moved)


def _inpaint_lesions(pixels: NDArray[np.float32], lesions: Sequence[NDArray[np.float64]]) -> NDArray[np.float32]:
    """Inpaint each lesion with adjacent tissue, to approximate a neighboring scan plane."""
    for box in lesions:
        x1, y1, x2, y2 = box.round().astype(int)
        outside = np.delete(pixels, slice(x1, x2), axis=1)
        tissue = np.pad(outside if outside.size else pixels, ((0, 0), (0, x2 - x1)), mode="symmetric")
        weight = np.zeros_like(pixels)
        weight[y1:y2, x1:x2] = 2
        weight = gaussian_filter(weight, 6).clip(max=1)
        pixels = pixels + weight * (np.roll(tissue[:, : FRAME_SIZE[0]], x2, axis=1) - pixels)
    return pixels
