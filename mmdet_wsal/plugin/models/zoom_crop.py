"""The geometry of the crop pass: a zoomed, horizontally flipped crop around one box per image."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from mmdet_wsal.plugin.models.box_ops import compute_cell_centers, get_center_and_size, make_constant

INPUT_SCALE = 2  # crops are sampled from images of this many times the canvas size
# Fractions of the crop's side:
LESION_FRACTION = 0.4  # the target for the box's geometric-mean side
MAX_BOX_FRACTION = 0.85  # the limit for its longer side, which leaves context around an elongated lesion
MAX_SHIFT_FRACTION = 0.15  # the limit for the center's jitter in training


def get_input_size(canvas: Sequence[int], *, high_resolution: bool) -> tuple[int, int]:
    """Return the (width, height) of the input images: `canvas`, times `INPUT_SCALE` if `high_resolution`."""
    scale = INPUT_SCALE if high_resolution else 1
    return canvas[0] * scale, canvas[1] * scale


class ZoomCrop:
    """One crop per image, centered on `boxes` (B, 1, 4) and shifted to stay inside the canvas where possible.

    Args:
        size: The crop's output (width, height).
        max_zoom: The maximum number of crop pixels per canvas pixel.
        jitter: (B, 1, 1), the maximum random change of log(zoom). If given, the center is jittered too.
    """

    def __init__(
        self, boxes: Tensor, canvas: Sequence[int], size: Sequence[int], max_zoom: float, jitter: Tensor | None = None
    ) -> None:
        self.shape = size
        self.size = make_constant(size, boxes)
        self.canvas = make_constant(canvas, boxes)
        center, box_size = get_center_and_size(boxes)
        width, height = (box_size / self.size).split(1, -1)
        zoom = torch.minimum(LESION_FRACTION / (width * height).sqrt(), MAX_BOX_FRACTION / torch.maximum(width, height))
        min_zoom = min(size[0] / canvas[0], size[1] / canvas[1])  # the crop covers the whole canvas
        zoom = zoom.clamp(min_zoom, max(min_zoom, max_zoom))
        if jitter is not None:
            zoom = (zoom * (jitter * torch.empty_like(zoom).uniform_(-1, 1)).exp()).clamp(min_zoom, 1.25 * max_zoom)
            shift = torch.empty_like(center).uniform_(-MAX_SHIFT_FRACTION, MAX_SHIFT_FRACTION)
            center = center + shift * self.size / zoom
        half_extent = torch.minimum(self.size / zoom, self.canvas) / 2
        self.center = torch.minimum(torch.maximum(center, half_extent), self.canvas - half_extent)
        self.scale = zoom * make_constant([-1, 1], boxes)  # the negative x scale flips the crop

    @property
    def window(self) -> Tensor:
        """(B, 1, 4), the region of the canvas that each crop covers."""
        half_extent = self.size / (2 * self.scale.abs())
        return torch.cat([self.center - half_extent, self.center + half_extent], -1)

    def crop_images(self, images: Tensor) -> Tensor:
        """Sample the crops from (B, D, H, W) `images` that cover the canvas at any resolution."""
        width, height = self.shape
        coordinates = F.pad(compute_cell_centers((height, width), 1, images.device) - self.size / 2, (0, 1), value=1)
        linear_part = make_constant([[2, 0], [0, 2]], images) / (self.scale * self.canvas)
        # Use one matmul in homogeneous coordinates: ONNX Runtime broadcasts slowly over a last axis of size 2.
        with torch.autocast(images.device.type, enabled=False):
            grid = coordinates @ torch.cat([linear_part, 2 * self.center / self.canvas - 1], 1)
        return F.grid_sample(images, grid.view(-1, height, width, 2), padding_mode="border", align_corners=False)

    def map_boxes_to_crop(self, boxes: Tensor) -> Tensor:
        """Map (B, K, 4) boxes from canvas pixels to crop pixels, without clipping."""
        return _sort_corners(*((corner - self.center) * self.scale + self.size / 2 for corner in boxes.split(2, -1)))

    def map_boxes_from_crop(self, boxes: Tensor) -> Tensor:
        """The inverse of `map_boxes_to_crop`."""
        return _sort_corners(*((corner - self.size / 2) / self.scale + self.center for corner in boxes.split(2, -1)))


def _sort_corners(first: Tensor, second: Tensor) -> Tensor:
    """Restore x1 <= x2 after the flip."""
    return torch.cat([torch.minimum(first, second), torch.maximum(first, second)], -1)
