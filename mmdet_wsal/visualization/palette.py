"""Class colors, shared by the overlays and the labeling tools."""

from collections.abc import Sequence
from itertools import cycle

# Adapted from the colorblind-safe Okabe-Ito palette. All are light, for contrast with an ultrasound image.
_SEVERE_CLASS_COLOR = "#ff7a1a"
_OTHER_CLASS_COLORS = ("#56b4e9", "#f0e442", "#00be8a", "#cc79a7")


def get_class_colors(classes: Sequence[str]) -> dict[str, str]:
    """Map each class to a hex color. The last class, which is the most severe, is always orange."""
    *other_classes, severe_class = classes
    return dict(zip(other_classes, cycle(_OTHER_CLASS_COLORS))) | {severe_class: _SEVERE_CLASS_COLOR}
