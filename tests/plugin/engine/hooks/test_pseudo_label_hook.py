import numpy as np
import pytest
from msgspec.structs import replace

from mmdet_wsal.data.records import Answer, Query
from mmdet_wsal.data.store import load_dataset, save_dataset
from mmdet_wsal.plugin.datasets.pseudo_label_store import NO_LABEL
from mmdet_wsal.plugin.engine import WsalRunner
from mmdet_wsal.plugin.engine.hooks.pseudo_label_hook import assign_pseudo_labels, select_top_fraction_per_class


def test_select_top_fraction_unequal_classes_thresholds_each_class():
    scores = np.array([0.9, 0.8, 0.7, 0.6, 0.2, 0.1, 0, 0])
    labels = np.array([0, 0, 0, 0, 1, 1, 2, 2])
    assert np.flatnonzero(select_top_fraction_per_class(scores, labels, 0.5)).tolist() == [0, 1, 4]


def test_assign_pseudo_labels_uncertain_predictions_get_coarser_or_no_label():
    probabilities = np.array([[0.02, 0.95, 0.03], [0.5, 0.47, 0.03], [0.01, 0.01, 0.98], [0.1, 0.5, 0.4]])
    assert assign_pseudo_labels(probabilities, allow_normal=True).tolist() == [1, 3, 2, NO_LABEL]
    assert assign_pseudo_labels(probabilities, allow_normal=False).tolist() == [1, 3, NO_LABEL, NO_LABEL]


def predict_pseudo_boxes(cfg, work_dir):
    """Return the first self-training round's boxes in image pixels, by scan id."""
    cfg.work_dir = str(work_dir)
    runner = WsalRunner.from_cfg(cfg)
    runner.train()
    dataset = runner.train_dataloader.dataset
    return {
        scan.id: tuple(dataset.letterbox_transforms[index].map_to_frame(box)[0].tolist())
        for index, scan in enumerate(dataset.scans)
        if (box := dataset.pseudo_labels.get_box(index)) is not None
    }


@pytest.mark.slow
def test_teacher_box_rejected_by_reader_is_not_kept(make_tiny_config, dataset_file, run, tmp_path):
    options = {
        "load_from": str(run / "iter_20.pth"),
        "train_cfg.max_iters": 1,
        "val_cfg": None,
        "default_hooks.teacher.rounds": [(0, 1)],
    }
    boxes = predict_pseudo_boxes(make_tiny_config(options), tmp_path / "before")
    matching_id, other_id = list(boxes)[:2]
    rejections = {matching_id: boxes[matching_id], other_id: (0, 0, 5, 5)}
    queries = tuple(
        Query(id=str(id_), batch="round-1", scan=id_, asked_at="2027-01-01", reader="r") for id_ in rejections
    )
    answers = tuple(
        Answer(query=str(id_), answered_at="2027-01-01", verdict="rejected", rejected=(box,), reader="r")
        for id_, box in rejections.items()
    )
    save_dataset(replace(load_dataset(dataset_file), queries=queries, answers=answers), tmp_path / "d.json")
    remaining = predict_pseudo_boxes(make_tiny_config(options, tmp_path / "d.json"), tmp_path / "after")
    assert remaining.keys() == boxes.keys() - {matching_id}
