"""One decoded frame and its metadata."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mmdet_wsal.imaging.grayscale import GrayImage, RgbImage, convert_to_gray
from mmdet_wsal.imaging.hashing import hash_pixels
from mmdet_wsal.imaging.tissue import contains_tissue
from mmdet_wsal.utils.box_ops import Region
from mmdet_wsal.utils.errors import InputError

DEFAULT_FRAME_RATE = 10.0  # assumed for a cine without timing; low for ultrasound, so no lesion seems too brief
_MIN_OVERLAP_FRACTION = 0.1  # of a box; a region that covers less is ignored when the box is measured


class PixelSpacing(NamedTuple):
    """The physical size of a pixel within one region of a frame."""

    region: Region
    mm_per_pixel: tuple[float, float]  # x, y


@dataclass(frozen=True)
class Frame:
    """One frame. Boxes are in the coordinates of `pixels`; models and readers see only `region_pixels`."""

    pixels: GrayImage  # (height, width)
    region: Region  # the ultrasound region
    frame_index: int = 0
    frame_count: int = 1
    patient_id: str = field(default="", repr=False)  # from DICOM; identifies a person, so it is never written out
    rgb: RgbImage | None = None  # (height, width, 3); None unless read with `colour=True` and not all gray
    pixel_aspect: float = 1.0  # pixel width / pixel height
    pixel_spacings: tuple[PixelSpacing, ...] = ()
    frame_rate: float | None = None  # average frames per second, if the file specifies it
    warning: str = ""  # for the user, about how the file was interpreted
    compute_hash: Callable[[], str] | None = field(default=None, repr=False)  # overrides the hash of `pixels`
    duration: float | None = None  # display time in seconds; None for a still or a page of a TIFF without a frame rate

    @cached_property
    def has_tissue(self) -> bool:
        """False for a blank frame, a lifted probe, and a form or menu."""
        return contains_tissue(self.region_pixels)

    @property
    def region_pixels(self) -> GrayImage:
        x1, y1, x2, y2 = self.region
        return self.pixels[y1:y2, x1:x2]

    @property
    def pixel_hash(self) -> str:
        """The frame's identifier. Datasets and models store it, so it must be stable across releases."""
        return self.compute_hash() if self.compute_hash else hash_pixels(self.pixels)

    def size_mm(self, box: Sequence[float]) -> tuple[float, float] | None:
        """Return the width and height of `box` in mm, or None if the pixel spacing there is unknown or ambiguous."""
        x1, y1, x2, y2 = box

        def compute_overlap(region: Region) -> float:
            width = min(x2, region[2]) - max(x1, region[0])
            height = min(y2, region[3]) - max(y1, region[1])
            return max(0, width) * max(0, height) / ((x2 - x1) * (y2 - y1) or math.inf)

        spacings = [item for item in self.pixel_spacings if compute_overlap(item.region) > _MIN_OVERLAP_FRACTION]
        if sum(compute_overlap(spacing.region) for spacing in spacings) < 0.5:
            return None
        mm_per_pixel = spacings[0].mm_per_pixel
        if not np.allclose([spacing.mm_per_pixel for spacing in spacings], mm_per_pixel, rtol=0.01, atol=0):
            return None
        return float(x2 - x1) * mm_per_pixel[0], float(y2 - y1) * mm_per_pixel[1]

    def with_pixel_size(self, pixel_height_mm: float) -> Self:
        """Return a copy with this pixel spacing, unless the file specifies one."""
        height, width = self.pixels.shape
        spacing = PixelSpacing((0, 0, width, height), (pixel_height_mm * self.pixel_aspect, pixel_height_mm))
        return self if self.pixel_spacings else replace(self, pixel_spacings=(spacing,))


class FrameSource(NamedTuple):
    """Random access to the frames of an open file."""

    frame_count: int
    read_frame: Callable[[int, bool], Frame]  # takes the frame index, and whether to fill in `Frame.rgb`


def sanitize_pixel_aspect(aspect: float) -> float:
    """Return 1.0 if `aspect` is within 1% of 1 or outside [1/8, 8], and otherwise `aspect`."""
    return aspect if 1 / 8 <= aspect <= 8 and abs(aspect - 1) > 0.01 else 1.0


def make_frame_from_array(array: NDArray[np.generic]) -> Frame:
    """Convert a grayscale (H, W), RGB (H, W, 3) or RGBA (H, W, 4) array of any numeric dtype."""
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)
    if not has_image_shape or not array.size or array.dtype.kind not in "buif":
        raise InputError(
            f"A {array.dtype} array of shape {array.shape} is not an image. "
            "Pass a numeric array of shape (H, W) or (H, W, 3)."
        )
    return Frame(convert_to_gray(array), (0, 0, array.shape[1], array.shape[0]))
