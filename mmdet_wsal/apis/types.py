"""Argument and result types that several commands share."""

from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Literal, NamedTuple

from mmdet_wsal.utils.progress import ProgressCallback

__all__ = ["Device", "Log", "Precision", "ProgressCallback", "StrPath", "Table", "to_optional_path"]

StrPath = str | PathLike[str]
Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "fp32"]
Log = Callable[[str], None]


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    title: str | None = None


def to_optional_path(path: StrPath | None) -> Path | None:
    return None if path is None else Path(path)
