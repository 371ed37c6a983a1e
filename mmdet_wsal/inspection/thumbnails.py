"""Selecting the scans that the inspection page shows, and writing their thumbnails."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mmdet_wsal.data.records import Box, Dataset, Scan
from mmdet_wsal.data.scans import read_scan, sort_by_file
from mmdet_wsal.data.supervision import Supervision, get_active_answers
from mmdet_wsal.imaging.file_search import mark_generated_directory
from mmdet_wsal.imaging.grayscale import GrayImage
from mmdet_wsal.imaging.near_duplicates import make_thumbnail
from mmdet_wsal.imaging.redaction import find_visible_region, render_preview
from mmdet_wsal.utils.box_ops import Region
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.parallel import WorkerPool
from mmdet_wsal.utils.progress import ProgressCallback

THUMBNAIL_DIRECTORY = "inspected"
THUMBNAIL_SIZE = 640  # pixels, of the longer side

_THUMBNAIL_NAME_PATTERN = re.compile(r"scan-[0-9a-f]{16}\.jpg")


@dataclass(frozen=True, slots=True)
class Tile:
    """One image on the page. `write_thumbnails` sets the fields that have defaults."""

    scan: Scan
    supervision: Supervision
    boxes: tuple[Box, ...]  # the supervision's boxes or, in a conflict, the boxes as they were annotated
    file_name: str = ""  # in THUMBNAIL_DIRECTORY; empty if the scan is unreadable
    problem: str = ""  # the read error, or the decoder's warning
    region: Region = (0, 0, 1, 1)  # the crop, in the source image's pixels
    pixel_aspect: float = 1.0
    sizes_mm: tuple[tuple[float, float] | None, ...] = ()  # (width, height) of each box
    thumbnail: GrayImage | None = None  # the low-resolution input of near-duplicate detection


def select_tiles(dataset: Dataset, supervisions: Mapping[int, Supervision]) -> list[Tile]:
    """Select every still image, and each clip's frames that have a box or an answer, or else its middle frame."""
    answers = get_active_answers(dataset)
    tiles_by_file = defaultdict(list)
    for scan in sort_by_file(dataset.scans):
        supervision = supervisions[scan.id]
        imported = tuple(box for box in scan.boxes if box.source == "given")
        annotated = next((answer.boxes for answer in reversed(answers.get(scan.id, ())) if answer.boxes), imported)
        boxes = annotated if supervision.conflict else supervision.boxes
        tiles_by_file[scan.path, scan.split].append(Tile(scan, supervision, boxes))
    selected = []
    for tiles in tiles_by_file.values():
        key_frames = [tile for tile in tiles if tile.scan.frames == 1 or tile.boxes or tile.scan.id in answers]
        selected += key_frames or [tiles[len(tiles) // 2]]
    return selected


def write_thumbnails(
    dataset: Dataset, tiles: Sequence[Tile], output_directory: Path, progress: ProgressCallback
) -> list[Tile]:
    """Write each tile's JPEG file, without boxes, and return the tiles with their remaining fields set."""
    directory = output_directory / THUMBNAIL_DIRECTORY

    def write_thumbnail(tile: Tile) -> Tile:
        scan = tile.scan
        try:
            frame = read_scan(dataset, scan, color=True)
        except InputError as error:
            return replace(tile, problem=str(error))
        region = find_visible_region(frame, [box.xyxy for box in tile.boxes])
        # The name depends on the content, so the previous page stays valid until the new one replaces it.
        digest = hashlib.sha256(repr((scan.id, scan.pixel_hash, region)).encode()).hexdigest()
        file_name = f"scan-{digest[:16]}.jpg"
        render_preview(frame, region, max_side=THUMBNAIL_SIZE).save(directory / file_name, quality=80)
        return replace(
            tile,
            file_name=file_name,
            problem=frame.warning,
            region=region,
            pixel_aspect=frame.pixel_aspect,
            sizes_mm=tuple(frame.size_mm(box.xyxy) for box in tile.boxes),
            thumbnail=make_thumbnail(frame.region_pixels),
        )

    mark_generated_directory(directory)
    completed = []
    with WorkerPool() as pool:
        for tile in pool.map(write_thumbnail, tiles):
            completed.append(tile)
            progress(len(completed), len(tiles))
    return completed


def remove_stale_thumbnails(tiles: Sequence[Tile], output_directory: Path) -> None:
    """Delete the thumbnails of previous runs that no tile uses. Other files are kept."""
    current_names = {tile.file_name for tile in tiles}
    for path in (output_directory / THUMBNAIL_DIRECTORY).iterdir():
        if _THUMBNAIL_NAME_PATTERN.fullmatch(path.name) and path.name not in current_names:
            path.unlink()
