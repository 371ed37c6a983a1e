"""The entry point, and the only code that converts an exception into a message and an exit code."""

import errno
import io
import signal
import sys
from typing import Annotated

import typer

from mmdet_wsal import InputError, __version__
from wsal_cli import (
    datasets,
    evaluation,
    inference,
    inspection,
    labeling,
    queries,
    serving,
    simulation,
    study,
    training,
)

app = typer.Typer(
    help="Train a lesion detector from a few boxes, choose what to label next, and run it fast.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in (study, datasets, inspection, training, inference, serving, evaluation, queries, labeling, simulation):
    app.add_typer(module.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"wsal-cli {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    # Redirected output on Windows is cp1252, which cannot encode every file name.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Unwind the stack on a scheduler's SIGTERM, as on Ctrl-C, so that temporary files are removed.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        app(prog_name="wsal-cli")
    except InputError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        location = f"{error.filename}: " if error.filename else ""
        hint = " Free some space, and run it again." if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        sys.exit(f"Error: {location}{error.strerror or error}.{hint}")
