"""Input size limits, well above what scanners and labelling tools produce."""

from pathlib import Path

from mmdet_wsal.utils.errors import InputError

MAX_PIXELS = 64_000_000  # per frame
MAX_FRAMES = 10_000
MAX_IMAGE_BYTES = 8 * 2**30
MAX_BOX_FILE_BYTES = 2**28
MAX_BOX_FILE_VALUES = 12_000_000  # JSON values or XML attributes, counted before parsing
MAX_LESIONS = 100  # per image
MAX_SHEET_BYTES = 2**28  # for a workbook, the uncompressed size
MAX_SHEET_CELLS = 20_000_000


def check_file_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"{path}: {size >> 20:,} MiB is over the limit of {limit >> 20:,} MiB. Split the file.")


def read_bytes_limited(path: Path, limit: int) -> bytes:
    check_file_size(path, path.stat().st_size, limit)
    return path.read_bytes()


def check_image_shape(path: Path, width: int, height: int, frame_count: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"{path}: {width}×{height} is over the limit of {MAX_PIXELS:,} pixels. Downscale the image.")
    if frame_count > MAX_FRAMES:
        raise InputError(f"{path}: {frame_count:,} frames are over the limit of {MAX_FRAMES:,}. Split the cine.")
