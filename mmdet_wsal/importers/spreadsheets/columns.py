"""Detecting a table's header row, and each column's role from its name and its content."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations, islice
from shlex import quote
from statistics import median_high

from mmdet_wsal.data.splits import parse_split
from mmdet_wsal.formats.spreadsheets.box_cells import (
    NUMBER_PATTERN,
)
from mmdet_wsal.formats.spreadsheets.cell_text import is_blank, normalize_label
from mmdet_wsal.formats.spreadsheets.tables import CELL_SEPARATOR, Table
from mmdet_wsal.imaging.name_matching import IMAGE_WORDS, normalize_text, tokenize_name
from mmdet_wsal.importers.import_log import format_truncated_list
from mmdet_wsal.utils.errors import InputError

ROLES = ("image", "label", "patient", "split", "mask", "box")
NO_COLUMN = "none"
"""The value of a --ROLE-column flag that turns off detection of that role."""

ImageFinder = Callable[[str], list[str]]
"""Returns the names of the images that a cell refers to."""

_HEADER_SEARCH_ROWS = 30
_SAMPLE_SIZE = 200
_ROWS_PER_CHUNK = 500
BOOLEANS = {
    **dict.fromkeys(("1", "yes", "y", "true", "x", "✓"), True),
    **dict.fromkeys(("0", "no", "n", "false"), False),
}
# The patterns below match a column's normalized name, `Column.key`.
_ID_AFFIX = r"(id|ids|no|nr|num|number|code|name|filename|file|path|anon|anonymous|anonymized|hash|de|del|)"
_PATHOLOGY_PATTERN = re.compile(
    r"(final|surgical)?(histo)?(patholog(y|ie|ical)|patolog[ií]a|histolog(y|ie)|groundtruth|biopsy)"
    r"(result|label|class|diagnosis)?"
)
# Each role's name patterns, most specific first. A pattern's index is the column's rank.
_NAME_PATTERNS = {
    "image": (
        rf"{_ID_AFFIX}({'|'.join(IMAGE_WORDS)}|file|filename|path|scan|picture|imagen|bild){_ID_AFFIX}{{2}}",
        "id|name",
    ),
    "label": (
        _PATHOLOGY_PATTERN.pattern,
        r"(image|lesion|tumou?r|class)?(label|labels|class|classification|target|etiqueta|clase|klasse)(name|id)?",
        r"(final)?(diagnosis|diagnose|diagn[oó]stico|dx|malignancy|malignant|ismalignant|cancer)",
        r"(lesion|tumou?r)?(type|category|finding|result|outcome|breed|befund)(name)?",
    ),
    "patient": (
        rf"{_ID_AFFIX}(patient|patients|pat|pt|paciente|paziente|patientin|subject|participant|person|환자|患者)"
        rf"({_ID_AFFIX}|번호|编号)|pid|mrn|medicalrecord(number|no)?",
        rf"(case|caso|fall){_ID_AFFIX}",
        r"(study|exam|accession)(id|no|number|uid|instanceuid)|accession",
    ),
    "split": (r"(data)?(split|subset|set|partition)|train(val)?test(split)?",),
    "box": (r"(lesion|tumou?r|mass)?(b|bounding)?box(es)?(xywh|xyxy|coords|coordinates)?",),
}


@dataclass(frozen=True)
class Column:
    name: str
    text: str = field(default="", repr=False)  # all cells, joined by CELL_SEPARATOR
    sample: Sequence[str] = field(default=(), repr=False)  # up to _SAMPLE_SIZE evenly spaced non-blank cells

    @classmethod
    def from_cells(cls, name: str, cells: Sequence[str]) -> "Column":
        filled = list(filter(None, cells))
        sample = [cell for cell in filled[:: len(filled) // _SAMPLE_SIZE + 1] if not is_blank(cell)]
        return cls(name, CELL_SEPARATOR.join(cells), sample)

    @cached_property
    def cells(self) -> list[str]:
        return self.text.split(CELL_SEPARATOR)

    @property
    def key(self) -> str:
        """The name in lower case, without separators."""
        return "".join(tokenize_name(self.name))

    @property
    def is_numeric(self) -> bool:
        """True if at least half of the sampled cells are numbers."""
        return self.compute_match_fraction(NUMBER_PATTERN.fullmatch) >= 0.5

    def format_values(self) -> str:
        """Return the name with the most frequent values, for a message: `"biopsy" (1, 0)`."""
        values = (value[:30] for value, _ in Counter(self.sample).most_common())
        return f'"{self.name}" ({format_truncated_list(values, 3)})'

    def compute_match_fraction(self, predicate: Callable[[str], object]) -> float:
        """Return the fraction of the sampled cells that satisfy `predicate`; 0 for an empty column."""
        return sum(bool(predicate(cell)) for cell in self.sample) / max(1, len(self.sample))


@dataclass(frozen=True)
class ParsedTable:
    """A table's data rows, as named columns."""

    location: str
    title: str
    row_numbers: list[int]  # each data row's 1-based number in the file
    columns: list[Column]

    def format_row_location(self, row_index: int) -> str:
        return f"{self.location}, row {self.row_numbers[row_index]}"

    def has_columns(self, names: str) -> bool:
        """Return True if `names`, the value of a --ROLE-column flag, is valid for this table."""
        valid_names = {NO_COLUMN, *(normalize_text(column.name) for column in self.columns)}
        return normalize_text(names) in valid_names or valid_names.issuperset(map(normalize_text, names.split(",")))

    def get_explicit_columns(self, role: str, flags: Mapping[str, str]) -> list[Column] | None:
        """Return the columns named by the role's --ROLE-column flag, or None if that flag was not passed."""
        if role not in flags:
            return None
        by_name = {normalize_text(column.name): column for column in self.columns}
        is_single_name = normalize_text(flags[role]) in by_name or role == "patient"
        requested = [flags[role]] if is_single_name else flags[role].split(",")
        if missing := [name for name in requested if normalize_text(name) not in (*by_name, NO_COLUMN)]:
            names = format_truncated_list((column.name for column in self.columns), 30)
            raise InputError(
                f'{self.location} has no column "{missing[0]}" for --{role}-column. Its columns are: {names}.'
            )
        return [by_name[key] for key in map(normalize_text, requested) if key in by_name]

    def require_single_column(self, role: str, columns: Sequence[Column]) -> list[Column]:
        """Return the first of `columns` as a list, or []. Raise InputError if their contents differ."""
        if len({tuple(map(normalize_label, column.cells)) for column in columns}) > 1:
            raise self.make_ambiguity_error(role, columns)
        return list(columns[:1])

    def make_ambiguity_error(self, role: str, columns: Sequence[Column], hint: str = "") -> InputError:
        candidates = " and ".join(column.format_values() for column in columns)
        if len(columns) > 1:
            remedy = f"could each be the {role} column. Select one with --{role}-column NAME"
        else:
            remedy = f"may or may not be the {role} column. If it is, pass --{role}-column {quote(columns[0].name)}"
        return InputError(f"{self.location}: {candidates} {remedy}, or pass --{role}-column {NO_COLUMN}.{hint}")


def parse_table(table: Table, find_images: ImageFinder) -> ParsedTable:
    """Drop the header, its repeats and any title rows above it. Without a header, columns are named 1, 2, 3, ..."""
    header_index = _find_header_index(table, find_images)
    header = [] if header_index is None else table.rows[header_index][1].split(CELL_SEPARATOR)
    header_text = CELL_SEPARATOR.join(header)
    start = 0 if header_index is None else header_index + 1
    rows = [(row_number, row) for row_number, row in table.rows[start:] if row != header_text]
    if not rows:
        raise InputError(f"{table.location} has no rows below its header.")
    columns = _build_columns(header, rows, table.location)
    return ParsedTable(table.location, table.title, [row_number for row_number, _ in rows], columns)


def _find_header_index(table: Table, find_images: ImageFinder) -> int | None:
    """Return the index in `table.rows` of the best header row above the first data row, or None."""
    rows = [row.split(CELL_SEPARATOR) for _, row in table.rows[:_HEADER_SEARCH_ROWS]]
    data_indices = (index for index, row in enumerate(rows) if sum(map(bool, row)) > 1 and _is_data(row, find_images))
    data_start = next(data_indices, len(rows))
    data_width = sum(map(bool, rows[min(data_start, len(rows) - 1)]))

    def score_header_row(index: int) -> tuple[int, int]:
        """Return (recognized names, non-empty cells), or (-1, 0) for a title row."""
        cells = [cell for cell in rows[index] if cell]
        recognized_count = sum(
            any(rank_column_name(role, Column(cell)) is not None for role in _NAME_PATTERNS) for cell in cells
        )
        return (recognized_count, len(cells)) if 2 * len(cells) > data_width or recognized_count > 1 else (-1, 0)

    header_index = max(range(data_start), key=score_header_row, default=None)
    if header_index is None or score_header_row(header_index)[0] < 0:
        return None
    return None if data_start == len(rows) and _is_data(rows[header_index], find_images) else header_index


def _is_data(row: list[str], find_images: ImageFinder) -> bool:
    """Return True if the row names an image, unless it is pandas' default header 0, 1, 2, ..."""
    return any(find_images(cell) for cell in row if cell) and row != [str(index) for index in range(len(row))]


def _build_columns(header: Sequence[str], rows: Sequence[tuple[int, str]], location: str) -> list[Column]:
    """Transpose `rows` in chunks, which bounds the number of cell strings held in memory."""
    row_widths = [row.count(CELL_SEPARATOR) + 1 for _, row in rows]
    width = max(len(header), median_high(row_widths)) if header else max(row_widths)
    chunks_by_column: list[list[str]] = [[] for _ in range(width)]
    for start in range(0, len(rows), _ROWS_PER_CHUNK):
        chunk = []
        for row_number, row in rows[start : start + _ROWS_PER_CHUNK]:
            cells = row.split(CELL_SEPARATOR)
            if any(cells[width:]):
                raise InputError(
                    f"{location}, row {row_number}: it has {len(cells)} cells, but the header has {len(header)}. "
                    "Quote any cell that contains the delimiter."
                )
            chunk.append(cells + [""] * (width - len(cells)))
        for column_chunks, column_cells in zip(chunks_by_column, zip(*chunk, strict=False), strict=False):
            column_chunks.append(CELL_SEPARATOR.join(column_cells))
    columns: dict[str, Column] = {}
    for index in range(width):
        name = " ".join(header[index].split()) if index < len(header) else ""
        cells = CELL_SEPARATOR.join(chunks_by_column.pop(0)).split(CELL_SEPARATOR)
        if name or any(cells):
            name = f"{name} ({index + 1})" if name in columns else name or str(index + 1)
            columns[name] = Column.from_cells(name, cells)
    return list(columns.values())


def rank_column_name(role: str, column: Column) -> int | None:
    """Return how specifically the column's name matches `role`, where 0 is best, or None if it does not match."""
    key = "".join(tokenize_name(re.sub(r"\(.*\)$", "", column.name)))
    return next((rank for rank, pattern in enumerate(_NAME_PATTERNS[role]) if re.fullmatch(pattern, key)), None)


def select_best_named(role: str, columns: Sequence[Column]) -> list[Column]:
    """Return the columns whose names tie for the best rank for `role`."""
    ranks = [rank_column_name(role, column) for column in columns]
    best_rank = min((rank for rank in ranks if rank is not None), default=None)
    return [column for column, rank in zip(columns, ranks, strict=True) if rank is not None and rank == best_rank]


def find_image_columns(table: ParsedTable, find_images: ImageFinder) -> list[Column]:
    """Return the column that names the most images, as a list, or []."""
    scored = [
        (column, column.compute_match_fraction(find_images)) for column in table.columns if "mask" not in column.key
    ]
    matching = [(column, fraction) for column, fraction in scored if fraction]
    textual = [(column, fraction) for column, fraction in matching if not column.is_numeric]
    _check_one_image_per_row(table, [column for column, fraction in textual if fraction > 0.5], find_images)
    # Prefer a column named for images, then text, then numbers: ages or row numbers can match file names by chance.
    candidates = (
        [(column, fraction) for column, fraction in matching if rank_column_name("image", column) == 0]
        or textual
        or [(column, fraction) for column, fraction in matching if _is_plausible_id_column(column, fraction)]
    )
    max_fraction = max((fraction for _, fraction in candidates), default=0)
    best = [column for column, fraction in candidates if fraction >= max_fraction * 0.9]
    # If few of a long table's images are present, the sample can miss them all. Fall back to the column's name.
    best = (
        select_best_named("image", best)
        or best
        or [column for column in table.columns if rank_column_name("image", column) == 0][:1]
    )
    if not any(column.is_numeric for column in best):
        # Between a file name and a path, the longer is less ambiguous.
        return sorted(best, key=lambda column: -len(column.text))[:1]
    return table.require_single_column("image", best)


def _check_one_image_per_row(table: ParsedTable, columns: Sequence[Column], find_images: ImageFinder) -> None:
    """Raise InputError if two of `columns` name different images in over a quarter of the first rows."""
    for first, second in combinations(columns, 2):
        cell_pairs = list(islice(zip(first.cells, second.cells, strict=True), _SAMPLE_SIZE))
        row_images = (find_images(first_cell) + find_images(second_cell) for first_cell, second_cell in cell_pairs)
        if sum(len(set(names)) == len(names) == 2 for names in row_images) > len(cell_pairs) / 4:
            raise InputError(
                f'{table.location}: "{first.name}" and "{second.name}" name different images. If each row\'s label '
                f"applies to both, pass --image-column {quote(f'{first.name},{second.name}')}. "
                "Otherwise use one row per image."
            )


def _is_plausible_id_column(column: Column, match_fraction: float) -> bool:
    """Return True if a numeric column is named like an id, or is nearly unique and mostly matches images."""
    if rank_column_name("image", column) is not None or rank_column_name("patient", column) is not None:
        return True
    return match_fraction > 0.5 and len(set(column.cells)) > 0.9 * len(column.cells)


def parse_boolean(cell: str) -> bool | None:
    """Parse a cell such as "1.0", "yes", "x" or "FALSE". Return None if it is not a boolean."""
    return BOOLEANS.get(f"{float(cell):g}" if NUMBER_PATTERN.fullmatch(cell) else normalize_label(cell))


def find_split_columns(table: ParsedTable, unassigned: Sequence[Column]) -> list[Column]:
    """Return the split column as a list, or []. One found only by its name has values that the caller will reject."""
    by_content = [column for column in unassigned if column.compute_match_fraction(parse_split) > 0.5]
    non_empty = [column for column in unassigned if column.sample]
    candidates = (
        select_best_named("split", by_content)
        or by_content
        or [column for column in non_empty if column.key == "split"]
        or [column for column in non_empty if "test" in column.key and rank_column_name("split", column) is not None]
    )
    return table.require_single_column("split", candidates)
