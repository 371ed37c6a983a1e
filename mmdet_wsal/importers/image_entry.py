"""The metadata and box sources that the input gives for one image file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mmdet_wsal.data.records import LabelScope, LabelSource, Split
from mmdet_wsal.importers.annotation_matching import AnnotationEntry
from mmdet_wsal.importers.spreadsheets.rows import SheetRow


@dataclass
class ImageEntry:
    """One image file. Its boxes come from the first non-empty field of `annotation_entries`, `box_row` and `masks`."""

    name: str  # POSIX path relative to the image directory
    path: Path
    row: SheetRow | None = None  # from --labels
    label: str | None = None
    label_source: LabelSource | None = None
    label_scope: LabelScope = "image"
    label_text: str = ""  # the raw label in the path or tag, before mapping
    patient: str = ""
    split: Split | None = None
    is_val_eligible: bool = False  # `split` is train and the input defines no val split
    annotation_entries: Sequence[AnnotationEntry] = ()
    box_row: SheetRow | None = None
    masks: list[Path] = field(default_factory=list)
    mask_labels: dict[Path, str] = field(default_factory=dict)  # the classes of `masks`, if each has its own row
    outline_masks: Sequence[Path] = ()  # masks that only add outlines to the boxes of another source

    @property
    def label_location(self) -> str:
        return self.row.location if self.row and self.label_source == "sheet" else str(self.path)

    @property
    def is_annotated(self) -> bool:
        return bool(self.annotation_entries or self.box_row or self.masks)

    @property
    def stored_label_location(self) -> str:
        """The spreadsheet row of the label, without the directory, so that it doesn't depend on the command line."""
        if not (self.row and self.label and self.label_source == "sheet"):
            return ""
        return self.row.location.replace(str(self.row.path), self.row.path.name, 1)

    @property
    def box_files(self) -> list[Path]:
        sheets = [self.box_row.path.resolve()] if self.box_row else []
        return [*(entry.path for entry in self.annotation_entries), *sheets, *self.masks]
