"""Stratified random split by group, so that no patient or near-duplicate image leaks across train, val and test.

A group is a connected component of scans that share a patient, a file, a pixel hash or a near-duplicate cluster.
Stored and predefined splits are kept, and any leakage in them is logged.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set

from msgspec.structs import replace

from mmdet_wsal.data.records import Scan, Split
from mmdet_wsal.data.splits import SPLITS, assign_splits, has_imported_boxes
from mmdet_wsal.imaging.image_similarity import compute_similarity
from mmdet_wsal.imaging.near_duplicates import (
    SimilarityFunction,
    find_near_duplicate_pairs,
    label_connected_components,
)
from mmdet_wsal.importers.dataset_merge import ScanCandidate
from mmdet_wsal.importers.import_log import ImportLog
from mmdet_wsal.importers.patients import assign_patient_ids, get_patient_key, has_patient_id, make_dicom_link_key
from mmdet_wsal.utils.errors import InputError

_DEFAULT_FRACTIONS = (70, 15, 15)
_MAX_MIXED_GROUP_FILES = 20  # in a near-duplicate group with three or more labels

Group = Sequence[ScanCandidate]
GroupKey = Callable[[ScanCandidate], Hashable]


def assign_scan_splits(
    candidates: Sequence[ScanCandidate],
    fractions: Sequence[float] | None,
    log: ImportLog,
    *,
    seed: int,
    check_group_sizes: bool = True,
    measure_similarity: SimilarityFunction = compute_similarity,
) -> tuple[Scan, ...]:
    """Return the scans with their patients and splits set. `fractions` are the relative sizes from --shares."""
    if fractions:
        _validate_split_fractions(candidates, fractions, log)
    image_keys = (
        _make_near_duplicate_key(candidates, measure_similarity, log),
        _get_pixel_key,
        lambda candidate: candidate.scan.path,
    )
    duplicate_groups = _group_by_keys(candidates, image_keys)
    assign_patient_ids(candidates, duplicate_groups, log)
    conflicting_ids = _find_label_conflicts(candidates, duplicate_groups, log)

    cross_patient_ids = {
        candidate.scan.id
        for group in duplicate_groups
        if len(set(map(get_patient_key, group))) > 1
        for candidate in group
    }
    groups = _group_by_keys(candidates, (*image_keys, get_patient_key, make_dicom_link_key(candidates)))
    if check_group_sizes and not (fractions and _is_single_split(fractions)):
        _check_duplicate_group_sizes(duplicate_groups)
        _check_patient_group_sizes(groups)
    splits = _assign_group_splits(groups, cross_patient_ids, fractions or _get_default_fractions(candidates), log, seed)
    for candidate in candidates:
        if candidate.summary is None or (candidate.scan.id in conflicting_ids and not _get_fixed_split(candidate)):
            splits[candidate.scan.id] = "aside"
    _check_train_has_labels(candidates, splits, fractions)
    _log_leakage(candidates, duplicate_groups, splits, log)
    return tuple(
        replace(
            candidate.scan,
            split=splits[candidate.scan.id],
            previous_split=None if candidate.summary else candidate.stored_split,
        )
        for candidate in candidates
    )


def _get_fixed_split(candidate: ScanCandidate) -> Split | None:
    return candidate.stored_split or candidate.requested_split


def _is_single_split(fractions: Sequence[float]) -> bool:
    return max(fractions) == sum(fractions)


def _get_default_fractions(candidates: Sequence[ScanCandidate]) -> Sequence[float]:
    """Return `_DEFAULT_FRACTIONS`, or the stored split sizes if the dataset is for evaluation only (no train)."""
    counts = Counter(candidate.stored_split for candidate in candidates if candidate.stored_split)
    return [counts[split] for split in SPLITS] if counts and not counts["train"] else _DEFAULT_FRACTIONS


def _get_stratum(scan: Scan) -> Hashable:
    """Return (label, has boxes), or None if unlabeled. Stratifying by boxes gives val and test their fraction."""
    box_labels = frozenset(box.label for box in scan.boxes if box.source == "given")
    return (scan.label or box_labels, has_imported_boxes(scan)) if scan.label or box_labels else None


def _count_strata(candidates: Iterable[ScanCandidate]) -> Counter[Hashable]:
    """Count the labeled files, not frames, in each stratum."""
    strata = (_get_stratum(candidate.scan) for candidate in candidates if candidate.scan.frame == 0)
    return Counter(filter(None, strata))


def _make_near_duplicate_key(
    candidates: Sequence[ScanCandidate], measure_similarity: SimilarityFunction, log: ImportLog
) -> GroupKey:
    """Log the near-duplicate pairs, least similar first, and return a key that is equal within their clusters."""
    readable = [candidate for candidate in candidates if candidate.summary]
    thumbnails = [candidate.summary.thumbnail for candidate in candidates if candidate.summary]
    pairs = sorted(find_near_duplicate_pairs(thumbnails, measure_similarity), key=lambda pair: pair.similarity)
    for first, second, similarity in pairs:
        if readable[first].scan.path != readable[second].scan.path:
            log.add_warning(
                "Near-duplicate pairs, least similar first (1 is identical)",
                f"{readable[first].name}, {readable[second].name} ({similarity:.2f})",
                transient=True,
            )
    clusters = label_connected_components(
        len(readable), [pair.first for pair in pairs], [pair.second for pair in pairs]
    )
    cluster_ids = dict(zip((candidate.scan.id for candidate in readable), clusters.tolist(), strict=True))
    return lambda candidate: cluster_ids.get(candidate.scan.id)


def _get_pixel_key(candidate: ScanCandidate) -> str | None:
    """Return the pixel hash, or None for a missing or blank image: unrelated blank images have equal hashes."""
    return None if candidate.summary is None or candidate.summary.is_blank else candidate.scan.pixel_hash


def _group_by_keys(candidates: Sequence[ScanCandidate], keys: Iterable[GroupKey]) -> list[list[ScanCandidate]]:
    """Return the connected components, where two candidates are adjacent if any key is equal and not None."""
    edge_starts = []
    edge_ends = []
    for get_key in keys:
        first_indices: dict[Hashable, int] = {}
        for index, candidate in enumerate(candidates):
            if (key := get_key(candidate)) is not None:
                edge_starts.append(index)
                edge_ends.append(first_indices.setdefault(key, index))
    component_ids = label_connected_components(len(candidates), edge_starts, edge_ends).tolist()
    groups = defaultdict(list)
    for candidate, component_id in zip(candidates, component_ids, strict=True):
        groups[component_id].append(candidate)
    return list(groups.values())


def _assign_group_splits(
    groups: Sequence[Group], cross_patient_ids: Set[int], fractions: Sequence[float], log: ImportLog, seed: int
) -> dict[int, Split]:
    """Return the split of each scan, by id."""
    splits: dict[int, Split] = {}
    train_val_groups = []
    unassigned_groups = []
    for group in groups:
        is_labeled = any(_get_stratum(candidate.scan) for candidate in group)
        if is_labeled and all(candidate.is_val_eligible and not candidate.stored_split for candidate in group):
            train_val_groups.append(group)
        elif any(map(_get_fixed_split, group)):
            splits |= _inherit_group_split(group, cross_patient_ids, log)
        elif is_labeled or not fractions[0]:
            unassigned_groups.append(group)
        else:
            splits |= {candidate.scan.id: "train" for candidate in group}  # Unlabeled scans can't be evaluated.
    if train_val_groups and fractions[1]:
        log.messages.append("The input defines no val split, so val is sampled from the train patients")

    candidates = [candidate for group in groups for candidate in group]
    for pending_groups, pending_fractions in ((train_val_groups, (*fractions[:2], 0)), (unassigned_groups, fractions)):
        assigned_counts = {
            split: _count_strata(candidate for candidate in candidates if splits.get(candidate.scan.id) == split)
            for split in SPLITS
        }
        groups_by_id = {_get_group_id(group): group for group in pending_groups}
        strata = {group_id: _count_strata(group) or Counter([None]) for group_id, group in groups_by_id.items()}
        for group_id, split in assign_splits(strata, assigned_counts, pending_fractions, seed=seed).items():
            splits |= {candidate.scan.id: split for candidate in groups_by_id[group_id]}
    return splits


def _get_group_id(group: Group) -> str:
    """Return an id derived from pixel content and not from paths, so that moving the images preserves the splits."""
    return min(
        f"{candidate.scan.pixel_hash} {'' if _get_pixel_key(candidate) else candidate.scan.id}" for candidate in group
    )


def _inherit_group_split(group: Group, cross_patient_ids: Set[int], log: ImportLog) -> dict[int, Split]:
    """Propagate a group's fixed splits to its other scans. Stored splits take precedence over requested ones."""
    has_stored_split = any(candidate.stored_split for candidate in group)
    fixed_splits = [candidate.stored_split if has_stored_split else candidate.requested_split for candidate in group]
    group_splits = {split for split in fixed_splits if split}
    patient_splits = defaultdict(set)
    for candidate, split in zip(group, fixed_splits, strict=True):
        if split:
            patient_splits[get_patient_key(candidate)].add(split)

    splits: dict[int, Split] = {}
    for candidate, split in zip(group, fixed_splits, strict=True):
        if split is None:
            # In a group that spans splits, use the patient's split, unless the scan duplicates another patient's.
            use_group = len(group_splits) == 1 or candidate.scan.id in cross_patient_ids
            options = group_splits if use_group else patient_splits[get_patient_key(candidate)]
            split = next(iter(options)) if len(options) == 1 else "aside"
            if split == "aside" and candidate.summary:
                log.add_warning('Images moved to "aside" to prevent leakage between splits', candidate.name)
        is_sampled_val = candidate.is_val_eligible and split == "val"
        if candidate.requested_split not in (None, split) and split != "aside" and not is_sampled_val:
            log.add_warning(
                "Images assigned to their patient's split instead of the requested one",
                f"{candidate.name}: {split}, not {candidate.requested_split}",
                transient=True,
            )
        splits[candidate.scan.id] = split
    return splits


def _validate_split_fractions(candidates: Sequence[ScanCandidate], fractions: Sequence[float], log: ImportLog) -> None:
    """Raise if --shares contradicts the stored or predefined splits, which it can't change.

    If `fractions` selects a single split, as 0 0 100 does, this clears the predefined splits instead.
    """
    flag = f"--shares {' '.join(f'{fraction:g}' for fraction in fractions)}"
    current = [candidate for candidate in candidates if candidate.in_current_import and candidate.scan.frame == 0]
    if _is_single_split(fractions):
        for candidate in current:
            candidate.requested_split = None
            candidate.is_val_eligible = False
    if val_eligible := [candidate for candidate in current if candidate.is_val_eligible]:
        # The fractions only divide the predefined train split into train and val.
        current = val_eligible
        fractions = (*fractions[:2], 0)
    sampled = [candidate for candidate in current if candidate.is_val_eligible or not candidate.requested_split]
    fixed = [candidate for candidate in sampled if candidate.stored_split] if sampled else current
    if not fixed:
        return
    counts = _count_fixed_splits(fixed)
    uses_zero_fraction = any(counts[split] and not fraction for split, fraction in zip(SPLITS, fractions, strict=True))
    if uses_zero_fraction or (
        len(fixed) >= len(sampled)
        and _deviates_from_fractions(fixed, fractions)
        and _deviates_from_fractions(current, fractions)
    ):
        sizes = ", ".join(f"{counts[split]:,} in {split}" for split in SPLITS)
        if any(candidate.stored_split for candidate in fixed):
            raise InputError(
                f"{flag} contradicts the splits in the dataset file ({sizes}), which can't change because a model "
                "may have trained on them. Remove the flag, choose another --out, or recreate it with --overwrite."
            )
        raise InputError(f"{flag} contradicts the predefined splits ({sizes}). Remove it, or add --ignore-splits.")
    log.messages.append(f"{flag} applies only to new patients; {len(fixed):,} images already have a split")


def _count_fixed_splits(candidates: Sequence[ScanCandidate]) -> Counter[Split | None]:
    """Count the labeled candidates by fixed split, or all candidates if none is labeled."""
    labeled = [candidate for candidate in candidates if _get_stratum(candidate.scan)]
    return Counter(map(_get_fixed_split, labeled or candidates))


def _deviates_from_fractions(candidates: Sequence[ScanCandidate], fractions: Sequence[float]) -> bool:
    """Return True if a split's size is off target by more than 5% of the total plus the largest patient's images."""
    counts = _count_fixed_splits(candidates)
    max_patient_size = max(Counter(candidate.scan.patient or candidate.name for candidate in candidates).values())
    max_deviation = max(
        abs(counts[split] - counts.total() * fraction / sum(fractions))
        for split, fraction in zip(SPLITS, fractions, strict=True)
    )
    return max_deviation > 0.05 * counts.total() + max_patient_size


def _get_unassigned_files(group: Group) -> list[ScanCandidate]:
    return [candidate for candidate in group if candidate.scan.frame == 0 and not _get_fixed_split(candidate)]


def _check_duplicate_group_sizes(duplicate_groups: Sequence[Group]) -> None:
    """Raise on a large near-duplicate group with three or more labels, which can't be one patient."""
    for group in map(_get_unassigned_files, duplicate_groups):
        if len(group) > _MAX_MIXED_GROUP_FILES and _count_labels(group) > 2:
            raise InputError(
                f"{len(group):,} images are near-duplicates with different labels: {_format_label_examples(group)}. "
                "Remove the copies, or define the splits in a spreadsheet. "
                "To keep them in one split, pass --allow big-groups."
            )


def _check_patient_group_sizes(groups: Sequence[Group]) -> None:
    """Raise if one patient id covers over 60% of the files, which suggests a placeholder id."""
    largest_group = max(map(_get_unassigned_files, groups), key=len)
    file_count = sum(candidate.scan.frame == 0 for group in groups for candidate in group)
    patient_counts = Counter(candidate.scan.patient for candidate in largest_group if has_patient_id(candidate))
    for patient, count in patient_counts.most_common(1):
        if count > max(5, 0.6 * file_count):
            raise InputError(
                f'{count:,} of the {file_count:,} images have the same patient id, "{patient}", so they can\'t be '
                "split. If it is a placeholder, supply patient ids in a spreadsheet or with --patient-pattern "
                "('.+' treats each file as a patient). To keep them in one split, pass --allow big-groups."
            )


def _check_train_has_labels(
    candidates: Sequence[ScanCandidate], splits: Mapping[int, Split], fractions: Sequence[float] | None
) -> None:
    """Raise if splits inferred from names leave train without labels: a `valid` directory may not be a split."""
    labeled_splits = {splits[candidate.scan.id] for candidate in candidates if _get_stratum(candidate.scan)} - {"aside"}
    train_fraction = (fractions or _get_default_fractions(candidates))[0]
    inferred_splits = {candidate.requested_split for candidate in candidates if not candidate.is_split_from_sheet}
    if inferred_splits - {None} in (set(), {"val", "test"}):
        return
    if train_fraction and labeled_splits and "train" not in labeled_splits:
        example = next(candidate for candidate in candidates if candidate.requested_split)
        raise InputError(
            f"All labeled images would be in {' and '.join(sorted(labeled_splits))}: a directory name or split list "
            f"assigns {example.name} to {example.requested_split}. If that isn't a split, pass --ignore-splits. "
            "For a test-only dataset, pass --shares 0 0 100."
        )


def _find_label_conflicts(
    candidates: Sequence[ScanCandidate], duplicate_groups: Sequence[Group], log: ImportLog
) -> set[int]:
    """Log duplicates and near-duplicates with conflicting labels, and return the ids of the exact duplicates."""
    conflicting_ids = set()
    for exact_duplicates in _group_by_keys(candidates, [_get_pixel_key]):
        if _count_labels(exact_duplicates) > 1:
            conflicting_ids |= {candidate.scan.id for candidate in exact_duplicates}
            log.add_warning(
                'Identical images with different labels (moved to "aside" unless they have a split)',
                _format_label_examples(exact_duplicates),
            )
    for group in duplicate_groups:
        present = [candidate for candidate in group if candidate.summary]
        if _count_labels(present) > 1 and any(candidate.scan.id not in conflicting_ids for candidate in present):
            log.add_warning("Near-duplicates with different labels", _format_label_examples(present))
    return conflicting_ids


def _log_leakage(
    candidates: Sequence[ScanCandidate], duplicate_groups: Sequence[Group], splits: Mapping[int, Split], log: ImportLog
) -> None:
    patient_groups = _group_by_keys(
        candidates, [lambda candidate: get_patient_key(candidate) if has_patient_id(candidate) else None]
    )
    for subject, groups in (("Patients", patient_groups), ("Near-duplicates", duplicate_groups)):
        for group in groups:
            included = [candidate for candidate in group if splits[candidate.scan.id] != "aside"]
            if len({splits[candidate.scan.id] for candidate in included}) > 1:
                prefix = f"{included[0].scan.patient}: " if groups is patient_groups else ""
                log.add_warning(
                    f"{subject} in two splits (data leakage inflates the metrics)",
                    prefix + _format_examples(included, lambda scan: splits[scan.id]),
                )


def _count_labels(group: Group) -> int:
    return len({candidate.scan.label for candidate in group} - {None})


def _format_label_examples(group: Group) -> str:
    return _format_examples(group, lambda scan: scan.label)


def _format_examples(group: Group, get_value: Callable[[Scan], str | None]) -> str:
    """List the first image for each distinct value: "a.png (benign), b.png (malignant)"."""
    examples = {get_value(candidate.scan): candidate.name for candidate in reversed(group)}
    return ", ".join(f"{name} ({value})" for value, name in reversed(examples.items()) if value)
