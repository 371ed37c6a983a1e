"""Decoding of image and video files into upright 8-bit grayscale frames. The format is detected from the content."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from mmdet_wsal.imaging.frame import DEFAULT_FRAME_RATE, Frame, FrameSource
from mmdet_wsal.imaging.grayscale import convert_to_gray, convert_to_rgb
from mmdet_wsal.imaging.hashing import FileState, get_file_state
from mmdet_wsal.imaging.tiff_pages import map_tiff_page
from mmdet_wsal.imaging.video import VIDEO_SUFFIXES, open_video
from mmdet_wsal.imaging.video_containers import is_video
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.limits import MAX_IMAGE_BYTES, MAX_PIXELS, check_file_size, check_image_shape

RASTER_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".gif", ".webp", ".jp2", ".pgm", ".ppm"})
DICOM_SUFFIXES = frozenset({".dcm", ".dicom"})

_TIFF_DESCRIPTION_TAG = 270
_TEXT_SUFFIXES = frozenset({".txt", ".xml", ".json", ".csv", ".tsv", ".md", ".yaml", ".yml"})
# Pillow identifies these formats, but needs an external program to decode them.
_UNSUPPORTED_FORMATS = frozenset({"EPS", "WMF", "MPEG", "HDF5", "GRIB", "BUFR"})
# DICOMDIR, waveforms, presentation states, segmentations, structured reports, PDFs and radiotherapy objects.
_NON_IMAGE_SOP_CLASS = re.compile(rb"1\.2\.840\.10008\.(1\.3\.10|5\.1\.4\.1\.1\.(9|11|66|88|104|481))(?!\d)")
# Old DICOM files have no preamble, and start with the first element of group 2 or 8.
_DICOM_WITHOUT_PREAMBLE = re.compile(rb"[\x02\x08]\0[\0-\x16]\0([A-Z]{2}|[\0-\x40]\0\0\0)")
# The element (0008,0070) Manufacturer, with an explicit or implicit VR.
_OWN_MANUFACTURER = re.compile(rb"\x08\0\x70\0(LO\x0a\0|\x0a\0\0\0)mmdet-wsal")


class _CineCache(threading.local):
    """Each thread's last multi-frame file. It stays open, because opening takes time proportional to its length."""

    key: tuple[int, FileState] | None = None  # includes the process ID: a fork must not share the file offset
    source: FrameSource
    exit_stack: ExitStack | None = None


_cine_cache = _CineCache()


def read_frames(path: Path, *, colour: bool = False) -> Iterator[Frame]:
    """Decode and yield the frames of a file one at a time. `colour` also fills in `Frame.rgb`."""
    with _open_frame_source(path) as source:
        for frame_index in range(source.frame_count):
            yield source.read_frame(frame_index, colour)


def read_picture(path: Path, frame: int = 0, *, colour: bool = False) -> Frame:
    """Decode the frame with the zero-based index `frame`. Sequential access to a cine is fastest."""
    with translate_decode_errors(path):
        key = os.getpid(), get_file_state(path)
        if _cine_cache.key != key:
            _clear_cine_cache()
            _cine_cache.exit_stack = ExitStack()
            _cine_cache.source = _cine_cache.exit_stack.enter_context(_open_frame_source(path))
        _cine_cache.key = None  # restored on success, so that a failed decoder is never reused
        try:
            frame_count = _cine_cache.source.frame_count
            if not 0 <= frame < frame_count:
                raise InputError(f"{path} has no frame {frame}: the index must be from 0 to {frame_count - 1}.")
            decoded = _cine_cache.source.read_frame(frame, colour)
            _cine_cache.key = key if decoded.frame_count > 1 else None
            return decoded
        finally:
            if _cine_cache.key is None:
                _clear_cine_cache()


def _clear_cine_cache() -> None:
    if _cine_cache.exit_stack:
        _cine_cache.exit_stack.close()
        vars(_cine_cache).clear()


def is_image_file(path: Path) -> bool:
    """Return True if the extension or the header indicates an image or a video. No pixels are decoded."""
    suffix = path.suffix.lower()
    if suffix in RASTER_SUFFIXES | VIDEO_SUFFIXES | _TEXT_SUFFIXES:
        return suffix not in _TEXT_SUFFIXES
    header = _read_header_bytes(path)
    if _is_dicom(header):
        return not _NON_IMAGE_SOP_CLASS.search(header[:300])
    if suffix in DICOM_SUFFIXES or is_video(header):
        return True
    try:
        with translate_decode_errors(path), Image.open(path) as image:
            return image.format not in _UNSUPPORTED_FORMATS
    except InputError as error:
        return not isinstance(error.__cause__, UnidentifiedImageError)


def is_generated_dicom(path: Path) -> bool:
    """Return True for a DICOM file that this package wrote, such as an overlay."""
    if path.suffix.lower() in RASTER_SUFFIXES | VIDEO_SUFFIXES:
        return False
    with path.open("rb") as file:
        header = file.read(8192)
    return _is_dicom(header) and bool(_OWN_MANUFACTURER.search(header))


@contextmanager
def translate_decode_errors(path: Path) -> Iterator[None]:
    """Re-raise every exception as an `InputError` that names `path`. Decoders raise arbitrary types on bad files."""
    try:
        yield
    except InputError:
        raise
    except UnidentifiedImageError as error:
        cause = "it is not an image, or is damaged" if path.stat().st_size else "the file is empty"
        raise InputError(f"{path}: {cause}. Export it again.") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"{path}: it is over the limit of {MAX_PIXELS:,} pixels. Downscale the image.") from error
    except Exception as error:
        if isinstance(error, OSError) and error.strerror and type(error).__module__ == "builtins":
            raise InputError(f"{path}: {error.strerror}.") from error
        detail = " ".join(str(error).split())[:200] or type(error).__name__
        raise InputError(f"{path}: it is damaged or can't be decoded ({detail}). Export it again.") from error


@contextmanager
def open_raster(path: Path) -> Iterator[tuple[Image.Image, int]]:
    """Open `path` with Pillow, check the size limits, and yield the image and its frame count."""
    # Pass a file object: given a path, Pillow memory-maps a grayscale TIFF and corrupts it if it is also rotated.
    with translate_decode_errors(path), path.open("rb") as file, Image.open(file) as image:
        if image.format in _UNSUPPORTED_FORMATS:
            raise InputError(f"{path}: the {image.format} format isn't supported. Export it as PNG or DICOM.")
        # An MPO is a camera JPEG whose additional frames are previews.
        frame_count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        check_image_shape(path, *image.size, frame_count)
        yield image, frame_count


def is_high_bit_depth(image: Image.Image) -> bool:
    """Return True if `image`, which must not be decoded yet, has more than 8 bits per channel."""
    return image.mode[0] in "IF" or ";16" in str(getattr(image, "tile", [])[:1])


def _read_header_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)


def _is_dicom(header: bytes) -> bool:
    return header[128:132] == b"DICM" or bool(_DICOM_WITHOUT_PREAMBLE.match(header))


@contextmanager
def _open_frame_source(path: Path) -> Iterator[FrameSource]:
    with translate_decode_errors(path), ExitStack() as stack:
        check_file_size(path, path.stat().st_size, MAX_IMAGE_BYTES)
        header = _read_header_bytes(path)
        if _is_dicom(header):
            from mmdet_wsal.imaging.dicom.reader import open_dicom

            yield stack.enter_context(open_dicom(path))
        elif is_video(header):
            yield stack.enter_context(open_video(path, stack.enter_context(path.open("rb"))))
        elif header and path.suffix.lower() in VIDEO_SUFFIXES:
            raise InputError(f"{path}: it is not an MP4, MOV, AVI, MKV, WebM, WMV, MPEG or DV video. Export it as MP4.")
        else:
            image, frame_count = stack.enter_context(open_raster(path))
            frame_rate = _read_tiff_frame_rate(image) if frame_count > 1 else None
            yield FrameSource(frame_count, partial(_read_raster_frame, image, path, frame_count, frame_rate))


def _read_tiff_frame_rate(image: Image.Image) -> float | None:
    """Return the frame rate that ImageJ writes into the description of a time series, if there is one."""
    description = str(getattr(image, "tag_v2", {}).get(_TIFF_DESCRIPTION_TAG, ""))
    values = {key: float(value) for key, value in re.findall(r"(?m)^(fps|finterval)=(\d+\.?\d*)$", description)}
    frame_rate = 1 / values["finterval"] if values.get("finterval") else values.get("fps", 0)
    return frame_rate if 0 < frame_rate < 1000 else None


def _read_raster_frame(
    image: Image.Image, path: Path, frame_count: int, frame_rate: float | None, frame_index: int, color: bool
) -> Frame:
    image.seek(frame_index)
    check_image_shape(path, *image.size, frame_count)
    color_16bit = _decode_16bit_color(image, path)
    if color_16bit is None and frame_index and getattr(image, "use_load_libtiff", False):
        image = _load_tiff_page(image, path)
    if color_16bit is None:
        ImageOps.exif_transpose(image, in_place=True)
    upright = image if color_16bit is None else _apply_exif_orientation(convert_to_gray(color_16bit), image)
    if upright.mode[0] in "IF":
        pixels = convert_to_gray(np.asarray(upright))
    else:
        upright.info.pop("transparency", None)
        pixels = np.asarray(upright if upright.mode == "L" else upright.convert("L"))
    rgb = None
    if color and color_16bit is not None:
        if (color_8bit := convert_to_rgb(color_16bit)) is not None:
            rgb = np.asarray(_apply_exif_orientation(color_8bit, image))
    elif color and image.mode[0] not in "1LIF":
        rgb = convert_to_rgb(np.asarray(image.convert("RGB")))
    duration = 1 / frame_rate if frame_rate else None
    if frame_count > 1 and image.format != "TIFF":  # an animated GIF, PNG or WebP
        duration_ms = image.info.get("duration")
        frame_rate = 1000 / duration_ms if duration_ms else None
        duration = 1 / (frame_rate or DEFAULT_FRAME_RATE)
    region = (0, 0, pixels.shape[1], pixels.shape[0])
    return Frame(pixels, region, frame_index, frame_count, rgb=rgb, frame_rate=frame_rate, duration=duration)


def _load_tiff_page(image: Any, path: Path) -> Image.Image:
    """Decode the current page of `image` into a new image."""
    with map_tiff_page(path, image.tag_v2.offset) as data:
        page = Image.open(cast(BinaryIO, data), formats=["TIFF"])
        page.load()
        return page


def _decode_16bit_color(image: Any, path: Path) -> NDArray[np.generic] | None:
    """Return the (H, W, channels) samples of a 16-bit color PNG or TIFF, or None for any other image.

    Pillow keeps only the high byte, which makes 12-bit data nearly black.
    """
    if not (image.format in ("PNG", "TIFF") and image.mode in ("RGB", "RGBA") and is_high_bit_depth(image)):
        return None
    import imagecodecs

    if image.format == "PNG":
        samples = imagecodecs.png_decode(path.read_bytes())
    else:
        with map_tiff_page(path, image.tag_v2.offset) as data:
            samples = imagecodecs.tiff_decode(data, 0)
    return np.asarray(samples) if samples.shape[:2] != (3, image.height) else np.moveaxis(samples, 0, -1)


def _apply_exif_orientation(pixels: NDArray[np.uint8], source: Image.Image) -> Image.Image:
    image = Image.fromarray(pixels)
    image.getexif()[ExifTags.Base.Orientation] = source.getexif().get(ExifTags.Base.Orientation, 1)
    return ImageOps.exif_transpose(image)
