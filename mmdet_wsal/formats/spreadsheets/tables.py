"""Reading a CSV, TSV or Excel file into rows of text."""

import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from defusedxml import ElementTree

from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.limits import MAX_SHEET_BYTES, MAX_SHEET_CELLS, check_file_size, read_bytes_limited
from mmdet_wsal.utils.text import decode_text

SHEET_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".xls")
UNCOMPUTED_FORMULA = "=(not computed)"
"""The text substituted for a formula that has no cached value."""
CELL_SEPARATOR = "\0"
"""Cells are stored joined by this, because one string per cell would take ten times the file's size in memory."""

_MAX_ROWS = 2**20  # Excel's limit
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # xlsx (ZIP) and xls (OLE2)
_LINE_PATTERN = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
# A non-empty cell in worksheet XML. Groups: column letters, row number and, for a formula, the cell's content.
_CELL_PATTERN = re.compile(rb'<(?:\w+:)?c r="([A-Z]+)(\d+)"[^>]*(?<!/)>(<(?:\w+:)?f\b.*?</(?:\w+:)?c>)?', re.DOTALL)


@dataclass(frozen=True)
class Table:
    location: str  # for messages: the file, and the tab if the workbook has several
    title: str  # the tab's name, or the file's stem
    rows: list[tuple[int, str]]  # (1-based row number, joined cells) for each non-empty row


def read_tables(path: Path, encoding: str | None = None) -> list[Table]:
    """Return a text file's one table, or one table per visible, non-empty tab of a workbook."""
    content = read_bytes_limited(path, MAX_SHEET_BYTES)
    if content.startswith(_WORKBOOK_SIGNATURES):
        tables = _read_workbook(path, content)
    else:
        tables = [_build_table(str(path), path.stem, enumerate(_parse_csv_rows(path, content, encoding), start=1))]
    if not any(table.rows for table in tables):
        raise InputError(f"{path} is empty. Pass a spreadsheet with one row per image.")
    return [table for table in tables if table.rows]


def _build_table(location: str, title: str, rows: Iterable[tuple[int, Sequence[str]]]) -> Table:
    """Strip whitespace, NULs and zero-width characters from each cell, and drop empty rows."""
    joined_rows = []
    total_length = 0
    for row_number, row in rows:
        text = CELL_SEPARATOR.join(map(str.strip, row))
        if not text.isascii() or text.count(CELL_SEPARATOR) >= len(row):
            text = CELL_SEPARATOR.join(re.sub("[\0\ufeff\u200b]", "", cell).strip() for cell in row)
        if text.strip(CELL_SEPARATOR):
            joined_rows.append((row_number, text))
            total_length += len(text)  # can exceed the file's size, because merged cells are copied
            check_file_size(Path(location), total_length, MAX_SHEET_BYTES)
    return Table(location, title, joined_rows)


def _check_table_size(path: Path, row_count: int, cell_count: int) -> None:
    if row_count > _MAX_ROWS or cell_count > 1.05 * MAX_SHEET_CELLS:  # 5% margin for title and header rows
        raise InputError(
            f"{path} spans over {_MAX_ROWS:,} rows or {MAX_SHEET_CELLS:,} cells. Delete the unused rows and columns."
        )


def _parse_csv_rows(path: Path, content: bytes, encoding: str | None) -> Iterator[list[str]]:
    try:
        text = content.decode(encoding, "replace") if encoding else decode_text(content)
    except InputError as error:
        raise InputError(f"{path} is neither text nor an Excel workbook. Save it as xlsx or CSV.") from error
    has_unbalanced_quotes = content.count(b'"') % 2
    delimiters = "\t;,|" if path.suffix.lower() in (".csv", ".tsv") else "\t;,| "
    row_number = 0
    try:
        delimiter = max(delimiters, key=lambda candidate: _score_delimiter(text[:100_000], candidate))
        _check_table_size(path, max(map(content.count, (b"\n", b"\r"))), content.count(delimiter.encode()))
        lines = (match[0] for match in _LINE_PATTERN.finditer(text))  # io.StringIO would copy at 4 bytes per character
        for row_number, row in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), start=1):
            # After an unclosed quote, the following rows are parsed as extra lines of one cell.
            extra_lines = (line for cell in row for line in cell.splitlines()[1:])
            if has_unbalanced_quotes and any(line.count(delimiter) >= max(1, len(row) - 1) for line in extra_lines):
                raise InputError(f"{path}, row {row_number}: a quote is never closed. Close or remove it.")
            yield row
    except csv.Error as error:
        raise InputError(
            f"{path}, row {row_number + 1}: {error}. Check that it is a CSV file and that every quote is closed."
        ) from error


def _score_delimiter(text: str, delimiter: str) -> tuple[int, int]:
    """Return (row count, cell count) for the most common row width among the first 200 rows.

    `csv.Sniffer` is not used because it fails on a title row above the header.
    """
    rows = islice(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True), 200)
    width_counts = Counter(len(row) for row in rows if len(row) > 1)
    return max(((row_count, width) for width, row_count in width_counts.items()), default=(0, 0))


def _read_workbook(path: Path, content: bytes) -> list[Table]:
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        uncomputed = _scan_xlsx(path, zipfile.ZipFile(io.BytesIO(content))) if content.startswith(b"PK") else {}
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        visible_worksheet = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
        names = [tab.name for tab in workbook.sheets_metadata if (tab.typ, tab.visible) == visible_worksheet]
        tables = []
        for name in names:
            rows = _read_tab_rows(workbook.get_sheet_by_name(name, load_merged_cells=True), uncomputed.get(name, {}))
            tables.append(_build_table(f"{path}, tab {name}" if len(names) > 1 else str(path), name, rows))
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{path} is not an Excel workbook, is corrupt or is password-protected. Save it as xlsx or CSV."
        ) from error
    return tables


def _scan_xlsx(path: Path, archive: zipfile.ZipFile) -> dict[str, dict[int, list[int]]]:
    """Check the size limits before the workbook is loaded, and find the formulas that have no cached value.

    Return {tab name: {row number: column numbers}}, with 1-based numbers.
    """
    check_file_size(path, sum(member.file_size for member in archive.infolist()), MAX_SHEET_BYTES)
    workbook_xml = archive.read("xl/workbook.xml")
    # Only a spreadsheet application evaluates formulas. A library writes no value, or 0 with `fullCalcOnLoad`.
    cached_value_pattern = re.compile(rb"v>(?!0<)[^<]" if b'fullCalcOnLoad="1"' in workbook_xml else rb"v>[^<]|^$")
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {relationship.get("Id"): relationship.get("Target") for relationship in relationships}
    strings_xml = b"".join(archive.read(name) for name in archive.namelist() if name.lower() == "xl/sharedstrings.xml")
    string_lengths = [len(text) for text in re.split(rb"<(?:\w+:)?si\b", strings_xml)[1:]]
    expanded_size = 0
    uncomputed: dict[str, dict[int, list[int]]] = {}
    for tab in ElementTree.fromstring(workbook_xml).iterfind("{*}sheets/{*}sheet"):
        target = next(targets[value] for key, value in tab.items() if key.endswith("}id"))
        tab_xml = archive.read(target[1:] if target.startswith("/") else f"xl/{target}")
        uncomputed[tab.get("name")] = {}
        row_number = 0
        column_letters = set()
        for cell in _CELL_PATTERN.finditer(tab_xml):
            row_number = int(cell[2])
            column_letters.add(cell[1])
            if cell[3] and not cached_value_pattern.search(cell[3]) and b't="str"' not in cell[0]:
                uncomputed[tab.get("name")].setdefault(row_number, []).append(_parse_column_letters(cell[1]))
        _check_table_size(path, row_number, row_number * max(map(_parse_column_letters, column_letters), default=0))
        # Many cells can reference one long shared string, which is copied for each on loading.
        references = re.finditer(rb't="s"[^>]*><[\w:]+>(\d+)', tab_xml)
        expanded_size += sum(string_lengths[int(reference[1])] for reference in references)
        check_file_size(path, expanded_size, MAX_SHEET_BYTES)
    return uncomputed


def _parse_column_letters(letters: bytes) -> int:
    """Return the 1-based column number: A is 1, and AA is 27."""
    return sum((letter - 64) * 26**exponent for exponent, letter in enumerate(reversed(letters)))


def _read_tab_rows(tab: Any, uncomputed: dict[int, list[int]]) -> Iterator[tuple[int, list[str]]]:
    """Yield (row number, cells). A vertically merged cell, such as a patient id, is copied to each of its rows."""
    merges_by_first_row: dict[int, list[tuple[int, int]]] = {}
    for (top, left), (bottom, _) in tab.merged_cell_ranges or ():
        merges_by_first_row.setdefault(top + 1, []).append((left, bottom + 1))
    active_merges: dict[int, tuple[int, str]] = {}  # column index -> (last row number, text)
    for row_number, values in enumerate(tab.to_python(skip_empty_area=False, preserve_errors=True), start=1):
        if values.count("") == len(values):
            continue
        row = list(map(_format_cell, values))
        row += [""] * (max(uncomputed.get(row_number, [0])) - len(row))
        for column_number in uncomputed.get(row_number, ()):
            row[column_number - 1] = UNCOMPUTED_FORMULA
        for column_index, last_row in merges_by_first_row.get(row_number, ()):
            if column_index < len(row):
                active_merges[column_index] = (last_row, row[column_index])
        for column_index, (last_row, text) in active_merges.items():
            if row_number <= last_row and column_index < len(row):
                row[column_index] = text
        yield row_number, row


def _format_cell(value: object) -> str:
    """Format a value as a spreadsheet displays it: 1.0 as "1", and a date without a midnight time."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(getattr(value, "value", value)).removesuffix(" 00:00:00")
