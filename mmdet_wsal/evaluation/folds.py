"""Stratified group k-fold cross-validation: assigning patients to folds, and each fold's train, val and test splits."""

import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from mmdet_wsal.data.records import Dataset, Scan, Split
from mmdet_wsal.data.scans import read_scan
from mmdet_wsal.data.splits import assign_splits, has_imported_boxes, normalize_patient_id, subsample_boxes
from mmdet_wsal.evaluation.ground_truth import derive_ground_truth, get_gt_boxes
from mmdet_wsal.imaging.near_duplicates import group_near_duplicates, label_connected_components, make_thumbnail
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.parallel import WorkerPool

VAL_FRACTION = 0.2  # of the patients outside the test fold; used for calibration


class Fold(Struct, frozen=True):
    """The scan ids of one fold's test and val splits. Every other scan that is not `aside` is in its train split."""

    test: frozenset[int]
    val: frozenset[int]


def assign_folds(dataset: Dataset, fold_count: int, *, seed: int) -> list[Fold]:
    """Assign patients to folds, stratified by label and by whether a file has boxes.

    A patient with neither a label nor a box is in the train split of every fold.
    """
    supervisions = derive_ground_truth(dataset)
    groups = _group_related_scans([scan for scan in dataset.scans if scan.split != "aside"], dataset)
    strata_by_group = {}
    for group_id, scans in groups.items():
        stratum_by_path = {
            scan.path: (scan.label or supervisions[scan.id].label, has_imported_boxes(scan))
            for scan in scans
            if scan.label or supervisions[scan.id].label or get_gt_boxes(supervisions[scan.id])
        }
        if stratum_by_path:
            strata_by_group[group_id] = Counter[Hashable](stratum_by_path.values())
    if len(strata_by_group) < fold_count:
        raise InputError(
            f"{len(strata_by_group)} patients with a label or a box are too few for {fold_count} folds. "
            "Pass a smaller --folds."
        )

    def get_scan_ids(group_ids: set[str]) -> frozenset[int]:
        return frozenset(scan.id for group_id in group_ids for scan in groups[group_id])

    folds = []
    for test_groups in _stratify_groups(strata_by_group, fold_count, seed):
        remaining = {group_id: strata for group_id, strata in strata_by_group.items() if group_id not in test_groups}
        splits = assign_splits(remaining, {}, (1 - VAL_FRACTION, VAL_FRACTION, 0), seed=seed)
        val_groups = {group_id for group_id, split in splits.items() if split == "val"}
        folds.append(Fold(get_scan_ids(test_groups), get_scan_ids(val_groups)))
    return folds


def build_fold_dataset(dataset: Dataset, fold: Fold, *, seed: int) -> Dataset:
    """Return `dataset` with the splits of `fold`, and with `dataset.box_limit` applied to the new train split.

    Pseudo boxes are removed, since the model that predicted them may have trained on this test fold.
    """

    def get_split(scan: Scan) -> Split:
        if scan.split == "aside":
            return "aside"
        return "test" if scan.id in fold.test else "val" if scan.id in fold.val else "train"

    scans = (
        replace(scan, split=get_split(scan), boxes=tuple(box for box in scan.boxes if box.source == "given"))
        for scan in dataset.scans
    )
    fold_dataset = replace(dataset, scans=tuple(scans))
    if dataset.box_limit is None:
        return fold_dataset
    boxed_ids = frozenset(scan.id for scan in dataset.split("train") if has_imported_boxes(scan))
    return subsample_boxes(fold_dataset, dataset.box_limit, seed=seed, priority_ids=boxed_ids)


def _stratify_groups(strata_by_group: Mapping[str, Counter[Hashable]], fold_count: int, seed: int) -> list[set[str]]:
    """Greedily assign each group, largest first, to the fold with the smallest fraction of the group's strata."""
    totals = sum(strata_by_group.values(), Counter[Hashable]())
    shuffled_ids = random.Random(seed).sample(sorted(strata_by_group), len(strata_by_group))
    fold_members = [set[str]() for _ in range(fold_count)]
    fold_strata = [Counter[Hashable]() for _ in range(fold_count)]
    for group_id in sorted(shuffled_ids, key=lambda group_id: -strata_by_group[group_id].total()):
        strata = strata_by_group[group_id]
        costs = [
            (sum(count * assigned[key] / totals[key] ** 2 for key, count in strata.items()), assigned.total())
            for assigned in fold_strata
        ]
        fold_index = costs.index(min(costs))
        fold_members[fold_index].add(group_id)
        fold_strata[fold_index].update(strata)
    return fold_members


def _group_related_scans(scans: list[Scan], dataset: Dataset) -> dict[str, list[Scan]]:
    """Group the scans that share a patient or are (near-)duplicates, as `prepare` does to prevent leakage.

    A group's id is its smallest pixel hash.
    """
    first_frames = {scan.path: scan for scan in reversed(scans)}
    with WorkerPool() as pool:
        thumbnails = list(
            pool.map(lambda scan: make_thumbnail(read_scan(dataset, scan).region_pixels), first_frames.values())
        )
    duplicate_group_by_path = dict(zip(first_frames, group_near_duplicates(thumbnails).tolist(), strict=True))
    first_index_by_key: dict[Hashable, int] = {}
    edges = [
        (index, first_index_by_key.setdefault(key, index))
        for index, scan in enumerate(scans)
        for key in (
            ("patient", normalize_patient_id(scan.patient)),
            ("near_duplicate", duplicate_group_by_path[scan.path]),
            ("pixel_hash", scan.pixel_hash),
        )
    ]
    components = label_connected_components(len(scans), *zip(*edges, strict=True)).tolist()
    groups = defaultdict(list)
    for scan, component in zip(scans, components, strict=True):
        groups[component].append(scan)
    return {min(scan.pixel_hash for scan in group): group for group in groups.values()}
