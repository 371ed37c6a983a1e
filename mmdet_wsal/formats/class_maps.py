"""Class maps: files that name YOLO's class indices, or a mask's gray values and colors."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from mmdet_wsal.imaging.masks import Color
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.text import decode_text

CLASS_MAP_FILE_PATTERN = re.compile(
    r"(?i)(classes|(class|label)_names|labelmap)\.txt|.*\.(names|ya?ml)|dataset\.json|_classes\.csv"
)

_MAX_FILE_BYTES = 2**18


@dataclass(frozen=True)
class ClassMap:
    names: dict[int, str] = field(default_factory=dict)  # by class index
    colors: dict[Color, str] = field(default_factory=dict)  # class names by RGB mask color
    has_keypoints: bool = False  # YOLO pose format: each line ends in keypoints


def make_class_map_finder() -> Callable[[Path], ClassMap]:
    """Return a cached function that finds the nearest class map in a directory or its two closest ancestors."""

    @cache
    def read_directory(directory: Path) -> ClassMap | None:
        paths = (path for path in sorted(directory.glob("*")) if CLASS_MAP_FILE_PATTERN.fullmatch(path.name))
        class_maps = [_read_class_map(path) for path in paths if path.is_file()]
        has_keypoints = any(class_map.has_keypoints for class_map in class_maps)
        for class_map in class_maps:
            if class_map.names or class_map.colors:
                return replace(class_map, has_keypoints=has_keypoints)
        return None

    def find_class_map(directory: Path) -> ClassMap:
        directories = (directory, *directory.absolute().parents[:2])
        return next(filter(None, map(read_directory, directories)), ClassMap())

    return find_class_map


def _read_class_map(path: Path) -> ClassMap:
    """Parse one class map file. An oversized or binary file gives an empty map."""
    text = ""
    if path.stat().st_size <= _MAX_FILE_BYTES:
        with suppress(InputError):
            text = decode_text(path.read_bytes())
    suffix = path.suffix.lower()
    if path.name.lower() == "labelmap.txt":  # CVAT
        entries = re.findall(r"(?m)^([^#:\n]+):(\d+),(\d+),(\d+)", text)
        return ClassMap(colors={(int(red), int(green), int(blue)): name for name, red, green, blue in entries})
    if suffix == ".csv":  # Roboflow
        entries = re.findall(r"(?m)^(\d+), *([^\d,\s][^,\r\n]*)\r?$", text)
        return _build_mask_class_map({int(index): name for index, name in entries})
    if suffix == ".json":  # nnU-Net
        labels = "".join(re.findall(r'"labels":\s*\{([^}]*)', text))
        entries = re.findall(r'"([^"]+)":\s*"?(\d+)', labels)
        return _build_mask_class_map({int(index): name for name, index in entries})
    if suffix in (".txt", ".names"):
        names = dict(enumerate(line.strip() for line in text.strip().splitlines()))
        return _build_mask_class_map(names) if "background" in names.get(0, "") else ClassMap(names)
    return _parse_yolo_yaml(text, path)


def _parse_yolo_yaml(text: str, path: Path) -> ClassMap:
    import yaml

    if not re.search("(?m)^names:", text):
        return ClassMap()
    try:
        # BaseLoader keeps every value a string. Other loaders read a class named "no" as False.
        content = yaml.load(text, yaml.BaseLoader)
        entries = content["names"].items() if isinstance(content["names"], dict) else enumerate(content["names"])
        names = {int(index): name for index, name in entries if isinstance(name, str)}
        return ClassMap(names, has_keypoints="kpt_shape" in content)
    except (yaml.YAMLError, RecursionError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path} is not valid YAML, so the YOLO class names can't be read. Fix the file.") from error


def _build_mask_class_map(names: dict[int, str]) -> ClassMap:
    """Map each class index to both of its mask encodings: its Pascal VOC palette color, and its gray value."""
    palette_colors = {_get_voc_color(index): name for index, name in names.items()}
    gray_colors = {(index, index, index): name for index, name in names.items()}
    return ClassMap(names, palette_colors | gray_colors)


def _get_voc_color(index: int) -> Color:
    red, green, blue = (
        sum((index >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(8)) for channel in range(3)
    )
    return red, green, blue
