"""Rough lesion boxes from a class activation map, for training without any ground-truth box."""

import torch
from torch import Tensor

from mmdet_wsal.plugin.models.box_ops import compute_cell_centers, gather_rows

WINDOW_FRACTION = 0.15  # the standard deviation of the mean-shift window, relative to the map's shorter side
MEAN_SHIFT_ITERATIONS = 3
RADIUS_IN_STANDARD_DEVIATIONS = 2  # exact for a uniform ellipse


def fit_boxes_to_activations(activations: Tensor, stride: float) -> Tensor:
    """Return one (B, 1, 4) box around the strongest mode of each non-negative (B, H, W) map of cell size `stride`."""
    centers = compute_cell_centers(activations.shape[1:], stride, activations.device)
    window_variance = (WINDOW_FRACTION * stride * min(activations.shape[1:])) ** 2
    mass = activations.flatten(1) + 1e-9
    windows = (-(centers[:, None] - centers).square().sum(-1) / (2 * window_variance)).exp()
    center = gather_rows(centers.expand(len(mass), -1, -1), (mass @ windows).argmax(1, keepdim=True))
    for _ in range(MEAN_SHIFT_ITERATIONS):
        weights = mass * (-(centers - center).square().sum(-1) / (4 * window_variance)).exp()
        weights = (weights / weights.sum(1, keepdim=True))[:, None]
        center = weights @ centers.expand(len(mass), -1, -1)
    # A cell's own extent adds the variance of a uniform distribution.
    radius = RADIUS_IN_STANDARD_DEVIATIONS * (weights @ (centers - center).square() + stride**2 / 12).sqrt()
    return torch.cat([center - radius, center + radius], -1)
