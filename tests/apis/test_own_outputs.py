"""Users work in the directory that holds their scans, so the commands' output images end up among the inputs."""

import numpy as np
from PIL import Image
from toy_model import write_toy_model

from mmdet_wsal import Model
from mmdet_wsal.active.selection import select_scans
from mmdet_wsal.data.coco_export import export_coco
from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.data.synthetic import write_phantoms
from mmdet_wsal.importers.prepare import prepare
from mmdet_wsal.inference.job import infer
from mmdet_wsal.labeling.batch_export import export_batch


def test_prepare_with_own_outputs_among_scans_ignores_them(tmp_path):
    write_phantoms(tmp_path, 10, seed=0)
    pixels_12_bit = np.random.default_rng(0).integers(4096, size=(40, 50), dtype=np.uint16)
    Image.fromarray(pixels_12_bit).save(tmp_path / "normal" / "deep.png")
    model = Model.load(write_toy_model(tmp_path / "m.onnx"))
    file = tmp_path / "d.json"
    export_coco(prepare(tmp_path, file, keep_boxes=0).dataset, tmp_path / "coco")
    export_batch(file, tmp_path / "batch", lambda dataset: select_scans(model, dataset, 2, reader="r"), reader="r")
    assert infer(model, [tmp_path], tmp_path / "predictions", overlays=True).frame_count == 11

    before = load_dataset(file)
    again = prepare(tmp_path, file)
    assert again.dataset == before
    directories = [
        case.partition(":")[0] for cases in again.notes.warnings.values() for case in cases if "cli wrote" in case
    ]
    assert directories == ["batch/reader", "coco/converted", "predictions/overlays"]
    assert len(model.predict(tmp_path / "batch" / "reader")) == 2
