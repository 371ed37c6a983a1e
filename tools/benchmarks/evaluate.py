"""Measure how `evaluate` and `pseudo-label` scale with the number of images, excluding network inference.

The model runs once on the test split. Larger splits repeat those images under new patient ids, and replay the model's
outputs with noise to avoid tied scores. Everything else is the command's own code, from file to report.

    python -m tools.benchmarks.evaluate MODEL.onnx DATASET.json
"""

import dataclasses
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from mmdet_wsal.active.pseudo_labeling import add_pseudo_labels
from mmdet_wsal.data.records import Dataset, Scan
from mmdet_wsal.data.store import load_dataset, save_dataset
from mmdet_wsal.evaluation.evaluate import build_report
from mmdet_wsal.evaluation.report.writer import write_report
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.runtime.proposals import Proposals
from tools.benchmarks.growth import make_sizes_parser, report_growth


@dataclasses.dataclass(frozen=True)
class ReplayModel(Model):
    outputs: Sequence[Proposals] = ()

    def propose_scans(
        self, dataset: Dataset, scans: Sequence[Scan], progress: Callable[[int, int], None] | None = None
    ) -> Iterator[Proposals]:
        rng = np.random.default_rng(0)
        for scan in scans:
            raw = self.outputs[scan.id % len(self.outputs)]
            logits = raw.image_logits + 0.3 * rng.standard_normal(raw.image_logits.shape, dtype=np.float32)
            probabilities = raw.probabilities * rng.uniform(0.9, 1)
            yield dataclasses.replace(raw, probabilities=probabilities, image_logits=logits)


def repeat_test_split(dataset: Dataset, size: int, directory: Path) -> Dataset:
    """Repeat the test split up to `size` scans, using one symlink per repetition so that all paths are distinct."""
    test = dataset.split("test")
    files = [dataset.get_path(scan).resolve() for scan in test]
    common_directory = Path(os.path.commonpath(files))
    scans = []
    for scan_id in range(size):
        repetition, index = divmod(scan_id, len(test))
        if index == 0:
            (directory / str(repetition)).symlink_to(common_directory)
        path = f"{repetition}/{files[index].relative_to(common_directory).as_posix()}"
        patient = f"{test[index].patient}/{repetition}"
        scans.append(
            replace(test[index], id=scan_id, path=path, patient=patient, columns={"site": str(repetition % 5)})
        )
    return replace(dataset, root=directory.resolve(), scans=tuple(scans), queries=(), answers=(), corrections=())


def main() -> None:
    parser = make_sizes_parser(__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("dataset", type=Path)
    args = parser.parse_args()
    model = Model.load(args.model)
    dataset = load_dataset(args.dataset)
    replay = ReplayModel(model.card, model.session, outputs=list(model.propose_scans(dataset, dataset.split("test"))))

    def time_evaluate(directory: Path, size: int) -> float:
        save_dataset(repeat_test_split(dataset, size, directory), directory / "d.json")
        start = time.perf_counter()
        loaded = load_dataset(directory / "d.json")
        write_report(*build_report({args.model.name: replay}, loaded, dataset_name="d.json", by=["site"]), directory)
        return time.perf_counter() - start

    def time_pseudo_label(directory: Path, size: int) -> float:
        repeated = repeat_test_split(dataset, size, directory)
        weak = tuple(replace(scan, split="train", boxes=()) for scan in repeated.scans)
        save_dataset(replace(repeated, scans=weak), directory / "d.json")
        start = time.perf_counter()
        add_pseudo_labels(replay, directory / "d.json", classes=dataset.classes)
        return time.perf_counter() - start

    report_growth("evaluate", args.sizes, time_evaluate)
    report_growth("pseudo-label", args.sizes, time_pseudo_label)


if __name__ == "__main__":
    main()
