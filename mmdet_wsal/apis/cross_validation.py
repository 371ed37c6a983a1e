"""`cross-validate`: train and calibrate one model per fold, and write one pooled report.

The first call stores the folds and the settings in `folds.json`. Later calls, sequential or concurrent, run the
remaining folds.
"""

import hashlib
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from mmdet_wsal.apis.types import Device, Log, StrPath, to_optional_path
from mmdet_wsal.data.records import Dataset
from mmdet_wsal.data.snapshot import pseudonymize_dataset
from mmdet_wsal.data.splits import SPLITS
from mmdet_wsal.data.store import load_dataset, save_dataset
from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.evaluation.calibration.calibrated_model import DEFAULT_SENSITIVITY, check_sensitivity
from mmdet_wsal.evaluation.cohort import select_cohort
from mmdet_wsal.evaluation.folds import Fold, assign_folds, build_fold_dataset
from mmdet_wsal.evaluation.pooling import write_pooled_report
from mmdet_wsal.evaluation.report.builder import Report
from mmdet_wsal.evaluation.report.subgroups import find_column
from mmdet_wsal.evaluation.report.writer import REPORT_FILE_NAMES
from mmdet_wsal.evaluation.scoring import make_subtask_progress
from mmdet_wsal.imaging.hashing import hash_file
from mmdet_wsal.runtime.pipeline import InferenceSettings
from mmdet_wsal.utils.atomic_write import check_output_paths, write_atomic
from mmdet_wsal.utils.dependencies import require_training_dependencies
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.format_version import Versioned, decode_versioned_json
from mmdet_wsal.utils.locking import lock_file
from mmdet_wsal.utils.progress import ProgressCallback, ignore_progress

FORMAT_VERSION = 1
PLAN_FILE = "folds.json"
DATASET_FILE = "dataset.json"  # in each fold's directory
MODEL_FILE = "model.onnx"


class FoldPlan(Versioned, frozen=True):
    id: str
    settings: dict[str, str]  # everything that the results depend on, keyed by its name in error messages
    folds: list[Fold]


def cross_validate(
    dataset_file: StrPath,
    work_dir: StrPath,
    *,
    folds: int = 5,
    fold: int | None = None,
    preset: str | None = None,
    model: StrPath | None = None,
    start_from: StrPath | None = None,
    seed: int | None = None,
    options: Mapping[str, object] | None = None,
    sensitivity: float = DEFAULT_SENSITIVITY,
    by: Sequence[str] = (),
    pixel_size: float | None = None,
    misses: int = 4,
    file_names: bool = False,
    device: Device = "auto",
    overwrite: bool = False,
    log: Log = print,
    progress: ProgressCallback = ignore_progress,
) -> Report | None:
    """Run every unfinished fold, or only `fold` (1-based). Return the pooled report once all folds are finished."""
    require_training_dependencies()
    from mmdet_wsal.plugin.engine.checkpoints import find_start_checkpoint
    from mmdet_wsal.plugin.engine.work_dir import lock_work_dir
    from mmdet_wsal.plugin.export import export_model
    from mmdet_wsal.plugin.training import train_model

    directory = Path(work_dir)
    config = to_optional_path(model)
    start = to_optional_path(start_from)
    _check_folds(folds, fold, overwrite)
    check_sensitivity(sensitivity)
    pixel_size = InferenceSettings(pixel_size).pixel_size
    check_output_paths([directory / PLAN_FILE], overwrite=True, flag="--work-dir")
    dataset = load_dataset(Path(dataset_file))
    scans = select_cohort(dataset, "all", {}, skip_trained=False).scans
    columns = [find_column(scans, name) for name in ([by] if isinstance(by, str) else by)]
    if start:
        _check_no_training_overlap(start, {scan.pixel_hash for scan in scans})
    settings = {
        "dataset, or other labels": _compute_fingerprint(dataset),
        "--folds": str(folds),
        "--seed": str(seed or 0),
        "--preset": str(preset),
        "--model": str(config and hash_file(config)),
        "--from": str(start and hash_file(find_start_checkpoint(start))),
        "--cfg-options": repr(sorted((options or {}).items())),
        "--sensitivity": str(sensitivity),
    }
    plan = _load_or_create_plan(
        directory, settings, lambda: assign_folds(dataset, folds, seed=seed or 0), overwrite=overwrite
    )
    fold_datasets = {
        _get_fold_directory(directory, number): build_fold_dataset(dataset, assignment, seed=seed or 0)
        for number, assignment in enumerate(plan.folds, start=1)
    }

    requested = [(number, run) for number, run in enumerate(fold_datasets, start=1) if fold in (None, number)]
    pending = [(number, run) for number, run in requested if not (run / MODEL_FILE).exists()]
    if finished := [str(number) for number, run in requested if (number, run) not in pending]:
        log(f"Folds done already: {', '.join(finished)}.")
    for index, (number, run) in enumerate(pending):
        fold_data = fold_datasets[run]
        sizes = ", ".join(f"{len(fold_data.split(split))} {split}" for split in SPLITS)
        log(f"Fold {number} of {folds}. Images: {sizes}.")
        with lock_work_dir(run):
            save_dataset(replace(pseudonymize_dataset(fold_data), id=f"{plan.id}-{number}"), run / DATASET_FILE)
            train_model(
                run / DATASET_FILE,
                run,
                preset=preset,
                model=config,
                start_from=start,
                resume=True,
                seed=seed,
                device=device,
                options=options,
                progress=make_subtask_progress(progress, index, len(pending)),
            )
            export_model(run, run / MODEL_FILE, sensitivity=sensitivity, log=log)

    with _lock_plan(directory):
        if remaining := [
            str(number) for number, run in enumerate(fold_datasets, start=1) if not (run / MODEL_FILE).exists()
        ]:
            log(f"Folds still to do: {', '.join(remaining)}. The call that finishes the last one writes the report.")
            return None
        log("Scoring each fold with its own model.")
        return write_pooled_report(
            dataset,
            [(run / MODEL_FILE, fold_data) for run, fold_data in fold_datasets.items()],
            directory,
            dataset_name=Path(dataset_file).name,
            columns=columns,
            pixel_size=pixel_size,
            misses=misses,
            file_names=file_names,
            device=device,
        )


def _check_folds(folds: int, fold: int | None, overwrite: bool) -> None:
    if folds < 2:
        raise InputError(f"--folds {folds} leaves no training data. Give 2 or more.")
    if fold is not None and not 1 <= fold <= folds:
        raise InputError(f"--fold {fold} is out of range: folds are numbered from 1 to {folds}.")
    if fold is not None and overwrite:
        raise InputError("--overwrite discards every fold, so it excludes --fold. Choose another --work-dir.")


def _check_no_training_overlap(start: Path, hashes: set[str]) -> None:
    from mmdet_wsal.plugin.engine.checkpoints import find_start_checkpoint, read_weights

    trained_on = read_weights(find_start_checkpoint(start)).get("meta", {}).get("wsal", {}).get("trained_on", ())
    if overlap := hashes.intersection(trained_on):
        raise InputError(
            f"{start} trained on {len(overlap)} of these images, so every fold's model would have seen its test fold. "
            "Start from a run on other patients, or omit --from."
        )


def _compute_fingerprint(dataset: Dataset) -> str:
    """Hash what the folds are trained and scored on. File paths and the spreadsheet's other columns are excluded."""
    supervision = supervise(dataset)
    records = []
    for scan in dataset.scans:
        target = supervision[scan.id]
        # Hash the boxes as dataset format 2 stored them, so that an earlier release's folds can be resumed.
        boxes = target.is_pseudo or [
            replace(box, outline=(), source="reader" if box.source == "verified" else box.source)
            for box in target.boxes
        ]
        records.append((scan.id, scan.pixel_hash, scan.patient, scan.split, scan.label, target.label, boxes))
    flag_classes = dataset.flag_classes if dataset.flag_class_count > 1 else ()
    patient_level_ids = [scan.id for scan in dataset.scans if scan.label_scope == "patient"]
    content = (dataset.classes, dataset.box_limit, records, *flag_classes, *patient_level_ids)
    return hashlib.sha256(msgspec.json.encode(content)).hexdigest()[:16]


def _load_or_create_plan(
    directory: Path, settings: dict[str, str], make_folds: Callable[[], list[Fold]], *, overwrite: bool
) -> FoldPlan:
    """Return the stored plan if its settings match, or create one. A plan with no trained fold is simply replaced."""
    from mmdet_wsal.plugin.engine.checkpoints import find_latest_checkpoint
    from mmdet_wsal.plugin.engine.work_dir import clear_checkpoints, lock_work_dir

    with _lock_plan(directory):
        stored_plan = _read_plan(directory / PLAN_FILE) if (directory / PLAN_FILE).exists() else None
        runs = [
            _get_fold_directory(directory, number + 1) for number in range(len(stored_plan.folds) if stored_plan else 0)
        ]
        if stored_plan and not overwrite:
            differing = [name for name, value in settings.items() if stored_plan.settings.get(name) != value]
            if not differing:
                return stored_plan
            if any(find_latest_checkpoint(run) or (run / MODEL_FILE).exists() for run in runs):
                raise InputError(
                    f"{directory} began with another {differing[0]}. Repeat its first command, choose another "
                    "--work-dir, or discard its folds with --overwrite."
                )
        plan = FoldPlan(FORMAT_VERSION, secrets.token_hex(8), settings, make_folds())
        new_runs = [_get_fold_directory(directory, number + 1) for number in range(len(runs), len(plan.folds))]
        untracked_paths = [run / name for run in new_runs for name in (DATASET_FILE, MODEL_FILE)]
        untracked_paths += [] if stored_plan else [directory / name for name in REPORT_FILE_NAMES]
        check_output_paths(untracked_paths, overwrite=overwrite, flag="--work-dir")
        for run in filter(Path.exists, [*runs, *(new_runs if overwrite else ())]):
            with lock_work_dir(run):
                clear_checkpoints(run, None)
                for name in (DATASET_FILE, MODEL_FILE):
                    (run / name).unlink(missing_ok=True)
        for name in REPORT_FILE_NAMES:
            (directory / name).unlink(missing_ok=True)
        write_atomic(directory / PLAN_FILE, msgspec.json.encode(plan, order="deterministic"))
        return plan


def _read_plan(path: Path) -> FoldPlan:
    try:
        return decode_versioned_json(path.read_bytes(), FoldPlan, FORMAT_VERSION, path)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path} is corrupt, or not from cross-validate: {error}. Choose another --work-dir."
        ) from error


def _get_fold_directory(directory: Path, number: int) -> Path:
    return directory / f"fold-{number}"


def _lock_plan(directory: Path) -> AbstractContextManager[None]:
    return lock_file(directory / f".{PLAN_FILE}.lock")
