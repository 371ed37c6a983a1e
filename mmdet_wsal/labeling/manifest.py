"""The batch manifest, batch.json: what a reader is shown about each query, without image paths or patient ids.

A *review image* is the PNG that the reader sees: the scan's visible region, resized to square pixels.
The structs' field names are the file's JSON keys.
"""

import base64
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from mmdet_wsal.data.records import Box, Dataset, LabelScope, Query, QuestionType, Scan
from mmdet_wsal.labeling.query_log import DEFAULT_READER, get_batch_queries
from mmdet_wsal.utils.box_ops import XYXY, round_box
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.format_version import Versioned, decode_versioned_json
from mmdet_wsal.visualization.palette import get_class_colors

FORMAT_VERSION = 2
MANIFEST_FILE_NAME = "batch.json"
UNKNOWN_CLASS_LABEL = "Mass, class not known"  # represents `label=None` in Label Studio and CVAT


class ReviewBox(Struct, frozen=True, gc=False):
    """A labeled box in review image pixels."""

    box: XYXY
    label: str | None  # None if the class is unknown


class ManifestEntry(Struct, frozen=True, kw_only=True):
    id: str  # the query id
    width: int  # of the review image, in pixels
    height: int
    pathology: str | None  # the image-level label
    clip: bool  # True for a frame of a clip, whose pathology label may apply only to another frame
    frame: int = 0  # frame index
    frames: int = 1  # frame count
    label_scope: LabelScope = "image"  # "patient" if the pathology label may apply only to another image
    suggestion: ReviewBox | None
    question: QuestionType = "draw"
    alternatives: tuple[ReviewBox, ...] = ()

    @property
    def file_name(self) -> str:
        return f"{self.id}.png"

    @property
    def caption(self) -> str:
        scope = " of the patient" if self.label_scope == "patient" else " of the whole clip" if self.clip else ""
        return f"Pathology{scope}: {self.pathology or 'not known'}"


class Manifest(Versioned, frozen=True, kw_only=True):
    dataset: str  # the dataset id
    batch: str
    classes: tuple[str, ...]
    reader: str = ""  # empty if the batch was not created for a named reader
    minutes: float | None = None  # the time budget
    queries: tuple[ManifestEntry, ...]

    @property
    def box_colors(self) -> dict[str, str]:
        """The hex color of every valid box label."""
        return get_class_colors(self.classes) | {UNKNOWN_CLASS_LABEL: "#ffffff"}

    def matches_dataset(self, dataset: Dataset) -> bool:
        # Copies of a dataset file have the same dataset id and batch ids, so compare the random query ids.
        logged_ids = {query.id for query in dataset.queries if query.batch == self.batch}
        return {entry.id for entry in self.queries} == logged_ids


def build_manifest(dataset: Dataset, batch: str, minutes: float | None = None) -> Manifest:
    scans = {scan.id: scan for scan in dataset.scans}
    queries = get_batch_queries(dataset, batch)
    return Manifest(
        FORMAT_VERSION,
        dataset=dataset.id,
        batch=batch,
        classes=dataset.classes,
        reader="" if queries[0].reader == DEFAULT_READER else queries[0].reader,
        minutes=minutes,
        queries=tuple(build_manifest_entry(query, scans[query.scan]) for query in queries),
    )


def build_manifest_entry(query: Query, scan: Scan) -> ManifestEntry:
    """Describe `query` in review image pixels. A suggestion outside the review image is dropped."""
    region = query.region or (0, 0, scan.width, scan.height)
    left, top, right, bottom = region
    width, height = query.size or (right - left, bottom - top)

    def convert_box(box: Box) -> ReviewBox | None:
        xyxy = clip_box_to_image(transform_box(box.xyxy, region, (0, 0, width, height)), width, height)
        return ReviewBox(xyxy, box.label) if xyxy else None

    suggestion = convert_box(query.suggestion) if query.suggestion else None
    return ManifestEntry(
        id=query.id,
        width=width,
        height=height,
        pathology=scan.label,
        clip=scan.frames > 1,
        frame=scan.frame,
        frames=scan.frames,
        label_scope=scan.label_scope,
        suggestion=suggestion,
        question=query.question if suggestion else "draw",
        alternatives=tuple(filter(None, map(convert_box, query.alternatives))),
    )


def transform_box(box: XYXY, source: Sequence[float], target: Sequence[float]) -> XYXY:
    """Apply to `box` the scaling and translation that map the xyxy rectangle `source` onto `target`."""
    x1, y1, x2, y2 = (
        target[axis] + (value - source[axis]) * (target[axis + 2] - target[axis]) / (source[axis + 2] - source[axis])
        for value, axis in zip(box, (0, 1, 0, 1), strict=True)
    )
    return x1, y1, x2, y2


def clip_box_to_image(box: XYXY, width: int, height: int) -> XYXY | None:
    """Clip `box` to the image and round it to 0.1 px. Return None if a side is then shorter than 1 px."""
    extents = (width, height) * 2
    x1, y1, x2, y2 = round_box(min(max(value, 0), extent) for value, extent in zip(box, extents, strict=True))
    return (x1, y1, x2, y2) if x2 - x1 >= 1 and y2 - y1 >= 1 else None


def encode_data_url(image_path: Path) -> str:
    subtype = "png" if image_path.suffix == ".png" else "jpeg"
    return f"data:image/{subtype};base64,{base64.b64encode(image_path.read_bytes()).decode()}"


def read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST_FILE_NAME
    try:
        content = path.read_bytes()
        return decode_versioned_json(content, Manifest, FORMAT_VERSION, path)
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(
            f"{directory} is not a batch directory: {error}. Pass the directory that `select-queries` wrote."
        ) from error
