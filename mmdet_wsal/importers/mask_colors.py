"""Inference of classes from mask colors.

A color implies a class only if --map or the image labels support it: many datasets draw every lesion in red.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Set

from mmdet_wsal.data.records import NORMAL
from mmdet_wsal.importers.import_log import ImportLog
from mmdet_wsal.importers.label_mapping import SKIP, LabelMapper

COLOR_PREFIX = "mask:"
"""Marks a shape label that is a mask's color name or gray value, as in `--map mask:red=malignant`."""

_CONVENTIONAL_CLASSES = {f"{COLOR_PREFIX}green": "benign", f"{COLOR_PREFIX}red": "malignant"}
_MIN_AGREEMENT = 0.7  # fraction of votes, to accept a proposed mapping
_MIN_MAJORITY_FRACTION = 0.9  # of a color's votes, to infer its class from the votes alone
_MIN_MAJORITY_COUNT = 3

ColorVotes = Mapping[str, Counter[str]]  # color -> image label -> number of images that use only this color


def infer_color_classes(
    colors_by_image: Mapping[str, Set[str]],
    image_labels: Mapping[str, str | None],
    label_mapper: LabelMapper,
    log: ImportLog,
) -> dict[str, str]:
    """Map every color (with `COLOR_PREFIX`) to a class, or to "" if its boxes inherit the image label."""
    votes = _count_votes(colors_by_image, image_labels)
    explicit_classes = _get_explicit_classes(votes, label_mapper)
    inferred_classes = _get_conventional_classes(votes, label_mapper) or _infer_majority_classes(votes)
    classes = inferred_classes | explicit_classes
    if classes:
        pairs = (f"{color.removeprefix(COLOR_PREFIX)} = {name}" for color, name in classes.items())
        log.messages.append(f"Mask colors: {', '.join(pairs)}")
    return dict.fromkeys(votes, "") | classes


def _count_votes(colors_by_image: Mapping[str, Set[str]], image_labels: Mapping[str, str | None]) -> ColorVotes:
    votes: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for name, colors in colors_by_image.items():
        label = image_labels[name]
        for color in colors:
            votes[color].update([label] if label and len(colors) == 1 else [])
    return dict(votes)


def _agrees_with_votes(classes: Mapping[str, str], votes: ColorVotes) -> bool:
    voted_classes = {color: name for color, name in classes.items() if color in votes and name != SKIP}
    agreeing_count = sum(votes[color][name] for color, name in voted_classes.items())
    return agreeing_count >= _MIN_AGREEMENT * sum(votes[color].total() for color in voted_classes)


def _get_explicit_classes(votes: ColorVotes, label_mapper: LabelMapper) -> dict[str, str]:
    """Return the classes that --map assigns. `mask:1=...` always applies, and `1=...` unless it is ambiguous."""
    values = {color: color.removeprefix(COLOR_PREFIX) for color in votes}
    mapped_values = {color: value for color, value in values.items() if label_mapper.is_mapped(value)}
    # `--map 1=malignant` that already matched a label may target the spreadsheet, while every mask has the value 1.
    ambiguous = {color for color, value in mapped_values.items() if value not in label_mapper.unused_mappings}
    classes = {color: label_mapper.map_label(value) or "" for color, value in mapped_values.items()}
    if ambiguous and not (len(votes) > 1 and _agrees_with_votes(classes, votes)):
        classes = {color: name for color, name in classes.items() if color not in ambiguous}
    return classes | {color: label_mapper.map_label(color) or "" for color in votes if label_mapper.is_mapped(color)}


def _get_conventional_classes(votes: ColorVotes, label_mapper: LabelMapper) -> dict[str, str]:
    """Return green = benign and red = malignant if both colors occur and the image labels agree, else {}."""
    classes = {color: label_mapper.map_label(name) or name for color, name in _CONVENTIONAL_CLASSES.items()}
    has_valid_classes = set(classes.values()) <= set(label_mapper.fixed_classes or classes.values())
    return (
        classes if classes.keys() <= votes.keys() and has_valid_classes and _agrees_with_votes(classes, votes) else {}
    )


def _infer_majority_classes(votes: ColorVotes) -> dict[str, str]:
    """Return each color's majority label if every color has one and they span several lesion classes, else {}."""
    classes = {}
    for color, counts in sorted(votes.items()):
        if not counts:
            return {}
        [(label, count)] = counts.most_common(1)
        if count < max(_MIN_MAJORITY_COUNT, _MIN_MAJORITY_FRACTION * counts.total()):
            return {}
        classes[color] = label
    return classes if len(set(classes.values()) - {NORMAL}) > 1 else {}
