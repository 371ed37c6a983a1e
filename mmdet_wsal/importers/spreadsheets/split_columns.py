"""Splits given as boolean indicator columns, such as `is_train`."""

from collections.abc import Sequence
from shlex import quote

from mmdet_wsal.data.records import Split
from mmdet_wsal.data.splits import parse_split
from mmdet_wsal.formats.spreadsheets.cell_text import is_blank
from mmdet_wsal.imaging.name_matching import tokenize_name
from mmdet_wsal.importers.spreadsheets.columns import Column, ParsedTable, parse_boolean
from mmdet_wsal.utils.errors import InputError

_STOP_WORDS = {"is", "in", "for", "use", "used", "as", "set", "split", "data", "dataset", "flag", "image", "case"}


def get_indicated_split(column: Column) -> Split | None:
    """Return the split that a boolean column is named after, or None for any other column."""
    name = " ".join(token for token in tokenize_name(column.name) if token not in _STOP_WORDS)
    split = parse_split(name) or parse_split(name.removeprefix("is"))
    return (
        split if split and column.compute_match_fraction(lambda cell: parse_boolean(cell) is not None) > 0.5 else None
    )


def check_no_split_indicators(table: ParsedTable, unassigned: Sequence[Column]) -> None:
    """Raise InputError if an unassigned column looks like a split indicator.

    Only the user knows whether `test` is a split or a test result, and whether "not train" means test.
    """
    if not (columns := [column for column in unassigned if get_indicated_split(column)]):
        return
    counts = " and ".join(
        f'"{column.name}" is true in {sum(bool(parse_boolean(cell)) for cell in column.cells):,} '
        f"of {len(column.cells):,} rows"
        for column in columns
    )
    true_splits = " or ".join(str(get_indicated_split(column)) for column in columns)
    default_split = _get_default_split(columns)
    raise InputError(
        f"{table.location}: {counts}, which looks like a split. "
        f"Pass --split-column {quote(','.join(column.name for column in columns))} to read true as {true_splits}"
        f"{f' and false as {default_split}' if default_split else ''}, or --split-column none for a random split."
    )


def extract_splits(table: ParsedTable, columns: Sequence[Column]) -> Sequence[str]:
    """Return each row's split as text. A non-boolean indicator cell is returned as is, for the caller to reject."""
    indicated_splits = [split for column in columns if (split := get_indicated_split(column))]
    if len(indicated_splits) < len(columns):
        if len(columns) > 1:
            raise InputError(
                "--split-column takes one column, or several boolean columns such as is_val,is_test; "
                f"got {','.join(column.name for column in columns)}."
            )
        return columns[0].cells
    default_split = _get_default_split(columns)
    splits = []
    for row_number, *cells in zip(table.row_numbers, *(column.cells for column in columns), strict=True):
        filled = [(split, cell) for split, cell in zip(indicated_splits, cells, strict=True) if not is_blank(cell)]
        selected = {
            split if parse_boolean(cell) else cell for split, cell in filled if parse_boolean(cell) is not False
        }
        if len(selected) > 1:
            raise InputError(
                f"{table.location}, row {row_number}: the image is in both {' and '.join(sorted(selected))}. "
                "Set only one split column to true."
            )
        splits.append(selected.pop() if selected else default_split)
    return splits


def _get_default_split(columns: Sequence[Column]) -> str:
    """Return the split of a row with no true cell, or "" (assigned at random) if train and test both have a column."""
    indicated_splits = {get_indicated_split(column) for column in columns}
    return next((split for split in ("train", "test") if split not in indicated_splits), "")
