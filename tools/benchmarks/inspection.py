"""Time `wsal-cli inspect` and its page on two dataset sizes, or measure how well it ranks injected label errors.

    python -m tools.benchmarks.inspection [--sizes 5000 50000]
    python -m tools.benchmarks.inspection --faults MODEL.onnx DATASET.json

With --faults, the model runs once, and each of 200 trials corrupts 5% of the test split.
"""

import resource
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from PIL import Image
from playwright.sync_api import sync_playwright

from mmdet_wsal.data.records import NORMAL, Box, Dataset, Scan
from mmdet_wsal.data.store import load_dataset, save_dataset
from mmdet_wsal.data.supervision import Supervision, supervise
from mmdet_wsal.imaging.hashing import hash_pixels
from mmdet_wsal.inspection.label_issues import score_label_issues
from mmdet_wsal.runtime.model import Model
from tools.benchmarks.growth import make_sizes_parser, report_growth
from tools.benchmarks.inference import CLI_COMMAND, run_timed

CLASSES = ("benign", "malignant")
ERROR_FRACTION = 0.05
REVIEWED_FRACTION = 0.15
TRIAL_COUNT = 200
FILTER_TIMING_SCRIPT = """() => {
  const start = performance.now(), field = document.querySelector("[name=label]");
  field.value = "malignant";
  field.dispatchEvent(new Event("input", { bubbles: true }));
  document.body.offsetHeight;
  return performance.now() - start;
}"""


def time_inspect(directory: Path, image_count: int) -> float:
    """Return CPU seconds. The images are small, so that decoding does not dominate."""
    rng = np.random.default_rng(0)
    scans = []
    for index in range(image_count):
        image = Image.fromarray(rng.integers(256, size=(12, 16), dtype=np.uint8)).resize((96, 72))
        image.save(directory / f"{index:06d}.png", compress_level=0)
        label = CLASSES[index % 2]
        name = f"{index:06d}.png"
        pixel_hash = hash_pixels(np.asarray(image))
        scan = Scan(id=index, path=name, width=96, height=72, pixel_hash=pixel_hash, patient=name, split="train")
        boxes = (Box((9, 9, 40, 40), label, "given"),)
        scans.append(replace(scan, label=label, boxes=boxes, columns={"age": str(rng.integers(20, 90))}))
    save_dataset(Dataset(id="study", root=directory, classes=CLASSES, scans=tuple(scans)), directory / "d.json")
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    run_timed(*CLI_COMMAND, "inspect", directory / "d.json", "--out", directory / "out")
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        page.goto((directory / "out" / "index.html").as_uri())
        load_milliseconds = page.evaluate("performance.now()")
        print(
            f"The page of {image_count:,} images opens in {load_milliseconds:.0f} ms, "
            f"and filters in {page.evaluate(FILTER_TIMING_SCRIPT):.0f}."
        )
    return seconds


def report_error_recall(model: Model, dataset: Dataset) -> None:
    supervision = supervise(dataset)
    rng = np.random.default_rng(0)
    scans = [scan for scan in dataset.split("test") if supervision[scan.id].label]
    outputs = list(model.propose_scans(dataset, scans))

    def score_scan(index: int, target: Supervision) -> float:
        return max(score_label_issues(target, outputs[index], dataset.classes, model.card.calibration))[0]

    def make_relabeler(labels: tuple[str, ...]) -> Callable[[Scan], Supervision]:
        return lambda scan: Supervision("weak", rng.choice([x for x in labels if x != supervision[scan.id].label]))

    def move_box(scan: Scan) -> Supervision:
        box, *others = supervision[scan.id].boxes
        size = np.subtract(box.xyxy[2:], box.xyxy[:2])
        corner = rng.random(2) * ((scan.width, scan.height) - size)
        return replace(supervision[scan.id], boxes=(replace(box, xyxy=(*corner, *(corner + size))), *others))

    clean_scores = np.array([score_scan(index, supervision[scan.id]) for index, scan in enumerate(scans)])
    boxed_indices = [index for index, scan in enumerate(scans) if supervision[scan.id].boxes]
    for name, candidates, inject_error in (
        ("Any other label", range(len(scans)), make_relabeler((*dataset.classes, NORMAL))),
        ("Another class of lesion", boxed_indices, make_relabeler(dataset.classes)),
        ("A box moved at random", boxed_indices, move_box),
    ):
        recalls = []
        for _ in range(TRIAL_COUNT):
            corrupted = rng.choice(candidates, round(ERROR_FRACTION * len(scans)), replace=False)
            scores = clean_scores.copy()
            scores[corrupted] = [score_scan(index, inject_error(scans[index])) for index in corrupted]
            recalls.append(np.isin(corrupted, np.argsort(-scores)[: int(REVIEWED_FRACTION * len(scans))]).mean())
        print(
            f"{name}: {np.mean(recalls):.0%} recall in the top {REVIEWED_FRACTION:.0%} of {len(scans)} "
            f"(minimum: {min(recalls):.0%})."
        )


def main() -> None:
    parser = make_sizes_parser(__doc__)
    parser.add_argument("--faults", type=Path, nargs=2, metavar=("MODEL.onnx", "DATASET.json"))
    args = parser.parse_args()
    if args.faults:
        report_error_recall(Model.load(args.faults[0]), load_dataset(args.faults[1]))
    else:
        report_growth("inspect", args.sizes, time_inspect)


if __name__ == "__main__":
    main()
