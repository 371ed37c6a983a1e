import pytest
import torch

from mmdet_wsal.plugin.models.class_activation import fit_boxes_to_activations


def test_fit_boxes_to_activations_two_modes_returns_box_on_stronger():
    activations = torch.zeros(1, 20, 30)
    activations[0, 4:8, 20:24] = 1
    activations[0, 15, 3] = 3
    assert fit_boxes_to_activations(activations, 10)[0, 0].tolist() == pytest.approx([200, 40, 240, 80], abs=4)


def test_fit_boxes_to_activations_empty_map_returns_finite_box():
    ((x1, y1, x2, y2),) = fit_boxes_to_activations(torch.zeros(1, 10, 14), 14)[0].tolist()
    assert 0 <= x1 < x2 <= 196 and 0 <= y1 < y2 <= 140
