import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmdet_wsal.utils.box_ops import apply_nms, compute_iou

box_strategy = st.tuples(*[st.integers(0, 8)] * 4).map(lambda b: (b[0], b[1], b[0] + b[2], b[1] + b[3]))


def get_covered_pixels(box):
    return {(x, y) for x in range(box[0], box[2]) for y in range(box[1], box[3])}


@given(st.lists(box_strategy, max_size=4), st.lists(box_strategy, max_size=4))
def test_compute_iou_integer_boxes_matches_pixel_count(first, second):
    expected = [
        len(get_covered_pixels(a) & get_covered_pixels(b)) / max(1, len(get_covered_pixels(a) | get_covered_pixels(b)))
        for a in first
        for b in second
    ]
    assert compute_iou(first, second).shape == (len(first), len(second))
    assert compute_iou(first, second).ravel() == pytest.approx(expected)


@given(st.lists(box_strategy, max_size=8), st.floats(0.1, 0.9))
def test_apply_nms_keeps_boxes_without_higher_scoring_overlap(boxes, threshold):
    scores = np.random.default_rng(0).random(len(boxes))
    kept = apply_nms(np.reshape(boxes, (-1, 4)).astype(float), scores, threshold)
    assert kept == sorted(kept, key=lambda index: -scores[index])
    for index, candidate in enumerate(boxes):
        higher_scoring = [boxes[other] for other in kept if scores[other] > scores[index]]
        assert (index in kept) != (compute_iou(candidate, higher_scoring) > threshold).any()
