"""The severity order of the classes, and the flagged classes. Neither is ever derived from the alphabet."""

from collections.abc import Mapping, Sequence

from mmdet_wsal.data.records import Box, Dataset
from mmdet_wsal.formats.spreadsheets.cell_text import normalize_label
from mmdet_wsal.importers.label_mapping import DEFAULT_CLASSES, LabelMapper
from mmdet_wsal.utils.errors import InputError


def is_order_known(classes: Sequence[str], label_mapper: LabelMapper) -> bool:
    return len(classes) < 2 or bool(label_mapper.fixed_classes) or tuple(classes) == DEFAULT_CLASSES


def order_classes(
    classes: tuple[str, ...], flag_names: Sequence[str], stored: Dataset, label_mapper: LabelMapper
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the classes, least severe first, and the value of `Dataset.flag_classes`.

    `flag_names` is --flag-classes. If the order is unknown, it moves those classes to the end.
    """
    has_order = is_order_known(classes, label_mapper)
    flagged = _match_classes(flag_names, classes) or (stored.flag_classes if label_mapper.fixed_classes else ())
    if not flagged and not has_order:
        raise InputError(
            f"The severity order of the classes {', '.join(classes)} is unknown, and the model flags the most severe. "
            "List them in --classes, least severe first and separated by commas, "
            "or name the ones to flag with --flag-classes."
        )
    if not has_order:
        classes = (*(name for name in classes if name not in flagged), *flagged)
    if flagged and set(classes[-len(flagged) :]) != set(flagged):
        raise InputError(
            f"The flagged classes ({', '.join(flagged)}) must be the most severe, but the order is "
            f"{', '.join(classes)}, least severe first. Reorder with --classes, or change --flag-classes."
        )
    return classes, classes[-len(flagged) :] if flagged else ()


def _match_classes(flag_names: Sequence[str], classes: Sequence[str]) -> tuple[str, ...]:
    classes_by_key = {normalize_label(name): name for name in classes}
    for name in flag_names:
        if normalize_label(name) not in classes_by_key:
            raise InputError(f'--flag-classes: "{name}" is not one of the classes {", ".join(classes)}.')
    return tuple(dict.fromkeys(classes_by_key[normalize_label(name)] for name in flag_names))


def check_order_unneeded(boxes: Mapping[str, tuple[Box, ...]], unordered_classes: Sequence[str]) -> None:
    """Raise if an image's label, its most severe lesion, depends on the order of `unordered_classes`."""
    for name, image_boxes in boxes.items():
        labels = sorted({box.label for box in image_boxes if box.label})
        if len(labels) > 1 and set(labels) <= set(unordered_classes):
            raise InputError(
                f"{name} has lesions of the classes {' and '.join(labels)}, and its label is the more severe. "
                "List all classes in --classes, least severe first."
            )
