"""gallery.html: one thumbnail per file, most suspicious first."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import quote

import numpy as np
from numpy.typing import ArrayLike

from mmdet_wsal.imaging.file_search import SkippedFile, mark_generated_directory
from mmdet_wsal.imaging.reading import read_picture
from mmdet_wsal.imaging.redaction import find_visible_region, render_preview
from mmdet_wsal.inference import output_layout as layout
from mmdet_wsal.inference.inputs import escape_invalid_utf8
from mmdet_wsal.runtime.aggregation import FileResult, get_ranking_key
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.utils.atomic_write import write_atomic
from mmdet_wsal.utils.box_ops import Region
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.visualization.html import create_template_environment
from mmdet_wsal.visualization.lightbox import LIGHTBOX_CSS, LIGHTBOX_JS
from mmdet_wsal.visualization.overlays import ClipFieldOfView, encode_jpeg, format_size, get_best_frame_detections
from mmdet_wsal.visualization.palette import get_class_colors

MAX_THUMBNAIL_SIDE = 1200  # pixels


@dataclass(frozen=True)
class _Thumbnail:
    """A JPEG without boxes. The page draws them in CSS, so that their labels are legible at any zoom."""

    file: FileResult
    url: str | None  # relative to the page; None if the file can no longer be read
    crop: Region  # in the frame's pixels
    aspect_ratio: float  # width / height

    def convert_to_percent(self, points: ArrayLike) -> list[float]:
        """Flatten x, y `points` (or a box) into percentages of the thumbnail's size, clipped to [0, 100]."""
        top_left, bottom_right = np.reshape(self.crop, (2, 2))
        fractions = (np.reshape(points, (-1, 2)) - top_left) / (bottom_right - top_left)
        return (100 * fractions.clip(0, 1)).round(2).ravel().tolist()


def write_gallery(
    output_directory: Path,
    model: Model,
    files: Sequence[FileResult],
    paths_by_name: Mapping[str, Path],
    failures: Sequence[SkippedFile],
    input_paths: Sequence[Path],
) -> None:
    """Write the page, and thumbnails of the `MAX_THUMBNAIL_COUNT` top-ranked files. `input_paths` give its title."""

    def write_thumbnail(ranked_file: tuple[int, FileResult]) -> _Thumbnail:
        rank, file = ranked_file
        source = paths_by_name[file.image]
        name = layout.get_thumbnail_name(rank)
        try:
            frame = read_picture(source, file.best_frame, colour=True)
            is_clip = file.frames > 1
            crop = ClipFieldOfView(source, file.frames).get_region(frame) if is_clip else find_visible_region(frame)
            image = render_preview(frame, crop, max_side=MAX_THUMBNAIL_SIDE)
        except InputError:  # the file was removed or modified after its prediction
            return _Thumbnail(file, None, (0, 0, 1, 1), 1.0)
        (output_directory / name).write_bytes(encode_jpeg(image))
        return _Thumbnail(file, name, crop, image.width / image.height)

    mark_generated_directory(output_directory / layout.THUMBNAILS)
    with model.create_worker_pool() as workers:
        top_files = heapq.nlargest(layout.MAX_THUMBNAIL_COUNT, files, key=partial(get_ranking_key, metadata=model.card))
        thumbnails = list(workers.map(write_thumbnail, enumerate(top_files, start=1)))

    def get_video_url(image: str) -> str:
        name = layout.get_video_name(image)
        return quote(name) if (output_directory / name).exists() else ""

    directory_names = ((path if path.is_dir() else path.parent).resolve().name for path in input_paths)
    environment = create_template_environment("mmdet_wsal.inference")
    environment.filters.update(
        format_size=format_size, video_url=get_video_url, best_frame_detections=get_best_frame_detections
    )
    html = environment.get_template("gallery.html").render(
        thumbnails=thumbnails,
        file_count=len(files),
        flagged_count=sum(file.flagged for file in files),
        failures=failures,
        directory_names=list(dict.fromkeys(directory_names)),
        model=model,
        metadata=model.card,
        out_of_distribution_count=sum(bool(file.out_of_distribution) for file in files),
        has_clips=any(file.frames > 1 for file in files),
        class_colors=get_class_colors(model.card.classes),
        layout=layout,
        lightbox_css=LIGHTBOX_CSS,
        lightbox_js=LIGHTBOX_JS,
    )
    write_atomic(output_directory / layout.GALLERY, escape_invalid_utf8(html).encode())
