"""Content sniffing for files that no parser accepted.

If such a file holds labels or boxes, skipping it silently would yield a dataset without them. `prepare` raises instead.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from mmdet_wsal.formats.spreadsheets.tables import SHEET_SUFFIXES
from mmdet_wsal.imaging.file_search import DiscoveredFile
from mmdet_wsal.imaging.name_matching import NameIndex
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.text import decode_text

_SAMPLE_BYTES = 2**15
_UNSUPPORTED_ANNOTATION_SUFFIXES = (".mha", ".mhd", ".nhdr", ".mat", ".npz", ".h5", ".roi", ".zip", ".svg")
_NON_DATA_SUFFIXES = (".md", ".html", ".log", ".py")
_GEOMETRY_PATTERN = re.compile(
    r"(?i)\b(b?box(es)?|bbs|points|polygons?|coordinates|segmentation|geometry|x_?min|[xy]1?)[\"':=>,]"
    r"|\[\s*\[\s*[\d.]+\s*,"
)
_DICOM_SEG_SOP_CLASS_UID = b"1.2.840.10008.5.1.4.1.1.66.4"


@dataclass(frozen=True)
class FileSample:
    """The start of a file, and how the file relates to the images."""

    suffix: str  # lowercase
    is_dicom_seg: bool
    text: str  # empty if the file is binary
    source_images: list[str]  # the images that the file is named after
    mentioned_images: set[str]  # the images that `text` names

    @property
    def references_images(self) -> bool:
        return bool(self.source_images or self.mentioned_images)

    @property
    def is_table(self) -> bool:
        """Whether the file can have a row per image: it has a tabular suffix, and isn't one image's sidecar."""
        return not self.source_images and self.suffix in (*SHEET_SUFFIXES, ".txt")

    @property
    def is_label_sheet(self) -> bool:
        is_single_column = self.suffix == ".txt" and not re.search(r"\S[ \t,;]+\S", self.text)
        is_workbook = self.suffix.startswith(".xls")  # binary, so its cells can't be sniffed
        return self.is_table and not is_single_column and (self.references_images or is_workbook)

    @property
    def has_geometry(self) -> bool:
        """Whether the file appears to hold boxes, polygons or a segmentation."""
        is_unsupported_sidecar = bool(self.source_images) and self.suffix in _UNSUPPORTED_ANNOTATION_SUFFIXES
        return self.is_dicom_seg or is_unsupported_sidecar or _contains_coordinates(self)


def sample_file(file: DiscoveredFile, image_index: NameIndex) -> FileSample:
    data = _read_prefix(file.path)
    try:
        text = decode_text(data)
    except InputError:
        text = ""
    source_images = image_index.find_source_images(re.sub(r"(?<=[^/])\.\w+$", "", file.name))
    mentioned_images = set() if source_images else _find_mentioned_images(text, image_index)
    return FileSample(
        file.path.suffix.lower(), _DICOM_SEG_SOP_CLASS_UID in data[:600], text, source_images, mentioned_images
    )


def _read_prefix(path: Path) -> bytes:
    try:
        with path.open("rb") as stream:
            return stream.read(_SAMPLE_BYTES)
    except OSError:
        return b""


def _find_mentioned_images(text: str, image_index: NameIndex) -> set[str]:
    """Return the images that a cell, or its first word, names. Numbers are skipped: they match by coincidence."""
    tokens = {token for cell in re.split(r'[",;<>\t\r\n]', text) for token in (cell, cell.partition(" ")[0])}
    return {name for token in tokens if re.search(r"[^\W\d]", token) for name in image_index.find_matches(token)}


def _contains_coordinates(sample: FileSample) -> bool:
    number_count = len(re.findall(r"\d+", sample.text))
    if sample.suffix in _NON_DATA_SUFFIXES or number_count < 4:
        return False
    if (sample.references_images or sample.suffix in (".json", ".xml")) and _GEOMETRY_PATTERN.search(sample.text):
        return True
    # In a spreadsheet, four numbers in the first row mean that it has no header to identify them by.
    rows = sample.text if sample.suffix == ".txt" else sample.text.partition("\n")[0] if sample.is_table else ""
    if sample.references_images and re.search(r"([,;\t ]+[\d.]+){4}", rows):
        return True
    word_count = len(re.findall(r"[^\W\d]+", sample.text))
    return bool(sample.source_images) and number_count > 2 * word_count
