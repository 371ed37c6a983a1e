from math import log

import pytest
import torch

from mmdet_wsal.plugin.models import BestRoILoss, ForegroundWeightedLoss, MostSevereRoILoss

# Benign, malignant and background logits for four RoIs of a benign image. The last RoI is padding, and would
# change every loss if it were not masked.
LOGITS = torch.tensor([[[0.6, 0.1, 0.3], [0.2, 0.7, 0.1], [0.05, 0.05, 0.9], [0.01, 0.98, 0.01]]]).log()
VALID = torch.tensor([[True, True, True, False]])


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (BestRoILoss(), -(2 * log(0.6) + log(0.9)) / 2),
        (MostSevereRoILoss(), -2 * log(0.2)),
        (ForegroundWeightedLoss(), -(0.49 * log(6 / 7) + 0.81 * log(2 / 9) + 0.01 * log(0.5)) / 1.31),
    ],
)
def test_weak_loss_padded_rois_matches_closed_form(loss, expected):
    assert loss(LOGITS, VALID, torch.tensor([0]), torch.tensor([2.0, 0.5])).item() == pytest.approx(expected, rel=1e-5)
