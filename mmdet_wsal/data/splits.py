"""Stratified random splits by patient, and subsampling of box annotations."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import chain, zip_longest

from msgspec.structs import replace

from mmdet_wsal.data.records import Dataset, Scan, Split
from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.imaging.name_matching import strip_zero_decimals, tokenize_name
from mmdet_wsal.utils.errors import InputError

SPLITS: tuple[Split, ...] = ("train", "val", "test")

_SPLIT_SYNONYMS: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trainval", "tr", "imagestr"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "holdout", "imagests"), "test"),
}


def parse_split(text: str) -> Split | None:
    """Return the split that `text` names, such as "val" for "Validation set", or None."""
    return _SPLIT_SYNONYMS.get("".join(tokenize_name(text)).removesuffix("set"))


def normalize_patient_id(patient: str) -> str:
    """Return the same key for P-007, p7 and P007, which are more likely one patient than three."""
    return " ".join(tokenize_name(strip_zero_decimals(patient))) or patient


def assign_splits(
    groups: Mapping[str, Counter[Hashable]],
    assigned_counts: Mapping[Split, Counter[Hashable]],
    fractions: Sequence[float],
    *,
    seed: int,
) -> dict[str, Split]:
    """Assign each group to a split, so that every stratum approaches the (train, val, test) `fractions`.

    `groups` holds each group's image count per stratum, and `assigned_counts` the counts already in each split.
    In random order, each group joins the split in which its strata are most under-represented. This is the
    Sainte-Laguë method, under which a very small dataset fills train first.
    """
    counts = {split: Counter(assigned_counts.get(split, ())) for split in SPLITS}
    totals = sum(chain(groups.values(), counts.values()), Counter[Hashable]())
    assignments = {}
    for name in sorted(groups, key=lambda name: _compute_shuffle_key(seed, name)):
        strata = groups[name].items()
        costs = {
            split: sum(size * (counts[split][stratum] + size / 2) / totals[stratum] ** 2 for stratum, size in strata)
            / fraction
            for split, fraction in zip(SPLITS, fractions, strict=True)
            if fraction > 0
        }
        assignments[name] = min(costs, key=costs.__getitem__)
        counts[assignments[name]].update(groups[name])
    return assignments


def has_imported_boxes(scan: Scan) -> bool:
    return any(box.source == "given" for box in scan.boxes)


def subsample_boxes(
    dataset: Dataset, image_count: int, *, seed: int, priority_ids: frozenset[int] = frozenset()
) -> Dataset:
    """Keep the imported boxes of `image_count` train images, balanced by class. The others keep only their label.

    For a fixed seed, a smaller sample is a subset of a larger one. Scans in `priority_ids` are sampled first.
    """
    if image_count < 0:
        raise InputError(f"--keep-boxes must be 0 or more; got {image_count}.")
    boxed_scans = [scan for scan in dataset.split("train") if has_imported_boxes(scan)]
    supervision = supervise(replace(dataset, scans=tuple(boxed_scans), answers=()))
    labels = {scan.id: scan.label or supervision[scan.id].label for scan in boxed_scans}
    boxed_scans.sort(key=lambda scan: (scan.id not in priority_ids, _compute_shuffle_key(seed, scan.pixel_hash)))
    ids_by_label = defaultdict(list)
    for scan in boxed_scans:
        ids_by_label[labels[scan.id]].append(scan.id)
    # Round-robin over the classes, most severe first. Scans of no class come last.
    rounds = zip_longest(*(ids_by_label.pop(label, []) for label in reversed(dataset.classes)))
    ordered_ids = [scan_id for scan_id in chain(*rounds, *ids_by_label.values()) if scan_id is not None]
    withheld_ids = set(sorted(ordered_ids, key=lambda scan_id: scan_id not in priority_ids)[image_count:])
    scans = (
        replace(
            scan,
            label=labels[scan.id],
            label_source="boxes" if labels[scan.id] != scan.label else scan.label_source,
            boxes=tuple(box for box in scan.boxes if box.source != "given"),
            box_files=(),
        )
        if scan.id in withheld_ids
        else scan
        for scan in dataset.scans
    )
    return replace(dataset, scans=tuple(scans), box_limit=image_count)


def _compute_shuffle_key(seed: int, key: str) -> bytes:
    """Return a pseudorandom sort key that is independent of file order and of library versions."""
    return hashlib.sha256(f"{seed} {key}".encode()).digest()
