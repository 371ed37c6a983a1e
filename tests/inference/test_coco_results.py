import json

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmdet_wsal import InputError
from mmdet_wsal.inference.job import infer

CATEGORIES = [{"id": 7, "name": "Malignant"}, {"id": 3, "name": "benign"}]


def write_ground_truth(path, names, categories=CATEGORIES):
    boxes = [(3, [20, 40, 100, 50]), (7, [60, 20, 40, 130])]
    annotations = [
        {"id": i, "image_id": 90 + i, "category_id": category, "bbox": box, "area": 5000, "iscrowd": 0}
        for i, (category, box) in enumerate(boxes, start=1)
    ]
    images = [{"id": 90 + i, "file_name": name} for i, name in enumerate(names, start=1)]
    path.write_text(json.dumps({"info": {}, "images": images, "annotations": annotations, "categories": categories}))
    return path


def test_infer_coco_results_load_with_generated_ids(model, scans, tmp_path):
    infer(model, [scans], tmp_path / "out", coco=True)
    images = COCO(tmp_path / "out/coco-images.json")
    results = images.loadRes(str(tmp_path / "out/coco-results.json"))
    (detection,) = results.imgToAnns[5]
    assert (images.imgs[5]["file_name"], images.cats[detection["category_id"]]["name"]) == ("4.png", "malignant")
    assert detection["bbox"] == pytest.approx([60, 20, 40, 130], abs=4)


@pytest.mark.parametrize("prefix", ["scans/", "", "scans\\"])
def test_infer_coco_ids_results_use_ground_truth_ids(model, scans, tmp_path, prefix):
    path = write_ground_truth(tmp_path / "truth.json", [f"{prefix}0.png", f"{prefix}4.png"])
    assert infer(model, [scans], tmp_path / "out", coco_ids=path).missing_coco_id_count == 5
    ground_truth = COCO(path)
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(str(tmp_path / "out/coco-results.json")), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert evaluation.stats[1] == pytest.approx(1)


@pytest.mark.parametrize(
    ("names", "categories", "message"),
    [
        (["0.png"], CATEGORIES, r"could be 0\.png or more/0\.png"),
        (["other.png"], CATEGORIES, "lists none of the images"),
        (["4.png", "4.png"], CATEGORIES, "twice"),
        (["4.png"], CATEGORIES[:1], 'no category "benign"'),
    ],
)
def test_infer_mismatched_coco_ids_raises_before_writing(model, scans, tmp_path, save, names, categories, message):
    save(scans / "more/0.png")
    with pytest.raises(InputError, match=message):
        infer(model, [scans], tmp_path / "out", coco_ids=write_ground_truth(tmp_path / "truth.json", names, categories))
    assert not (tmp_path / "out").exists()
