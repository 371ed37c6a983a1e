"""Detecting shortcuts: non-anatomical features, such as the image size, that predict the label."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
from numpy.typing import NDArray

from mmdet_wsal.data.records import Scan
from mmdet_wsal.evaluation.statistics import FloatArray, Ranking, compute_point_estimate

CategoryCodes = NDArray[np.intp]  # (N,), the category index of each image

STRONG_AUC = 0.7
FOLD_COUNT = 5
MIN_PATIENTS = 10  # both with the label and without it
_QUANTILE_BIN_COUNT = 8
_PRIOR_WEIGHT = 5  # pseudo-count, in images, that shrinks a rare category's rate towards the overall rate
_MIN_NUMERIC_FRACTION = 0.8  # of a column's non-empty cells, for it to be binned as well


@dataclass(frozen=True)
class Shortcut:
    feature: str
    aucs: dict[str, float]  # one-vs-rest, by label
    example: str  # describes the most informative value; empty below STRONG_AUC

    @property
    def label(self) -> str:
        """The label that the feature predicts best."""
        return max(self.aucs, key=self.aucs.__getitem__)

    @property
    def auc(self) -> float:
        return self.aucs[self.label]


def find_shortcuts(scans: Sequence[Scan], labels: Sequence[str]) -> list[Shortcut]:
    """Score each feature by the AUC of its out-of-fold target encoding, with folds by patient. Highest AUC first."""
    patients = _encode_categories([scan.patient for scan in scans])
    folds = np.random.default_rng(0).permutation(patients.max(initial=0) + 1)[patients] % FOLD_COUNT
    targets = {label: np.array([scan.label == label for scan in scans], dtype=bool) for label in labels}
    targets = {
        label: target
        for label, target in targets.items()
        if min(len(np.unique(patients[target])), len(np.unique(patients[~target]))) >= MIN_PATIENTS
    }
    if not targets:
        return []
    shortcuts = []
    for feature, values, numeric_components in _extract_features(scans, labels):
        if len(set(values)) > 1:
            encodings = [_encode_categories(values), *map(_encode_quantile_bins, numeric_components)]
            aucs = {label: _compute_out_of_fold_auc(encodings, target, folds) for label, target in targets.items()}
            label = max(aucs, key=aucs.__getitem__)
            example = _describe_top_value(values, targets[label], patients, label) if aucs[label] >= STRONG_AUC else ""
            shortcuts.append(Shortcut(feature, aucs, example))
    return sorted(shortcuts, key=lambda shortcut: -shortcut.auc)


def _extract_features(
    scans: Sequence[Scan], labels: Sequence[str]
) -> Iterator[tuple[str, list[str], list[FloatArray]]]:
    """Yield each feature's name, its categorical value per image, and its numeric components, each (N,)."""
    widths, heights = np.array([(scan.width, scan.height) for scan in scans], dtype=np.float64).T
    yield "The image size", [f"{scan.width}×{scan.height}" for scan in scans], [widths, heights, widths / heights]

    paths = [PurePosixPath(scan.path) for scan in scans]
    # Ignore directories named after a label: they are the label's source, and predict it trivially.
    filtered_directories = {
        directory: "/".join(
            part for part in directory.parts if not any(label.casefold() in part.casefold() for label in labels)
        )
        for directory in {path.parent for path in paths}
    }
    yield "The directory", ["/".join(filtered_directories[path.parent].split("/")[-2:]) for path in paths], []
    yield "The file type", [path.suffix.lower() if path.suffix[1:2].isalpha() else "" for path in paths], []

    for column in dict.fromkeys(column for scan in scans for column in scan.columns):
        cells = [scan.columns.get(column, "").strip() for scan in scans]
        numbers = np.array([_parse_number(cell) for cell in cells])
        is_numeric = np.isfinite(numbers).sum() > _MIN_NUMERIC_FRACTION * sum(map(bool, cells))
        yield f'The column "{column}"', cells, [numbers] if is_numeric else []


def _parse_number(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan


def _encode_categories(values: Sequence[str]) -> CategoryCodes:
    code_by_value: dict[str, int] = {}
    return np.array([code_by_value.setdefault(value, len(code_by_value)) for value in values], dtype=np.intp)


def _encode_quantile_bins(numbers: FloatArray) -> CategoryCodes:
    """Non-finite values get a bin of their own."""
    is_finite = np.isfinite(numbers)
    edges = np.quantile(numbers[is_finite], np.arange(1, _QUANTILE_BIN_COUNT) / _QUANTILE_BIN_COUNT)
    return np.where(is_finite, np.searchsorted(edges, numbers), _QUANTILE_BIN_COUNT)


def _compute_out_of_fold_auc(
    encodings: Sequence[CategoryCodes], target: NDArray[np.bool_], folds: CategoryCodes
) -> float:
    """Score each image by the sum over `encodings` of its category's smoothed target rate in the other folds."""
    scores = np.zeros(len(target))
    for fold in np.unique(folds):
        is_held_out = folds == fold
        is_train = ~is_held_out
        base_rate = target[is_train].mean()
        for codes in encodings:
            # Subtract the base rate: it is anticorrelated with the held-out fold's rate, and would bias the pooled AUC.
            residual_sums = np.bincount(codes, is_train * (target - base_rate))
            excess_rates = residual_sums / (np.bincount(codes, is_train) + _PRIOR_WEIGHT)
            scores[is_held_out] += excess_rates[codes[is_held_out]]
    ranking = Ranking.from_scores(np.arange(len(target)), scores.round(9), target)
    auc = compute_point_estimate(ranking.compute_auc, len(target))
    return 0.5 if auc is None else auc


def _describe_top_value(values: Sequence[str], target: NDArray[np.bool_], patients: CategoryCodes, label: str) -> str:
    """Describe the value whose positive count is furthest from that expected at the base rate.

    Only values shared by several patients qualify, so that a name or a date of birth is never shown.
    """
    patient_counts = Counter(value for value, _ in set(zip(values, patients.tolist(), strict=True)))
    image_counts = Counter(values)
    positive_counts = Counter(value for value, is_positive in zip(values, target, strict=True) if is_positive)
    base_rate = target.mean()
    candidates = [value for value in image_counts if patient_counts[value] >= MIN_PATIENTS / 2]
    value = max(
        candidates, key=lambda value: abs(positive_counts[value] - base_rate * image_counts[value]), default=None
    )
    if value is None:
        return ""
    rate = positive_counts[value] / image_counts[value]
    return (
        f"{value or 'Empty'}: {rate:.0%} of its {image_counts[value]:,} images are {label}, "
        f"against {base_rate:.0%} of all"
    )
