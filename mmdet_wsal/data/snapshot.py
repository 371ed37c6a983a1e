"""The dataset snapshot: a training run's copy of the dataset file, which later answers do not affect."""

import os
from collections import defaultdict
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from mmdet_wsal.data.records import READER_SOURCES, Box, Dataset, Scan
from mmdet_wsal.data.store import load_dataset, rebase_dataset
from mmdet_wsal.utils.errors import InputError

SNAPSHOT_FILE_NAME = "dataset_snapshot.json"


def pseudonymize_dataset(dataset: Dataset) -> Dataset:
    """Replace patient and reader names with numbers, and drop spreadsheet columns, accounts and import history."""
    patient_numbers = defaultdict[str, int](count(1).__next__)
    reader_numbers = defaultdict[str, int](count(1).__next__)

    def pseudonymize_reader(name: str) -> str:
        return f"reader {reader_numbers[name]}"

    def pseudonymize_boxes(boxes: tuple[Box, ...]) -> tuple[Box, ...]:
        return tuple(
            replace(box, author=pseudonymize_reader(box.author)) if box.source in READER_SOURCES else box
            for box in boxes
        )

    def pseudonymize_scan(scan: Scan) -> Scan:
        patient = f"patient {patient_numbers[scan.patient]}"
        boxes = pseudonymize_boxes(scan.boxes)
        return replace(scan, patient=patient, label_location="", box_files=(), columns={}, boxes=boxes)

    return Dataset(
        id=dataset.id,
        root=dataset.root,
        classes=dataset.classes,
        flag_classes=dataset.flag_classes,
        scans=tuple(map(pseudonymize_scan, dataset.scans)),
        queries=tuple(replace(query, reader=pseudonymize_reader(query.reader)) for query in dataset.queries),
        answers=tuple(
            replace(
                answer, reader=pseudonymize_reader(answer.reader), account="", boxes=pseudonymize_boxes(answer.boxes)
            )
            for answer in dataset.answers
        ),
    )


def relocate_images(snapshot: Dataset, current: Dataset) -> Dataset:
    """Return `snapshot` with each scan's path and file hash taken from `current`, where that file exists."""
    current_scans = {(scan.id, scan.pixel_hash): scan for scan in rebase_dataset(current, snapshot.root).scans}

    def relocate_scan(scan: Scan) -> Scan:
        current_scan = current_scans.get((scan.id, scan.pixel_hash))
        if current_scan is None or not snapshot.get_path(current_scan).exists():
            return scan
        return replace(scan, path=current_scan.path, file_hash=current_scan.file_hash)

    return replace(snapshot, scans=tuple(map(relocate_scan, snapshot.scans)))


def load_snapshot(path: Path, current_file: str | None) -> Dataset:
    """Load a snapshot, with image paths from the dataset file `current_file` if that exists. Nothing is written."""
    snapshot = load_dataset(path)
    if current_file and Path(current_file).is_file():
        return relocate_images(snapshot, load_dataset(Path(current_file)))
    return snapshot


def check_images_exist(dataset: Dataset, scans: Iterable[Scan], *, hint: str) -> None:
    """Raise InputError for the first missing image of a snapshot.

    `read_scan` only advises `prepare`, which updates the dataset file but not a snapshot. `hint` gives the next step.
    """
    if missing_path := next((path for path in map(dataset.get_path, scans) if not path.exists()), None):
        raise InputError(
            f"{os.path.normpath(missing_path)} is missing. If the images have moved, update the dataset file with "
            f"`wsal-cli prepare IMAGES --out DATASET.json`. {hint}"
        )
