import pytest
import torch
from torchvision.ops import box_iou, nms, roi_align

from mmdet_wsal.plugin.models.box_ops import (
    compute_pairwise_iou,
    decode_boxes,
    encode_boxes,
    pool_rois,
    select_topk_after_nms,
)


def make_random_boxes(seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    top_left = torch.rand(*shape, 2, generator=generator) * 10 + 1
    return torch.cat([top_left, top_left + 1 + torch.rand(*shape, 2, generator=generator) * 7], -1)


def test_pairwise_iou_random_boxes_matches_torchvision():
    boxes_a = make_random_boxes(0, 2, 9)
    boxes_b = make_random_boxes(1, 2, 5)
    torch.testing.assert_close(compute_pairwise_iou(boxes_a, boxes_b)[1], box_iou(boxes_a[1], boxes_b[1]))


def test_decode_boxes_after_encode_restores_boxes():
    references = make_random_boxes(0, 2, 9)
    boxes = make_random_boxes(1, 2, 9)
    torch.testing.assert_close(decode_boxes(references, encode_boxes(references, boxes), (100, 100)), boxes)


@pytest.mark.parametrize("seed", range(10))
def test_nms_random_boxes_matches_greedy_nms(seed):
    boxes = make_random_boxes(seed, 3, 96)
    kept, valid = select_topk_after_nms(boxes, 0.5, 96)
    for index in range(3):
        expected = boxes[index][nms(boxes[index], torch.arange(96.0, 0, -1), 0.5)]
        assert torch.equal(kept[index][valid[index]], expected)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_pool_rois_random_features_matches_densely_sampled_roi_align(requires_grad):
    features = torch.randn(2, 3, 20, 22, generator=torch.Generator().manual_seed(0)).requires_grad_(requires_grad)
    boxes = make_random_boxes(0, 2, 4)
    expected = roi_align(features, list(boxes), 7, sampling_ratio=40, aligned=True).permute(0, 2, 3, 1)
    torch.testing.assert_close(pool_rois(features, boxes, 7), expected.reshape(2, 4, -1), atol=2e-3, rtol=0)
