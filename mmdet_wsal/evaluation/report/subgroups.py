"""Subgroup analysis: the main metrics for each value of a spreadsheet column, or each lesion size bin."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from mmdet_wsal.data.records import Scan
from mmdet_wsal.evaluation.bootstrap import Estimate, bootstrap_statistics
from mmdet_wsal.evaluation.cohort import Level
from mmdet_wsal.evaluation.detection import build_hit_rate_statistics
from mmdet_wsal.evaluation.scoring import CohortPredictions
from mmdet_wsal.utils.errors import InputError

MAX_GROUPS = 20
EMPTY_GROUP = "(empty)"
POOLED_GROUP = "(all others)"


@dataclass(frozen=True)
class SubgroupMetrics:
    """One subgroup's name (`value`), counts and metrics. The field names are keys in `report.json`."""

    value: str
    patients: int
    images: int
    severe_images: int  # the number of positives, at the level of the classification metrics
    metrics: dict[str, Estimate]


def get_column_names(scans: Sequence[Scan]) -> list[str]:
    return sorted({name for scan in scans for name in scan.columns})


def find_column(scans: Sequence[Scan], requested: str) -> str:
    """Return the column name that equals `requested`, or else the only one that does ignoring case and spacing."""
    names = get_column_names(scans)
    if requested in names:
        return requested
    matches = [name for name in names if _normalize_text(name) == _normalize_text(requested)]
    if len(matches) == 1:
        return matches[0]
    hint = f"Choose from: {', '.join(names)}." if names else "Add it to the spreadsheet and rerun `wsal-cli prepare`."
    raise InputError(f'--by: the dataset has no column "{requested}" for these images. {hint}')


def group_values(values: Sequence[str]) -> dict[str, list[int]]:
    """Group the indices of equal `values`, ignoring case, spacing and number formatting.

    More than `MAX_GROUPS` distinct numbers are binned into quartiles. Of the other values, all but the `MAX_GROUPS`
    most frequent are pooled. A group is named by its most common spelling.
    """
    numbers = {index: number for index, value in enumerate(values) if math.isfinite(number := _parse_number(value))}
    if len(set(numbers.values())) <= MAX_GROUPS:
        numbers = {}
    groups = _group_by_quartile(numbers)
    indices_by_key = defaultdict(list)
    for index, value in enumerate(values):
        if index not in numbers:
            indices_by_key[_get_group_key(value)].append(index)
    empty_indices = indices_by_key.pop("", [])
    keys_by_frequency = sorted(indices_by_key, key=lambda key: (-len(indices_by_key[key]), key))
    for key in sorted(keys_by_frequency[:MAX_GROUPS], key=_get_natural_sort_key):
        spelling, _ = Counter(values[index].strip() for index in indices_by_key[key]).most_common(1)[0]
        groups.append((spelling, indices_by_key[key]))
    groups.append((POOLED_GROUP, [index for key in keys_by_frequency[MAX_GROUPS:] for index in indices_by_key[key]]))
    groups.append((EMPTY_GROUP, empty_indices))
    # A cell's text may equal a generated group name.
    merged: dict[str, list[int]] = defaultdict(list)
    for name, indices in groups:
        merged[name] += indices
    return {name: indices for name, indices in merged.items() if indices}


def compute_subgroup_metrics(
    groups: Mapping[str, Sequence[int]],
    predictions: CohortPredictions,
    patients: Sequence[str],
    level: Level,
) -> list[SubgroupMetrics]:
    """Bootstrap the metrics within each of `groups`, which maps a name to cohort indices.

    The classification metrics are computed at `level`. A patient in several groups counts in that of her first file.
    """
    results = predictions.get_level(level)
    subgroups = []
    for name, rows in groups.items():
        group_patients = [patients[row] for row in rows]
        hit_rates = build_hit_rate_statistics([predictions.outcomes[row] for row in rows])
        severe_task = results.select_rows(rows).get_severe_task()
        severe_statistics = severe_task.build_statistics()
        statistics = {
            "top1_corloc": hit_rates["top1_corloc"],
            "top1_found": hit_rates["top1_found"],
            "image_auc": severe_statistics["auc"],
            "sensitivity": severe_statistics["sensitivity"],
            "specificity": severe_statistics["specificity"],
        }
        subgroups.append(
            SubgroupMetrics(
                value=name,
                patients=len(set(group_patients)),
                images=len(rows),
                severe_images=int(severe_task.is_positive.sum()),
                metrics=bootstrap_statistics(statistics, group_patients),
            )
        )
    return subgroups


def _group_by_quartile(number_by_index: dict[int, float]) -> list[tuple[str, list[int]]]:
    if not number_by_index:
        return []
    indices = np.array(list(number_by_index))
    values = np.array(list(number_by_index.values()))
    quartiles = np.searchsorted(np.quantile(values, [0.25, 0.5, 0.75]), values)
    masks = [quartiles == quartile for quartile in np.unique(quartiles)]
    return [(f"{values[mask].min():.10g} to {values[mask].max():.10g}", indices[mask].tolist()) for mask in masks]


def _parse_number(text: str) -> float:
    with suppress(ValueError):
        return float(text)
    return math.nan


def _get_group_key(text: str) -> str:
    number = _parse_number(text)
    return repr(number + 0) if math.isfinite(number) else _normalize_text(text)  # adding 0 turns -0.0 into 0.0


def _get_natural_sort_key(key: str) -> list[str | float]:
    """Sort "4a" between "3" and "5", and "site 2" before "site 10"."""
    parts = re.split(r"((?:^-)?\d+(?:\.\d+)?)", key)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def _normalize_text(text: str) -> str:
    return " ".join(text.split()).casefold()
