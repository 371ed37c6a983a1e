"""Detection of stored boxes whose annotation was deleted, as opposed to annotations that this run wasn't given."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from pathlib import Path

from mmdet_wsal.data.records import Box, Dataset, Scan
from mmdet_wsal.data.splits import has_imported_boxes
from mmdet_wsal.imaging.file_search import is_ignored
from mmdet_wsal.importers.image_entry import ImageEntry
from mmdet_wsal.importers.options import ImportOptions

_MAX_EMPTY_FILE_BYTES = 2  # a line break


def find_withdrawn_scans(
    dataset: Dataset,
    images_by_scan_id: Mapping[int, ImageEntry],
    boxes: Mapping[str, tuple[Box, ...]],
    failed_names: Set[str],
    options: ImportOptions,
) -> set[int]:
    """Return the ids of the scans that have imported boxes, although their source no longer has any.

    `boxes` has this run's boxes by image name, and `failed_names` are the images whose annotation is unusable.
    """
    if options.boxes is not None and not options.boxes:
        return set()
    read_paths = {path for image in images_by_scan_id.values() for path in image.box_files}
    file_counts = Counter(file for scan in dataset.scans for file in scan.box_files)
    boxed = [
        (scan, image)
        for scan in dataset.scans
        if has_imported_boxes(scan) and (image := images_by_scan_id.get(scan.id))
    ]

    def get_source_key(scan: Scan) -> tuple[str, ...]:
        """Return the files that the scan shares with others. Per-image files and unrecorded sources have the key ()."""
        return tuple(file for file in scan.box_files if file_counts[file] > 1)

    stored_counts = Counter(get_source_key(scan) for scan, _ in boxed)
    reimported_counts = Counter(get_source_key(scan) for scan, image in boxed if boxes.get(image.name))
    withdrawn_ids = set()
    for scan, image in boxed:
        if boxes.get(image.name) or image.name in failed_names:
            continue
        key = get_source_key(scan)
        paths = [Path(os.path.normpath(dataset.root / file)) for file in scan.box_files]
        is_emptied = image.name in boxes or (
            paths
            and all(
                path in read_paths or _is_removed(path, image.path, options.ignore, is_shared=bool(key))
                for path in paths
            )
        )
        # The source has moved, been replaced by a new export, or wasn't recorded, and most of its boxes were read.
        is_superseded = 2 * reimported_counts[key] >= stored_counts[key] and (key or not any(map(Path.exists, paths)))
        if is_emptied or is_superseded:
            withdrawn_ids.add(scan.id)
    return withdrawn_ids


def _is_removed(path: Path, image_path: Path, ignore: Sequence[str], *, is_shared: bool) -> bool:
    """A missing directory or multi-image export is no evidence: it may be unmounted, or deleted after the import."""
    own_paths = {path, *path.parents} - {*image_path.parents}
    if any(is_ignored(own_path, pattern) for own_path in own_paths for pattern in ignore):
        return True
    if path.exists():
        return path.stat().st_size <= _MAX_EMPTY_FILE_BYTES
    return not is_shared and path.parent.is_dir()
