"""The dataset's stored records. Training targets are derived from them in `supervision`.

Records form no reference cycles, so `gc=False` is safe. It keeps the garbage collector from traversing a large dataset.
"""

from pathlib import Path
from typing import Literal

from msgspec import Struct, field

from mmdet_wsal.formats.shapes import Outline
from mmdet_wsal.utils.box_ops import XYXY, Region

NORMAL = "normal"
"""The label of an image with no lesion. It is never one of a dataset's classes."""
EXCLUDED_FILES_HEADING = "Images excluded because the spreadsheet has no row for them"
"""The heading under which `Dataset.notes` lists `Dataset.excluded_files` for display."""

Split = Literal["train", "val", "test", "aside"]  # "aside" is excluded from training and evaluation
BoxSource = Literal["given", "reader", "verified", "double-prediction"]
"""Imported, drawn by a reader, predicted and accepted unchanged by a reader, or a pseudo box."""
LabelSource = Literal["boxes", "name", "folder", "sheet"]  # lowest precedence first
LabelScope = Literal["image", "patient"]
QuestionType = Literal["draw", "verify"]
AnswerType = Literal["lesion", "no-lesion", "unknown", "rejected"]  # "rejected": no suggestion is right, nothing drawn

READER_SOURCES = ("reader", "verified")


class Box(Struct, frozen=True, omit_defaults=True, gc=False):
    """A lesion's bounding box, in pixels of the upright image at its original resolution."""

    xyxy: XYXY
    label: str | None  # None for a lesion of unknown class
    source: Literal[BoxSource, "suggestion"]  # "suggestion" occurs only in a Query
    author: str = field(default="", name="by")  # the reader's name, or the id of the model that predicted the box
    outline: Outline = ()  # the lesion's outer polygon, if it was annotated with one


class Scan(Struct, frozen=True, kw_only=True, gc=False):
    """One still image, or one frame of a cine."""

    id: int
    path: str  # POSIX, relative to `Dataset.root`; absolute if it is on another Windows drive
    frame: int = 0  # the frame's index in its file
    frames: int = 1  # the file's frame count
    width: int
    height: int
    pixel_hash: str  # never updated, because models record it
    file_hash: str = ""  # of the file's bytes at the last `prepare`; empty in format 1
    patient: str
    split: Split
    # Set only when `split` became "aside" because the file is missing or modified.
    previous_split: Split | None = field(default=None, name="former_split")
    label: str | None = None  # the image-level label (pathology): a class, NORMAL, or None if unlabeled
    label_source: LabelSource | None = None  # None if unlabeled, and in format 1
    label_scope: LabelScope = "image"  # "patient": the label is the patient's, and this image may not show the lesion
    label_location: str = ""  # where the label was read, such as "labels.csv, row 41"
    box_files: tuple[str, ...] = ()  # the files that the imported boxes were read from
    columns: dict[str, str] = {}  # the spreadsheet's other columns
    boxes: tuple[Box, ...] = ()  # imported and pseudo boxes; a reader's boxes are in their Answer

    @property
    def has_bag_label(self) -> bool:
        """True if `label` describes a whole clip or patient, and is only an upper bound for this image."""
        return self.frames > 1 or self.label_scope == "patient"

    def matches_hashes(self, *, pixel_hash: str, file_hash: str) -> bool:
        """Return True if either hash matches, so that identity survives re-encoding or a change of decoder."""
        return pixel_hash == self.pixel_hash or file_hash == self.file_hash != ""


class Query(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """A request for a reader to annotate one scan, exported in a batch."""

    id: str  # opaque, and unique across datasets
    batch: str
    scan: int  # Scan.id
    reader: str
    asked_at: str
    suggestion: Box | None = None
    region: Region | None = None  # the crop shown to the reader; None for the whole image
    size: tuple[int, int] | None = None  # (width, height) as shown, if the image was resampled to square pixels
    cancelled_at: str | None = None
    question: QuestionType = "draw"
    alternatives: tuple[Box, ...] = ()  # the next-best boxes after `suggestion`
    is_random: bool = False  # in the batch's randomly sampled part
    model: str = ""  # the id of the model that selected the query


class Answer(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """A reader's response to a query."""

    query: str  # Query.id
    reader: str
    answered_at: str
    verdict: AnswerType
    boxes: tuple[Box, ...] = ()
    account: str = ""  # the user account that the annotation tool reports
    retracted_at: str | None = None
    rejected: tuple[XYXY, ...] = ()  # the suggested boxes that the reader rejected, whatever the verdict
    verify_seconds: float | None = None
    draw_seconds: float | None = None

    @property
    def is_conclusive(self) -> bool:
        """True if the answer locates the lesions or says that there are none."""
        return self.verdict in ("lesion", "no-lesion")


class Correction(Struct, frozen=True, kw_only=True):
    """A change to a scan's label by a later import."""

    scan: int  # Scan.id
    old: str | None
    new: str | None
    at: str  # timestamp


class Dataset(Struct, frozen=True, kw_only=True):
    """An immutable dataset. Derive a modified one with `msgspec.structs.replace`."""

    id: str
    root: Path  # the directory that scan paths are relative to
    classes: tuple[str, ...]  # least severe first
    scans: tuple[Scan, ...]
    queries: tuple[Query, ...] = ()
    answers: tuple[Answer, ...] = ()  # oldest first
    corrections: tuple[Correction, ...] = ()
    box_limit: int | None = None  # from --keep-boxes; stored so that a later `prepare` doesn't restore withheld boxes
    notes: dict[str, tuple[str, ...]] = {}  # `prepare`'s warnings by heading, for display only
    # Images that had no spreadsheet row, relative to the image directory. A later `prepare` keeps them excluded.
    excluded_files: tuple[str, ...] = ()
    flag_classes: tuple[str, ...] = ()  # the classes that raise the flag: a suffix of `classes`; () means the last one

    @property
    def flag_class_count(self) -> int:
        return len(self.flag_classes) or 1

    def get_path(self, scan: Scan) -> Path:
        return self.root / scan.path

    def split(self, name: str) -> list[Scan]:
        """Return the scans in the split `name`."""
        return [scan for scan in self.scans if scan.split == name]
