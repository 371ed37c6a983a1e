"""Render the images that a reader sees: the queried frame, and the neighboring frames of a clip."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mmdet_wsal.data.records import Dataset, Scan
from mmdet_wsal.data.scans import read_scans
from mmdet_wsal.imaging.reading import read_picture
from mmdet_wsal.imaging.redaction import find_visible_region, redact_frame, render_preview
from mmdet_wsal.labeling.query_log import ReviewImageGeometry
from mmdet_wsal.utils.progress import ProgressCallback

NEIGHBOR_OFFSETS = (-4, -2, -1, 1, 2, 4)  # in frames


@dataclass
class ReviewImage:
    path: Path
    geometry: ReviewImageGeometry
    mm_per_pixel: float | None  # None if the file has no pixel spacing, or several
    warning: str
    frame_count: int  # of the source file
    neighbor_paths: dict[int, Path] = field(default_factory=dict)  # by frame index


def write_review_images(
    reader_directory: Path, dataset: Dataset, scans: Sequence[Scan], progress: ProgressCallback
) -> dict[int, ReviewImage]:
    """Write a PNG per scan to `images/`, and JPEGs of neighboring frames to `neighbors/`. Return them by scan id."""
    images = {}
    for scan, frame in read_scans(dataset, scans, color=True):
        # The region is not expanded to contain the suggested box, which could lie on a patient name banner.
        region = find_visible_region(frame)
        # Re-encoding the pixels drops all of the source file's metadata.
        image = render_preview(frame, region)
        path = reader_directory / "images" / f"{scan.id}.png"
        image.save(path, compress_level=3)
        size_mm = frame.size_mm(region)
        mm_per_pixel = size_mm[1] / image.height if size_mm else None
        geometry = ReviewImageGeometry(region, image.size)
        images[scan.id] = ReviewImage(path, geometry, mm_per_pixel, frame.warning, frame.frame_count)
        progress(len(images), len(scans))
    _write_neighbors(reader_directory / "neighbors", dataset, scans, images)
    return images


def _write_neighbors(directory: Path, dataset: Dataset, scans: Sequence[Scan], images: dict[int, ReviewImage]) -> None:
    neighbors = [
        (scan, scan.frame + offset)
        for scan in scans
        for offset in NEIGHBOR_OFFSETS
        if 0 <= scan.frame + offset < images[scan.id].frame_count
    ]
    neighbors.sort(key=lambda neighbor: (neighbor[0].path, neighbor[1]))  # decodes each clip sequentially
    for file_number, (scan, frame_index) in enumerate(neighbors):
        frame = read_picture(dataset.get_path(scan), frame_index, colour=True)
        if frame.pixels.shape != (scan.height, scan.width):
            continue
        region, size = images[scan.id].geometry
        path = directory / f"{file_number}.jpg"
        directory.mkdir(exist_ok=True)
        # Each frame is redacted separately, because its text can differ from the queried frame's.
        redact_frame(frame).crop(region).resize(size).save(path, quality=90)
        images[scan.id].neighbor_paths[frame_index] = path
