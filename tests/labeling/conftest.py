import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from mmdet_wsal.data.records import Box, Dataset, Scan
from mmdet_wsal.data.store import load_dataset, save_dataset
from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.imaging.reading import read_picture
from mmdet_wsal.labeling.batch_export import export_batch
from mmdet_wsal.labeling.manifest import read_manifest
from mmdet_wsal.labeling.selected_query import SelectedQuery

LESION_BOX = (40.0, 30.0, 100.0, 60.0)
ALTERNATIVE_BOXES = ((120.0, 10.0, 160.0, 40.0), (130.0, 60.0, 190.0, 90.0))


class LabelingStudy:
    """A dataset of 200×100 images with one dark lesion each, and helpers to export and answer one batch."""

    def __init__(self, directory, labels=None, *, classes=("benign", "malignant"), paths=None, split="train", gain=1):
        labels = labels or ["benign", "malignant", None, None, "benign", "benign"]
        (directory / "images").mkdir(parents=True)
        scans = []
        for index, label in enumerate(labels):
            # Coarse random tiles keep query selection from treating the images as near-duplicates.
            tiles = np.random.default_rng(index).integers(110, 256, (5, 10), dtype=np.uint8)
            pixels = tiles.repeat(20, 0).repeat(20, 1)
            pixels[30:60, 40:100] = 10
            path = paths[index] if paths else f"images/patient.{index}.png"
            Image.fromarray((pixels * gain).astype(np.uint8)).save(directory / path)
            fields = {"pixel_hash": read_picture(directory / path).pixel_hash, "patient": f"patient-{index}"}
            scans.append(Scan(id=index, path=path, width=200, height=100, split=split, label=label, **fields))
        self.directory = directory
        save_dataset(Dataset(id="study", root=directory, classes=classes, scans=tuple(scans)), self.dataset_path)

    @property
    def dataset_path(self):
        return self.directory / "d.json"

    @property
    def batch_directory(self):
        return self.directory / "batch"

    @property
    def page_path(self):
        return self.batch_directory / "reader" / "index.html"

    @property
    def dataset(self):
        return load_dataset(self.dataset_path)

    def get_supervision(self, scan_id):
        return supervise(self.dataset)[scan_id]

    def get_rounded_boxes(self, scan_id):
        return [(tuple(map(round, box.xyxy)), box.label) for box in self.get_supervision(scan_id).boxes]

    @staticmethod
    def select_all_scans(dataset):
        suggestion = Box(LESION_BOX, dataset.classes[0], "suggestion")
        return [SelectedQuery(scan, suggestion, {"score": 0.5}) for scan in dataset.scans]

    def select_for_verification(self, dataset):
        """Ask to verify every scan, with two alternatives. The first four are the random part."""
        alternatives = tuple(Box(xyxy, dataset.classes[0], "suggestion") for xyxy in ALTERNATIVE_BOXES)
        return [
            replace(selected, question="verify", alternatives=alternatives, is_random=index < 4)
            for index, selected in enumerate(self.select_all_scans(dataset))
        ]

    def export_batch(self, *, verify=False, reader="first", minutes=None):
        """Export every scan in order, with its lesion as the suggestion, and set `query_ids`."""
        split = self.dataset.scans[0].split
        select = self.select_for_verification if verify else self.select_all_scans
        export_batch(self.dataset_path, self.batch_directory, select, reader=reader, split=split, minutes=minutes)
        self.query_ids = [entry.id for entry in read_manifest(self.batch_directory).queries]
        return self

    def write_answers(self, responses, file_name="answers.json", *, answered_at="2030-01-01T10:00:00.000Z", account=""):
        """Write a review page answers file. `responses` maps a query index to a verdict or a list of (box, label)."""
        answers = []
        for index, response in responses.items():
            is_verdict = isinstance(response, str)
            answers.append(
                {
                    "query_id": self.query_ids[index],
                    "verdict": response if is_verdict else "lesion",
                    "answered_at": answered_at,
                    "boxes": [] if is_verdict else [{"box": box, "label": label} for box, label in response],
                }
            )
        header = {"format": "mmdet-wsal-answers", "format_version": 1, "account": account}
        return self.write_text(file_name, json.dumps(header | {"answers": answers}))

    def write_entries(self, entries, file_name="answers.json", *, key="answers", account=""):
        """Write an answers file from raw entries, by query index, listed under `key`."""
        defaults = {"answered_at": "2030-01-01T10:00:00.000Z"}
        items = [defaults | {"query_id": self.query_ids[index]} | entry for index, entry in entries.items()]
        return self.write_text(
            file_name, json.dumps({"format_version": 3, "account": account, "answers": [], key: items})
        )

    def write_text(self, file_name, text):
        path = self.directory / file_name
        path.write_text(text, encoding="utf-8")
        return path


@pytest.fixture
def make_study(tmp_path):
    return lambda *args, name="study", **options: LabelingStudy(tmp_path / name, *args, **options)


@pytest.fixture
def study(make_study):
    """Six scans, labeled benign, malignant, None, None, benign and benign, all in one open batch."""
    return make_study().export_batch()
