"""`demo`: the whole loop on synthetic phantoms: two rounds of training, with a simulated reader between them."""

from io import BytesIO
from pathlib import Path

from PIL import Image

from mmdet_wsal.active.simulation.timed_reader import SIMULATED_READER, answer_open_queries
from mmdet_wsal.apis.study import DATASET_FILE, StudyResult, run_study
from mmdet_wsal.apis.types import Log, StrPath
from mmdet_wsal.data.records import Dataset
from mmdet_wsal.data.scans import read_scan
from mmdet_wsal.data.splits import subsample_boxes
from mmdet_wsal.data.store import save_dataset, update_dataset
from mmdet_wsal.data.synthetic import write_phantoms
from mmdet_wsal.evaluation.report.builder import Report
from mmdet_wsal.importers.prepare import prepare
from mmdet_wsal.inference.job import infer
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.utils.dependencies import require_training_dependencies
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.visualization.overlays import draw_overlay

PHANTOM_COUNT = 300
INITIAL_BOX_COUNT = 2
READER_MINUTES = 10
MONTAGE_COLUMNS = 4
MONTAGE_ROWS = 2


def run_demo(out: StrPath, *, steps: int, log: Log = print) -> Report:
    """Run two rounds of `steps` steps in the directory `out`. The report compares the second model with the first."""
    require_training_dependencies()
    out = Path(out)
    if out.exists() and any(out.iterdir()):
        raise InputError(f"{out} is not empty. Delete it, or choose another --out.")
    log(
        f"1/4 prepare: {PHANTOM_COUNT} synthetic phantoms, not real scans. "
        f"{INITIAL_BOX_COUNT} train images keep their box."
    )
    write_phantoms(out / "phantoms", PHANTOM_COUNT, seed=0, hard=True)
    fully_annotated = prepare(out / "phantoms", out / "all-boxes.json").dataset
    study = out / "study"
    dataset_file = study / DATASET_FILE
    save_dataset(subsample_boxes(fully_annotated, INITIAL_BOX_COUNT, seed=0), dataset_file)

    def run_round() -> StudyResult:
        # Both rounds train from scratch for the same steps, so that only the answers differ.
        options = {"train_cfg.max_iters": steps, "val_cfg": None, "log_level": "ERROR", "model.canvas": (160, 128)}
        return run_study(
            None,
            study,
            minutes=READER_MINUTES,
            reader=SIMULATED_READER,
            preset="fast",
            options=options | {"model.close_up": 96},
            precision="fp32",
            log=lambda line: None,
        )

    log(f"2/4 run: round 1 trains for {steps} steps, and selects a batch of {READER_MINUTES} minutes.")
    run_round()
    dataset = update_dataset(
        dataset_file, lambda current: answer_open_queries(current, fully_annotated, minutes=READER_MINUTES)
    )
    abstention_count = sum(answer.verdict == "unknown" for answer in dataset.answers)
    log(f"3/4 run: a simulated reader gave {len(dataset.answers)} answers ({abstention_count} abstentions). Round 2.")
    result = run_round()
    log("4/4 infer on the test phantoms.")
    model = Model.load(result.model_file)
    infer(model, [dataset.get_path(scan) for scan in dataset.split("test")], out / "predictions", gallery=True)
    _draw_montage(model, dataset).save(out / "detections.png")
    assert result.report is not None
    return result.report


def _draw_montage(model: Model, dataset: Dataset) -> Image.Image:
    """Tile the overlays of evenly spaced test phantoms, whether or not their detections are correct."""
    test_scans = dataset.split("test")
    scans = test_scans[:: len(test_scans) // (MONTAGE_COLUMNS * MONTAGE_ROWS)][: MONTAGE_COLUMNS * MONTAGE_ROWS]
    width = scans[0].width
    height = scans[0].height
    montage = Image.new("RGB", (MONTAGE_COLUMNS * width, MONTAGE_ROWS * height))
    for index, (scan, prediction) in enumerate(zip(scans, model.predict(map(dataset.get_path, scans)), strict=True)):
        overlay = Image.open(BytesIO(draw_overlay(read_scan(dataset, scan), prediction, dataset.classes)))
        montage.paste(
            overlay.resize((width, height)), (index % MONTAGE_COLUMNS * width, index // MONTAGE_COLUMNS * height)
        )
    return montage
