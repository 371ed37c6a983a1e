"""Parallel decoding of image files into per-frame summaries, so that `prepare` doesn't keep pixels in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from mmdet_wsal.imaging.file_search import DiscoveryResult, find_images
from mmdet_wsal.imaging.grayscale import GrayImage
from mmdet_wsal.imaging.hashing import hash_file
from mmdet_wsal.imaging.mask_arrays import MaskOrientation
from mmdet_wsal.imaging.masks import ParsedMask, Texture, classify_texture, read_mask
from mmdet_wsal.imaging.near_duplicates import make_thumbnail
from mmdet_wsal.imaging.reading import read_frames, translate_decode_errors
from mmdet_wsal.importers.file_cache import FileCache
from mmdet_wsal.utils.box_ops import Region
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.parallel import WorkerPool
from mmdet_wsal.utils.progress import ProgressCallback, ignore_progress

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class FrameSummary:
    size: tuple[int, int]  # (width, height) in pixels
    region: Region  # the ultrasound region, (x1, y1, x2, y2) in pixels
    pixel_hash: str
    thumbnail: GrayImage  # for near-duplicate detection
    is_blank: bool  # every pixel in `region` has the same value
    patient_id: str = field(repr=False)  # DICOM PatientID; never stored or logged
    file_hash: str = ""
    warning: str = ""  # from the decoder


def summarize_frames(path: Path) -> list[FrameSummary]:
    return [
        FrameSummary(
            size=(frame.pixels.shape[1], frame.pixels.shape[0]),
            region=frame.region,
            pixel_hash=frame.pixel_hash,
            thumbnail=make_thumbnail(frame.region_pixels),
            is_blank=bool(frame.region_pixels.min() == frame.region_pixels.max()),
            patient_id=frame.patient_id,
            file_hash=hash_file(path),
            warning=frame.warning,
        )
        for frame in read_frames(path)
    ]


def discover_files(directory: Path, ignore: Sequence[str], cache: FileCache) -> DiscoveryResult:
    return find_images([directory], ignore=ignore, classify=cache.wrap_reader("texture", classify_texture, Texture))


def make_mask_reader(cache: FileCache, orientation: MaskOrientation) -> Callable[[Path], ParsedMask]:
    return cache.wrap_reader(f"mask {orientation}", partial(read_mask, orientation=orientation), ParsedMask)


def make_summary_reader(cache: FileCache) -> Callable[[Path], list[FrameSummary]]:
    """Return a cached `summarize_frames`. The PatientID is never cached, and is read from the header each time."""

    def summarize_anonymously(path: Path) -> list[FrameSummary]:
        return [replace(summary, patient_id=summary.patient_id and "redacted") for summary in summarize_frames(path)]

    read_cached = cache.wrap_reader("frames", summarize_anonymously, list[FrameSummary])

    def read_summaries(path: Path) -> list[FrameSummary]:
        summaries = read_cached(path)
        if not summaries[0].patient_id:
            return summaries
        patient_id = read_dicom_tag(path, "PatientID")
        return [replace(summary, patient_id=patient_id) for summary in summaries]

    return read_summaries


def read_dicom_tag(path: Path, keyword: str) -> str:
    """Return one header attribute as text, or "" if it is absent. No pixels are read."""
    import pydicom

    with translate_decode_errors(path):
        header = pydicom.dcmread(path, stop_before_pixels=True, force=True, specific_tags=[keyword])
        return str(header.get(keyword) or "").strip()


def read_files_parallel(
    read_file: Callable[[Path], T], paths: Sequence[Path], progress: ProgressCallback = ignore_progress
) -> dict[Path, T | InputError]:
    """Map each path to `read_file(path)`, or to the `InputError` that it raised."""

    def try_read_file(path: Path) -> T | InputError:
        try:
            return read_file(path)
        except InputError as error:
            return InputError(str(error))  # Drop the traceback, which references the decoded pixels.

    results: dict[Path, T | InputError] = {}
    with WorkerPool() as pool:
        for done_count, (path, result) in enumerate(zip(paths, pool.map(try_read_file, paths), strict=True), start=1):
            results[path] = result
            progress(done_count, len(paths))
    return results
