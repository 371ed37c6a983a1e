"""Error reporting for MMDetection's own scripts, which `mim train` and `mim test` run."""

import sys
from pathlib import Path
from types import TracebackType

from mmdet_wsal.utils.errors import InputError


def install_mim_excepthook() -> None:
    """If the entry point is one of mim's scripts, print an InputError as a message instead of a traceback."""
    if ".mim" in Path(sys.argv[0]).parts:
        sys.excepthook = _print_exception


def _print_exception(error_type: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    if isinstance(error, InputError):
        print(f"Error: {error}", file=sys.stderr)
    else:
        sys.__excepthook__(error_type, error, traceback)
