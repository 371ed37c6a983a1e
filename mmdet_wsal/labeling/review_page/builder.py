"""Render the offline review page, and parse the answers file that it saves."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated, get_args

import msgspec
import numpy as np
from msgspec import Struct
from PIL import Image

from mmdet_wsal.data.records import AnswerType
from mmdet_wsal.labeling.manifest import Manifest, ReviewBox, encode_data_url
from mmdet_wsal.labeling.query_log import NAME_TITLES
from mmdet_wsal.labeling.raw_answers import RawAnswer, extract_query_id
from mmdet_wsal.labeling.review_images import ReviewImage
from mmdet_wsal.utils.box_ops import XYXY
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.format_version import Versioned
from mmdet_wsal.visualization.palette import get_class_colors

ANSWERS_FORMAT = "mmdet-wsal-answers"
ANSWERS_FORMAT_VERSION = 3
MAX_EMBEDDED_BYTES = 2**26  # total image size; above it, the page loads the images from their directory

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=86_400)]


class _AnswerEntry(Struct, gc=False):
    query_id: str
    verdict: str
    answered_at: datetime
    boxes: tuple[ReviewBox, ...] = ()
    rejected: tuple[XYXY, ...] = ()
    verify_seconds: _Seconds | None = None
    draw_seconds: _Seconds | None = None
    replaces: tuple[datetime, ...] = ()


class _DraftEntry(Struct, gc=False):
    query_id: str


class _AnswersFile(Struct):
    answers: list[_AnswerEntry]
    drafts: list[_DraftEntry] = []
    withdrawn: list[_AnswerEntry] = []
    account: str = ""


def write_review_page(path: Path, manifest: Manifest, images: Sequence[ReviewImage]) -> None:
    """Write the page to `path`, whose directory must contain `images`, one per query."""
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    loader = FileSystemLoader(Path(__file__).with_name("templates"))
    template = Environment(loader=loader, autoescape=True, undefined=StrictUndefined).get_template("index.html")
    # Embed the images where possible, because a tablet can deny a local page access to its directory.
    # If they do not all fit, the queried frames take precedence over their neighbors.
    image_bytes = sum(image.path.stat().st_size for image in images)
    neighbor_bytes = sum(file.stat().st_size for image in images for file in image.neighbor_paths.values())

    def get_source(image_path: Path, total_bytes: int) -> str:
        if total_bytes <= MAX_EMBEDDED_BYTES:
            return encode_data_url(image_path)
        return image_path.relative_to(path.parent).as_posix()

    html = template.render(
        batch=msgspec.to_builtins(manifest),
        batch_code=manifest.queries[0].id[-6:],  # distinguishes batches with the same id from different datasets
        class_colors=[*get_class_colors(manifest.classes).values()],
        name_titles=NAME_TITLES,
        answers_header={
            "format": ANSWERS_FORMAT,
            "format_version": ANSWERS_FORMAT_VERSION,
            "dataset": manifest.dataset,
            "batch": manifest.batch,
        },
        images=[
            {
                "source": get_source(image.path, image_bytes),
                "medianIntensity": _compute_median_intensity(image.path),
                "mmPerPixel": image.mm_per_pixel,
                "neighbors": {
                    frame_index: get_source(file, image_bytes + neighbor_bytes)
                    for frame_index, file in image.neighbor_paths.items()
                },
            }
            for image in images
        ],
    )
    path.write_text(html, encoding="utf-8")


def _compute_median_intensity(image_path: Path) -> float:
    """Return the median gray level of the non-zero pixels, in [0, 1]. The page's contrast control pivots there."""
    with Image.open(image_path) as image:
        cumulative_counts = np.cumsum(image.convert("L").histogram()[1:])
    return round(float(cumulative_counts.searchsorted(cumulative_counts[-1] / 2) + 1) / 255, 3)


def parse_raw_answers(document: object, path: Path) -> list[RawAnswer]:
    """Return the drafts, which have no verdict, followed by the withdrawn and the current answers."""
    msgspec.convert(document, Versioned, strict=False).check_version(ANSWERS_FORMAT_VERSION, path)
    answers_file = msgspec.convert(document, _AnswersFile, strict=False)
    drafts = [
        RawAnswer(query=extract_query_id(draft.query_id), rejection_reason="changed but not accepted")
        for draft in answers_file.drafts
    ]
    return drafts + [
        RawAnswer(
            query=extract_query_id(entry.query_id),
            verdict=_parse_verdict(entry, path),
            boxes=entry.boxes,
            account=answers_file.account,
            answered_at=entry.answered_at,
            rejected=entry.rejected,
            verify_seconds=entry.verify_seconds,
            draw_seconds=entry.draw_seconds,
            replaces=entry.replaces,
            is_withdrawn=is_withdrawn,
        )
        for entries, is_withdrawn in ((answers_file.withdrawn, True), (answers_file.answers, False))
        for entry in entries
    ]


def _parse_verdict(entry: _AnswerEntry, path: Path) -> AnswerType:
    for verdict in get_args(AnswerType):
        if verdict == entry.verdict.strip().lower():
            return verdict
    raise InputError(
        f"{path}, query {entry.query_id}: the verdict {entry.verdict!r} is not one of "
        f"{', '.join(get_args(AnswerType))}. Fix it, or save the file again."
    )
