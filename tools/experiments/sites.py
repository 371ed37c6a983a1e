"""Evaluate domain adaptation to another site by two-fold cross-validation, as reported in docs/new-hospital.md.

    python -m tools.experiments.sites RUN SITE.json --out DIR [--boxes 10] [--calibrate-only MODEL.onnx]

The site's patients are split into two stratified folds. Each fold in turn is used for fine-tuning and calibration, and
the other for evaluation. The metrics are pooled over both.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Hashable
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from mmdet_wsal import Model, apis
from mmdet_wsal.data.records import Dataset, Split
from mmdet_wsal.data.splits import assign_splits, subsample_boxes
from mmdet_wsal.data.store import load_dataset, save_dataset
from mmdet_wsal.evaluation.cohort import select_cohort
from mmdet_wsal.evaluation.detection import hits
from mmdet_wsal.evaluation.scoring import CohortPredictions, aggregate_predictions
from mmdet_wsal.evaluation.statistics import compute_point_estimate
from mmdet_wsal.plugin.export import export_model

VAL_FRACTION = 0.35  # of the training fold


def make_folds(site: Dataset) -> list[Dataset]:
    patients = defaultdict[str, Counter[Hashable]](Counter)
    for scan in site.scans:
        patients[scan.patient][scan.label] += 1
    fold_assignment = assign_splits(patients, {}, (1, 0, 1), seed=0)
    folds = []
    for fold_split in ("train", "test"):
        fold_patients = {name: labels for name, labels in patients.items() if fold_assignment[name] == fold_split}
        splits: dict[str, Split] = assign_splits(fold_patients, {}, (1 - VAL_FRACTION, VAL_FRACTION, 0), seed=0)
        folds.append(
            replace(site, scans=tuple(replace(scan, split=splits.get(scan.patient, "test")) for scan in site.scans))
        )
    return folds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("site", type=Path, help="a dataset file with all its boxes")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--boxes", type=int, default=0, help="number of training images that keep their boxes")
    parser.add_argument(
        "--calibrate-only", type=Path, metavar="MODEL.onnx", help="calibrate this model instead of fine-tuning"
    )
    args = parser.parse_args()
    fold_predictions = []
    for fold_index, fold in enumerate(make_folds(load_dataset(args.site))):
        dataset_file, work_dir, model_file = (
            args.out / f"half-{fold_index}{suffix}" for suffix in (".json", "", ".onnx")
        )
        if not model_file.exists():
            save_dataset(subsample_boxes(fold, args.boxes, seed=0), dataset_file)
            if args.calibrate_only:
                apis.calibrate(args.calibrate_only, dataset_file, model_file)
            else:
                apis.train(dataset_file, work_dir, start_from=args.run, overwrite=True, options={"val_cfg": None})
                export_model(work_dir, model_file, fp32_only=True)
        model = Model.load(model_file)
        # skip_trained: the same image may be listed under two patients.
        cohort = select_cohort(fold, "test", {"the model": model.card}, skip_trained=True)
        fold_predictions.append(aggregate_predictions(cohort, model.propose_scans(fold, cohort.scans), model.card))
    _print_metrics(CohortPredictions.concatenate(fold_predictions))


def _print_metrics(pooled: CohortPredictions) -> None:
    images = pooled.images
    lesions = [outcome for outcome in pooled.outcomes if outcome.lesions]
    is_severe = images.labels == images.normal_index - 1
    metrics = {
        "AUC": compute_point_estimate(images.get_severe_task().build_ranking().compute_auc, len(is_severe)),
        "accuracy": np.mean((images.probabilities[:, -2] > 0.5) == is_severe),
        "sensitivity": images.flagged[is_severe].mean(),
        "specificity": 1 - images.flagged[~is_severe].mean(),
        **{name: hits(lesions, name).mean() for name in ("top1_corloc", "top1_found") if lesions},
    }
    print(", ".join(f"{name} {value:.3f}" for name, value in metrics.items()))


if __name__ == "__main__":
    main()
