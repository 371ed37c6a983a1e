"""Batched box operations with static output shapes."""

from collections.abc import Sequence

import torch
from torch import Tensor

MAX_LOG_SCALE = 4.0  # clamps the size deltas, so that exp() cannot overflow


def make_constant(values: Sequence[object], like: Tensor) -> Tensor:
    """Return a float32 tensor on the device of `like`. Unlike `new_tensor`, this does not synchronize with the GPU."""
    return torch.tensor(values, dtype=torch.float32).to(like.device, non_blocking=True)


def compute_pairwise_iou(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Return the (B, N, M) IoUs of (B, N, 4) and (B, M, 4) boxes."""
    ax1, ay1, ax2, ay2 = boxes_a.unsqueeze(2).unbind(-1)
    bx1, by1, bx2, by2 = boxes_b.unsqueeze(1).unbind(-1)
    width = (torch.minimum(ax2, bx2) - torch.maximum(ax1, bx1)).relu()
    height = (torch.minimum(ay2, by2) - torch.maximum(ay1, by1)).relu()
    intersection = width * height
    union = compute_area(boxes_a).unsqueeze(2) + 1e-6 + compute_area(boxes_b).unsqueeze(1) - intersection
    return intersection / union


def compute_area(boxes: Tensor) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(-1)
    return (x2 - x1) * (y2 - y1)


def get_center_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return (x, y) and (width, height), each (..., 2). Sizes are at least 1 pixel."""
    top_left = boxes[..., :2]
    bottom_right = boxes[..., 2:]
    return (top_left + bottom_right) / 2, (bottom_right - top_left).clamp(min=1)


def encode_boxes(references: Tensor, boxes: Tensor) -> Tensor:
    """Return the R-CNN deltas (dx, dy, log dw, log dh) from `references` to `boxes`."""
    reference_center, reference_size = get_center_and_size(references)
    center, size = get_center_and_size(boxes)
    return torch.cat([(center - reference_center) / reference_size, (size / reference_size).log()], -1)


def decode_boxes(references: Tensor, deltas: Tensor, canvas: Sequence[int]) -> Tensor:
    """Apply `deltas` to `references`, and clip the result to `canvas`."""
    center, size = get_center_and_size(references)
    center = center + deltas[..., :2] * size
    half_size = size * deltas[..., 2:].clamp(max=MAX_LOG_SCALE).exp() / 2
    return clip_boxes(torch.cat([center - half_size, center + half_size], -1), canvas)


def clip_boxes(boxes: Tensor, canvas: Sequence[int]) -> Tensor:
    return torch.minimum(boxes.relu(), make_constant([*canvas, *canvas], boxes))


def compute_cell_centers(shape: Sequence[int], stride: float, device: torch.device) -> Tensor:
    """Return the (H * W, 2) pixel coordinates (x, y) of the cells of an (H, W) feature map, in row-major order."""
    ys, xs = (torch.arange(int(side), device=device) + 0.5 for side in shape)
    return torch.stack(torch.meshgrid(ys, xs, indexing="ij")[::-1], -1).reshape(-1, 2) * stride


def gather_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """Index (B, N, D) `rows` with (B, K) `indices` to give (B, K, D)."""
    return rows.gather(1, indices.unsqueeze(-1).expand(-1, -1, rows.shape[-1]))


def compute_nms_mask(boxes: Tensor, iou_threshold: float) -> Tensor:
    """Return a (B, N) float mask of the boxes that NMS keeps. `boxes` must be sorted by descending score.

    This is Cluster-NMS with five iterations: in each, the boxes kept so far suppress lower-ranked ones. It converges
    to greedy NMS, and after an odd number of iterations no two kept boxes overlap by more than `iou_threshold`.
    """
    rank = torch.arange(int(boxes.shape[1]), device=boxes.device)
    suppresses = ((compute_pairwise_iou(boxes, boxes) > iou_threshold) & (rank[:, None] < rank)).float()
    keep_mask = 1 - suppresses.amax(1)
    for _ in range(4):
        keep_mask = 1 - (keep_mask.unsqueeze(1) @ suppresses).squeeze(1).clamp(max=1)
    return keep_mask


def select_topk_after_nms(boxes: Tensor, iou_threshold: float, max_count: int) -> tuple[Tensor, Tensor]:
    """Return the first `max_count` boxes that NMS keeps, padded to (B, K, 4), and their (B, K) validity mask."""
    box_count = int(boxes.shape[1])
    priority = torch.arange(box_count, 0, -1, device=boxes.device)
    top = (compute_nms_mask(boxes, iou_threshold).float() * 2 * box_count + priority).topk(min(max_count, box_count))
    return gather_rows(boxes, top.indices), top.values > box_count


def pool_rois(features: Tensor, boxes: Tensor, bin_count: int) -> Tensor:
    """Precise RoI pooling: the exact mean of the bilinear surface in each bin, or RoIAlign with infinite samples.

    Maps (B, D, H, W) features and (B, K, 4) boxes in feature cells to (B, K, bin_count * bin_count * D).
    Bilinear weights are separable, so the forward and backward passes are two matrix products each.
    """
    if features.requires_grad and features.is_cpu and len(features) > 1:
        # Pool per image: a whole batch's intermediate tensor exceeds the CPU cache and takes ten times as long.
        per_image = zip(features.split(1), boxes.split(1), strict=True)
        return torch.cat([pool_rois(*inputs, bin_count) for inputs in per_image])
    _, channels, height, width = map(int, features.shape)
    box_count = int(boxes.shape[1])
    x_weights = _compute_bin_weights(boxes[..., 0], boxes[..., 2], bin_count, width)
    y_weights = _compute_bin_weights(boxes[..., 1], boxes[..., 3], bin_count, height)
    rows = y_weights.flatten(1, 2) @ features.permute(0, 2, 3, 1).flatten(2)
    rows = rows.reshape(-1, box_count, bin_count, width, channels)
    return (x_weights.unsqueeze(2) @ rows).flatten(2)


def _compute_bin_weights(start: Tensor, end: Tensor, bin_count: int, cell_count: int) -> Tensor:
    """Return (B, K, bin_count, cell_count): the mean of each cell's triangular kernel over each bin, on one axis."""
    bin_size = ((end - start) / bin_count).clamp(min=1e-2)[..., None, None]
    edges = start[..., None, None] + bin_size * torch.arange(bin_count + 1, device=start.device)[:, None]
    offset = (edges - (torch.arange(cell_count, device=start.device) + 0.5)).clamp(-1, 1)
    integral = offset - offset * offset.abs() / 2
    return (integral[:, :, 1:] - integral[:, :, :-1]) / bin_size
