"""Reading spreadsheets into one record per image."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from mmdet_wsal.data.records import Split
from mmdet_wsal.data.splits import normalize_patient_id, parse_split
from mmdet_wsal.formats.shapes import Shape
from mmdet_wsal.formats.spreadsheets.box_cells import NUMBER_PATTERN, parse_box_cells
from mmdet_wsal.formats.spreadsheets.cell_text import is_blank
from mmdet_wsal.formats.spreadsheets.tables import CELL_SEPARATOR, SHEET_SUFFIXES, UNCOMPUTED_FORMULA, read_tables
from mmdet_wsal.imaging.name_matching import ANNOTATION_WORDS, NameIndex, strip_zero_decimals, tokenize_name
from mmdet_wsal.importers.import_log import ImportLog, format_truncated_list
from mmdet_wsal.importers.label_mapping import LabelMapper
from mmdet_wsal.importers.options import ImportOptions
from mmdet_wsal.importers.path_metadata import infer_split_from_name
from mmdet_wsal.importers.spreadsheets.box_columns import (
    check_mask_columns,
    find_box_columns,
    find_size_columns,
    find_unread_coordinate_columns,
    is_geometry_column,
    is_mask_file_column,
    parse_reference_size,
)
from mmdet_wsal.importers.spreadsheets.columns import (
    ROLES,
    Column,
    ImageFinder,
    ParsedTable,
    find_image_columns,
    find_split_columns,
    parse_table,
    rank_column_name,
    select_best_named,
)
from mmdet_wsal.importers.spreadsheets.label_columns import extract_labels, find_label_columns
from mmdet_wsal.importers.spreadsheets.patient_columns import find_patient_columns
from mmdet_wsal.importers.spreadsheets.split_columns import check_no_split_indicators, extract_splits
from mmdet_wsal.utils.errors import InputError

UNMATCHED_ROWS_HEADING = "Rows that match no image"
UNREAD_COLUMNS_HEADING = "Coordinate columns that were not read as boxes"

_MAX_STORED_CELLS = 2_000_000
_LESION_ROWS_HINT = " If they are separate lesions, give each row its box or mask (--box-column, --mask-column)."

_ColumnsByRole = Mapping[str, list[Column]]


@dataclass(frozen=True, kw_only=True)
class SheetRow:
    """One image's spreadsheet data."""

    path: Path  # the spreadsheet
    location: str  # "FILE, row N"
    label: str | None  # after `LabelMapper.map_label`
    has_label_column: bool
    patient: str
    split: Split | None
    columns: dict[str, str]  # the cells of the columns that have no role
    masks: tuple[str, ...]  # file names
    boxes: tuple[Shape, ...]  # with their coordinates still in `box_format`
    box_format: str | None  # None if unspecified
    mask_labels: dict[str, str] = field(default_factory=dict)  # by entry of `masks`, if their rows differ in label
    unread_coordinates: tuple[str, ...] = ()  # not imported, but they tell an image's lesions apart


class _RowMatch(NamedTuple):
    row_index: int
    key_cell: str
    image_names: list[str]


@dataclass(frozen=True)
class SheetReader:
    """Matches spreadsheet rows to images by their key columns: file names or, with --label-per-patient, patient ids."""

    images: NameIndex
    find_mask: Callable[[str], list[Path]]
    find_patient_images: ImageFinder  # by patient id, from paths or DICOM tags
    label_mapper: LabelMapper
    options: ImportOptions
    import_log: ImportLog

    def read_rows(self, paths: Sequence[Path]) -> dict[str, SheetRow]:
        """Return one merged row per image name, from all the files and their tabs."""
        find_images = cache(self.find_patient_images if self.options.label_per_patient else self.images.find_matches)
        tables = [(path, *parsed) for path in paths for parsed in self._parse_file(path, find_images)]
        rows_by_image: defaultdict[str, list[SheetRow]] = defaultdict(list)
        for path, table, key_columns in tables:
            # When there are several tables, a title may name a split or a class.
            title = table.title if len(tables) > 1 else ""
            for name, row in self._read_table_rows(table, key_columns, path, title):
                rows_by_image[name].append(row)
        return {name: _merge_rows(name, rows, self.label_mapper) for name, rows in rows_by_image.items()}

    def _parse_file(self, path: Path, find_images: ImageFinder) -> list[tuple[ParsedTable, list[Column]]]:
        """Return each usable table with its key columns. An unusable tab is an error only if all are unusable."""
        parsed_tables = []
        errors = []
        for raw_table in read_tables(path, self.options.encoding):
            try:
                table = parse_table(raw_table, find_images)
                parsed_tables.append((table, self._find_key_columns(table, self._get_flags(table, path), find_images)))
            except InputError as error:
                errors.append(error)
            raw_table.rows.clear()  # free the row-major copy
        if not parsed_tables:
            raise errors[0]
        for tab_error in errors:
            self.import_log.add_warning("Tabs that were not read", str(tab_error))
        return parsed_tables

    def _get_flags(self, table: ParsedTable, path: Path) -> Mapping[str, str]:
        """Return the --ROLE-column flags that apply to `table`, given that --labels and --boxes may both be sheets."""
        box_sheets = [sheet for sheet in self.options.boxes or () if sheet.suffix.lower() in SHEET_SUFFIXES]
        if not (box_sheets and self.options.labels):
            return self.options.columns
        own_roles = ("box",) if path in box_sheets else ("label", "patient", "split")
        return {
            role: names for role, names in self.options.columns.items() if role in own_roles or table.has_columns(names)
        }

    def _find_key_columns(self, table: ParsedTable, flags: Mapping[str, str], find_images: ImageFinder) -> list[Column]:
        if self.options.label_per_patient:
            key_columns = table.get_explicit_columns("patient", flags) or find_patient_columns(table, table.columns)
        else:
            key_columns = table.get_explicit_columns("image", flags) or []
        key_columns = key_columns or find_image_columns(table, find_images)
        if key_columns and any(map(find_images, key_columns[0].cells)):
            return key_columns
        if not self.options.label_per_patient and (column := self._find_id_column(table, key_columns)):
            if all(len(self.find_patient_images(cell)) <= 1 for cell in column.cells):
                return [column]
            raise InputError(
                f'{table.location}: column "{column.name}" names patients, not images. A patient\'s label may not '
                "apply to every image, such as those of the other breast. Use one row per image, or pass "
                "--label-per-patient."
            )
        first_cells = (f'"{column.text.partition(CELL_SEPARATOR)[0]}"' for column in key_columns or table.columns)
        raise InputError(
            f"{table.location}: no column names any of the images. Row {table.row_numbers[0]} has "
            f"{format_truncated_list(first_cells)}, and the images are {format_truncated_list(self.images.names, 3)}. "
            "Check the image directory, or add a column of file names (--image-column)."
        )

    def _find_id_column(self, table: ParsedTable, key_columns: list[Column]) -> Column | None:
        """Return a column whose cells are not file names, but match file name prefixes, directories or DICOM ids."""
        named = [*key_columns, *select_best_named("patient", table.columns), *select_best_named("image", table.columns)]
        id_like = [
            column
            for column in table.columns
            if (not column.is_numeric or column.key.startswith("id"))
            and 2 * len(set(column.sample)) > len(column.sample)
            and not column.compute_match_fraction(self.label_mapper.is_known)
        ]
        for columns, min_fraction in ((named, 0), (id_like, 0.5)):
            for column in columns:
                if column.compute_match_fraction(self.find_patient_images) > min_fraction:
                    return column
        return None

    def _read_table_rows(
        self, table: ParsedTable, key_columns: list[Column], path: Path, title: str
    ) -> Iterator[tuple[str, SheetRow]]:
        """Yield (image name, row) for each image that a row matches."""
        flags = self._get_flags(table, path)
        roles = self._assign_roles(table, key_columns, flags)
        unassigned = _get_unassigned_columns(table, roles)
        coordinate_columns = find_unread_coordinate_columns(unassigned)
        self._check_unused_columns(table, path, roles, flags, coordinate_columns)
        extra_columns = [
            column for column in unassigned if not (is_geometry_column(column) or column in coordinate_columns)
        ]
        size_columns = find_size_columns(unassigned) if roles["box"] else []
        patients, splits, labels = self._extract_row_fields(table, roles, title)
        has_label_column = bool(roles["label"]) or self.label_mapper.is_known(title)
        matches = self._match_rows(table, key_columns, (path.resolve().parent.name, title))
        matched_indices = [match.row_index for match in matches if match.image_names]
        extra_cells = self._collect_extra_cells(table, extra_columns, matched_indices)
        if roles["label"]:
            self._report_blank_labels(table, roles["label"][0], [labels[index] for index in matched_indices])
        for index, key_cell, image_names in matches:
            location = table.format_row_location(index)
            if not image_names:
                self.import_log.add_warning(UNMATCHED_ROWS_HEADING, f'{location}: "{key_cell}"')
                continue
            self._check_unambiguous(key_cell, image_names, location)
            split = self._parse_split_cell(splits[index], location)
            boxes, box_format = self._parse_boxes(roles["box"], size_columns, index, location)
            row = SheetRow(
                path=path,
                location=location,
                label=self.label_mapper.map_label(labels[index]),
                has_label_column=has_label_column,
                patient="" if is_blank(patients[index]) else strip_zero_decimals(patients[index]),
                split=split,
                columns=extra_cells[index],
                masks=tuple(name for column in roles["mask"] for name in self._parse_mask_names(column.cells[index])),
                boxes=boxes,
                box_format=box_format,
                unread_coordinates=tuple(filter(None, (column.cells[index] for column in coordinate_columns))),
            )
            yield from ((name, row) for name in image_names)

    def _parse_boxes(
        self, box_columns: list[Column], size_columns: list[Column], index: int, location: str
    ) -> tuple[tuple[Shape, ...], str | None]:
        cells = {column.key: column.cells[index] for column in box_columns}
        boxes, box_format = parse_box_cells(cells, self.options.box_format, location)
        size = parse_reference_size([column.cells[index] for column in size_columns], boxes, box_format)
        is_y_up = self.options.y_origin == "bottom"
        return tuple(replace(shape, reference_size=size, is_y_up=is_y_up) for shape in boxes), box_format

    def _report_blank_labels(self, table: ParsedTable, column: Column, labels: Sequence[str]) -> None:
        blank_count = sum(map(is_blank, labels))
        if 2 * blank_count > len(labels):
            detail = f'{table.location}: "{column.name}" is empty in {blank_count:,} of {len(labels):,} rows'
            self.import_log.add_warning("Most rows have no label. They are unlabeled, not normal", detail)

    def _assign_roles(self, table: ParsedTable, key_columns: list[Column], flags: Mapping[str, str]) -> _ColumnsByRole:
        """Take each role's columns from its flag, or else detect them among the columns still unassigned."""
        explicit = {role: table.get_explicit_columns(role, flags) for role in ROLES}
        roles = {role: columns for role, columns in explicit.items() if columns is not None}
        roles["patient" if self.options.label_per_patient else "image"] = key_columns
        detectors: dict[str, Callable[[list[Column]], list[Column]]] = {
            "mask": partial(self._find_mask_columns, table),
            "box": partial(find_box_columns, table),
            "split": partial(find_split_columns, table),
            # An id that matches one image each can be both the key and the patient.
            "patient": lambda columns: (
                find_patient_columns(table, columns) or select_best_named("patient", key_columns)[:1]
            ),
            "label": lambda columns: find_label_columns(table, columns, self.label_mapper, self.import_log),
        }
        for role, detect_columns in detectors.items():
            if role not in roles:
                roles[role] = detect_columns(_get_unassigned_columns(table, roles))
        if len(roles["box"]) not in (0, 1, 3, 4):
            raise InputError(f"--box-column takes one column, x,y,w,h or x,y,radius; got {len(roles['box'])} columns.")
        if len(roles["box"]) == 3 and not self.options.y_origin:
            raise InputError(
                f'{table.location}: "{roles["box"][1].name}" may be measured from the top of the image or, as in MIAS, '
                "from the bottom. Pass --y-origin top or --y-origin bottom."
            )
        _check_formulas_computed(table, roles)
        summary = (f"{role} = {' + '.join(column.name for column in roles[role])}" for role in ROLES if roles.get(role))
        self.import_log.messages.append(f"Columns of {table.location}: {', '.join(summary)}")
        return roles

    def _find_mask_columns(self, table: ParsedTable, unassigned: list[Column]) -> list[Column]:
        columns = [column for column in unassigned if is_mask_file_column(column) or self._is_mask_column(column)]
        if self.options.boxes is None or self.options.boxes:
            check_mask_columns(table, columns)
        return columns

    def _is_mask_column(self, column: Column) -> bool:
        has_mask_header = bool((ANNOTATION_WORDS - {"label", "labels"}) & set(tokenize_name(column.name)))

        def is_mask_cell(cell: str) -> bool:
            if NUMBER_PATTERN.fullmatch(cell):
                return False
            is_candidate = not self.images.find_matches(cell) if "." in cell else has_mask_header
            return is_candidate and any(map(self.find_mask, self._parse_mask_names(cell)))

        return column.compute_match_fraction(is_mask_cell) > 0.5

    def _parse_mask_names(self, cell: str) -> list[str]:
        """Split a cell into mask file names, unless the whole cell names a mask."""
        if is_blank(cell):
            return []
        return [cell] if self.find_mask(cell) else [name.strip(" []'\"") for name in re.split(r"[&;|,\n]", cell)]

    def _check_unused_columns(
        self, table: ParsedTable, path: Path, roles: _ColumnsByRole, flags: Mapping[str, str], coordinates: list[Column]
    ) -> None:
        """Raise or warn if an unassigned column looks like a split or like coordinates, or a box sheet has no boxes."""
        unassigned = _get_unassigned_columns(table, roles)
        if not (roles["split"] or "split" in flags or self.options.ignore_splits):
            check_no_split_indicators(table, unassigned)
        if roles["box"] or "box" in flags:
            return
        if path in (self.options.boxes or ()) and not roles["mask"]:
            candidates = format_truncated_list((column.format_values() for column in coordinates or unassigned), 8)
            raise InputError(
                f"{table.location}: can't identify the box columns among {candidates}. Pass --box-column with one "
                "column, four (and --box-format), or x,y,radius (and --y-origin)."
            )
        if coordinates:
            names = format_truncated_list(column.name for column in coordinates)
            self.import_log.add_warning(UNREAD_COLUMNS_HEADING, f"{table.location}: columns {names}")

    def _extract_row_fields(
        self, table: ParsedTable, roles: _ColumnsByRole, title: str
    ) -> tuple[Sequence[str], Sequence[str], Sequence[str]]:
        """Return every row's patient, split and label text. `title` supplies a split or label that has no column."""
        row_count = len(table.row_numbers)
        title_split = infer_split_from_name(title) or ""
        title_label = title if self.label_mapper.is_known(title) else ""
        patients = roles["patient"][0].cells if roles["patient"] else [""] * row_count
        splits = extract_splits(table, roles["split"]) if roles["split"] else [title_split] * row_count
        labels = extract_labels(roles["label"], self.label_mapper) if roles["label"] else [title_label] * row_count
        return patients, splits, labels

    def _match_rows(self, table: ParsedTable, key_columns: list[Column], hints: Sequence[str]) -> list[_RowMatch]:
        """Match each key cell to images. Cells that name a directory, and `hints`, resolve repeated file names."""
        directory_columns = [
            column
            for column in table.columns
            if column not in key_columns and column.compute_match_fraction(self.images.is_known_directory)
        ]

        def get_hints(row_index: int) -> tuple[str, ...]:
            return *(column.cells[row_index] for column in directory_columns), *hints

        matches = []
        for column in key_columns:
            names_by_row = (
                [] if self.options.label_per_patient else self.images.find_all_matches(column.cells, get_hints)
            )
            if not any(names_by_row):  # the cells are ids
                names_by_row = list(map(self.find_patient_images, column.cells))
            for row_index, image_names in enumerate(names_by_row):
                if column is key_columns[0] or column.cells[row_index]:  # only the first key column is required
                    matches.append(_RowMatch(row_index, column.cells[row_index], image_names))
        return matches

    def _check_unambiguous(self, key_cell: str, image_names: list[str], location: str) -> None:
        if len(image_names) > 1 and not self.options.label_per_patient:
            hint = (
                " If the row is for a patient, pass --label-per-patient." if self.find_patient_images(key_cell) else ""
            )
            raise InputError(
                f'{location}: "{key_cell}" could be {format_truncated_list(image_names)}. '
                f"Include the directory and the extension, or exclude the copies with --ignore.{hint}"
            )

    def _parse_split_cell(self, cell: str, location: str) -> Split | None:
        split = parse_split(cell)
        if split is None and not is_blank(cell) and not self.options.ignore_splits:
            raise InputError(
                f'{location}: split "{cell}" is not train, val or test. Fix the cell, or pass --split-column none.'
            )
        return split

    def _collect_extra_cells(
        self, table: ParsedTable, columns: list[Column], row_indices: Sequence[int]
    ) -> dict[int, dict[str, str]]:
        """Return {row index: {column name: cell}} for the non-empty cells.

        Above _MAX_STORED_CELLS, the columns with the fewest distinct values are kept, as the likeliest subgroups.
        """
        max_columns = max(1, _MAX_STORED_CELLS // max(1, len(row_indices)))
        kept_names = {
            column.name for column in sorted(columns, key=lambda column: len(set(column.sample)))[:max_columns]
        }
        extra_cells: dict[int, dict[str, str]] = {index: {} for index in row_indices}
        for column in columns:
            if column.name not in kept_names:
                heading = f"Columns not stored, because the limit is {max_columns} columns"
                self.import_log.add_warning(heading, f"{table.location}: {column.name}")
                continue
            cells = column.text.split(CELL_SEPARATOR)  # `column.cells` would cache every column in memory
            for index in row_indices:
                if cells[index] not in ("", UNCOMPUTED_FORMULA):
                    extra_cells[index][column.name] = sys.intern(cells[index])
        return extra_cells


def _get_unassigned_columns(table: ParsedTable, roles: _ColumnsByRole) -> list[Column]:
    assigned_names = {column.name for columns in roles.values() for column in columns}
    return [column for column in table.columns if column.name not in assigned_names]


def _check_formulas_computed(table: ParsedTable, roles: _ColumnsByRole) -> None:
    """Raise InputError for a formula without a cached value in a column that has a role, or may be the label column."""
    possible_label_columns = [
        column for column in table.columns if not roles["label"] and rank_column_name("label", column) is not None
    ]
    for column in chain(possible_label_columns, *roles.values()):
        if UNCOMPUTED_FORMULA in column.cells:
            raise InputError(
                f'{table.format_row_location(column.cells.index(UNCOMPUTED_FORMULA))}: "{column.name}" is a formula '
                "that was never computed. Open the workbook in Excel or LibreOffice, and save it."
            )


def _merge_rows(image_name: str, rows: list[SheetRow], label_mapper: LabelMapper) -> SheetRow:
    """Merge one image's rows. Rows with distinct boxes or masks are separate lesions, whose labels may differ."""
    if len(rows) == 1:
        return rows[0]
    lesions = {row.boxes or row.masks or row.unread_coordinates for row in rows}
    is_row_per_lesion = all(lesions) and len(lesions) == len(rows)
    label_row = _select_consistent_row(image_name, rows, "label", lambda row: None if is_row_per_lesion else row.label)
    patient_row = _select_consistent_row(image_name, rows, "patient", lambda row: normalize_patient_id(row.patient))
    split_row = _select_consistent_row(image_name, rows, "split", lambda row: row.split)
    has_mixed_labels = is_row_per_lesion and len({row.label for row in rows}) > 1
    boxes = (
        replace(box, label=row.label or box.label) if has_mixed_labels else box for row in rows for box in row.boxes
    )
    label = label_row.label
    if has_mixed_labels and label_row.unread_coordinates and not (label_row.boxes or label_row.masks):
        label = label_mapper.select_most_severe(sorted({row.label for row in rows if row.label}))
    elif has_mixed_labels:
        label = None  # it follows from the lesions' classes
    return replace(
        label_row,
        label=label,
        has_label_column=any(row.has_label_column for row in rows),
        box_format=next((row.box_format for row in rows if row.boxes), None),
        patient=patient_row.patient,
        split=split_row.split,
        columns={name: cell for row in reversed(rows) for name, cell in row.columns.items()},
        masks=tuple(dict.fromkeys(mask for row in rows for mask in row.masks)),
        boxes=tuple(dict.fromkeys(boxes)),
        mask_labels={mask: row.label for row in rows for mask in row.masks if has_mixed_labels and row.label},
    )


def _select_consistent_row(
    image_name: str, rows: list[SheetRow], field_name: str, get_key: Callable[[SheetRow], str | None]
) -> SheetRow:
    """Return the first row with a non-empty key, or else the first row. Raise InputError if two keys differ."""
    first, *others = [row for row in rows if get_key(row)] or rows[:1]
    if conflicting := next((row for row in others if get_key(row) != get_key(first)), None):
        raise InputError(
            f'{conflicting.location} gives {image_name} the {field_name} "{getattr(conflicting, field_name)}", but '
            f'{first.location} gives it "{getattr(first, field_name)}". Correct the wrong one.'
            + (_LESION_ROWS_HINT if field_name == "label" else "")
        )
    return first
