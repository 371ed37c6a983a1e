"""Detection of directories that hold lesion crops of the scans, which would otherwise be imported as scans."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path, PurePosixPath
from shlex import quote

import numpy as np

from mmdet_wsal.imaging.grayscale import GrayImage
from mmdet_wsal.imaging.name_matching import tokenize_camel_case
from mmdet_wsal.imaging.reading import RASTER_SUFFIXES, open_raster, read_picture
from mmdet_wsal.importers.image_entry import ImageEntry
from mmdet_wsal.utils.errors import InputError

_CROP_WORDS = {"crop", "crops", "cropped", "cutout", "cutouts", "cut", "patch", "patches", "roi", "rois"}
_SAMPLE_SIZE = 3  # images per directory
_MAX_NAMESAKES = 4  # a name that more images have, such as 1.png, is an index within a directory
_MAX_AREA_FRACTION = 0.8
_MIN_CORRELATION = 0.95


def check_no_crop_directories(images: Mapping[str, ImageEntry], stored_paths: Set[Path]) -> None:
    """Raise if the sampled images of a directory are all crops of like-named images in other directories."""
    by_stem = defaultdict(list)
    by_directory = defaultdict(list)
    for image in images.values():
        if image.path.suffix.lower() in RASTER_SUFFIXES:
            by_stem[image.path.stem.casefold()].append(image)
            if image.path not in stored_paths:
                by_directory[image.path.parent].append(image)
    for members in by_directory.values():
        sample = members[:: max(1, len(members) // _SAMPLE_SIZE)][:_SAMPLE_SIZE]
        pairs = []
        for image in sample:
            original = next((other for other in _find_namesakes(image, by_stem) if _is_crop(image, other)), None)
            if original is None:
                break
            pairs.append((image, original))
        if len(pairs) == len(sample) > 1:
            crop, original = pairs[0]
            directory = _get_own_directories(crop, original)[0]
            raise InputError(
                f"{directory} appears to hold crops of other images: {crop.name} is cut from {original.name}. "
                f"The model trains on whole images, so pass --ignore {quote(directory)}. "
                "To import them as images, pass --allow crops."
            )


def _find_namesakes(image: ImageEntry, by_stem: Mapping[str, Sequence[ImageEntry]]) -> Iterator[ImageEntry]:
    """Yield the images in other directories that have this name, or this name without an affix such as `_crop_1`."""
    stem = image.path.stem.casefold()
    separators = list(re.finditer(r"[\W_]+", stem))
    stems = [
        stem,
        *(stem[: match.start()] for match in separators[:-3:-1]),
        *(stem[match.end() :] for match in separators[:1]),
    ]
    for namesakes in (by_stem.get(candidate, ()) for candidate in stems):
        if len(namesakes) <= _MAX_NAMESAKES:
            yield from (other for other in namesakes if _get_own_directories(image, other))


def _get_own_directories(image: ImageEntry, other: ImageEntry) -> list[str]:
    other_parts = PurePosixPath(other.name).parent.parts
    return [part for part in PurePosixPath(image.name).parent.parts if part not in other_parts]


def _has_crop_word(names: Iterable[str]) -> bool:
    return any(_CROP_WORDS.intersection(tokenize_camel_case(name)) for name in names)


def _is_crop(image: ImageEntry, original: ImageEntry) -> bool:
    """Compare the pixels, unless the directory's name says so: a crop that was resized doesn't match them."""
    if _has_crop_word(_get_own_directories(image, original)):
        return not _has_crop_word(_get_own_directories(original, image))
    try:
        width, height = _read_size(image.path)
        full_width, full_height = _read_size(original.path)
        if width > full_width or height > full_height or width * height > _MAX_AREA_FRACTION * full_width * full_height:
            return False
        return _match_template(read_picture(original.path).pixels, read_picture(image.path).pixels) > _MIN_CORRELATION
    except InputError:  # reported when the image is decoded
        return False


def _read_size(path: Path) -> tuple[int, int]:
    with open_raster(path) as (image, _):
        return image.size


def _match_template(image: GrayImage, template: GrayImage) -> float:
    """Return the maximum normalized cross-correlation of `template` over all positions inside `image`."""
    from scipy.fft import irfft2, rfft2

    height, width = template.shape
    centered = template - template.mean()
    if height > image.shape[0] or width > image.shape[1] or not centered.any():
        return 0.0

    def correlate(pixels: np.ndarray, kernel: np.ndarray) -> np.ndarray:
        spectrum = rfft2(pixels) * rfft2(kernel, image.shape).conj()
        return np.asarray(irfft2(spectrum, image.shape))[: image.shape[0] - height + 1, : image.shape[1] - width + 1]

    pixels = image.astype(np.float64)
    window = np.ones_like(centered)
    variance_sums = correlate(pixels**2, window) - correlate(pixels, window) ** 2 / window.size
    return float((correlate(pixels, centered) / np.sqrt(variance_sums.clip(min=1) * (centered**2).sum())).max())
