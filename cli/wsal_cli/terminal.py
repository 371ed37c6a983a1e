"""Terminal output. Rich's markup is disabled throughout, so users' text is printed literally."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from mmdet_wsal.apis import ProgressCallback, Table


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    import rich.box
    import rich.console
    import rich.table

    table = rich.table.Table(*header, title=title, title_justify="left", box=rich.box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(str, row))
    rich.console.Console(markup=False, emoji=False, highlight=False).print(table)


def print_blocks(blocks: Iterable[str | Table]) -> None:
    for block in blocks:
        if isinstance(block, Table):
            print_table(*block)
        else:
            print(block)


@contextmanager
def show_progress(description: str, *, slow: bool = False) -> Iterator[ProgressCallback]:
    """Draw a progress bar on stderr. If that is no terminal, `slow` work prints a line at every 10% instead."""
    if not slow and not sys.stderr.isatty():
        # Importing rich would be a large part of a short command's time.
        yield lambda completed, total: None
        return
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
    bar = progress.Progress(
        *columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=1 if slow else 10,
        speed_estimate_period=300 if slow else 30,
        redirect_stdout=sys.stdout.isatty(),
    )
    with bar:
        bar.add_task(description, total=None)
        (task,) = bar.tasks

        def update_progress(completed: int, total: int) -> None:
            previously_completed = task.completed
            if task.total != total:  # Steps completed before a resume must not count towards the speed estimate.
                bar.reset(task.id, completed=completed, total=total)
            bar.update(task.id, completed=completed, total=total)
            if slow and bar.disable and 10 * completed // total > 10 * previously_completed // total:
                remaining = f", {timedelta(seconds=task.time_remaining)} left" if task.time_remaining else ""
                print(f"{description}: {completed} of {total}{remaining}.", file=sys.stderr)

        yield update_progress
