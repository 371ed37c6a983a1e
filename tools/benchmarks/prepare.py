"""Check that the run time of `wsal-cli prepare` grows no faster than n log n.

    python -m tools.benchmarks.prepare [--sizes 5000 50000]
    python -m tools.benchmarks.prepare --sheet

The images are small phantoms, so that decoding does not dominate the near-duplicate search. Each has a spreadsheet row
and each lesion has a mask. One image in 50 is a JPEG copy of another patient's, and must get the same split.

--sheet instead times a spreadsheet of 100,000 rows and 200 columns, in which 1% of the rows have an image.
"""

import resource
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.data.synthetic import make_phantom
from mmdet_wsal.utils.atomic_write import write_csv
from tools.benchmarks.growth import make_sizes_parser, report_growth
from tools.benchmarks.inference import CLI_COMMAND, run_timed

DUPLICATE_INTERVAL = 50


def write_benchmark_data(directory: Path, image_count: int) -> list[tuple[str, str, str]]:
    """Write the images and masks, and return the sheet's rows."""
    for name in ("images", "masks"):
        (directory / name).mkdir()
    rows = []
    for index in range(image_count):
        original = get_original_index(index)
        label = ("benign", "malignant", "normal")[original % 3]
        phantom = make_phantom(label, np.random.default_rng(original), size=(160, 128))
        name = f"{index:06d}.{'png' if original == index else 'jpg'}"
        Image.fromarray(phantom.pixels).save(directory / "images" / name, compress_level=1)
        if label != "normal":
            Image.fromarray(phantom.mask).save(directory / "masks" / f"{index:06d}.png")
        rows.append((name, f"P{index // 4}", label))
    return rows


def get_original_index(index: int) -> int:
    return index - DUPLICATE_INTERVAL // 2 if index % DUPLICATE_INTERVAL == DUPLICATE_INTERVAL - 1 else index


def time_prepare(directory: Path, image_count: int) -> float:
    write_csv(directory / "labels.csv", ("image", "patient", "label"), write_benchmark_data(directory, image_count))
    seconds = run_timed(
        *CLI_COMMAND, "prepare", directory, "--labels", directory / "labels.csv", "--out", directory / "d.json"
    )[0]
    splits = [scan.split for scan in load_dataset(directory / "d.json").scans]
    leaked_count = sum(split != splits[get_original_index(index)] for index, split in enumerate(splits))
    print(f"{leaked_count} of {image_count // DUPLICATE_INTERVAL} copies are in a different split from their original.")
    return seconds


def time_large_spreadsheet(directory: Path, rows: int = 100_000, columns: int = 200) -> None:
    image_rows = write_benchmark_data(directory, rows // 100)
    rng = np.random.default_rng(0)
    with (directory / "labels.csv").open("w") as sheet:
        print("image,patient,label", *(f"measure_{n}" for n in range(columns - 3)), sep=",", file=sheet)
        for index in range(rows):
            leading_cells = (
                image_rows[index // 100] if index % 100 == 0 else (f"other_{index}.png", f"Q{index // 4}", "benign")
            )
            sheet.write(",".join([*leading_cells, *map(str, rng.integers(10**6, size=columns - 3).tolist())]) + "\n")
    seconds = run_timed(
        *CLI_COMMAND, "prepare", directory, "--labels", directory / "labels.csv", "--out", directory / "d.json"
    )[0]
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"{seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU time, peak {usage.ru_maxrss / 1024:.0f} MB."
    )


def main() -> None:
    parser = make_sizes_parser(__doc__)
    parser.add_argument("--sheet", action="store_true")
    arguments = parser.parse_args()
    if arguments.sheet:
        with tempfile.TemporaryDirectory() as directory:
            time_large_spreadsheet(Path(directory).resolve())
    else:
        report_growth("prepare", arguments.sizes, time_prepare)


if __name__ == "__main__":
    main()
