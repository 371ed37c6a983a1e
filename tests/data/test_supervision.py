from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmdet_wsal.data.records import Answer, Box, Dataset, Query, Scan
from mmdet_wsal.data.snapshot import pseudonymize_dataset
from mmdet_wsal.data.supervision import supervise

B, M = CLASSES = ("benign", "malignant")


def supervise_scan(label, *, given=(), pseudo=(), answers=(), frames=1, retracted=None):
    """Each of `answers` is an answer type, or a list of the classes of the reader's boxes."""
    boxes = [Box((0, 0, 9, 9), name, "given") for name in given]
    boxes += [Box((0, 0, 9, 9), name, "double-prediction") for name in pseudo]
    scan = Scan(
        id=1,
        path="",
        frames=frames,
        width=9,
        height=9,
        pixel_hash="",
        patient="",
        split="train",
        label=label,
        boxes=tuple(boxes),
    )
    records = tuple(
        Answer(
            query="q",
            reader="r",
            answered_at="",
            verdict=answer if isinstance(answer, str) else "lesion",
            boxes=() if isinstance(answer, str) else tuple(Box((0, 0, 9, 9), name, "reader") for name in answer),
            retracted_at=retracted,
        )
        for answer in answers
    )
    query = Query(id="q", batch="", scan=1, reader="r", asked_at="")
    return supervise(Dataset(id="", root=Path(), classes=CLASSES, scans=(scan,), queries=(query,), answers=records))[1]


@pytest.mark.parametrize(
    ("label", "annotations", "expected"),
    [
        (None, {}, ("unlabelled", None, [], False)),
        (B, {}, ("weak", B, [], False)),
        ("normal", {}, ("normal", "normal", [], False)),
        (None, {"given": [B, M]}, ("strong", M, [B, M], False)),
        (M, {"given": [B]}, ("weak", M, [], True)),
        (B, {"given": [M]}, ("strong", B, [B], True)),
        (M, {"answers": [[B]]}, ("strong", M, [M], True)),
        (M, {"answers": [[B, B]]}, ("weak", M, [], True)),
        (M, {"answers": ["no-lesion"]}, ("weak", M, [], True)),
        (None, {"answers": ["no-lesion"]}, ("normal", "normal", [], False)),
        (None, {"answers": [[M], [B], "unknown"]}, ("strong", B, [B], False)),
        (B, {"answers": [[B]], "retracted": "now"}, ("weak", B, [], False)),
        (M, {"pseudo": [M]}, ("strong", M, [M], False)),
        (B, {"pseudo": [M]}, ("weak", B, [], False)),
        (M, {"frames": 9}, ("unlabelled", None, [], False)),
        (M, {"frames": 9, "answers": ["no-lesion"]}, ("normal", "normal", [], False)),
        (M, {"frames": 9, "answers": [[B]]}, ("strong", B, [B], False)),
        (M, {"frames": 9, "answers": [[B, B]]}, ("strong", B, [B, B], False)),
        (B, {"frames": 9, "answers": [[M]]}, ("strong", B, [B], True)),
        (M, {"frames": 9, "answers": [[None]]}, ("strong", None, [None], False)),
        (None, {"given": [None]}, ("strong", None, [None], False)),
        (None, {"given": [B, None]}, ("strong", None, [B, None], False)),
        (None, {"given": [M, None]}, ("strong", M, [M, None], False)),
        (M, {"given": [None]}, ("strong", M, [M], False)),
        (M, {"answers": [[B, None]]}, ("strong", M, [B, None], False)),
        (B, {"answers": [[M, None]]}, ("strong", B, [B, None], True)),
        ("normal", {"answers": [[None]]}, ("normal", "normal", [], True)),
    ],
)
def test_supervise_for_each_annotation_combination_returns_expected_state(label, annotations, expected):
    supervision = supervise_scan(label, **annotations)
    assert (
        supervision.state,
        supervision.label,
        [box.label for box in supervision.boxes],
        bool(supervision.conflict),
    ) == expected


classes = st.lists(st.sampled_from([*CLASSES, None]), max_size=2)
answers = st.lists(st.sampled_from(["no-lesion", "unknown"]) | st.sampled_from([[B], [M], [B, B], [B, M]]), max_size=3)


@given(st.sampled_from([*CLASSES, "normal", None]), classes, classes, answers)
def test_supervise_for_any_input_keeps_pathology_and_prefers_ground_truth(label, given, pseudo, answers):
    supervision = supervise_scan(label, given=given, pseudo=pseudo, answers=answers)
    assert label in (None, supervision.label)
    assert bool(supervision.boxes) == (supervision.state == "strong")
    if supervision.boxes and all(box.label for box in supervision.boxes):
        assert max((box.label for box in supervision.boxes), key=CLASSES.index) == supervision.label
    if given or any(answer != "unknown" for answer in answers):
        assert not supervision.is_pseudo


def make_scan(scan_id=1, **fields):
    defaults = {"path": f"{scan_id}.png", "patient": "P1", "split": "train", "label": M}
    return Scan(id=scan_id, width=100, height=80, pixel_hash="", **defaults | fields)


def supervise_answer(scan, query_fields, **answer_fields):
    query = Query(id="q", batch="", scan=scan.id, reader="r", asked_at="", **query_fields)
    answer = Answer(query="q", reader="r", answered_at="", **answer_fields)
    dataset = Dataset(id="", root=Path(), classes=CLASSES, scans=(scan,), queries=(query,), answers=(answer,))
    return supervise(dataset)[scan.id]


@pytest.mark.parametrize(
    ("xyxy", "expected"),
    [((10, 10, 40, 40), True), ((10.4, 9.6, 40, 40), True), ((60, 10, 90, 40), True), ((10, 10, 43, 40), False)],
)
def test_supervise_with_box_equal_to_suggestion_marks_it_verified(xyxy, expected):
    query_fields = {
        "suggestion": Box((10, 10, 40, 40), M, "suggestion"),
        "alternatives": (Box((60, 10, 99, 40), M, "suggestion"),),
        "region": (0, 0, 90, 80),
    }
    supervision = supervise_answer(make_scan(), query_fields, verdict="lesion", boxes=(Box(xyxy, B, "reader"),))
    assert (supervision.state, supervision.label, supervision.is_verified) == ("strong", M, expected)


@pytest.mark.parametrize(
    ("scan_fields", "expected_state"),
    [
        ({}, "weak"),
        ({"label": None}, "unlabelled"),
        ({"boxes": (Box((10, 10, 40, 40), M, "given"),)}, "strong"),
        ({"boxes": (Box((50, 10, 80, 40), M, "double-prediction"),)}, "strong"),
        ({"boxes": (Box((10, 10, 41, 40), M, "double-prediction"),)}, "weak"),
    ],
)
def test_supervise_with_rejection_drops_only_matching_pseudo_box(scan_fields, expected_state):
    supervision = supervise_answer(make_scan(**scan_fields), {}, verdict="rejected", rejected=((10, 10, 40, 40),))
    assert (supervision.state, supervision.conflict) == (expected_state, None)
    assert supervision.rejected_boxes == ((10, 10, 40, 40),)


def test_supervise_with_clip_and_patient_labels_assigns_stable_bags():
    scans = (
        *(make_scan(scan_id, path="a.avi", frames=2, frame=scan_id - 1) for scan_id in (1, 2)),
        *(make_scan(scan_id, label_scope="patient") for scan_id in (3, 4)),
        make_scan(5, label_scope="patient", patient="P2", label=B),
        make_scan(6, label_scope="patient", boxes=(Box((0, 0, 9, 9), B, "given"),)),
        make_scan(7, label_scope="patient", patient="P3", label="normal"),
    )
    dataset = Dataset(id="", root=Path(), classes=CLASSES, scans=scans)
    supervision = supervise(dataset)
    bags = [item.bag for item in supervision.values()]
    assert [bags.index(bag) for bag in bags] == [0, 0, 2, 2, 4, 5, 5]
    assert [(item.state, item.label, item.bag_label) for item in supervision.values()] == [
        *[("unlabelled", None, M)] * 4,
        ("unlabelled", None, B),
        ("strong", B, None),
        ("normal", "normal", None),
    ]
    assert supervise(pseudonymize_dataset(dataset)) == supervision
