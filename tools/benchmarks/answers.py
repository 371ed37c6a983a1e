"""Measure how `wsal-cli add-answers` scales with the number of images.

Each size uses a generated dataset file, with 20% of its images in one batch and every query answered. The timing covers
reading both files, saving the dataset and building the report. No image is opened.

    python -m tools.benchmarks.answers
"""

import json
import time
from pathlib import Path

from mmdet_wsal.data.records import Box, Dataset, Scan
from mmdet_wsal.data.store import save_dataset
from mmdet_wsal.labeling.answer_import import add_answers
from mmdet_wsal.labeling.query_log import create_batch, format_timestamp
from mmdet_wsal.labeling.review_page.builder import ANSWERS_FORMAT, ANSWERS_FORMAT_VERSION
from mmdet_wsal.labeling.selected_query import SelectedQuery
from tools.benchmarks.growth import make_sizes_parser, report_growth

CLASSES = ("benign", "malignant")
BOX = (40.0, 30.0, 100.0, 60.0)


def write_benchmark_data(directory: Path, image_count: int) -> tuple[Path, Path]:
    scans = tuple(
        Scan(
            id=i,
            path=f"images/{i}.png",
            width=640,
            height=480,
            pixel_hash=f"{i:032x}",
            patient=str(i // 4),
            split="train",
            label=CLASSES[i % 2],
        )
        for i in range(image_count)
    )
    selected = [SelectedQuery(scan, Box(BOX, CLASSES[0], "suggestion"), {}) for scan in scans[::5]]
    dataset, _ = create_batch(
        Dataset(id="benchmark", root=directory, classes=CLASSES, scans=scans), selected, reader="reader"
    )
    answers = [
        {
            "query_id": query.id,
            "verdict": {0: "unknown", 1: "no-lesion"}.get(i % 10, "lesion"),
            "answered_at": format_timestamp(),
            "boxes": [{"box": BOX, "label": CLASSES[query.scan % 2]}],
        }
        for i, query in enumerate(dataset.queries)
    ]
    files = directory / "dataset.json", directory / "answers.json"
    save_dataset(dataset, files[0])
    files[1].write_text(
        json.dumps({"format": ANSWERS_FORMAT, "format_version": ANSWERS_FORMAT_VERSION, "answers": answers})
    )
    return files


def time_add_answers(directory: Path, image_count: int) -> float:
    files = write_benchmark_data(directory, image_count)
    start = time.perf_counter()
    add_answers(*files)
    return time.perf_counter() - start


def main() -> None:
    report_growth("add-answers", make_sizes_parser(__doc__).parse_args().sizes, time_add_answers, repeats=3)


if __name__ == "__main__":
    main()
