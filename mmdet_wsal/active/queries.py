"""`select-queries`: select scans from a dataset file, and export them as a labeling batch."""

import math
from os import PathLike
from pathlib import Path
from typing import Literal

from mmdet_wsal.active.selection import select_scans
from mmdet_wsal.active.time_budget import TimeBudget
from mmdet_wsal.data.records import Dataset
from mmdet_wsal.labeling.batch_export import BatchExportResult, export_batch
from mmdet_wsal.labeling.query_log import DEFAULT_READER
from mmdet_wsal.labeling.reader_pace import estimate_reader_pace
from mmdet_wsal.labeling.selected_query import SelectedQuery
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.progress import ProgressCallback, ignore_progress

DEFAULT_QUERY_COUNT = 50


def select_queries(
    dataset: str | PathLike[str],
    out: str | PathLike[str],
    *,
    model: Model | str | PathLike[str] | None = None,
    n: int | None = None,
    minutes: float | None = None,
    verify: bool = True,
    strategy: str | None = None,
    reader: str = DEFAULT_READER,
    split: Literal["train", "val", "test"] = "train",
    per_patient: int | None = None,
    seed: int = 0,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    progress: ProgressCallback = ignore_progress,
) -> BatchExportResult:
    """Select images for `reader`, write them to the new directory `out`, and log them in the dataset file.

    The batch has up to `n` images to draw on (default: 50), or fills `minutes` at the reader's pace. With `minutes`,
    the reader first verifies the model's boxes, unless `verify` is False. Without a `model`, the batch is stratified by
    class and patient, and has no suggested boxes.
    """
    if minutes is not None and n is not None:
        raise InputError("-n and --minutes both set the batch size. Pass only one.")
    if minutes is not None and not 0 < minutes < math.inf:
        raise InputError(f"--minutes must be finite and above 0; got {minutes:g}.")
    _check_options(n, reader, split, per_patient, seed)
    if isinstance(model, str | PathLike):
        model = Model.load(model, device=device)
    elif device not in ("auto", model and model.device):
        cause = f"the model is loaded on {model.device}" if model else "there is no model to run"
        raise InputError(f"--device {device} cannot be applied: {cause}. Omit --device.")
    dataset_file = Path(dataset)
    loaded_model = model

    def select_batch(current_dataset: Dataset) -> list[SelectedQuery]:
        budget = TimeBudget(minutes, estimate_reader_pace(current_dataset, reader), verify) if minutes else None
        return select_scans(
            loaded_model,
            current_dataset,
            budget or n or DEFAULT_QUERY_COUNT,
            reader=reader,
            strategy=strategy,
            split=split,
            max_per_patient=per_patient,
            seed=seed,
            cache_directory=dataset_file.with_name(f".{dataset_file.name}.cache"),
            progress=progress,
        )

    return export_batch(
        dataset_file, Path(out), select_batch, reader=reader, split=split, minutes=minutes, progress=progress
    )


def _check_options(n: int | None, reader: str, split: str, per_patient: int | None, seed: int) -> None:
    for name, value, minimum in (("-n", n, 1), ("--per-patient", per_patient, 1), ("--seed", seed, 0)):
        if value is not None and value < minimum:
            raise InputError(f"{name} must be {minimum} or more; got {value}.")
    if split not in ("train", "val", "test"):
        raise InputError(f'--split: "{split}" is not one of train, val, test.')
    if split != "train" and per_patient:
        raise InputError(f"A per-patient limit would bias the {split} split. Omit --per-patient.")
    if not reader.strip():
        raise InputError("--reader is empty. Pass the reader's name, or omit --reader.")
