"""The `prepare` pipeline: create or extend a dataset file from images, labels and box annotations."""

import math
import secrets
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from msgspec.structs import replace

from mmdet_wsal.data.records import NORMAL, Box, Dataset, Split
from mmdet_wsal.data.splits import SPLITS, has_imported_boxes, parse_split, subsample_boxes
from mmdet_wsal.data.store import load_dataset, lock_dataset, save_dataset
from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.imaging.file_search import DiscoveryResult
from mmdet_wsal.imaging.image_similarity import compute_similarity
from mmdet_wsal.imaging.mask_arrays import MaskOrientation
from mmdet_wsal.imaging.mask_orientation import check_mask_orientation
from mmdet_wsal.importers.box_checks import check_box_plausibility, check_conversion_failures
from mmdet_wsal.importers.box_conversion import (
    LESION,
    ConversionFailure,
    ImageAnnotation,
    convert_to_boxes,
    read_image_annotations,
)
from mmdet_wsal.importers.class_order import check_order_unneeded, is_order_known, order_classes
from mmdet_wsal.importers.dataset_merge import (
    FileSummaries,
    ParsedInput,
    ScanCandidate,
    get_scan_path,
    is_moved_directory,
    merge_scans,
    update_moved_paths,
)
from mmdet_wsal.importers.file_cache import FileCache
from mmdet_wsal.importers.image_entry import ImageEntry
from mmdet_wsal.importers.import_log import UNREADABLE_FILES_HEADING, ImportLog
from mmdet_wsal.importers.inventory import (
    discover_files,
    make_mask_reader,
    make_summary_reader,
    read_files_parallel,
)
from mmdet_wsal.importers.label_mapping import LabelMapper
from mmdet_wsal.importers.options import BoxFormat, CheckName, ImportOptions, YOrigin
from mmdet_wsal.importers.sources import collect_image_entries, list_image_entries
from mmdet_wsal.importers.split_assignment import assign_scan_splits
from mmdet_wsal.importers.spreadsheets.columns import ROLES
from mmdet_wsal.utils.atomic_write import check_output_paths
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.progress import ProgressCallback, ignore_progress

Paths = str | Path | Sequence[str | Path]

_MAX_STORED_WARNINGS = 1000  # per heading


@dataclass(frozen=True)
class ImportResult:
    dataset: Dataset
    notes: ImportLog

    def build_count_table(self) -> tuple[list[str], list[list[object]]]:
        """Return the header and rows of a table of patient, image and label counts, with a column per split."""
        supervision = supervise(self.dataset)
        split_names = (*SPLITS, "aside") if self.dataset.split("aside") else SPLITS
        scans_per_split = [self.dataset.split(name) for name in split_names]
        label_counts = [Counter(supervision[scan.id].label for scan in scans) for scans in scans_per_split]
        bag_counts = [sum(bool(supervision[scan.id].bag) for scan in scans) for scans in scans_per_split]
        return ["", *split_names], [
            ["patients", *(len({scan.patient for scan in scans}) for scans in scans_per_split)],
            ["images", *map(len, scans_per_split)],
            *(
                [f"  {label or 'unlabelled'}", *(counts[label] for counts in label_counts)]
                for label in (*self.dataset.classes, NORMAL, None)
            ),
            ["with boxes", *(sum(bool(supervision[scan.id].boxes) for scan in scans) for scans in scans_per_split)],
            *([["in labeled bags", *bag_counts]] if any(bag_counts) else []),
        ]


class _OutputFile:
    """The dataset file, under optimistic concurrency control.

    Decoding is slow, so it runs without the lock against `initial`, the dataset as it was at the start.
    """

    def __init__(self, path: Path, *, overwrite: bool) -> None:
        self.path = path
        self._overwrite = overwrite
        self._empty = Dataset(id=secrets.token_hex(8), root=path.resolve().parent, classes=(), scans=())
        self.initial = self._load_dataset()
        self.cache = FileCache(path.with_name(f".{path.name}.cache") / "prepare.msgpack")

    def _load_dataset(self) -> Dataset:
        return load_dataset(self.path) if self.path.exists() and not self._overwrite else self._empty

    @contextmanager
    def lock_and_reload(self) -> Iterator[Dataset]:
        """Yield the current dataset, with any answers added meanwhile. Raise if its classes or scans have changed."""
        self.path.resolve().parent.mkdir(parents=True, exist_ok=True)
        with lock_dataset(self.path):
            dataset = self._load_dataset()
            if dataset.classes != self.initial.classes or _list_files(dataset) != _list_files(self.initial):
                raise InputError(f"Another `prepare` modified {self.path} during this run. Run the command again.")
            yield dataset
        self.cache.save_entries()


def prepare(
    images: str | Path,
    out: str | Path,
    *,
    labels: Paths | None = None,
    boxes: Paths | None = None,
    ignore: Sequence[str] = (),
    classes: Sequence[str] = (),
    flag_classes: Sequence[str] = (),
    mapping: Mapping[str, str] | None = None,
    columns: Mapping[str, str] | None = None,
    box_format: BoxFormat | None = None,
    y_origin: YOrigin | None = None,
    mask_orientation: MaskOrientation | None = None,
    encoding: str | None = None,
    label_per_patient: bool = False,
    copy_patient_label: bool = False,
    patient_pattern: str | None = None,
    shares: Sequence[float] | None = None,
    ignore_splits: bool = False,
    assign_splits: Mapping[str, Paths] | None = None,
    seed: int = 0,
    keep_boxes: int | None = None,
    allow: Collection[CheckName] = (),
    accept_changes: bool = False,
    overwrite: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> ImportResult:
    """Import the directory `images` into the dataset file `out`.

    If `out` exists, it is extended, and its answers, boxes and splits are preserved. Each keyword is a flag of
    `wsal-cli prepare`: `mapping` is --map, `columns` maps ROLE to the value of --ROLE-column, `assign_splits` maps
    SPLIT to the files or globs of --assign-split, and an empty list for `labels` or `boxes` is `none`.
    """
    image_directory = Path(images).resolve()
    options = ImportOptions(
        labels=_to_path_list(labels),
        boxes=None if boxes is None else [path.resolve() for path in _to_path_list(boxes) or ()],
        ignore=[ignore] if isinstance(ignore, str) else ignore,
        columns=columns or {},
        box_format=box_format,
        y_origin=y_origin,
        mask_orientation=mask_orientation,
        encoding=encoding,
        label_per_patient=label_per_patient or copy_patient_label,
        copy_patient_label=copy_patient_label,
        patient_pattern=patient_pattern,
        ignore_splits=ignore_splits or bool(shares and max(shares) == sum(shares)),
        assign_splits=_parse_split_sources(assign_splits or {}),
        allow=allow,
    )
    _check_arguments(image_directory, Path(out), shares, options)
    output = _OutputFile(Path(out), overwrite=overwrite)
    discovery = discover_files(image_directory, options.ignore, output.cache)

    has_import_flags = any(flag is not None for flag in (labels, boxes, keep_boxes)) or any(
        (classes, flag_classes, assign_splits, mapping, shares, patient_pattern, columns, accept_changes)
    )
    if not has_import_flags and is_moved_directory(output.initial, image_directory):
        return _relocate_dataset(output, image_directory, discovery, progress)

    log = ImportLog()
    _check_box_limit(output.initial, keep_boxes)
    label_mapper = LabelMapper(classes, mapping, output.initial.classes if _get_used_classes(output.initial) else ())
    flag_classes = [flag_classes] if isinstance(flag_classes, str) else flag_classes
    parsed, inferred_classes = _parse_input(image_directory, discovery, output, label_mapper, options, log, progress)
    _check_unused_mappings(label_mapper, len(mapping or ()), output.initial, log)
    if "class-order" in allow:
        flag_classes = flag_classes or inferred_classes[-1:]
    classes, flag_classes = _order_and_log_classes(
        inferred_classes, flag_classes, parsed, output.initial, label_mapper, log
    )

    with output.lock_and_reload() as stored:
        candidates, corrections = merge_scans(stored, parsed, label_mapper, options, log, accept_changes=accept_changes)
        scans = assign_scan_splits(
            candidates,
            shares,
            log,
            seed=seed,
            check_group_sizes="big-groups" not in allow,
            measure_similarity=output.cache.wrap_similarity(compute_similarity),
        )
        dataset = replace(stored, classes=classes, flag_classes=flag_classes, scans=scans)
        dataset = replace(dataset, corrections=(*stored.corrections, *corrections))
        dataset = _apply_box_limit(dataset, stored, keep_boxes, seed, log)
        _log_dataset_warnings(dataset, candidates, shares, log)
        dataset = _store_log(dataset, candidates, log)
        if dataset != stored:
            save_dataset(dataset, output.path)
    return ImportResult(dataset, log)


def _to_path_list(paths: Paths | None) -> list[Path] | None:
    if paths is None:
        return None
    return [Path(paths)] if isinstance(paths, str | Path) else list(map(Path, paths))


def _parse_split_sources(sources_by_split: Mapping[str, Paths]) -> list[tuple[Split, str]]:
    sources = []
    for name, paths in sources_by_split.items():
        if (split := parse_split(name)) is None:
            raise InputError(f'The split in --assign-split must be train, val or test; got "{name}".')
        sources += [(split, str(path)) for path in _to_path_list(paths) or ()]
    return sources


def _list_files(dataset: Dataset) -> list[tuple[str, str]]:
    return [(scan.path, scan.pixel_hash) for scan in dataset.scans]


def _check_arguments(
    image_directory: Path, output_path: Path, fractions: Sequence[float] | None, options: ImportOptions
) -> None:
    if image_directory.is_file():
        raise InputError(f"{image_directory} is a file. Pass the directory that contains the images.")
    if fractions is not None and not (len(fractions) == 3 and min(fractions) >= 0 and 0 < sum(fractions) < math.inf):
        raise InputError(
            "--shares must be three non-negative sizes for train, val and test with a positive, finite sum, "
            f"such as 70 15 15 or 0 0 100; got {' '.join(f'{fraction:g}' for fraction in fractions)}."
        )
    if options.assign_splits and options.ignore_splits:
        raise InputError("--assign-split has no effect with --ignore-splits, or --shares for one split. Remove one.")
    input_paths = [path.resolve() for path in (*(options.labels or ()), *(options.boxes or ()))]
    if output_path.is_dir() or output_path.resolve() in input_paths:
        raise InputError(f"--out {output_path} is a directory or an input file. Pass a new file, such as dataset.json.")
    for parameter, values, choices in (
        ("A key of `columns`", options.columns, ROLES),
        ("--allow", options.allow, get_args(CheckName)),
        ("--box-format", filter(None, [options.box_format]), get_args(BoxFormat)),
        ("--mask-orientation", filter(None, [options.mask_orientation]), get_args(MaskOrientation)),
        ("--y-origin", filter(None, [options.y_origin]), get_args(YOrigin)),
    ):
        if invalid_values := set(values) - set(choices):
            raise InputError(f'{parameter} must be one of {", ".join(choices)}; got "{invalid_values.pop()}".')
    try:
        "".encode(options.encoding or "utf-8")
    except LookupError as error:
        raise InputError(
            f'--encoding "{options.encoding}" is unknown. Pass a codec name such as gbk, shift_jis, cp949 or cp1252.'
        ) from error
    check_output_paths([output_path], overwrite=True)


def _relocate_dataset(
    output: _OutputFile, image_directory: Path, discovery: DiscoveryResult, progress: ProgressCallback
) -> ImportResult:
    """Update only the stored paths. A full import without the original flags would derive different metadata."""
    log = ImportLog()
    images = list(list_image_entries(image_directory, discovery, log).values())
    summaries = _summarize_images(images, output, log, progress)
    with output.lock_and_reload() as stored:
        dataset = update_moved_paths(stored, [image for image in images if image.path in summaries], summaries, log)
        save_dataset(dataset, output.path)
    return ImportResult(dataset, log)


def _parse_input(
    image_directory: Path,
    discovery: DiscoveryResult,
    output: _OutputFile,
    label_mapper: LabelMapper,
    options: ImportOptions,
    log: ImportLog,
    progress: ProgressCallback,
) -> tuple[ParsedInput, tuple[str, ...]]:
    """Read the labels, decode the images, and convert and check their annotations. Also return the classes."""
    stored = output.initial
    stored_paths = {get_scan_path(stored, scan) for scan in stored.scans}
    images = collect_image_entries(image_directory, discovery, label_mapper, options, log, stored_paths, output.cache)
    label_locations = {image.label: image.label_location for image in reversed(images) if image.label}
    used_classes = _get_used_classes(stored)
    label_mapper.resolve_classes(label_locations, used_classes=used_classes)  # Fail fast, before decoding any image.

    summaries = _summarize_images(images, output, log, progress)
    images = [image for image in images if image.path in summaries]
    first_frames = {image.name: summaries[image.path][0] for image in images}
    if options.mask_orientation is None:
        check_mask_orientation([(image.path, mask_path) for image in images for mask_path in image.masks])
    read_mask = make_mask_reader(output.cache, options.mask_orientation or "itk")
    allow_odd_boxes = "odd-boxes" in options.allow
    annotations = read_image_annotations(
        images,
        first_frames,
        label_mapper,
        log,
        progress,
        read_mask,
        allow_merge=allow_odd_boxes,
    )
    if not allow_odd_boxes:
        sizes = {name: summary.size for name, summary in first_frames.items()}
        check_box_plausibility(annotations, sizes, {image.name: image.label for image in images})
    classes = _resolve_classes(label_locations, annotations, label_mapper, used_classes, log)
    boxes = _convert_annotations(images, annotations, summaries, classes, options, log)
    return ParsedInput(images, summaries, boxes, annotations.keys() - boxes.keys()), classes


def _get_used_classes(dataset: Dataset) -> list[str]:
    """Return the classes that can't be removed. After a query, that is all of them: a reader may answer with any."""
    labels = {scan.label for scan in dataset.scans}
    labels |= {box.label for scan in dataset.scans for box in scan.boxes}
    return [name for name in dataset.classes if name in labels or dataset.queries]


def _summarize_images(
    images: Sequence[ImageEntry], output: _OutputFile, log: ImportLog, progress: ProgressCallback
) -> FileSummaries:
    """Decode `images`, and also the stored scans, to detect modified files and near-duplicates of new images."""
    stored = output.initial
    paths = dict.fromkeys([*(image.path for image in images), *(get_scan_path(stored, scan) for scan in stored.scans)])
    results = read_files_parallel(make_summary_reader(output.cache), list(paths), progress)
    errors = [str(result) for image in images if isinstance(result := results[image.path], InputError)]
    if len(errors) == len(images):
        raise InputError(f"None of the images can be read. {errors[0]}")
    for error in errors:
        log.add_warning(UNREADABLE_FILES_HEADING, error)
    for image in images:
        if isinstance(frames := results[image.path], list) and frames[0].warning:
            log.add_warning("Images decoded with a warning", f"{image.name}: {frames[0].warning}")
    return {path: result for path, result in results.items() if not isinstance(result, InputError)}


def _resolve_classes(
    label_locations: dict[str, str],
    annotations: Mapping[str, ImageAnnotation],
    label_mapper: LabelMapper,
    used_classes: list[str],
    log: ImportLog,
) -> tuple[str, ...]:
    """Return the classes of the images and boxes. `label_locations` has each image label's first occurrence."""
    box_labels = [
        (shape.label, annotation.location) for annotation in annotations.values() for shape in annotation.shapes
    ]
    locations = {label: location for label, location in reversed(box_labels) if label} | label_locations
    if box_labels and not locations.keys() - {NORMAL} and not label_mapper.fixed_classes:
        locations[LESION] = ""
    classes = label_mapper.resolve_classes(locations, used_classes=used_classes)
    for name in label_mapper.declared_classes:
        if name not in locations and name not in used_classes:
            log.add_warning("Classes that no image or box has", name)
    return classes


def _order_and_log_classes(
    classes: tuple[str, ...],
    flag_names: Sequence[str],
    parsed: ParsedInput,
    stored: Dataset,
    label_mapper: LabelMapper,
    log: ImportLog,
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    ordered, flagged = order_classes(classes, flag_names, stored, label_mapper)
    description = f"Classes, least severe first: {', '.join(ordered)}"
    if not is_order_known(classes, label_mapper):
        check_order_unneeded(parsed.boxes, ordered[: -len(flagged)])
        description = f"Classes: {', '.join(ordered)}"
    hint = ". To flag others too, pass --flag-classes" if len(ordered) > 2 and not flagged else ""
    log.messages.append(f"{description}. Flagged: {', '.join(flagged or ordered[-1:])}{hint}")
    return ordered, flagged


def _convert_annotations(
    images: Sequence[ImageEntry],
    annotations: Mapping[str, ImageAnnotation],
    summaries: FileSummaries,
    classes: Sequence[str],
    options: ImportOptions,
    log: ImportLog,
) -> dict[str, tuple[Box, ...]]:
    boxes = {}
    failures = {}
    empty_mask_images = []
    for image in images:
        if not (annotation := annotations.get(image.name)):
            continue
        result = convert_to_boxes(annotation, summaries[image.path], image.label, classes)
        if isinstance(result, ConversionFailure):
            detail = f"{image.name}: {result.message} ({annotation.location})"
            failures[detail] = result
            log.add_warning("Images imported without boxes because an annotation is unusable", detail)
        else:
            boxes[image.name] = result
        if annotation.has_empty_mask and image.label not in (None, NORMAL):
            empty_mask_images.append(image.name)
            log.add_warning("Lesion images whose mask is empty", image.name)
    if "unusable" not in options.allow:
        check_conversion_failures(boxes, failures, empty_mask_images)
    if unclassified_count := sum(box.label is None for image_boxes in boxes.values() for box in image_boxes):
        log.messages.append(
            f"Boxes of unknown class: {unclassified_count:,}. They are used to train and evaluate localization only"
        )
    return boxes


def _check_unused_mappings(label_mapper: LabelMapper, mapping_count: int, stored: Dataset, log: ImportLog) -> None:
    """Log each --map that matched nothing. For a new dataset, raise if none matched."""
    for flag in label_mapper.unused_mappings.values():
        if len(label_mapper.unused_mappings) == mapping_count and not stored.scans:
            raise InputError(f"{flag} matches no label, directory, category or mask color. Check its spelling.")
        log.add_warning("Flags that matched nothing", flag, transient=True)


def _get_boxed_train_ids(dataset: Dataset) -> frozenset[int]:
    return frozenset(scan.id for scan in dataset.split("train") if has_imported_boxes(scan))


def _check_box_limit(stored: Dataset, limit: int | None) -> None:
    boxed_count = len(_get_boxed_train_ids(stored))
    if limit is not None and 0 <= limit < boxed_count:
        raise InputError(
            f"--keep-boxes {limit} is below the {boxed_count} train images that have boxes in the dataset file, and "
            "`prepare` never removes a box. Choose another --out, or recreate the file with --overwrite."
        )


def _apply_box_limit(
    dataset: Dataset, stored: Dataset, requested_limit: int | None, seed: int, log: ImportLog
) -> Dataset:
    """Apply --keep-boxes, or else the limit in the dataset file. Images with stored boxes keep them."""
    limit = stored.box_limit if requested_limit is None else requested_limit
    if limit is None:
        return dataset
    _check_box_limit(stored, requested_limit)
    stored_ids = _get_boxed_train_ids(stored)
    limited = subsample_boxes(dataset, limit, seed=seed, priority_ids=stored_ids)
    # The merge replaced pseudo boxes with imported ones. Restore them where the imported boxes are withheld.
    pseudo_boxes = {scan.id: scan.boxes for scan in stored.scans if not has_imported_boxes(scan)}
    scans = tuple(replace(scan, boxes=scan.boxes or pseudo_boxes.get(scan.id, ())) for scan in limited.scans)
    limited = replace(limited, scans=scans)
    flag = f"--keep-boxes {limit}{', from an earlier run' if requested_limit is None else ''}"
    detail = f", including the {len(stored_ids):,} that already had them" if stored_ids else ""
    log.messages.append(f"{flag}: {len(_get_boxed_train_ids(limited)):,} train images keep their boxes{detail}")
    return limited


def _log_dataset_warnings(
    dataset: Dataset, candidates: Sequence[ScanCandidate], fractions: Sequence[float] | None, log: ImportLog
) -> None:
    names = {candidate.scan.id: candidate.name for candidate in candidates}
    supervisions = supervise(dataset)
    for scan_id, supervision in supervisions.items():
        if supervision.conflict:
            log.add_warning("Boxes or answers that contradict the label", f"{names[scan_id]}: {supervision.conflict}")
    if bags := {supervision.bag for supervision in supervisions.values()} - {None}:
        log.messages.append(
            f"Clips or patients with a lesion label: {len(bags):,}. Each trains as a bag, in which some image shows "
            "the lesion; an image in it counts as unlabeled until it has a box"
        )
    for split, fraction in zip(SPLITS, fractions or (1, 1, 1), strict=True):
        if fraction and not dataset.split(split):
            log.add_warning("Splits that are empty (too few labeled patients, or predefined splits)", split)


def _store_log(dataset: Dataset, candidates: Sequence[ScanCandidate], log: ImportLog) -> Dataset:
    """Store the excluded files, and the non-transient warnings for `inspect` to display.

    A run that covers every existing image replaces the stored values, and a partial run appends to them.
    """
    is_full_import = all(candidate.in_current_import or not candidate.summary for candidate in candidates)
    notes = {} if is_full_import else dict(dataset.notes)
    for heading, new_details in log.warnings.items():
        if heading not in log.transient_headings:
            details = tuple(dict.fromkeys((*notes.get(heading, ()), *new_details)))
            excess = len(details) - _MAX_STORED_WARNINGS
            notes[heading] = (*details[:_MAX_STORED_WARNINGS], f"and {excess:,} more") if excess > 0 else details
    stored_exclusions = () if is_full_import else dataset.excluded_files
    return replace(dataset, notes=notes, excluded_files=tuple(dict.fromkeys((*stored_exclusions, *log.excluded_files))))
