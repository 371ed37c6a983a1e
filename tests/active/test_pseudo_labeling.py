import numpy as np
import pytest
from msgspec.structs import replace
from toy_model import write_toy_model

from mmdet_wsal import Model
from mmdet_wsal.active.pseudo_labeling import add_pseudo_labels, find_double_prediction_box, find_uncertain_class_box
from mmdet_wsal.data.records import Answer, Box, Dataset, Query, Scan
from mmdet_wsal.data.store import load_dataset, save_dataset
from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.runtime.proposals import Proposals
from mmdet_wsal.utils.errors import InputError

BENIGN = (0.7, 0.2, 0.1)
MALIGNANT = (0.2, 0.7, 0.1)


def make_proposals(*rows):
    boxes, probabilities = (np.float32(column) for column in zip(*rows, strict=True))
    return Proposals(boxes, probabilities, np.zeros((len(rows), 1), np.float32), np.zeros(3, np.float32))


def test_find_double_prediction_box_several_pairs_returns_image_class_box_of_highest_iou_pair():
    proposals = make_proposals(
        ((0, 0, 10, 10), BENIGN), ((0, 0, 10, 16), MALIGNANT), ((50, 0, 60, 10), BENIGN), ((50, 0, 60, 11), MALIGNANT)
    )
    assert find_double_prediction_box(proposals, 1) == (50, 0, 60, 11)
    assert find_double_prediction_box(proposals, 0) == (50, 0, 60, 10)


@pytest.mark.parametrize(
    "other",
    [((0, 0, 10, 11), MALIGNANT), ((0, 0, 10, 20), BENIGN), ((0, 0, 10, 11), (0.5, 0.2, 0.3))],
    ids=["same class", "IoU of one half", "score of one half"],
)
def test_find_double_prediction_box_no_qualifying_pair_returns_none(other):
    assert find_double_prediction_box(make_proposals(((0, 0, 10, 10), MALIGNANT), other), 1) is None


@pytest.mark.parametrize(
    ("probabilities", "expects_box"),
    [((0.9, 0.05, 0.05), True), ((0.3, 0.6, 0.1), True), ((0.05, 0.9, 0.05), False), ((0.3, 0.3, 0.4), False)],
    ids=["wrong class", "uncertain class", "correct class", "low lesion score"],
)
def test_find_uncertain_class_box_confident_lesion_returns_box_unless_class_is_confident(probabilities, expects_box):
    proposals = make_proposals(((50, 0, 60, 10), (0.1, 0.1, 0.8)), ((0, 0, 10, 10), probabilities))
    assert find_uncertain_class_box(proposals, 1) == ((0, 0, 10, 10) if expects_box else None)


@pytest.fixture
def model_and_dataset_file(tmp_path, monkeypatch):
    """A model that predicts one lesion with both classes on every image, and a dataset file."""
    gt_boxes = (Box((1, 1, 5, 5), "benign", "given"),)
    overrides = [
        {},
        {"label": "benign"},
        {"split": "val"},
        {"split": "test"},
        {"boxes": gt_boxes},
        {"frames": 3},
        {},
        {},
    ]
    base = Scan(id=0, path="a.png", width=64, height=64, pixel_hash="h", patient="p", split="train", label="malignant")
    dataset = Dataset(
        id="d",
        root=tmp_path,
        classes=("benign", "malignant"),
        scans=tuple(replace(base, id=scan_id, **fields) for scan_id, fields in enumerate(overrides)),
        queries=tuple(Query(id=f"q{scan}", batch="b", scan=scan, reader="r", asked_at="t") for scan in (6, 7)),
        answers=(
            Answer(query="q6", reader="r", answered_at="t", verdict="no-lesion"),
            Answer(query="q7", reader="r", answered_at="t", verdict="unknown"),
        ),
    )
    save_dataset(dataset, tmp_path / "d.json")
    write_toy_model(tmp_path / "m.onnx")
    double_prediction = make_proposals(((0, 0, 10, 10), BENIGN), ((0, 0, 10, 12), MALIGNANT))
    monkeypatch.setattr(Model, "propose_scans", lambda self, dataset, scans, progress: [double_prediction] * len(scans))
    return Model.load(tmp_path / "m.onnx"), tmp_path / "d.json"


def get_pseudo_boxed_ids(path):
    return [
        scan for scan, target in supervise(load_dataset(path)).items() if target.state == "strong" and target.is_pseudo
    ]


@pytest.mark.slow
def test_add_pseudo_labels_mixed_dataset_boxes_only_weak_train_images_reversibly(model_and_dataset_file, cli):
    model, path = model_and_dataset_file
    before = path.read_bytes()
    assert add_pseudo_labels(model, path).box_count == 2
    assert get_pseudo_boxed_ids(path) == [0, 7]
    add_pseudo_labels(model, path, classes=["benign", "malignant"])
    assert get_pseudo_boxed_ids(path) == [0, 1, 7]
    assert load_dataset(path).scans[0].boxes == (Box((0, 0, 10, 12), "malignant", "double-prediction", model.card.id),)
    assert "Removed 3" in cli("pseudo-label", "--undo", path).stdout
    assert path.read_bytes() == before


def test_add_pseudo_labels_doubt_rule_defaults_to_all_classes(model_and_dataset_file):
    model, path = model_and_dataset_file
    add_pseudo_labels(model, path, rule="doubt", classes=["benign"])
    assert get_pseudo_boxed_ids(path) == [1]
    add_pseudo_labels(model, path, rule="doubt")
    assert get_pseudo_boxed_ids(path) == [0, 1, 7]


def test_add_pseudo_labels_unknown_class_raises(model_and_dataset_file):
    with pytest.raises(InputError, match='"bening" is not one of'):
        add_pseudo_labels(*model_and_dataset_file, classes=["bening"])
