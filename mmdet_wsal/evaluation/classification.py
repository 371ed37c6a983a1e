"""Classification metrics for images, files and patients. They need labels, but no ground-truth boxes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmdet_wsal.data.records import NORMAL
from mmdet_wsal.evaluation.outcomes import Outcome
from mmdet_wsal.evaluation.statistics import FloatArray, Proportion, Ranking, Statistic, build_mean_statistic
from mmdet_wsal.runtime.metadata import SCORE_DECIMALS

BoolArray = NDArray[np.bool_]


@dataclass(frozen=True)
class BinaryTask:
    """Targets and predictions of a binary classification, each (N,). Rows that are not `is_labeled` are ignored."""

    is_labeled: BoolArray
    is_positive: BoolArray
    scores: FloatArray
    is_predicted_positive: BoolArray

    def build_ranking(self) -> Ranking:
        indices = np.flatnonzero(self.is_labeled)
        return Ranking.from_scores(indices, self.scores[indices], self.is_positive[indices])

    def get_confusion_masks(self) -> BoolArray:
        """Return masks of the true positives, false negatives, false positives and true negatives, shape (4, N)."""
        predicted = self.is_predicted_positive
        actual = self.is_positive
        return self.is_labeled & np.array(
            [actual & predicted, actual & ~predicted, ~actual & predicted, ~actual & ~predicted]
        )

    def build_statistics(self) -> dict[str, Statistic]:
        tp, fn, fp, tn = self.get_confusion_masks()
        # With a single class present, PPV and NPV would be 0 or 1 for any model, so leave them undefined.
        has_both_classes = (tp | fn).any() and (fp | tn).any()
        return {
            "auc": self.build_ranking().compute_auc,
            "sensitivity": Proportion(tp, tp | fn),
            "specificity": Proportion(tn, tn | fp),
            "ppv": Proportion(tp, (tp | fp) & has_both_classes),
            "npv": Proportion(tn, (tn | fn) & has_both_classes),
        }

    def build_brier_statistic(self) -> Statistic:
        """Return the Brier score, the mean squared error of `scores`, which must be probabilities."""
        return build_mean_statistic(np.where(self.is_labeled, (self.scores - self.is_positive) ** 2, np.nan))


def encode_labels(labels: Sequence[str | None], classes: Sequence[str]) -> NDArray[np.intp]:
    """Map each label to its index in `classes`, NORMAL to `len(classes)`, and anything else to -1."""
    index_by_label: dict[str | None, int] = {name: index for index, name in enumerate((*classes, NORMAL))}
    return np.array([index_by_label.get(label, -1) for label in labels], dtype=np.intp)


@dataclass(frozen=True)
class ClassificationResults:
    """Targets and predictions, with one row per image. There are C lesion classes, and index C is normal.

    File-level and patient-level results have the same N rows, so that the same bootstrap weights apply: each file or
    patient occupies the row of one of its images, and the other rows are unlabelled.
    """

    labels: NDArray[np.intp]  # (N,), -1 if the class is unknown
    has_lesion: BoolArray  # (N,), according to the label or to a ground-truth box of unknown class
    probabilities: FloatArray  # (N, C + 1), calibrated
    flagged: BoolArray  # (N,), predicted positive for the flagged classes
    top_box_scores: FloatArray  # (N,)
    has_shown_box: BoolArray  # (N,), whether any detection is above the threshold
    out_of_distribution: BoolArray  # (N,)
    flag_class_count: int = field(default=1, kw_only=True)

    @classmethod
    def from_outcomes(
        cls, outcomes: Sequence[Outcome], classes: Sequence[str], flag_class_count: int = 1
    ) -> "ClassificationResults":
        results = [outcome.assessment for outcome in outcomes]
        has_lesion = [bool(outcome.lesions) or outcome.label not in (None, NORMAL) for outcome in outcomes]
        return cls(
            labels=encode_labels([outcome.label for outcome in outcomes], classes),
            has_lesion=np.array(has_lesion, dtype=bool),
            probabilities=np.reshape([result.scores for result in results], (-1, len(classes) + 1)),
            flagged=np.array([result.flagged for result in results], dtype=bool),
            top_box_scores=np.array([result.detections.scores.max(initial=0) for result in results], dtype=np.float64),
            has_shown_box=np.array([result.above_threshold.any() for result in results], dtype=bool),
            out_of_distribution=np.array([bool(outcome.out_of_distribution) for outcome in outcomes], dtype=bool),
            flag_class_count=flag_class_count,
        )

    @classmethod
    def concatenate(cls, parts: Sequence["ClassificationResults"]) -> "ClassificationResults":
        columns = zip(*(part._get_columns() for part in parts), strict=True)
        return cls(*map(np.concatenate, columns), flag_class_count=parts[0].flag_class_count)

    def select_rows(self, rows: Sequence[int]) -> "ClassificationResults":
        columns = (column[list(rows)] for column in self._get_columns())
        return ClassificationResults(*columns, flag_class_count=self.flag_class_count)

    def _get_columns(self) -> list[NDArray[Any]]:
        return [getattr(self, column.name) for column in fields(self) if not column.kw_only]

    @property
    def normal_index(self) -> int:
        return self.probabilities.shape[1] - 1

    def get_one_vs_rest_task(self, class_index: int) -> BinaryTask:
        """Return one class against all others, scored by its calibrated probability."""
        scores = self.probabilities[:, class_index]
        return BinaryTask(self.labels >= 0, self.labels == class_index, scores, self.flagged)

    def get_severe_task(self) -> BinaryTask:
        """Return the flagged classes, which are the most severe, against all others, by their summed probability."""
        first_index = self.normal_index - self.flag_class_count
        is_positive = (self.labels >= first_index) & (self.labels < self.normal_index)
        scores = self.probabilities[:, first_index:-1].sum(1).round(SCORE_DECIMALS)
        return self._build_task(self.labels >= 0, is_positive, scores, self.flagged)

    def get_lesion_task(self) -> BinaryTask:
        """Return any lesion against normal, scored by the top box."""
        is_labeled = self.has_lesion | (self.labels == self.normal_index)
        return self._build_task(is_labeled, self.has_lesion, self.top_box_scores, self.has_shown_box)

    def _build_task(
        self, is_labeled: BoolArray, is_positive: BoolArray, scores: FloatArray, is_predicted_positive: BoolArray
    ) -> BinaryTask:
        # Intention-to-diagnose: an out-of-distribution image is never cleared, so it cannot be a true negative, and
        # the rejection alone does not make it a true positive.
        is_uncleared_negative = self.out_of_distribution & ~is_positive
        return BinaryTask(is_labeled, is_positive, scores, is_predicted_positive | is_uncleared_negative)
