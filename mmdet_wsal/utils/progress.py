"""The progress callback that slow functions accept."""

from collections.abc import Callable

ProgressCallback = Callable[[int, int], None]
"""Called with the number of completed steps and the total number of steps."""


def ignore_progress(completed: int, total: int) -> None:
    pass
