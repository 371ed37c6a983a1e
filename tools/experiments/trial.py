"""Runs one experiment with one seed: subsample the boxes, train, export, and evaluate the exported model."""

import random
import time
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from mmdet_wsal import Model
from mmdet_wsal.active.pseudo_labeling import add_pseudo_labels
from mmdet_wsal.data.records import Dataset, Scan
from mmdet_wsal.data.splits import subsample_boxes
from mmdet_wsal.data.store import load_dataset, save_dataset
from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.evaluation.classification import ClassificationResults
from mmdet_wsal.evaluation.detection import HIT_METRICS, hits
from mmdet_wsal.evaluation.metrics import compute_metrics
from mmdet_wsal.evaluation.outcomes import judge_all
from mmdet_wsal.evaluation.statistics import compute_point_estimate
from mmdet_wsal.runtime.metadata import Calibration, ModelMetadata
from mmdet_wsal.runtime.proposals import Proposals
from mmdet_wsal.utils.atomic_write import write_atomic
from mmdet_wsal.utils.box_ops import compute_iou
from tools.experiments.plan import Experiment


class SplitScores(msgspec.Struct, kw_only=True):
    metrics: dict[str, float | None] = msgspec.field(name="figures")
    hits: dict[str, list[float]]  # per lesion image
    patients: list[str]


class TrialResult(msgspec.Struct):
    seconds: float  # training and export
    splits: dict[str, SplitScores]
    pseudo_boxes: tuple[int, int]  # (added, correct at IoU > 0.5)


def get_result_path(output_directory: Path, experiment: Experiment, seed: int) -> Path:
    return output_directory / experiment.name / f"seed-{seed}" / "result.json"


def run_trial(
    gt_dataset_file: Path, output_directory: Path, experiment: Experiment, seed: int, options: Mapping[str, object]
) -> None:
    from mmdet_wsal.plugin.config.presets import make_config
    from mmdet_wsal.plugin.training import train_and_export

    gt_dataset = _split_by_site(load_dataset(gt_dataset_file), experiment.site)
    directory = get_result_path(output_directory, experiment, seed).parent
    dataset = subsample_boxes(gt_dataset, experiment.boxed_image_count or len(gt_dataset.scans), seed=seed)
    dataset_file = directory / "dataset.json"
    options = {**experiment.options, **options}
    save_dataset(dataset, dataset_file)
    if not experiment.use_weak_images or experiment.labeled_fraction < 1:
        # Use the step count planned for the fully labeled dataset.
        full_cfg = make_config(dataset_file, preset=experiment.preset, options=options)
        options["train_cfg.max_iters"] = full_cfg.train_cfg.max_iters
        save_dataset(_drop_labels(dataset, experiment, seed), dataset_file)
    if experiment.pseudo_label_source:
        source_model = Model.load(
            get_result_path(output_directory, experiment.pseudo_label_source, seed).parent / "run/model.onnx"
        )
        add_pseudo_labels(source_model, dataset_file, rule=experiment.pseudo_label_rule)
    start = time.perf_counter()
    if experiment.time_budget_source:
        from tools.experiments.baseline import train_mmdet_baseline

        budget_seconds = msgspec.json.decode(
            get_result_path(output_directory, experiment.time_budget_source, seed).read_bytes(), type=TrialResult
        ).seconds
        metadata = None
        propose_scans = train_mmdet_baseline(dataset_file, directory / "run", seconds=budget_seconds, seed=seed)
    else:
        preset = experiment.preset
        fp32_only = experiment.fp32_only
        path = train_and_export(
            dataset_file, directory / "run", preset=preset, seed=seed, options=options, fp32_only=fp32_only
        )
        model = Model.load(path)
        metadata = model.card
        propose_scans = model.propose_scans
    seconds = time.perf_counter() - start
    splits = {}
    for split in experiment.splits:
        split_scans = gt_dataset.split(split)
        splits[split] = score_scans(gt_dataset, split_scans, list(propose_scans(gt_dataset, split_scans)), metadata)
    result = TrialResult(seconds, splits, _count_pseudo_boxes(load_dataset(dataset_file), gt_dataset))
    write_atomic(get_result_path(output_directory, experiment, seed), msgspec.json.encode(result))


def _drop_labels(dataset: Dataset, experiment: Experiment, seed: int) -> Dataset:
    supervision = supervise(dataset)
    rng = random.Random(seed)
    scans = (
        replace(scan, label=None)
        if scan.split == "train" and not scan.boxes and rng.random() >= experiment.labeled_fraction
        else scan
        for scan in dataset.scans
        if experiment.use_weak_images or scan.split != "train" or supervision[scan.id].state != "weak"
    )
    return replace(dataset, scans=tuple(scans))


def _split_by_site(gt_dataset: Dataset, site: str | None) -> Dataset:
    """Keep `site`'s train and val splits, and use every image of the other sites as the test split."""
    if site is None:
        return gt_dataset
    source_scans = [scan for scan in gt_dataset.scans if site in Path(scan.path).parts]
    target_scans = [replace(scan, split="test") for scan in gt_dataset.scans if site not in Path(scan.path).parts]
    return replace(gt_dataset, scans=(*(scan for scan in source_scans if scan.split != "test"), *target_scans))


def score_scans(
    gt_dataset: Dataset, scans: list[Scan], proposals: list[Proposals], metadata: ModelMetadata | None
) -> SplitScores:
    """Compute detection metrics and, given `metadata`, calibrated classification metrics for the most severe class."""
    supervision = supervise(gt_dataset)
    targets = [supervision[scan.id] for scan in scans]
    outcomes = judge_all(targets, proposals, gt_dataset.classes, metadata.calibration if metadata else Calibration())
    lesions = [outcome for outcome in outcomes if outcome.lesions]
    classification = ClassificationResults.from_outcomes(outcomes, gt_dataset.classes)
    is_severe = classification.labels == len(gt_dataset.classes) - 1
    classification_metrics = {
        "calibrated_auc": compute_point_estimate(
            classification.get_severe_task().build_ranking().compute_auc, len(outcomes)
        ),
        "sensitivity": float(classification.flagged[is_severe].mean()),
        "specificity": float(1 - classification.flagged[~is_severe].mean()),
    }
    return SplitScores(
        metrics=compute_metrics(targets, proposals, gt_dataset.classes)
        | (classification_metrics if metadata else dict.fromkeys(classification_metrics)),
        hits={name: hits(lesions, name).tolist() for name in HIT_METRICS},
        patients=[scan.patient for scan, target in zip(scans, targets, strict=True) if target.boxes],
    )


def _count_pseudo_boxes(dataset: Dataset, gt_dataset: Dataset) -> tuple[int, int]:
    gt_boxes = {scan.id: [box.xyxy for box in scan.boxes] for scan in gt_dataset.scans}
    added = [(scan.id, box) for scan in dataset.scans for box in scan.boxes if box.source == "double-prediction"]
    return len(added), sum(bool((compute_iou(box.xyxy, gt_boxes[scan]) > 0.5).any()) for scan, box in added)
