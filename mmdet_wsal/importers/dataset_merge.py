"""Incremental import: merging the current run's images with the scans that the dataset file already has."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import takewhile
from pathlib import Path
from typing import get_args

from msgspec.structs import replace

from mmdet_wsal.data.records import NORMAL, Box, Correction, Dataset, LabelSource, Scan, Split
from mmdet_wsal.data.store import format_stored_path
from mmdet_wsal.imaging.name_matching import NameIndex, tokenize_name
from mmdet_wsal.importers.box_withdrawal import find_withdrawn_scans
from mmdet_wsal.importers.image_entry import ImageEntry
from mmdet_wsal.importers.import_log import ImportLog, format_truncated_list
from mmdet_wsal.importers.inventory import FrameSummary
from mmdet_wsal.importers.label_mapping import LabelMapper
from mmdet_wsal.importers.options import ImportOptions
from mmdet_wsal.utils.errors import InputError

FileSummaries = Mapping[Path, list[FrameSummary]]  # one summary per frame of each readable file


@dataclass(frozen=True)
class ParsedInput:
    """The current run's readable images, and their boxes."""

    images: list[ImageEntry]
    summaries: FileSummaries  # also for the stored scans' files
    boxes: dict[str, tuple[Box, ...]]  # by image name
    failed_names: set[str]  # the images whose annotation is unusable


@dataclass
class ScanCandidate:
    """A stored or new scan, with the inputs to its split assignment."""

    scan: Scan
    name: str  # for messages
    summary: FrameSummary | None  # None if the file is missing or modified
    stored_split: Split | None = None  # from the dataset file
    requested_split: Split | None = None  # from a spreadsheet, a split list or a directory name
    is_val_eligible: bool = False  # `requested_split` is train, but val may be drawn from it
    is_split_from_sheet: bool = False  # `requested_split` is explicit, and not inferred from a name
    in_current_import: bool = True


def get_scan_path(dataset: Dataset, scan: Scan) -> Path:
    return Path(os.path.normpath(dataset.get_path(scan)))


def is_moved_directory(dataset: Dataset, image_directory: Path) -> bool:
    """Return True if some of the dataset's files are missing and none of its paths is under `image_directory`."""
    paths = {get_scan_path(dataset, scan) for scan in dataset.scans if not scan.previous_split}
    return not any(path.is_relative_to(image_directory) for path in paths) and not all(path.exists() for path in paths)


def update_moved_paths(
    dataset: Dataset, images: Sequence[ImageEntry], summaries: FileSummaries, log: ImportLog
) -> Dataset:
    """Return the dataset with each scan's current path, and no other change."""
    paths = resolve_scan_paths(dataset, {image.path: image for image in images}, summaries)
    _check_scans_resolved(dataset, paths)
    scans = tuple(
        replace(scan, path=format_stored_path(paths[scan.id], dataset.root)) if scan.id in paths else scan
        for scan in dataset.scans
    )
    moves = [f"{old.path} is now {new.path}" for old, new in zip(dataset.scans, scans, strict=True) if old != new]
    log.messages.append(
        f"{len(moves):,} images have moved, and only their paths were updated: {format_truncated_list(moves, 2)}"
    )
    resolved_paths = set(paths.values())
    for image in images:
        if image.path not in resolved_paths:
            log.add_warning("Images that aren't in the dataset (to add them, rerun with their labels)", image.name)
    return replace(dataset, scans=scans)


def _check_scans_resolved(dataset: Dataset, paths: Mapping[int, Path]) -> None:
    details = dict.fromkeys(
        f"{scan.path} ({'modified' if dataset.get_path(scan).exists() else 'missing'})"
        for scan in dataset.scans
        if scan.id not in paths and scan.split != "aside"
    )
    if details:
        raise InputError(
            f"Images of the dataset are missing or modified: {format_truncated_list(details)}. Restore them, or pass "
            'the directory that they moved to. Or pass --accept-changes, which moves them to the "aside" split with '
            "their boxes and answers, and imports each modified image as a new one."
        )


def merge_scans(
    dataset: Dataset,
    parsed: ParsedInput,
    label_mapper: LabelMapper,
    options: ImportOptions,
    log: ImportLog,
    *,
    accept_changes: bool,
) -> tuple[list[ScanCandidate], list[Correction]]:
    """Return a candidate for every stored and new scan, and the label corrections made to stored scans.

    A stored scan keeps its id, which its queries and answers reference. The images in `dataset.excluded_files`
    stay excluded unless --labels is given.
    """
    include_excluded = options.labels is not None
    images_by_path = {image.path: image for image in parsed.images}
    paths = resolve_scan_paths(dataset, images_by_path, parsed.summaries)
    if not accept_changes:
        _check_scans_resolved(dataset, paths)
    images_by_scan_id = {scan_id: images_by_path[path] for scan_id, path in paths.items() if path in images_by_path}
    withdrawn_ids = find_withdrawn_scans(dataset, images_by_scan_id, parsed.boxes, parsed.failed_names, options)
    candidates = []
    corrections = []
    for scan in dataset.scans:
        candidate = _make_stored_candidate(dataset, scan, paths.get(scan.id), parsed.summaries, log)
        candidates.append(candidate)
        if (image := images_by_scan_id.get(scan.id)) is None:
            continue
        _apply_image_entry(candidate, image)
        override_label = _should_override_label(image, scan, get_scan_path(dataset, scan), label_mapper)
        candidate.scan = _update_metadata(candidate.scan, image, log, override_label=override_label)
        candidate.scan = _update_boxes(
            candidate.scan,
            scan.label,
            image,
            parsed.boxes.get(image.name, ()),
            dataset.root,
            log,
            is_withdrawn=scan.id in withdrawn_ids,
            accept_changes=accept_changes,
        )
        new_label = candidate.scan.label
        if scan.label not in (None, new_label):
            timestamp = datetime.now(UTC).isoformat(timespec="seconds")
            corrections.append(Correction(scan=scan.id, old=scan.label, new=new_label, at=timestamp))
            log.add_warning("Corrected labels", f"{image.name}: {scan.label} is now {new_label}", transient=True)
    for name in dict.fromkeys(candidate.name for candidate in candidates if candidate.summary is None):
        log.add_warning('Missing or modified images, moved to the "aside" split', name)

    stored_frames = {(paths[scan.id], scan.frame) for scan in dataset.scans if scan.id in paths}
    # `excluded_files` has relative names, which are only meaningful for the directory that they were recorded in.
    is_same_directory = any(candidate.in_current_import for candidate in candidates)
    excluded_names = dataset.excluded_files if is_same_directory and not include_excluded else ()
    included_images = _remove_excluded_images(parsed.images, NameIndex(excluded_names), stored_frames, log)
    candidates += _make_new_candidates(dataset, included_images, parsed.summaries, parsed.boxes, stored_frames)
    if not include_excluded and log.excluded_files:
        log.messages.append(
            "Images that an earlier spreadsheet excluded stay excluded. To add them, pass --labels none"
        )
    if dataset.scans:
        log.messages.append(
            f"The dataset file had {len(dataset.scans):,} images, which keep their splits; "
            f"{len(candidates) - len(dataset.scans):,} are new"
        )
    return candidates, corrections


def _make_stored_candidate(
    dataset: Dataset, scan: Scan, path: Path | None, summaries: FileSummaries, log: ImportLog
) -> ScanCandidate:
    """Wrap a stored scan whose file is now at `path`, which is None if the file is missing or modified."""
    stored_split = scan.previous_split if scan.split == "aside" else scan.split
    if path is None:
        return ScanCandidate(scan, scan.path, None, stored_split, in_current_import=False)
    summary = summaries[path][scan.frame]
    updated = replace(scan, path=format_stored_path(path, dataset.root), file_hash=summary.file_hash)
    if updated.path != scan.path and scan.frame == 0:
        log.add_warning("Moved images", f"{scan.path} is now {updated.path}", transient=True)
    return ScanCandidate(updated, scan.path, summary, stored_split, in_current_import=False)


def _remove_excluded_images(
    images: Sequence[ImageEntry], excluded: NameIndex, stored_frames: Collection[tuple[Path, int]], log: ImportLog
) -> list[ImageEntry]:
    included = []
    for image in images:
        is_unlisted = not image.row and (image.path, 0) not in stored_frames
        if is_unlisted and excluded.names and excluded.find_matches(image.name, allow_foreign_path=False):
            log.add_excluded_file(image.name)
        else:
            included.append(image)
    return included


def _make_new_candidates(
    dataset: Dataset,
    images: Sequence[ImageEntry],
    summaries: FileSummaries,
    boxes: Mapping[str, tuple[Box, ...]],
    stored_frames: Collection[tuple[Path, int]],
) -> list[ScanCandidate]:
    first_id = max((scan.id for scan in dataset.scans), default=0) + 1
    candidates: list[ScanCandidate] = []
    for image in images:
        frames = summaries[image.path]
        for frame_index, summary in enumerate(frames):
            if (image.path, frame_index) in stored_frames:
                continue
            scan = Scan(
                id=first_id + len(candidates),
                path=format_stored_path(image.path, dataset.root),
                frame=frame_index,
                frames=len(frames),
                width=summary.size[0],
                height=summary.size[1],
                pixel_hash=summary.pixel_hash,
                file_hash=summary.file_hash,
                patient=image.patient,
                split="aside",  # a placeholder until `assign_scan_splits`
                label=image.label,
                label_source=image.label_source if image.label else None,
                label_scope=image.label_scope if image.label else "image",
                label_location=image.stored_label_location,
                box_files=_format_box_files(image, dataset.root) if boxes.get(image.name) else (),
                columns=image.row.columns if image.row else {},
                boxes=boxes.get(image.name, ()),
            )
            candidate = ScanCandidate(scan, image.name, summary)
            _apply_image_entry(candidate, image)
            candidates.append(candidate)
    return candidates


def _apply_image_entry(candidate: ScanCandidate, image: ImageEntry) -> None:
    candidate.name = image.name
    candidate.requested_split = image.split
    candidate.is_val_eligible = image.is_val_eligible
    candidate.is_split_from_sheet = bool(image.row and image.row.split)
    candidate.in_current_import = True


def resolve_scan_paths(dataset: Dataset, current_paths: Collection[Path], summaries: FileSummaries) -> dict[int, Path]:
    """Map each stored scan's id to its current path, matching moved files by hash. Unmatched scans are omitted."""
    paths = {}
    claimed_frames = set()
    for scan in dataset.scans:
        stored_path = get_scan_path(dataset, scan)
        if _contains_scan(summaries.get(stored_path, []), scan):
            paths[scan.id] = stored_path
            claimed_frames.add((stored_path, scan.frame))
    paths_by_hash = defaultdict(list)
    for path in current_paths:
        for frame_index, summary in enumerate(summaries[path]):
            for digest in (summary.pixel_hash, summary.file_hash):
                paths_by_hash[digest, frame_index].append(path)
    # The first pass matches files that kept their name, even if the original still exists (a copied directory).
    # The second matches renamed files, for scans that are still missing.
    for allow_rename in (False, True):
        for scan in dataset.scans:
            if scan.id in paths and (allow_rename or paths[scan.id] in current_paths):
                continue
            stored_path = get_scan_path(dataset, scan)
            matches = (
                path
                for digest in (scan.pixel_hash, scan.file_hash)
                for path in paths_by_hash[digest, scan.frame]
                if (path, scan.frame) not in claimed_frames and _contains_scan(summaries[path], scan)
            )
            best_match = max(matches, key=lambda path: _count_common_suffix_parts(path, stored_path), default=None)
            if best_match and (allow_rename or best_match.name == stored_path.name):
                claimed_frames.add((best_match, scan.frame))
                paths[scan.id] = best_match
    return paths


def _contains_scan(frames: Sequence[FrameSummary], scan: Scan) -> bool:
    if len(frames) != scan.frames or (summary := frames[scan.frame]).size != (scan.width, scan.height):
        return False
    return scan.matches_hashes(pixel_hash=summary.pixel_hash, file_hash=summary.file_hash)


def _count_common_suffix_parts(first: Path, second: Path) -> int:
    pairs = zip(reversed(first.parts), reversed(second.parts), strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _should_override_label(image: ImageEntry, scan: Scan, stored_path: Path, label_mapper: LabelMapper) -> bool:
    """Return True if `image.label` overrides `scan.label`.

    A spreadsheet label always does. A label from the path does only if its source ranks at least as high as
    `scan.label_source`, and `stored_path` lacked that label or --map names it.
    """
    if not image.label:
        return False
    if image.label_source == "sheet":
        return True
    directories = stored_path.parts[-1 - len(Path(image.name).parts) : -1]
    stored_parts = (stored_path.name,) if image.label_source == "name" else directories

    def is_in_stored_path(label: str) -> bool:
        return any(set(tokenize_name(label)) <= set(tokenize_name(part)) for part in stored_parts)

    text = image.label_text
    if scan.label is None:
        # If the stored path already had a known label and no flag is involved, a spreadsheet cleared that label.
        return (
            not is_in_stored_path(text)
            or not label_mapper.is_known(text)
            or label_mapper.is_mapped(text)
            or bool(label_mapper.declared_classes)
        )
    if scan.label_source is None:
        # Format version 1 has no `label_source`. Attribute the label to the path only if the path contained it.
        return is_in_stored_path(scan.label) and not is_in_stored_path(text)
    ranks = get_args(LabelSource)
    has_lower_rank = ranks.index(image.label_source) < ranks.index(scan.label_source)
    return not has_lower_rank and (not is_in_stored_path(text) or label_mapper.is_mapped(text))


def _update_metadata(scan: Scan, image: ImageEntry, log: ImportLog, *, override_label: bool) -> Scan:
    """Return the stored scan updated from `image`. Fields that `image` leaves empty keep their stored values."""
    if override_label:
        scan = replace(
            scan,
            label=image.label,
            label_source=image.label_source,
            label_scope=image.label_scope,
            label_location=image.stored_label_location,
        )
    elif image.label not in (None, scan.label):
        log.add_warning("Stored labels kept although the path's differ", f"{image.name}: {scan.label or 'unlabeled'}")
    columns = scan.columns | (image.row.columns if image.row else {})
    return replace(scan, patient=image.patient or scan.patient, columns=columns)


def _update_boxes(
    scan: Scan,
    previous_label: str | None,
    image: ImageEntry,
    new_boxes: tuple[Box, ...],
    root: Path,
    log: ImportLog,
    *,
    is_withdrawn: bool,
    accept_changes: bool,
) -> Scan:
    """Return the scan with this run's boxes, unless they differ from the stored ones and `accept_changes` is False."""
    stored_boxes = _relabel_boxes(tuple(box for box in scan.boxes if box.source == "given"), previous_label, scan.label)
    if image.label != scan.label:
        new_boxes = _relabel_boxes(new_boxes, image.label, scan.label)
    outlines = {box.xyxy: box.outline for box in stored_boxes}
    new_boxes = tuple(replace(box, outline=box.outline or outlines.get(box.xyxy, ())) for box in new_boxes)
    # An outline for a box that had none is an addition, and not a change.
    is_redrawn = bool(new_boxes and stored_boxes) and (
        {box.xyxy for box in new_boxes} != outlines.keys()
        or any(outlines[box.xyxy] not in ((), box.outline) for box in new_boxes)
    )
    if (is_redrawn or is_withdrawn) and not accept_changes:
        log.add_warning("Stored boxes kept although the input differs (--accept-changes applies it)", image.name)
        new_boxes = ()
    elif is_withdrawn:
        log.add_warning("Images whose stored boxes were removed", image.name, transient=True)
        return replace(scan, boxes=(), box_files=())
    elif is_redrawn:
        log.add_warning("Images whose stored boxes were replaced", image.name, transient=True)
    if new_boxes:  # Imported boxes replace pseudo boxes.
        return replace(scan, boxes=new_boxes, box_files=_format_box_files(image, root))
    return replace(scan, boxes=stored_boxes or scan.boxes)


def _format_box_files(image: ImageEntry, root: Path) -> tuple[str, ...]:
    paths = (format_stored_path(path, root) for path in image.box_files)
    return tuple(dict.fromkeys(path.encode(errors="backslashreplace").decode() for path in paths))


def _relabel_boxes(boxes: tuple[Box, ...], old_label: str | None, new_label: str | None) -> tuple[Box, ...]:
    """Propagate a change of the image label to the boxes, if all of them have the old label."""
    if new_label in (None, NORMAL) or any(box.label != old_label for box in boxes):
        return boxes
    return tuple(replace(box, label=new_label) for box in boxes)
