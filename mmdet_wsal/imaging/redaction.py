"""Rendering of a frame for display, in color, without the margins where scanners burn in patient details."""

import math
from collections.abc import Iterable, Sequence

from PIL import Image

from mmdet_wsal.imaging.burned_in_text import find_text_free_region, find_text_lines, may_contain_text
from mmdet_wsal.imaging.field_of_view import find_field_of_view
from mmdet_wsal.imaging.frame import Frame
from mmdet_wsal.utils.box_ops import Region


def find_visible_region(frame: Frame, boxes: Iterable[Sequence[float]] = ()) -> Region:
    """Return the field of view without text at its edges, expanded to contain `boxes`, within `frame.region`."""
    left, top, right, bottom = find_field_of_view(frame)
    x1, y1, x2, y2 = find_text_free_region(frame.pixels[top:bottom, left:right])
    lefts, tops, rights, bottoms = zip((left + x1, top + y1, left + x2, top + y2), *boxes, strict=True)
    x1, y1, x2, y2 = frame.region
    return (
        max(x1, math.floor(min(lefts))),
        max(y1, math.floor(min(tops))),
        min(x2, math.ceil(max(rights))),
        min(y2, math.ceil(max(bottoms))),
    )


def redact_frame(frame: Frame, region: Region | None = None) -> Image.Image:
    """Return the frame at its original size, black outside `region` (default: `find_visible_region`)."""
    region = region or find_visible_region(frame)
    crop = _crop_and_redact(frame, region)
    height, width = frame.pixels.shape
    image = Image.new(crop.mode, (width, height))
    image.paste(crop, region[:2])
    return image


def render_preview(frame: Frame, region: Region | None = None, *, max_side: int | None = None) -> Image.Image:
    """Return the redacted crop of `region` with square pixels, downscaled so that no side exceeds `max_side`."""
    crop = _crop_and_redact(frame, region or find_visible_region(frame))
    width = crop.width * max(1, frame.pixel_aspect)
    height = crop.height / min(1, frame.pixel_aspect)
    scale = min(1, max_side / max(width, height)) if max_side else 1
    size = max(1, round(width * scale)), max(1, round(height * scale))
    return crop.resize(size, Image.Resampling.BICUBIC, reducing_gap=3)


def _crop_and_redact(frame: Frame, region: Region) -> Image.Image:
    """Crop to `region` and zero its text rows and columns, since cropping can't remove text between two panes.

    Without tissue there is no field of view to separate from banners and forms, so any text blanks the whole crop.
    """
    x1, y1, x2, y2 = region
    crop = (frame.pixels if frame.rgb is None else frame.rgb)[y1:y2, x1:x2].copy()
    if not frame.has_tissue and may_contain_text(frame.region_pixels):
        crop[:] = 0
        return Image.fromarray(crop)
    text_rows, text_columns = find_text_lines(frame.pixels[y1:y2, x1:x2])
    crop[text_rows] = 0
    crop[:, text_columns] = 0
    return Image.fromarray(crop)
