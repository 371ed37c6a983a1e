"""Compare `wsal-cli infer` with baselines, on the same files and cores. Run it on an idle machine.

    python -m tools.benchmarks.inference RUN MODEL.onnx IMAGES [--rows throughput cold scaling]

Each implementation runs in its own process. Our times include start-up; the baselines' throughput excludes it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

from mmdet_wsal.imaging.file_search import find_images
from mmdet_wsal.utils.parallel import get_core_count
from tools.benchmarks.inference_baselines import BASELINES
from tools.benchmarks.interleaving import measure_interleaved

CLI_COMMAND = (sys.executable, "-m", "wsal_cli")
BASELINE_COMMAND = (sys.executable, "-m", "tools.benchmarks.inference_baselines")
TARGET_SPEEDUPS = {"same-weights": 4, "plain-loop": 2, "stock": 5, "openvino-bf16": 2, "openvino-fp32": 2}
COLD_REPEATS = 3


def run_timed(*command: object) -> tuple[float, float, str]:
    """Run `command`, and return its wall time in seconds, peak RSS in megabytes and output."""
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        log.seek(0)
        output = log.read()
    if status:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{output}")
    return seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), output


def make_symlink_directory(images: list[Path], count: int, temp_directory: Path) -> Path:
    """Create a directory of `count` symlinks, evenly spaced over `images` and repeated if necessary."""
    directory = Path(tempfile.mkdtemp(dir=temp_directory))
    for index, image in zip(range(count), cycle(images[:: max(1, len(images) // count)])):
        (directory / f"{index:06}{image.suffix}").symlink_to(image.resolve())
    return directory


def time_infer(model: Path, directory: Path) -> tuple[float, float, str]:
    return run_timed(*CLI_COMMAND, "infer", model, directory, "--out", f"{directory}-out", "--overwrite")


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def report_throughput(args: argparse.Namespace, directory: Path) -> None:
    def measure_seconds(name: str) -> float:
        if name == "ours":
            return time_infer(args.model, directory)[0]
        model = args.openvino_model if args.openvino_model and name.startswith("openvino") else args.model
        output = run_timed(*BASELINE_COMMAND, name, args.run, model, directory, tempfile.mkdtemp(dir=directory.parent))[
            2
        ]
        return float(output.rsplit("seconds=", 1)[1].split()[0])

    times = measure_interleaved(measure_seconds, ["ours", *args.peers], args.repeats)
    rate = args.files / min(times["ours"])
    precision = json.loads(Path(f"{directory}-out/run.json").read_bytes())["precision"]
    for name in args.peers:
        baseline_result = args.files / min(times[name])
        our_result = f"{rate:.1f} images/s, {precision}"
        ratio = f"{rate / baseline_result:.1f}x"
        print_row(
            f"{args.files:,} files",
            our_result,
            BASELINES[name][0],
            f"{baseline_result:.1f} images/s",
            ratio,
            f"{TARGET_SPEEDUPS[name]}x",
        )


def report_cold_start(args: argparse.Namespace, directory: Path) -> None:
    baseline_command = (*BASELINE_COMMAND, "same-weights", args.run, args.model, directory, f"{directory}-peer")
    our_result = min(time_infer(args.model, directory)[0] for _ in range(COLD_REPEATS))
    baseline_result = min(run_timed(*baseline_command)[0] for _ in range(COLD_REPEATS))
    print_row(
        "One image, cold",
        f"{our_result:.2f} s",
        "`DetInferencer`, cold",
        f"{baseline_result:.2f} s",
        f"{baseline_result / our_result:.1f}x",
        "10x",
    )
    print_row(
        "`--help`",
        f"{min(run_timed(*CLI_COMMAND, '--help')[0] for _ in range(COLD_REPEATS)):.2f} s",
        "",
        "",
        "",
        "0.2 s",
    )


def report_scaling(args: argparse.Namespace, small: Path, large: Path) -> None:
    (small_seconds, small_megabytes, _) = time_infer(args.model, small)
    (large_seconds, large_megabytes, _) = time_infer(args.model, large)
    print_row(
        f"{10 * args.scale:,} files",
        f"{large_seconds:.0f} s, {large_megabytes:.0f} MB",
        f"{args.scale:,} files",
        f"{small_seconds:.0f} s, {small_megabytes:.0f} MB",
        f"{large_seconds / small_seconds:.1f}x the time",
        "10x, under 1 GB",
    )


def main() -> None:
    rows = ["throughput", "cold", "scaling"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="a run's work directory, with config.py and its checkpoints")
    parser.add_argument("model", type=Path, help="the model exported from that run")
    parser.add_argument("images", type=Path, help="a directory with PNG or JPEG images")
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--peers", nargs="+", choices=list(BASELINES), default=list(BASELINES), help="for throughput")
    parser.add_argument("--openvino-model", type=Path, help="another model file for OpenVINO to run")
    parser.add_argument("--files", type=int, default=1000, help="for throughput")
    parser.add_argument("--repeats", type=int, default=2, help="for throughput; the best time is reported")
    parser.add_argument("--scale", type=int, default=5000, help="for scaling: this many files, and ten times as many")
    args = parser.parse_args()
    images = [f.path for f in find_images([args.images]).images if f.path.suffix.lower() in (".png", ".jpg", ".jpeg")]
    print(f"{args.model} on {get_core_count()} cores\n")
    print_row("Benchmark", "`wsal-cli infer`", "Baseline", "Baseline result", "Result", "Target")
    print_row(*["---"] * 6)
    with tempfile.TemporaryDirectory() as name:
        temp_directory = Path(name)
        if "throughput" in args.rows:
            report_throughput(args, make_symlink_directory(images, args.files, temp_directory))
        if "cold" in args.rows:
            report_cold_start(args, make_symlink_directory(images, 1, temp_directory))
        if "scaling" in args.rows:
            report_scaling(
                args,
                make_symlink_directory(images, args.scale, temp_directory),
                make_symlink_directory(images, 10 * args.scale, temp_directory),
            )


if __name__ == "__main__":
    main()
