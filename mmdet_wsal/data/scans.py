"""Reading a dataset's scans from their image files."""

from collections.abc import Iterable, Iterator

from mmdet_wsal.data.records import Dataset, Scan
from mmdet_wsal.imaging.frame import Frame
from mmdet_wsal.imaging.hashing import hash_file
from mmdet_wsal.imaging.reading import read_picture
from mmdet_wsal.utils.errors import InputError


def read_scan(dataset: Dataset, scan: Scan, *, color: bool = False) -> Frame:
    """Decode a scan. Raise InputError if its file is missing, or matches neither of the stored hashes."""
    path = dataset.get_path(scan)
    if not path.exists():
        raise InputError(
            f"{path} is missing. Image paths are relative to the dataset file, so if either has moved, run "
            "`wsal-cli prepare IMAGES --out DATASET.json` again: it relocates images by their hashes."
        )
    frame = read_picture(path, scan.frame, colour=color)
    if frame.pixel_hash != scan.pixel_hash and not (
        frame.pixels.shape == (scan.height, scan.width) and hash_file(path) == scan.file_hash
    ):
        raise InputError(
            f"{path} has changed since it was added to the dataset, so its boxes may be invalid. "
            "Restore it, or run `wsal-cli prepare` again with --accept-changes."
        )
    return frame


def read_scans(dataset: Dataset, scans: Iterable[Scan], *, color: bool = False) -> Iterator[tuple[Scan, Frame]]:
    """Yield (scan, frame) in file and frame order, so that each cine is opened once and decoded sequentially."""
    for scan in sort_by_file(scans):
        yield scan, read_scan(dataset, scan, color=color)


def sort_by_file(scans: Iterable[Scan]) -> list[Scan]:
    return sorted(scans, key=lambda scan: (scan.path, scan.frame))
