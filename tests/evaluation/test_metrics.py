import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from mmdet_wsal.data.records import NORMAL, Box
from mmdet_wsal.data.supervision import Supervision
from mmdet_wsal.evaluation.metrics import compute_metrics
from mmdet_wsal.runtime.proposals import Proposals, merge_proposals
from mmdet_wsal.utils.box_ops import compute_iou

CLASSES = ("benign", "malignant")
LESION = (0, 0, 100, 100)
BACKGROUND = (200, 200, 300, 300)
MALIGNANT = Supervision("strong", "malignant", (Box(LESION, "malignant", "given"),))


def make_proposals(*rows):
    """Each row is (box, P(benign), P(malignant))."""
    boxes = np.array([box for box, _, _ in rows], np.float32).reshape(-1, 4)
    probabilities = np.array([(b, m, 1 - b - m) for _, b, m in rows], np.float32).reshape(-1, 3)
    return Proposals(boxes, probabilities, np.zeros((len(rows), 1), np.float32), np.zeros(3, np.float32))


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        pytest.param([(LESION, 0.1, 0.8)], (1, 1, 1, 1), id="correct"),
        pytest.param([(LESION, 0.8, 0.1)], (0, 1, 0, 1), id="wrong class"),
        pytest.param([(LESION, 0.1, 0.3)], (1, 1, 0, 0), id="low score"),
        pytest.param([(LESION, 0.9, 0.0), ((2, 2, 100, 100), 0.0, 0.6)], (0, 1, 1, 1), id="both classes"),
        pytest.param([(BACKGROUND, 0.0, 0.9), (LESION, 0.0, 0.8)], (0, 0, 1, 1), id="second rank"),
        pytest.param([((0, 0, 100, 50), 0.0, 0.9)], (0, 0, 0, 0), id="IoU of exactly 0.5"),
        pytest.param([], (0, 0, 0, 0), id="no proposal"),
    ],
)
def test_compute_metrics_single_image_gives_expected_hits(rows, expected):
    metrics = compute_metrics([MALIGNANT], [make_proposals(*rows)], CLASSES)
    assert tuple(metrics[k] for k in ("top1_corloc", "top1_found", "paper_corloc", "lesions_detected")) == expected


def test_compute_metrics_pseudo_boxes_use_only_image_label():
    pseudo = Supervision("strong", "malignant", (Box(LESION, "malignant", "double-prediction"),))
    metrics = compute_metrics(
        [pseudo, Supervision("normal", NORMAL)], [make_proposals((LESION, 0, 0.9)), make_proposals()], CLASSES
    )
    assert {k: v for k, v in metrics.items() if v is not None} == {"image_auc": 0.5, "lesion_auc": 1}


def test_compute_metrics_no_images_are_undefined():
    assert set(compute_metrics([], [], CLASSES).values()) == {None}


def make_coco(images, annotations, classes):
    coco = COCO()
    coco.dataset = {
        "images": [{"id": i} for i in images],
        "categories": [{"id": c} for c in range(len(classes))],
        "annotations": [
            {"id": n, "image_id": i, "category_id": c, "bbox": [x1, y1, x2 - x1, y2 - y1], "score": s}
            | {"area": 1, "iscrowd": 0}
            for n, (i, c, (x1, y1, x2, y2), s) in enumerate(annotations, start=1)
        ],
    }
    coco.createIndex()
    return coco


@pytest.mark.parametrize(("count", "classes"), [(80, CLASSES), (40, ("mass",)), (20, tuple("abcdefghijklmnop"))])
def test_ap50_matches_pycocotools(simulate_predictions, count, classes):
    supervisions, proposals, _ = simulate_predictions(count, classes=classes)
    images = [i for i, supervision in enumerate(supervisions) if supervision.state in ("strong", "normal")]
    gt_annotations = [(i, classes.index(box.label), box.xyxy, 1) for i in images for box in supervisions[i].boxes]
    predicted = []
    for i in images:
        detections = merge_proposals(proposals[i])
        predicted += [
            (i, *row)
            for row in zip(detections.labels.tolist(), detections.boxes.tolist(), detections.scores, strict=True)
        ]
    reference = COCOeval(make_coco(images, gt_annotations, classes), make_coco(images, predicted, classes), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    assert 0 < reference.stats[1] < 1
    assert compute_metrics(supervisions, proposals, classes)["ap50"] == pytest.approx(reference.stats[1], abs=1e-9)


def test_aucs_match_sklearn(simulate_predictions):
    supervisions, proposals, classes = simulate_predictions(150)
    labeled = [(t.label, p) for t, p in zip(supervisions, proposals, strict=True) if t.label]
    labels = np.array([label for label, _ in labeled])
    metrics = compute_metrics(supervisions, proposals, classes)
    malignancy = [softmax(p.image_logits)[1] for _, p in labeled]
    top_box_scores = [merge_proposals(p).scores[0] for _, p in labeled]
    assert metrics["image_auc"] == pytest.approx(roc_auc_score(labels == "malignant", malignancy))
    assert metrics["lesion_auc"] == pytest.approx(roc_auc_score(labels != NORMAL, top_box_scores))


def test_false_boxes_at_85_matches_exhaustive_search(simulate_predictions):
    supervisions, proposals, classes = simulate_predictions(120, seed=3)
    lesion_scores = []
    false_positive_scores = []
    for supervision, detections in zip(supervisions, map(merge_proposals, proposals), strict=True):
        lesion_scores += [
            detections.scores[compute_iou(box.xyxy, detections.boxes)[0] > 0.5].max(initial=-1)
            for box in supervision.boxes
        ]
        false_positive_scores += list(detections.scores) if supervision.label == NORMAL else []
    threshold = max(t for t in lesion_scores if np.mean(np.array(lesion_scores) >= t) >= 0.85)
    expected = (np.array(false_positive_scores) >= threshold).sum() / sum(t.label == NORMAL for t in supervisions)
    assert threshold > 0 and expected > 0
    assert compute_metrics(supervisions, proposals, classes)["false_boxes_at_85"] == pytest.approx(expected)


def test_false_boxes_at_85_unreachable_sensitivity_is_undefined():
    supervisions = [MALIGNANT, Supervision("normal", NORMAL)]
    assert (
        compute_metrics(supervisions, [make_proposals((BACKGROUND, 0, 0.9))] * 2, CLASSES)["false_boxes_at_85"] is None
    )
