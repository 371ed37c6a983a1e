"""Letterboxing of a frame onto the model's fixed-size input (the canvas), and the matching box transform."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from mmdet_wsal.imaging.field_of_view import find_field_of_view, find_panes
from mmdet_wsal.imaging.frame import Frame
from mmdet_wsal.imaging.grayscale import GrayImage
from mmdet_wsal.utils.box_ops import XYXY, Region

Framing = Literal["region", "panes"]
"""The model's region of interest: all of `Frame.region`, or each detected pane without its borders."""


@dataclass(frozen=True)
class LetterboxTransform:
    """Maps (N, 4) boxes between frame and canvas coordinates, clipping them to the destination rectangle."""

    region: Region  # in the frame
    target: Region  # on the canvas

    def map_to_canvas(self, boxes: ArrayLike) -> NDArray[np.float32]:
        return _map_boxes(boxes, self.region, self.target)

    def map_to_frame(self, boxes: ArrayLike) -> NDArray[np.float32]:
        return _map_boxes(boxes, self.target, self.region)


def split_into_views(frame: Frame, framing: Framing) -> list[Frame]:
    """Return one copy of `frame` per model input, with `region` set to the part that the model receives."""
    return [replace(frame, region=pane) for pane in find_panes(frame)] if framing == "panes" else [frame]


def get_training_view(frame: Frame, framing: Framing, boxes: Sequence[XYXY] = ()) -> Frame:
    """Return one view that contains all panes and `boxes`. Panes aren't split, because they share an image label."""
    if framing != "panes":
        return frame
    corners = np.reshape([find_field_of_view(frame), *boxes], (-1, 2)).clip(frame.region[:2], frame.region[2:])
    left, top = np.floor(corners.min(0)).astype(int)
    right, bottom = np.ceil(corners.max(0)).astype(int)
    return replace(frame, region=(int(left), int(top), int(right), int(bottom)))


def letterbox_frame(frame: Frame, size: tuple[int, int]) -> tuple[GrayImage, LetterboxTransform]:
    """Resize `frame.region` to fit `size` (width, height) at its physical aspect ratio, and center it on black."""
    pixels = frame.region_pixels
    source_width = pixels.shape[1] * frame.pixel_aspect
    source_height = pixels.shape[0]
    scale = min(size[0] / source_width, size[1] / source_height)
    width = max(1, round(source_width * scale))
    height = max(1, round(source_height * scale))
    left = (size[0] - width) // 2
    top = (size[1] - height) // 2
    canvas = np.zeros(size[::-1], dtype=np.uint8)
    resized = Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR)
    canvas[top : top + height, left : left + width] = np.asarray(resized)
    return canvas, LetterboxTransform(frame.region, (left, top, left + width, top + height))


def _map_boxes(boxes: ArrayLike, source: Region, target: Region) -> NDArray[np.float32]:
    source_min, source_max = np.reshape(source, (2, 2))
    target_min, target_max = np.reshape(target, (2, 2))
    normalized = (np.reshape(boxes, (-1, 2, 2)) - source_min) / (source_max - source_min)
    return (target_min + normalized.clip(0, 1) * (target_max - target_min)).reshape(-1, 4).astype(np.float32)
