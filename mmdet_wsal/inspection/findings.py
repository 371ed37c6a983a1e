"""The results of an inspection, independent of their presentation."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from mmdet_wsal.imaging.near_duplicates import group_near_duplicates
from mmdet_wsal.inspection.label_issues import LIKELY_ISSUE_SCORE, LabelIssue
from mmdet_wsal.inspection.shortcuts import STRONG_AUC, Shortcut
from mmdet_wsal.inspection.thumbnails import Tile

UNKNOWN_CLASS = "unknown class"
SIZE_BINS = 20


@dataclass(frozen=True)
class NearDuplicateGroup:
    tiles: Sequence[Tile]  # one of each combination of split and label comes first
    labels: Sequence[str]
    splits: Sequence[str]  # excluding `aside`, which cannot cause leakage


@dataclass(frozen=True)
class LesionSizes:
    """The longer side of one class's boxes. `pixels`, `fraction` and `mm` are the 5th, 50th and 95th percentiles."""

    label: str
    count: int
    pixels: Sequence[float]
    fraction: Sequence[float]  # of the longer side of the field of view
    mm: Sequence[float]  # over the boxes with a pixel spacing; empty if there is none
    histogram: Sequence[int]  # of the fractions, in SIZE_BINS bins over [0, 1]


@dataclass(frozen=True)
class Findings:
    tiles: Sequence[Tile]
    near_duplicate_groups: Sequence[NearDuplicateGroup]
    sizes: Sequence[LesionSizes]
    shortcuts: Sequence[Shortcut]
    label_issues: Sequence[LabelIssue] | None  # None without a model

    @property
    def likely_issue_count(self) -> int:
        return sum(issue.score >= LIKELY_ISSUE_SCORE for issue in self.label_issues or ())

    @cached_property
    def ids_by_filter(self) -> dict[str, list[int]]:
        """The scan ids that each of the page's "Only" filters selects, in display order."""
        issues = self.label_issues or ()
        groups = self.near_duplicate_groups

        def get_ids(selected: Iterable[NearDuplicateGroup]) -> list[int]:
            return [tile.scan.id for group in selected for tile in group.tiles]

        return {
            "likely errors": [issue.scan.id for issue in issues if issue.likely_kinds],
            "likely label errors": [issue.scan.id for issue in issues if "label" in issue.likely_kinds],
            "likely box errors": [issue.scan.id for issue in issues if "box" in issue.likely_kinds],
            "all scored, worst first": [issue.scan.id for issue in issues],
            "conflicts": [tile.scan.id for tile in self.tiles if tile.supervision.conflict],
            "near-duplicates": get_ids(groups),
            "near-duplicates in two splits": get_ids(group for group in groups if len(group.splits) > 1),
            "near-duplicates with two labels": get_ids(group for group in groups if len(group.labels) > 1),
            "unreadable": [tile.scan.id for tile in self.tiles if not tile.file_name],
            "read warnings": [tile.scan.id for tile in self.tiles if tile.file_name and tile.problem],
        }

    def collect_warnings(self) -> Iterator[tuple[str | None, str]]:
        """Yield (key in `ids_by_filter`, message) for each finding that needs review. A shortcut has no filter."""
        groups = self.near_duplicate_groups
        counts = {name: len(ids) for name, ids in self.ids_by_filter.items()}
        counts["near-duplicates in two splits"] = sum(len(group.splits) > 1 for group in groups)
        counts["near-duplicates with two labels"] = sum(len(group.labels) > 1 for group in groups)
        messages = {
            "unreadable": "Unreadable images",
            "conflicts": "Images whose boxes contradict their label",
            "near-duplicates in two splits": "Near-duplicate groups in two splits",
            "near-duplicates with two labels": "Near-duplicate groups with two labels",
            "likely label errors": "Images with a likely label error",
            "likely box errors": "Images with a likely box error",
        }
        yield from ((name, f"{message}: {counts[name]:,}.") for name, message in messages.items() if counts[name])
        for shortcut in self.shortcuts:
            if shortcut.auc >= STRONG_AUC:
                yield None, f"{shortcut.feature} alone predicts {shortcut.label}, with an AUC of {shortcut.auc:.2f}."


def group_near_duplicate_tiles(tiles: Sequence[Tile]) -> list[NearDuplicateGroup]:
    """Return the groups that span several files: those in two splits first, then with two labels, then by size."""
    readable = [(tile, tile.thumbnail) for tile in tiles if tile.thumbnail is not None]
    group_ids = group_near_duplicates([thumbnail for _, thumbnail in readable]).tolist()
    tiles_by_group = defaultdict(list)
    for (tile, _), group_id in zip(readable, group_ids, strict=True):
        tiles_by_group[group_id].append(tile)
    groups = [
        NearDuplicateGroup(
            _interleave_variants(members),
            sorted({tile.scan.label for tile in members if tile.scan.label}),
            sorted({tile.scan.split for tile in members} - {"aside"}),
        )
        for members in tiles_by_group.values()
        if len({tile.scan.path for tile in members}) > 1
    ]
    return sorted(groups, key=lambda group: (len(group.splits) < 2, len(group.labels) < 2, -len(group.tiles)))


def measure_lesions(tiles: Sequence[Tile], classes: Sequence[str]) -> list[LesionSizes]:
    """Return the size distribution of each class's annotated boxes, excluding pseudo boxes."""
    measurements = defaultdict(list)
    for tile in tiles:
        if tile.file_name and not tile.supervision.is_pseudo:
            region_side = _measure_longer_side(tile.region, tile.pixel_aspect)
            for box, size_mm in zip(tile.boxes, tile.sizes_mm, strict=True):
                side = _measure_longer_side(box.xyxy, 1)
                fraction = min(1, _measure_longer_side(box.xyxy, tile.pixel_aspect) / region_side)
                measurements[box.label or UNKNOWN_CLASS].append((side, fraction, max(size_mm or [np.nan])))
    sizes = []
    for label in (*classes, UNKNOWN_CLASS):
        if measurements[label]:
            sides, fractions, sides_mm = np.transpose(measurements[label])
            sizes.append(
                LesionSizes(
                    label=label,
                    count=len(sides),
                    pixels=_compute_percentiles(sides),
                    fraction=_compute_percentiles(fractions),
                    mm=_compute_percentiles(sides_mm[~np.isnan(sides_mm)]),
                    histogram=np.histogram(fractions, SIZE_BINS, (0, 1))[0].tolist(),
                )
            )
    return sizes


def _interleave_variants(tiles: Sequence[Tile]) -> list[Tile]:
    """Order `tiles` round-robin by split and label, so that a truncated view still shows each of them."""
    variants = defaultdict(list)
    for tile in tiles:
        variants[tile.scan.split, tile.scan.label].append(tile)
    return [tile for row in zip_longest(*variants.values()) for tile in row if tile]


def _measure_longer_side(box: Sequence[float], pixel_aspect: float) -> float:
    return max((box[2] - box[0]) * pixel_aspect, box[3] - box[1])


def _compute_percentiles(values: NDArray[np.float64]) -> list[float]:
    return list(np.percentile(values, (5, 50, 95)).tolist()) if len(values) else []
