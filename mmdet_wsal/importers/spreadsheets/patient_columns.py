"""Detecting a table's patient id column."""

import re
from collections.abc import Sequence

from mmdet_wsal.formats.spreadsheets.cell_text import is_blank
from mmdet_wsal.importers.spreadsheets.columns import Column, ParsedTable, rank_column_name, select_best_named

# A name such as "patient_uid" or "hospital patient number", which `rank_column_name` does not know.
_ID_HINT_PATTERN = re.compile(r".*(patient|subject|participant)(u?u?id|identifier|key|no|nr|number|code|index|ref)\d*")
# These also mean pT stage, pathology, and case versus control.
_HOMONYMS = ("pt", "pat", "case", "caso", "fall")
_MAX_CATEGORY_COUNT = 4
_MIN_ROWS_PER_CATEGORY = 3


def find_patient_columns(table: ParsedTable, unassigned: Sequence[Column]) -> list[Column]:
    """Return the patient id column as a list, or []. Ids are preferred to personal names.

    Raise InputError if another candidate groups the rows differently, since the wrong choice leaks across splits.
    """
    non_empty = [column for column in unassigned if column.sample]
    named = [column for column in non_empty if _is_named_as_patient(column)]
    candidates = [column for column in named if not column.key.endswith("name")] or named
    if not candidates:
        return [column for column in unassigned if column.key == "id" and _count_ids(column) < len(column.cells)][:1]
    hinted = [column for column in candidates if rank_column_name("patient", column) is None]
    exact = [column for column in candidates if rank_column_name("patient", column) == 0]
    peers = exact + hinted or select_best_named("patient", candidates)
    selected = min(peers, key=lambda column: (column.cells.count(""), _count_ids(column)))
    # A patient may have several cases or studies, but an equally named column must give the same groups.
    conflicting = [
        column
        for column in candidates
        if not _contains_groups(selected, column) or (column in peers and not _contains_groups(column, selected))
    ]
    if conflicting or _looks_categorical(selected):
        raise table.make_ambiguity_error("patient", [selected, *conflicting])
    return [selected]


def _is_named_as_patient(column: Column) -> bool:
    return rank_column_name("patient", column) is not None or bool(_ID_HINT_PATTERN.fullmatch(column.key))


def _count_ids(column: Column) -> int:
    return len(set(column.cells))


def _contains_groups(coarse: Column, fine: Column) -> bool:
    """Return True if rows with the same value in `fine` also have the same value in `coarse`. Blanks are ignored."""
    pairs = {pair for pair in zip(fine.cells, coarse.cells, strict=True) if not any(map(is_blank, pair))}
    return len(pairs) == len({fine_value for fine_value, _ in pairs})


def _looks_categorical(column: Column) -> bool:
    has_few_values = _count_ids(column) <= min(_MAX_CATEGORY_COUNT, len(column.cells) / _MIN_ROWS_PER_CATEGORY)
    return column.key in _HOMONYMS and has_few_values
