"""Interleaves measurements, so that a temporary slowdown of a shared machine affects all implementations."""

import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def measure_interleaved(
    measure: Callable[[T], float], implementations: Sequence[T], repeats: int
) -> dict[T, list[float]]:
    results: dict[T, list[float]] = {implementation: [] for implementation in implementations}
    for _ in range(repeats):
        for implementation, values in results.items():
            values.append(measure(implementation))
            print(f"{implementation}: {values[-1]:.1f}", file=sys.stderr, flush=True)
    return results
