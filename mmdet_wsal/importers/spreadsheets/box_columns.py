"""Detecting the columns that locate lesions: boxes, masks, and the image size that boxes refer to."""

import re
from collections.abc import Sequence
from itertools import groupby
from shlex import quote

from mmdet_wsal.formats.shapes import Shape, convert_to_xyxy, parse_image_size
from mmdet_wsal.formats.spreadsheets.box_cells import (
    extract_numbers,
    find_coordinate_keys,
    is_shape,
)
from mmdet_wsal.imaging.name_matching import tokenize_name
from mmdet_wsal.importers.spreadsheets.columns import (
    Column,
    ParsedTable,
    select_best_named,
)

_GEOMETRY_PATTERN = re.compile(
    r".*(mask|box|polygon|contour|outline|coord|segmentation|centroid).*|roi.*|.*radius.*"
    r"|(lesion|tumou?r|cent(er|re)|min|max|c)?[xy](\d|min|max|tl|br|c|cent(er|re))?"
)
_MASK_NAME_PATTERN = re.compile(r".*(mask|segmentation).*")
_FILE_NAME_PATTERN = re.compile(r"\.(png|jpe?g|bmp|tiff?|gif|webp|dcm|nii|gz|nrrd|npy)\b", re.IGNORECASE)
# The words by which the mask columns of one image's several lesions may differ.
_LESION_INDEX_WORDS = {"mask", "tumor", "tumour", "lesion", "mass", "main", "other", "additional", "first", "second"}
_ANNOTATOR_PATTERN = re.compile(r"reader|rater|annotator|expert|radiologist|observer")
_FOUR_NUMBERS_PATTERN = re.compile(r"(-?[\d.]+[\s,;]+){3}[\d.]+")
_IMAGE_PREFIX = r"(image|img|im|orig|original|originalimage|frame|source)"
_SIZE_PATTERNS = (
    (rf"{_IMAGE_PREFIX}(width|w)(px)?", rf"{_IMAGE_PREFIX}(height|h)(px)?"),
    ("width(px)?|cols|columns", "height(px)?|rows"),
)


def find_box_columns(table: ParsedTable, unassigned: Sequence[Column]) -> list[Column]:
    """Return one column of coordinate lists or shapes, or four columns of one coordinate each, or []."""

    def is_coordinate_list(cell: str) -> bool:
        return len(extract_numbers(cell)) >= (3 if cell[0] == "{" else 4)  # a JSON circle has three numbers

    def is_single_box(cell: str) -> bool:
        return len(extract_numbers(cell)) == 4

    list_columns = [column for column in unassigned if column.compute_match_fraction(is_coordinate_list) > 0.5]
    candidates = select_best_named("box", list_columns) or [
        column for column in list_columns if column.compute_match_fraction(is_shape) > 0.5
    ]
    if candidates:
        single_box_columns = [column for column in candidates if column.compute_match_fraction(is_single_box) > 0.5]
        return table.require_single_column("box", single_box_columns or candidates)
    by_key = {column.key: column for column in unassigned}
    return [by_key[key] for key in find_coordinate_keys(by_key)[0]]


def is_geometry_column(column: Column) -> bool:
    """Return True if the column may locate a lesion. Storing it would leak the boxes that --keep-boxes withholds."""
    list_fraction = column.compute_match_fraction(lambda cell: cell[0] in "[({" and len(extract_numbers(cell)) >= 2)
    return bool(_GEOMETRY_PATTERN.fullmatch(column.key)) or list_fraction > 0.5


def find_unread_coordinate_columns(unassigned: Sequence[Column]) -> list[Column]:
    """Return the unassigned columns that probably hold coordinates, judged by name or, without a header, by content."""
    columns = [
        column
        for column in unassigned
        if is_geometry_column(column) and column.compute_match_fraction(extract_numbers) > 0.5
    ]
    if len(columns) < 2:
        columns = []
    columns += [
        column
        for column in unassigned
        if column not in columns and column.compute_match_fraction(_FOUR_NUMBERS_PATTERN.fullmatch) > 0.5
    ]
    for is_unnamed_number, group in groupby(unassigned, lambda column: column.name.isdigit() and column.is_numeric):
        if is_unnamed_number and len(run := list(group)) >= 3:
            columns += run
    return columns


def find_size_columns(unassigned: Sequence[Column]) -> list[Column]:
    """Return the numeric [width, height] columns that may hold the size of the annotated image, or []."""
    for patterns in _SIZE_PATTERNS:
        matches = [
            [column for column in unassigned if re.fullmatch(pattern, column.key) and column.is_numeric]
            for pattern in patterns
        ]
        if all(matches):
            return [columns[0] for columns in matches]
    return []


def parse_reference_size(
    size_cells: Sequence[str], boxes: Sequence[Shape], box_format: str | None
) -> tuple[float, float] | None:
    """Return the image size in a row's width and height cells, or None if they can't be the image's.

    A size that does not contain the row's boxes is the lesion's own size, or is not in pixels.
    """
    numbers = [extract_numbers(cell) for cell in size_cells]
    size = parse_image_size(numbers[0][0], numbers[1][0]) if numbers and all(numbers) else None
    if size is None:
        return None
    # Of the formats that an unspecified one may turn out to be, xyxy has the smallest extent.
    corners = [convert_to_xyxy(shape.xyxy, box_format or "xyxy") for shape in boxes]
    is_own_size = any(abs(x2 - x1 - size[0]) <= 1 and abs(y2 - y1 - size[1]) <= 1 for x1, y1, x2, y2 in corners)
    is_contained = all(x2 <= 1.1 * size[0] and y2 <= 1.1 * size[1] for _, _, x2, y2 in corners)
    return size if is_contained and not is_own_size else None


def is_mask_file_column(column: Column) -> bool:
    """Return True if the name says "mask" and the cells are file names, whether or not those files look like masks."""
    is_named = _MASK_NAME_PATTERN.fullmatch(column.key)
    return bool(is_named) and column.compute_match_fraction(_FILE_NAME_PATTERN.search) > 0.5


def check_mask_columns(table: ParsedTable, columns: Sequence[Column]) -> None:
    """Raise InputError unless the names of several mask columns show that they hold one image's separate lesions."""
    if len(columns) < 2:
        return
    token_sets = [{token for token in tokenize_name(column.name) if not token.isdigit()} for column in columns]
    differing_tokens = set.union(*token_sets) - set.intersection(*token_sets)
    if differing_tokens - _LESION_INDEX_WORDS or any(_ANNOTATOR_PATTERN.search(column.key) for column in columns):
        names = quote(",".join(column.name for column in columns))
        raise table.make_ambiguity_error("mask", columns, f" If they are all lesions, pass --mask-column {names}.")
