"""Recursive file search that classifies each file as an image, a mask or skipped, by content before name."""

import math
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from mmdet_wsal.imaging.masks import Texture, classify_texture
from mmdet_wsal.imaging.name_matching import (
    ANNOTATION_WORDS,
    MASK_WORDS,
    OVERLAY_WORDS,
    NameIndex,
    strip_image_suffix,
    tokenize_camel_case,
)
from mmdet_wsal.imaging.reading import RASTER_SUFFIXES, is_generated_dicom, is_image_file, open_raster, read_picture
from mmdet_wsal.utils.errors import InputError

# Values of `SkippedFile.reason` that callers compare with.
NOT_AN_IMAGE = "not an image"
GENERATED_IMAGES = "copies of images that wsal-cli wrote"
OVERLAY_OF = "an annotated copy of"  # followed by the original's name
HIDDEN_FILE = "a hidden or system file"

_MAX_MASK_BYTES_PER_PIXEL = 0.07  # compressed; holds for JPEG masks too
_GENERATED_MARKER_FILE = ".wsal-copies"
_SYSTEM_FILE_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "system volume information"}


@dataclass(frozen=True, slots=True)
class DiscoveredFile:
    path: Path
    name: str  # POSIX path relative to the search root


@dataclass(frozen=True, slots=True)
class SkippedFile:
    path: Path
    name: str
    reason: str
    is_failure: bool = False  # True if it is unreadable and may contain images


@dataclass(frozen=True)
class DiscoveryResult:
    images: list[DiscoveredFile] = field(default_factory=list)
    masks: list[DiscoveredFile] = field(default_factory=list)
    skipped: list[SkippedFile] = field(default_factory=list)  # every other file


def find_images(
    paths: Iterable[Path], *, ignore: Sequence[str] = (), classify: Callable[[Path], Texture] = classify_texture
) -> DiscoveryResult:
    """Search files and directories in a deterministic order. A file listed in `paths` always counts as an image.

    `ignore` holds glob patterns that are matched against the end of each file or directory path.
    `classify` decodes a file to classify its texture; pass a cached one to speed up a repeated search.
    """
    result = DiscoveryResult()
    visited: set[str] = set()
    for path in paths:
        if path.is_dir():
            _classify_files(_walk_directory(path, ignore, visited, result.skipped), result, classify)
        elif path.exists():
            result.images.append(DiscoveredFile(path, path.name))
        else:
            raise InputError(f"{path} doesn't exist. Pass an image file or a directory of images.")
    return result


def is_ignored(path: Path, pattern: str) -> bool:
    return fnmatch(f"/{path.as_posix()}", f"*/{Path(pattern).as_posix().lstrip('/')}")


def mark_generated_directory(directory: Path) -> None:
    """Create `directory` with a marker file, so that a search of a parent skips the images written to it."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / _GENERATED_MARKER_FILE).touch()


def _classify_files(
    files: Iterable[DiscoveredFile], result: DiscoveryResult, classify: Callable[[Path], Texture]
) -> None:
    files_by_texture: dict[Texture, list[DiscoveredFile]] = defaultdict(list)
    image_files = []
    scan_densities: dict[str, float] = {}
    for file in files:
        try:
            if not is_image_file(file.path):
                result.skipped.append(SkippedFile(file.path, file.name, NOT_AN_IMAGE))
            elif is_generated_dicom(file.path):
                result.skipped.append(SkippedFile(file.path, file.name, GENERATED_IMAGES))
            else:
                files_by_texture[_estimate_texture(file, scan_densities, classify)].append(file)
                image_files.append(file)
        except OSError as error:
            result.skipped.append(SkippedFile(file.path, file.name, error.strerror or str(error), is_failure=True))
    mask_names = {file.name for file in _select_masks(files_by_texture)}
    original_by_overlay = _find_overlays(files_by_texture["speckled"])
    for file in image_files:
        if file.name in original_by_overlay:
            result.skipped.append(SkippedFile(file.path, file.name, f"{OVERLAY_OF} {original_by_overlay[file.name]}"))
        else:
            (result.masks if file.name in mask_names else result.images).append(file)


def _get_name_pattern(file: DiscoveredFile) -> str:
    """Return the name with each number replaced by `#`, which is the same for a series of files from one program."""
    return re.sub(r"\d+", "#", file.name)


@lru_cache(maxsize=4096)
def _get_name_tokens(name_pattern: str) -> frozenset[str]:
    """Return the words in the file name and in its parent directory's name."""
    return frozenset(tokenize_camel_case("/".join(name_pattern.split("/")[-2:])))


def _estimate_texture(
    file: DiscoveredFile, scan_densities: dict[str, float], classify: Callable[[Path], Texture]
) -> Texture:
    """Classify `file`, decoding it only if it compresses like a mask or is named like one.

    `scan_densities` maps a name pattern to the bytes per pixel of its last decoded scan, and is updated.
    A file with that pattern and over 60% of that density is assumed to be a scan too.
    """
    pattern = _get_name_pattern(file)
    has_mask_name = bool(_get_name_tokens(pattern) & MASK_WORDS)
    try:
        if file.path.suffix.lower() not in RASTER_SUFFIXES:
            return classify(file.path) if has_mask_name else "speckled"
        density = _estimate_bytes_per_pixel(file.path)
        max_density = math.inf if has_mask_name else _MAX_MASK_BYTES_PER_PIXEL
        if density > min(max_density, scan_densities.get(pattern, math.inf) * 0.6):
            return "speckled"
        if (texture := classify(file.path)) == "speckled":
            scan_densities[pattern] = density
    except InputError:  # reported later, when the file is read
        return "flat" if re.search(r"(?i)(^|/)masks?/|_mask", file.name) else "speckled"
    return texture


def _estimate_bytes_per_pixel(path: Path) -> float:
    """Estimate the compressed size per pixel without decoding. Speckle compresses poorly, and a mask well."""
    with open_raster(path) as (image, frame_count), path.open("rb") as file:
        pixel_count = image.width * image.height * frame_count
        size = os.fstat(file.fileno()).st_size
        if image.format in ("PNG", "JPEG"):
            size -= getattr(image, "fp", file).tell()  # exclude the metadata
        if size > pixel_count / 9 and (image.format not in ("PNG", "JPEG") or size >= pixel_count):
            # Possibly uncompressed, so compress a sample.
            file.seek(size // 2)
            return len(zlib.compress(file.read(4096), 1)) / 4096 / 3
    return max(0, size - 1500) / pixel_count


def _select_masks(files_by_texture: dict[Texture, list[DiscoveredFile]]) -> list[DiscoveredFile]:
    """Return the masks. A "soft" or "blank" image may be a scan, so its name pattern decides, and then its name."""
    scans = files_by_texture["speckled"]
    soft_files = files_by_texture["soft"]
    blank_files = files_by_texture["blank"]
    scan_patterns = set(map(_get_name_pattern, scans)) if soft_files or blank_files else set()
    masks = files_by_texture["flat"] + [file for file in soft_files if _get_name_pattern(file) not in scan_patterns]
    mask_patterns = set(map(_get_name_pattern, masks))
    scan_index = NameIndex(file.name for file in scans if masks and blank_files)
    return masks + [
        file
        for file in blank_files
        if (pattern := _get_name_pattern(file)) not in scan_patterns
        and (
            pattern in mask_patterns
            or _get_name_tokens(pattern) & MASK_WORDS
            or scan_index.find_matches(file.name.rpartition("/")[2])
        )
    ]


def _find_overlays(scans: list[DiscoveredFile]) -> dict[str, str]:
    """Map the name of each annotated copy, such as `a_overlay.png` or a masked-out lesion, to its original's name."""
    annotated = {file.name: file for file in scans if _get_name_tokens(_get_name_pattern(file)) & ANNOTATION_WORDS}
    original_by_overlay: dict[str, str] = {}
    for keywords in (OVERLAY_WORDS, ANNOTATION_WORDS - {"tumor", "tumour", "lesion"}, ANNOTATION_WORDS):
        # The keywords that the last pass adds may be class names, so they count only at the end of a name.
        candidates = {
            name: file
            for name, file in annotated.items()
            if _get_name_tokens(_get_name_pattern(file)) & keywords
            and (keywords is not ANNOTATION_WORDS or keywords & {*tokenize_camel_case(strip_image_suffix(name))[-1:]})
        }
        originals = {file.name: file for file in scans if candidates and file.name not in candidates}
        index = NameIndex(originals)
        for name in candidates.keys() - original_by_overlay.keys() if originals else ():
            sources = index.find_source_images(name)
            if len(sources) == 1 and (
                keywords is OVERLAY_WORDS or _is_annotated_copy(candidates[name].path, originals[sources[0]].path)
            ):
                original_by_overlay[name] = sources[0]
    return original_by_overlay


def _is_annotated_copy(candidate_path: Path, original_path: Path) -> bool:
    """Return True if the images differ, but over 70% of the candidate's non-black pixels match the original."""
    try:
        candidate = Image.fromarray(read_picture(candidate_path).pixels)
        original = Image.fromarray(read_picture(original_path).pixels)
    except InputError:
        return False
    if candidate.size != original.size or candidate == original:
        return False
    # Downsampling averages out JPEG noise.
    candidate_pixels = np.asarray(candidate.reduce(4), dtype=np.int16)
    original_pixels = np.asarray(original.reduce(4), dtype=np.int16)
    is_foreground = candidate_pixels > 16
    return bool((np.abs(candidate_pixels - original_pixels)[is_foreground] <= 3).sum() > 0.7 * is_foreground.sum())


def _walk_directory(
    root: Path, ignore: Sequence[str], visited: set[str], skipped: list[SkippedFile]
) -> Iterator[DiscoveredFile]:
    """Yield the regular files under `root` depth first, and update `visited` and `skipped`."""
    # Symlinked directories are searched last, so that a file reachable both ways gets its real name.
    directories = [(root, "")]
    symlinks: list[tuple[Path, str]] = []
    while directories or symlinks:
        directory, prefix = directories.pop() if directories else symlinks.pop(0)
        directory_name = prefix.rstrip("/")
        real_path = os.path.realpath(directory)
        if real_path in visited or (prefix and root.resolve().is_relative_to(real_path)):
            skipped.append(SkippedFile(directory, directory_name or directory.name, "a directory already searched"))
            continue
        visited.add(real_path)
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError as error:
            skipped.append(SkippedFile(directory, directory_name, error.strerror or str(error), is_failure=True))
            continue
        if prefix and any(entry.name == _GENERATED_MARKER_FILE for entry in entries):
            skipped.append(SkippedFile(directory, directory_name, GENERATED_IMAGES))
            continue
        subdirectories: list[tuple[Path, str]] = []
        for entry in entries:
            path = directory / entry.name
            name = prefix + entry.name
            if entry.name.startswith((".", "~$")) or entry.name.lower() in _SYSTEM_FILE_NAMES:
                skipped.append(SkippedFile(path, name, HIDDEN_FILE))
            elif any(is_ignored(path, pattern) for pattern in ignore):
                skipped.append(SkippedFile(path, name, "matches --ignore"))
            elif entry.is_symlink() and not path.exists():
                skipped.append(SkippedFile(path, name, "a broken symbolic link", is_failure=True))
            elif entry.is_dir():
                (symlinks if entry.is_symlink() else subdirectories).append((path, f"{name}/"))
            elif entry.is_file():
                yield DiscoveredFile(path, name)
            else:
                skipped.append(SkippedFile(path, name, "not a regular file"))
        directories += reversed(subdirectories)
