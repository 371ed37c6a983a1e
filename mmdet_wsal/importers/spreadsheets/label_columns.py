"""Detecting and reading a table's label columns."""

import re
from collections.abc import Iterator, Sequence
from shlex import quote

from mmdet_wsal.data.records import NORMAL
from mmdet_wsal.formats.spreadsheets.box_cells import (
    NUMBER_PATTERN,
    extract_cell_text,
)
from mmdet_wsal.formats.spreadsheets.cell_text import is_blank, normalize_label
from mmdet_wsal.importers.import_log import ImportLog
from mmdet_wsal.importers.label_mapping import LabelMapper
from mmdet_wsal.importers.spreadsheets.columns import (
    BOOLEANS,
    Column,
    ParsedTable,
    parse_boolean,
    rank_column_name,
    select_best_named,
)
from mmdet_wsal.utils.errors import InputError

# A diagnosis made from the image rather than from tissue.
_IMPRESSION_PATTERN = re.compile(r".*(reader|radiolog|physician|sonograph|impression|predict|suspect).*|diagnosis")
# Part of a name that suggests a label, such as "cancer_status" or "is_benign".
_LABEL_HINT_PATTERN = re.compile(r"malign|benign|cancer|patholog|histolog|diagnos|groundtruth|label|severity")
# A yes or no in such a column may only mean that the procedure was performed.
_PROCEDURE_PATTERN = re.compile(r"(final|surgical)?(biopsy|(histo)?pathology|histology)")


def find_label_columns(
    table: ParsedTable, unassigned: Sequence[Column], label_mapper: LabelMapper, import_log: ImportLog
) -> list[Column]:
    """Return the label column as a list, or the one-hot columns, one per class, or [].

    Raise InputError if more than one column could be meant, or a column only resembles a label column.
    """
    columns = _detect_label_columns(table, unassigned, label_mapper, import_log)
    if len(columns) == 1 and _PROCEDURE_PATTERN.fullmatch(columns[0].key) and _is_procedure_flag(columns[0]):
        raise table.make_ambiguity_error("label", columns, " It may only record that the procedure was performed.")
    return columns


def _is_procedure_flag(column: Column) -> bool:
    """Return True for yes/no values. Under "pathology", 0 and 1 are commonly class codes, which --map resolves."""
    is_boolean = column.compute_match_fraction(lambda cell: parse_boolean(cell) is not None) == 1
    return is_boolean and ("biopsy" in column.key or not column.is_numeric)


def _detect_label_columns(
    table: ParsedTable, unassigned: Sequence[Column], label_mapper: LabelMapper, import_log: ImportLog
) -> list[Column]:

    def contains_labels(column: Column) -> bool:
        sample = label_mapper.expand_initials([extract_cell_text(cell) for cell in column.sample])
        label_count = sum(label_mapper.is_known(cell) and not NUMBER_PATTERN.fullmatch(cell) for cell in sample)
        return label_count >= max(1, len(sample) / 2)

    if label_columns := [column for column in unassigned if contains_labels(column)]:
        for column in label_columns:
            _check_normal_rows_labeled(table, column, unassigned, label_mapper)
        return [_select_label_column(table, label_columns, unassigned, label_mapper, import_log)]
    boolean_columns = [
        column for column in unassigned if all(normalize_label(cell) in BOOLEANS for cell in column.sample)
    ]
    one_hot_columns = [
        column
        for column in unassigned
        if label_mapper.is_known(_get_class_name(column)) and (column in boolean_columns or column.is_numeric)
    ]
    if len(one_hot_columns) > 1:
        return one_hot_columns + [column for column in boolean_columns if column.key in ("unlabeled", "unlabelled")]
    if len(unassigned) == len(boolean_columns) > 1 and all(len(row) == 1 for row in _decode_one_hot(boolean_columns)):
        return boolean_columns
    non_empty = [column for column in unassigned if column.sample]
    best_named = select_best_named("label", non_empty) or select_best_named("label", unassigned)
    if not best_named and len(table.columns) == 2 and unassigned and unassigned[0].name.isdigit():
        # Of two columns without a header, the non-image one holds labels if its values repeat.
        cells = unassigned[0].cells
        return list(unassigned) if len(set(cells)) <= max(3, len(cells) / 2) else []
    # No column has known labels, so content can't confirm a name. Any competing name makes the choice ambiguous.
    rivals = [column for column in non_empty if column not in best_named and _resembles_label_column(column)]
    if rivals and not best_named:
        raise table.make_ambiguity_error("label", rivals)
    selected = table.require_single_column("label", [*best_named, *rivals])
    for column in selected:
        _check_normal_rows_labeled(table, column, unassigned, label_mapper)
    return selected


def _resembles_label_column(column: Column) -> bool:
    """Return True if the name suggests a label, and the values are categorical."""
    is_named = rank_column_name("label", column) is not None or _LABEL_HINT_PATTERN.search(column.key)
    return bool(is_named) and len(set(column.sample)) <= max(5, len(column.sample) / 4)


def _check_normal_rows_labeled(
    table: ParsedTable, label_column: Column, unassigned: Sequence[Column], label_mapper: LabelMapper
) -> None:
    """Raise InputError if the rows without a label are marked normal in another column, as with MIAS's NORM."""
    blank_rows = [index for index, cell in enumerate(label_column.cells) if is_blank(cell)]

    def is_normal(cell: str) -> bool:
        return normalize_label(cell) == "norm" or (
            label_mapper.is_known(cell) and label_mapper.map_label(cell) == NORMAL
        )

    for column in unassigned:
        if not blank_rows or column.is_numeric or not column.compute_match_fraction(is_normal):
            continue
        normal_cells = [column.cells[index] for index in blank_rows if is_normal(column.cells[index])]
        if 2 * len(normal_cells) >= len(blank_rows):
            map_flag = "" if label_mapper.is_known(normal_cells[0]) else f" --map {quote(normal_cells[0])}={NORMAL}"
            raise InputError(
                f'{table.location}: "{label_column.name}" is empty in {len(blank_rows):,} of {len(column.cells):,} '
                f'rows, and "{column.name}" is {normal_cells[0]} in {len(normal_cells):,} of those. To use it where '
                f"the label is empty, pass --label-column {quote(f'{label_column.name},{column.name}')}{map_flag}. "
                f"To leave those rows unlabeled, pass --label-column {quote(label_column.name)}."
            )


def _select_label_column(
    table: ParsedTable,
    label_columns: Sequence[Column],
    unassigned: Sequence[Column],
    label_mapper: LabelMapper,
    import_log: ImportLog,
) -> Column:
    """Select among columns that contain labels: pathology first, impressions last, then the fewest blanks.

    Raise InputError if another column disagrees with it, unless that is an impression which it takes precedence over.
    """
    ranks = {
        column.name: rank
        for column in unassigned
        if column.sample and (rank := rank_column_name("label", column)) is not None
    }
    labels = {
        column.name: [label_mapper.map_label(cell) for cell in extract_labels([column], label_mapper)]
        for column in label_columns
    }

    def get_priority(column: Column) -> tuple[bool, bool, int]:
        return ranks.get(column.name) != 0, _is_impression(column), labels[column.name].count(None)

    selected = min(label_columns, key=get_priority)
    selected_rank = ranks.get(selected.name, 3)
    # Columns with a more specific name, but with codes or terms that aren't known labels, are checked too.
    coded_columns = [
        column for column in unassigned if column not in label_columns and ranks.get(column.name, 3) < selected_rank
    ]
    for other in (*label_columns, *coded_columns):
        other_labels = labels.get(other.name) or _map_codes_to_labels(other.cells, labels[selected.name])
        is_overridden = _is_impression(other) and (
            selected_rank == 0 or (selected_rank == 1 and other.key != "diagnosis")
        )
        for row_index, (label, other_label) in enumerate(zip(labels[selected.name], other_labels, strict=True)):
            if not label or not other_label or label == other_label:
                continue
            detail = (
                f'{table.format_row_location(row_index)}: "{selected.name}" is {label}, '
                f'but "{other.name}" is {other.cells[row_index]}'
            )
            if not is_overridden:
                explanation = (
                    "" if other in label_columns else f", which is paired with {other_label} in an earlier row"
                )
                raise InputError(f"{detail}{explanation}. Select the label column with --label-column.")
            import_log.add_warning(f'Rows where "{other.name}" differs; "{selected.name}" takes precedence', detail)
    return selected


def _is_impression(column: Column) -> bool:
    return bool(_IMPRESSION_PATTERN.fullmatch(column.key))


def _map_codes_to_labels(codes: Sequence[str], labels: Sequence[str | None]) -> list[str | None]:
    """Map each row's code to the label of the first row that has that code."""
    first_labels: dict[str, str] = {}
    return [
        first_labels.setdefault(normalize_label(code), label) if label and not is_blank(code) else None
        for code, label in zip(codes, labels, strict=True)
    ]


def _get_class_name(column: Column) -> str:
    """Return the class that a one-hot column is named after: "benign" for `is_benign`."""
    return re.sub(r"(?i)^(is|label|class)[\W_]+", "", column.name)


def _decode_one_hot(columns: Sequence[Column]) -> Iterator[list[str]]:
    """Yield the classes that are true in each row. A non-boolean cell is yielded as is, to be rejected as a label."""
    for cells in zip(*(column.cells for column in columns), strict=True):
        yield [
            _get_class_name(column) if value else cell
            for column, cell, value in zip(columns, cells, map(parse_boolean, cells), strict=True)
            if value is not False and not is_blank(cell)
        ]


def extract_labels(columns: Sequence[Column], label_mapper: LabelMapper) -> Sequence[str]:
    """Return each row's label text, from one-hot columns, or else from the first of `columns` that is not blank."""
    if len(columns) > 1 and all(_is_indicator_column(column) for column in columns):
        return [label_mapper.select_most_severe(classes) for classes in _decode_one_hot(columns)]
    texts = [label_mapper.expand_initials([extract_cell_text(cell) for cell in column.cells]) for column in columns]
    return [next((cell for cell in row if not is_blank(cell)), "") for row in zip(*texts, strict=True)]


def _is_indicator_column(column: Column) -> bool:
    is_boolean = column.compute_match_fraction(lambda cell: parse_boolean(cell) is not None) >= 0.5
    return is_boolean or column.is_numeric or not column.sample
