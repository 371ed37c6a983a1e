"""Each metric's display name, description and number format, shared by the HTML report and the terminal."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from mmdet_wsal.evaluation.bootstrap import Estimate

ROUNDING_DECIMALS = 9  # smaller differences are floating-point error


@dataclass(frozen=True)
class MetricFormat:
    name: str
    description: str = ""
    percent: bool = True
    decimals: int = 1
    lower_is_better: bool = False

    def format_value(self, value: float | None, *, signed: bool = False) -> str:
        """With `signed`, `value` is a difference, and a percentage is given in percentage points."""
        if value is None:
            return "undefined"
        unit = (" points" if signed else "%") if self.percent else ""
        return self._format_digits(value, signed) + unit

    def format_interval(self, estimate: Estimate, *, signed: bool = False) -> str:
        if estimate.value is None:
            return ""
        if estimate.low is None or estimate.high is None:
            return "no interval"
        if estimate.low == estimate.high:
            return "zero width"
        return f"{self._format_digits(estimate.low, signed)} to {self._format_digits(estimate.high, signed)}"

    def classify_difference(self, difference: Estimate) -> str:
        """Return "better" or "worse" if the interval excludes 0, "not significant" if not, else "undetermined"."""
        if difference.low is None or difference.high is None:
            return "undetermined"
        if round(difference.low, ROUNDING_DECIMALS) <= 0 <= round(difference.high, ROUNDING_DECIMALS):
            return "not significant"
        return "better" if (difference.low > 0) != self.lower_is_better else "worse"

    def _format_digits(self, value: float, signed: bool) -> str:
        """Add decimals until a nonzero difference shows its sign, so that it agrees with `classify_difference`."""
        value = round(value, ROUNDING_DECIMALS) * (100 if self.percent else 1)
        decimals = self.decimals
        while signed and value and not round(value, decimals):
            decimals += 1
        return f"{value:{'+' if signed and value else ''}z.{decimals}f}"


def summarize_comparison(
    model_name: str, baseline_name: str, differences: Mapping[str, Estimate], formats: Mapping[str, MetricFormat]
) -> str:
    """Return one sentence that lists the metrics in which the model is significantly better or worse, with sizes."""
    conclusions = {
        f"{formats[key].name} ({formats[key].format_value(difference.value, signed=True)})": formats[
            key
        ].classify_difference(difference)
        for key, difference in differences.items()
    }
    if set(conclusions.values()) == {"undetermined"}:
        return f"There are too few patients to compare {model_name} with {baseline_name}."
    clauses = [
        f"{direction} in {' and '.join(filter(None, (', '.join(names[:-1]), names[-1])))}"
        for direction in ("better", "worse")
        if (names := [name for name, conclusion in conclusions.items() if conclusion == direction])
    ]
    if not clauses:
        return f"{model_name} is not significantly better or worse than {baseline_name} in any metric."
    return f"Against {baseline_name}, {model_name} is {', but '.join(clauses)}."


def get_metric_formats(flag_name: str, level: str = "image") -> dict[str, MetricFormat]:
    """Return the formats by metric key. `flag_name` names the flagged classes.

    Unless the primary `level` is "image", each classification metric's name includes its unit.
    """
    formats = {
        "top1_corloc": MetricFormat("Top-1 CorLoc", "Annotated images whose top box matches a lesion and its class"),
        "top1_found": MetricFormat("Top-1 found", "Class-agnostic top-1 CorLoc"),
        "paper_corloc": MetricFormat(
            "Paper's CorLoc", "Any box scoring over 0.5 counts, so predicting both classes for one lesion is a hit"
        ),
        "lesions_detected": MetricFormat("Lesions detected", "Class-agnostic version of the paper's CorLoc"),
        "ap50": MetricFormat("AP50", "Average precision at IoU 0.5, mean over classes"),
        "image_auc": MetricFormat(f"AUC ({flag_name})", percent=False, decimals=3),
        "lesion_auc": MetricFormat("AUC (any lesion)", percent=False, decimals=3),
        "false_boxes_at_85": MetricFormat(
            "False boxes at 85% sensitivity",
            "False positives per normal image, at the threshold that detects 85% of these lesions, if any does",
            percent=False,
            decimals=2,
            lower_is_better=True,
        ),
        "dice": MetricFormat("Dice", "Overlap of the predicted and annotated outlines, mean over lesion images"),
        "mask_recall": MetricFormat("Lesions found at mask IoU 0.5", "Lesions matched by an outline of any class"),
        "diameter_error": MetricFormat(
            "Diameter error", "Median relative error of the longest diameter, over those lesions", lower_is_better=True
        ),
        "lesions_found": MetricFormat("Lesion sensitivity", "Lesions matched by a box of any class"),
        "false_boxes_per_image": MetricFormat(
            "False boxes per image", "Over annotated and normal images", percent=False, decimals=2
        ),
        "false_boxes_per_normal": MetricFormat("False boxes per normal image", percent=False, decimals=2),
        "auc": MetricFormat("AUC", percent=False, decimals=3),
        "sensitivity": MetricFormat("Sensitivity"),
        "specificity": MetricFormat("Specificity"),
        "ppv": MetricFormat("PPV"),
        "npv": MetricFormat("NPV"),
        "brier": MetricFormat("Brier score", percent=False, decimals=3, lower_is_better=True),
    }
    if level != "image":
        units = {"image_auc": "image", "lesion_auc": "image"}
        units |= dict.fromkeys(("auc", "sensitivity", "specificity", "brier"), level)
        formats |= {key: replace(formats[key], name=f"{formats[key].name} by {unit}") for key, unit in units.items()}
    return formats
