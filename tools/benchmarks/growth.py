"""Checks whether a command's run time grows faster than n log n."""

import math
import resource
import tempfile
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Callable, Sequence
from pathlib import Path


def make_sizes_parser(description: str | None) -> ArgumentParser:
    parser = ArgumentParser(description=description, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs=2, default=[5_000, 50_000], metavar=("SMALL", "LARGE"))
    return parser


def report_growth(name: str, sizes: Sequence[int], measure: Callable[[Path, int], float], *, repeats: int = 1) -> None:
    """Print the minimum time over `repeats` at both `sizes`. `measure(empty_directory, size)` returns seconds."""

    def measure_once(size: int) -> float:
        with tempfile.TemporaryDirectory() as directory:
            return measure(Path(directory).resolve(), size)

    small, large = sizes
    small_seconds, large_seconds = (min(measure_once(size) for _ in range(repeats)) for size in sizes)
    peak_megabytes = (
        max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)) / 1024
    )
    print(
        f"{name}: {small_seconds:.2f} s for {small:,} images, "
        f"{large_seconds:.2f} s for {large:,}, peak {peak_megabytes:.0f} MB. "
        f"{large_seconds / small_seconds:.1f}x the time; "
        f"n log n allows {large * math.log(large) / (small * math.log(small)):.1f}x."
    )
