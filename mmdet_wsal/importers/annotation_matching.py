"""Matching of masks and annotation files to images. Any other file is logged as skipped, with a reason."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mmdet_wsal.data.records import Split
from mmdet_wsal.formats.annotation_files import SUPPORTED_FORMATS, read_annotation_file
from mmdet_wsal.formats.class_maps import CLASS_MAP_FILE_PATTERN, make_class_map_finder
from mmdet_wsal.formats.shapes import ImageRecord
from mmdet_wsal.formats.spreadsheets.tables import SHEET_SUFFIXES
from mmdet_wsal.imaging.file_search import (
    HIDDEN_FILE,
    NOT_AN_IMAGE,
    OVERLAY_OF,
    DiscoveredFile,
    DiscoveryResult,
    SkippedFile,
    is_ignored,
)
from mmdet_wsal.imaging.mask_arrays import MASK_ARRAY_SUFFIX, is_mask_array
from mmdet_wsal.imaging.name_matching import MASK_WORDS, SCAN_WORDS, NameIndex, make_directory_key, tokenize_camel_case
from mmdet_wsal.imaging.reading import RASTER_SUFFIXES
from mmdet_wsal.importers.dicom_regions import DicomRegionReader
from mmdet_wsal.importers.file_cache import FileCache
from mmdet_wsal.importers.import_log import UNREADABLE_FILES_HEADING, ImportLog, format_truncated_list
from mmdet_wsal.importers.inventory import discover_files
from mmdet_wsal.importers.options import ImportOptions
from mmdet_wsal.importers.path_metadata import infer_split_from_name, infer_split_from_path
from mmdet_wsal.importers.split_files import SPLIT_FILE_SUFFIXES, SplitList, find_split_word
from mmdet_wsal.importers.unread_annotations import sample_file
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.output_directory import INFERENCE_MARKER_FILE

ANY_IMAGE = ""
"""The key in `AnnotationIndex.unread_errors` for a file that isn't named after an image."""


@dataclass(frozen=True)
class AnnotationEntry:
    """One image's record in the annotation file at `path`."""

    path: Path
    record: ImageRecord


class AnnotationIndex:
    """The annotations found for each image. An image's name is its POSIX path relative to the image directory."""

    def __init__(self, image_index: NameIndex) -> None:
        self.image_index = image_index
        self.entries: defaultdict[str, list[AnnotationEntry]] = defaultdict(list)  # by image name
        self.masks: defaultdict[str, list[Path]] = defaultdict(list)  # by image name
        self.mask_paths: dict[str, Path] = {}  # by mask name
        self.split_lists: dict[tuple[Split, str], SplitList] = {}  # implied by annotation files, by split and source
        self.split_file_candidates: list[DiscoveredFile] = []
        self.visited_paths: set[Path] = set()  # every non-image file
        self.unmatched: dict[str, str] = {}  # location -> why it doesn't match exactly one image
        self.unmatched_names: list[str] = []  # the image names that annotations give, but no image has
        self.ambiguous_images: set[str] = set()  # the images that share a mask's name with another image
        self.unread_references: dict[str, str] = {}  # as `unread_errors`, for the images named inside such a file
        self.unread_errors: dict[str, str] = {}  # image name -> why its probable annotation file wasn't read
        self.unread_sheets: list[Path] = []  # spreadsheets that name images, but weren't passed to --labels

    def add_mask(self, mask: DiscoveredFile) -> None:
        self.mask_paths[mask.name] = mask.path
        matches = self.image_index.find_source_images(MASK_ARRAY_SUFFIX.sub("", mask.name), allow_any_suffix=True)
        if len(matches) != 1:
            reason = f"matches {format_truncated_list(matches)}" if matches else "no image has that name"
            self.unmatched[str(mask.path)] = reason
            self.unmatched_names.append(mask.name)
            self.ambiguous_images.update(matches)
            return
        # Among masks with the same file name, keep those that share the most directory names with the image:
        # `masks/benign/1.png` belongs to `benign/1.png`, and `masks/malignant/1.png` doesn't.
        [image_name] = matches
        paths = [*self.masks[image_name], mask.path]
        image_keys = _get_directory_keys(image_name)
        scores = {path: len(image_keys & _get_directory_keys(path.as_posix())) for path in paths}
        rejected = [
            path for path in paths if any(path.name == other.name and scores[other] > scores[path] for other in paths)
        ]
        self.unmatched |= dict.fromkeys(map(str, rejected), "no image in a corresponding directory has that name")
        self.masks[image_name] = [path for path in paths if path not in rejected]

    def add_records(self, file: DiscoveredFile, records: Sequence[ImageRecord]) -> None:
        # Directory hints resolve ambiguous names: train/_annotations.json and instances_train.json both imply train/.
        hints = [file.name.rpartition("/")[0], file.path.parent.name, file.path.stem, file.path.stem.rpartition("_")[2]]
        all_matches = self.image_index.find_all_matches([record.names[0] for record in records], lambda _: hints)
        for record, matches in zip(records, all_matches, strict=True):
            if len(matches) != 1:
                matches = self._refine_matches(record, matches, hints, is_sidecar=len(records) == 1)
            if len(matches) > 1:
                raise InputError(
                    f'{file.path}: image name "{record.names[0]}" is ambiguous; it matches '
                    f"{format_truncated_list(matches)}. Include the directory and the extension."
                )
            if matches:
                self.entries[matches[0]].append(AnnotationEntry(file.path, record))
                self._add_split_member(file, record, matches[0], is_sidecar=len(records) == 1)
            elif record.shapes:
                self.unmatched[f'{file.path}, "{record.names[0]}"'] = "no image has that name"
                self.unmatched_names.append(record.names[0])

    def _add_split_member(self, file: DiscoveredFile, record: ImageRecord, name: str, *, is_sidecar: bool) -> None:
        """Record the split in the record's subset, the file's name or, failing those, the file's directory."""
        directory = file.name.rpartition("/")[0]
        exact_split = infer_split_from_name(record.subset or file.path.stem)
        split = exact_split or (None if is_sidecar else find_split_word(record.subset or file.path.stem))
        source = f"{file.name} {record.subset}".strip() if split else directory
        if split := split or infer_split_from_path(file.name):
            split_list = SplitList(split, source, is_exact=bool(exact_split), is_annotation=True)
            self.split_lists.setdefault((split, source), split_list).names.add(name)

    def _refine_matches(
        self, record: ImageRecord, matches: list[str], hints: list[str], *, is_sidecar: bool
    ) -> list[str]:
        """Retry with the record's alternative names and fewer hints, and return the shortest non-empty result."""
        names = record.names if matches or is_sidecar else record.names[1:]
        results = [self.image_index.find_matches(name, hints=subset) for name in names for subset in (hints[:1], hints)]
        if is_sidecar and record.names[0]:
            results.append(self.image_index.find_source_images(record.names[0]))
        return min(filter(None, (matches, *results)), key=len, default=[])

    def add_unread_file(self, file: DiscoveredFile, parse_error: str, *, is_box_source: bool) -> None:
        """Record a file that wasn't parsed, if it appears to hold labels or boxes."""
        sample = sample_file(file, self.image_index)
        if sample.is_label_sheet:
            self.unread_sheets.append(file.path)
        if is_box_source and (sample.has_geometry or (sample.source_images and parse_error)):
            is_sheet = sample.is_table and sample.suffix != ".txt"
            hint = "Pass it to --boxes." if is_sheet else f"Convert it to masks, or to {SUPPORTED_FORMATS}."
            message = parse_error or f"{file.path} appears to contain annotations, but was not read. {hint}"
            self.unread_errors |= dict.fromkeys(sample.source_images or [ANY_IMAGE], message)
            self.unread_references |= dict.fromkeys(sorted(sample.mentioned_images), message)


@dataclass(frozen=True)
class _NonImageFiles:
    masks: list[DiscoveredFile]
    skipped: list[SkippedFile]  # everything else, including annotation files
    box_sources: set[Path]  # the files, of both lists, that may supply boxes


@dataclass(frozen=True)
class _FileStatus:
    category: str = "skipped"  # for the file counts in the log
    skip_reason: str = ""


class _AnnotationReader:
    """Dispatches each non-image file to the `AnnotationIndex` method for its type."""

    def __init__(
        self,
        annotations: AnnotationIndex,
        files: _NonImageFiles,
        dicom_reader: DicomRegionReader,
        options: ImportOptions,
        log: ImportLog,
    ) -> None:
        self._annotations = annotations
        self._box_sources = files.box_sources
        self._options = options
        self._log = log
        self._dicom_reader = dicom_reader
        self._find_class_map = make_class_map_finder()
        self._sheet_paths = {path.resolve() for path in options.labels or ()}
        self._sheet_paths |= {path for path in options.boxes or () if path.suffix.lower() in SHEET_SUFFIXES}
        # Predictions resemble annotations, so `infer`'s output files must not be reported as unread ones.
        self._output_directories = {
            file.path.parent for file in files.skipped if file.path.name == INFERENCE_MARKER_FILE
        }

    def read_file(self, file: DiscoveredFile | SkippedFile) -> _FileStatus:
        if isinstance(file, SkippedFile) and file.reason != NOT_AN_IMAGE:
            if file.is_failure:
                self._log.add_warning(UNREADABLE_FILES_HEADING, f"{file.path}: {file.reason}.")
                return _FileStatus("unreadable")
            if file.reason == HIDDEN_FILE:
                return _FileStatus("hidden or system files")
            return _FileStatus(skip_reason=file.reason)
        if file.path in self._sheet_paths:
            return _FileStatus("spreadsheets")
        if isinstance(file, DiscoveredFile) or is_mask_array(file.path):
            return self._read_mask(DiscoveredFile(file.path, file.name))
        return self._read_other_file(DiscoveredFile(file.path, file.name))

    def _read_mask(self, file: DiscoveredFile) -> _FileStatus:
        if file.path not in self._box_sources:
            return _FileStatus(skip_reason="a mask that --boxes doesn't include")
        self._annotations.add_mask(file)
        return _FileStatus("masks")

    def _read_other_file(self, file: DiscoveredFile) -> _FileStatus:
        is_box_source = file.path in self._box_sources
        parse_error = ""
        try:
            if is_box_source and (format_name := self._read_boxes(file)):
                return _FileStatus(f"{format_name} files")
        except (InputError, OSError) as error:
            if self._options.boxes:
                raise
            parse_error = str(error)
            self._log.add_warning("Possible annotation files that can't be parsed", parse_error)
        if file.path.parent in self._output_directories:
            return _FileStatus(skip_reason="an output of `infer`")
        if file.path.suffix.lower() in SPLIT_FILE_SUFFIXES:
            self._annotations.split_file_candidates.append(file)
        if CLASS_MAP_FILE_PATTERN.fullmatch(file.path.name) and file.path.suffix.lower() != ".csv":
            return _FileStatus(skip_reason="used for class names and splits only")
        self._annotations.add_unread_file(file, parse_error, is_box_source=is_box_source)
        if file.path.suffix.lower() in SPLIT_FILE_SUFFIXES and find_split_word(file.path.stem):
            return _FileStatus("split lists")
        return _FileStatus(skip_reason="neither an image nor a supported annotation file")

    def _read_boxes(self, file: DiscoveredFile) -> str | None:
        """Add the file's records to the index and return its format name, or None if no parser recognizes it."""
        result = self._dicom_reader.read_records(file.path) or read_annotation_file(
            file, self._find_class_map, self._options.encoding, is_explicit=bool(self._options.boxes)
        )
        if not result:
            return None
        format_name, records = result
        self._annotations.add_records(file, records)
        if len(records) > 1 and file.path.suffix.lower() == ".json" and not find_split_word(file.path.stem):
            self._annotations.split_file_candidates.append(file)  # Each record may have a "split" field.
        return format_name


def read_annotations(
    image_directory: Path,
    discovery: DiscoveryResult,
    image_index: NameIndex,
    options: ImportOptions,
    log: ImportLog,
    cache: FileCache,
) -> AnnotationIndex:
    files = _find_non_image_files(image_directory, discovery, options, cache)
    annotations = AnnotationIndex(image_index)
    reader = _AnnotationReader(annotations, files, DicomRegionReader(discovery.images, log), options, log)
    counts = Counter({"images": len(discovery.images)})
    all_files: list[DiscoveredFile | SkippedFile] = [*files.masks, *files.skipped]
    for file in all_files:
        annotations.visited_paths.add(file.path)
        status = reader.read_file(file)
        counts[status.category] += 1
        if status.skip_reason.startswith(OVERLAY_OF):
            log.add_warning("Overlay images that were excluded", f"{file.name}: {status.skip_reason}")
        elif status.skip_reason:
            log.add_warning("Skipped files and directories", f"{file.name}: {status.skip_reason}", transient=True)
    log.messages.append(f"Found: {', '.join(f'{category} {count:,}' for category, count in counts.items())}")
    return annotations


def _get_directory_keys(name: str) -> set[str]:
    return set(map(make_directory_key, name.split("/")[:-1])) - {""}


def _find_non_image_files(
    image_directory: Path, discovery: DiscoveryResult, options: ImportOptions, cache: FileCache
) -> _NonImageFiles:
    """List the non-image files. The box sources are --boxes if given, else the image directory and its siblings."""
    extra_paths = _find_sibling_directories(image_directory, options) if options.boxes is None else options.boxes
    results = [discovery, *(_list_annotation_path(path, options, cache) for path in extra_paths)]
    masks = {file.path: file for result in results for file in result.masks}
    skipped = {file.path: file for result in results for file in result.skipped}
    for pattern in options.ignore:
        paths = (*skipped, *image_directory.parent.iterdir(), *image_directory.parent.parent.iterdir())
        if not any(is_ignored(path, pattern) for path in paths):
            raise InputError(
                f'--ignore "{pattern}" matches no file or directory. '
                'Pass a glob for the end of a path, such as "*.json".'
            )
    box_results = results if options.boxes is None else results[1:]
    names = {file.path: file.name for result in box_results for file in result.masks}
    names |= {file.path: file.name for result in box_results for file in result.skipped}
    # With the image directory `images/benign` and `--boxes masks`, use only `masks/benign`.
    directory_key = make_directory_key(image_directory.name)
    same_key_paths = {
        path for path, name in names.items() if options.boxes and directory_key in _get_directory_keys(name)
    }
    return _NonImageFiles(list(masks.values()), list(skipped.values()), same_key_paths or set(names))


def _find_sibling_directories(image_directory: Path, options: ImportOptions) -> Iterator[Path]:
    """Yield the conventional annotation directories: `masks` for `images`, or `labels/train` for `images/train`."""
    for base in (image_directory, image_directory.parent):
        base_tokens = set(tokenize_camel_case(base.name))
        if not base_tokens & SCAN_WORDS:
            continue
        for sibling in sorted(base.parent.iterdir()):
            tokens = set(tokenize_camel_case(sibling.name)) - {"class"}
            is_counterpart = tokens & MASK_WORDS and tokens - MASK_WORDS == base_tokens - SCAN_WORDS
            directory = sibling / image_directory.relative_to(base)
            if (
                (is_counterpart or sibling.name == "ImageSets")
                and sibling != base
                and directory.is_dir()
                and not any(is_ignored(sibling, pattern) for pattern in options.ignore)
            ):
                yield directory


def _list_annotation_path(path: Path, options: ImportOptions, cache: FileCache) -> DiscoveryResult:
    if path.is_dir():
        return discover_files(path, options.ignore, cache)
    if not path.exists():
        raise InputError(
            f"--boxes {path} doesn't exist. Pass an annotation file, or a directory of annotation files or masks."
        )
    suffix = path.suffix.lower()
    if suffix == ".zip":
        raise InputError(f"--boxes {path} is an archive. Extract it, and pass the directory.")
    if suffix in RASTER_SUFFIXES:
        return DiscoveryResult(masks=[DiscoveredFile(path, path.name)])
    return DiscoveryResult(skipped=[] if suffix in SHEET_SUFFIXES else [SkippedFile(path, path.name, NOT_AN_IMAGE)])
