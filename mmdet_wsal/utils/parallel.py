"""Ordered, bounded parallel maps that share one thread per core.

Pillow, NumPy and ONNX Runtime release the GIL, so processes aren't needed.
"""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def get_core_count() -> int:
    """Return the minimum of the CPU affinity count, the cgroup CPU quota and OMP_NUM_THREADS."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        limits.append(math.ceil(quota / period))
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["OMP_NUM_THREADS"]))
    return max(1, min(limits))


class WorkerPool:
    """A thread pool with a lazy `map`. Maps may be chained, but calling `map` from a mapped function deadlocks."""

    def __init__(self, worker_count: int | None = None) -> None:
        self.worker_count = worker_count or get_core_count()
        self._executor = ThreadPoolExecutor(self.worker_count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown(cancel_futures=True)

    def map(self, function: Callable[[T], R], items: Iterable[T], *, max_pending: int | None = None) -> Iterator[R]:
        """Yield results in input order, with at most `max_pending` items (default: 3 per worker) in flight.

        `Executor.map` consumes all of `items` at once, so its memory use is unbounded.
        """
        if self.worker_count == 1:
            yield from map(function, items)
            return
        futures: deque[Future[R]] = deque()
        for item in items:
            futures.append(self._executor.submit(function, item))
            if len(futures) >= (max_pending or 3 * self.worker_count):
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


def prefetch_first(items: Iterator[T]) -> Iterator[T]:
    """Compute the first item now and the rest lazily, so that a worker decodes only the first frame of a cine."""
    return chain(list(islice(items, 1)), items)
