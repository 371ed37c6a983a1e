"""Segmentation masks: distinguishing them from scans by texture, and extracting one box per connected component."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageOps

from mmdet_wsal.imaging.mask_arrays import MaskLayer, MaskOrientation, is_mask_array, read_mask_array
from mmdet_wsal.imaging.reading import RASTER_SUFFIXES, open_raster, read_picture, translate_decode_errors
from mmdet_wsal.utils.box_ops import XYXY
from mmdet_wsal.utils.errors import InputError

Texture = Literal["speckled", "soft", "flat", "blank"]
"""speckled: a scan. soft: uniform areas with smoothed edges. flat: at most 8 colors. blank: one color."""
Color = tuple[int, int, int]

MAX_COMPONENTS = 500  # including tiny ones; an image with more is noise, or not a mask
MAX_OUTLINE_VERTICES = 128

_HUE_NAMES = ("black", "blue", "green", "cyan", "red", "magenta", "yellow", "white")
_VOC_VOID_COLOR = (224, 224, 192)  # Pascal VOC's "ignore" border around an object
_MAX_EXACT_COLORS = 16  # a mask with more was smoothed or saved as JPEG
_BLOCK_SIZE = 8  # pixels, as in JPEG
# A component is a stray brush mark if its area is under 1% of the largest one's, clipped to this range in pixels.
_MIN_AREA_RANGE = (20, 300)


@dataclass(frozen=True)
class MaskComponent:
    """A connected component of one color, which is one lesion."""

    xyxy: XYXY
    color: Color
    segment_name: str = ""  # if the file has one
    outline: tuple[tuple[float, float], ...] = ()  # the outer polygon as (x, y), in the coordinates of `xyxy`

    @property
    def color_name(self) -> str:
        """The hue's name, or the level of a gray."""
        red, green, blue = self.color
        half = max(self.color) / 2
        return str(red) if red == green == blue else _HUE_NAMES[4 * (red > half) + 2 * (green > half) + (blue > half)]


@dataclass(frozen=True)
class ParsedMask:
    size: tuple[int, int] | None  # None for a cropped mask, whose boxes are already offset to image coordinates
    components: list[MaskComponent]
    component_count: int = 0  # before small components are dropped
    is_speckled: bool = False  # the file looks like a scan, not a mask


def classify_texture(path: Path) -> Texture:
    return _classify_image_texture(_remove_background(_load_image(path)))


def _classify_image_texture(image: Image.Image) -> Texture:
    """A mask consists of uniform areas, whereas a scan's intensity varies nearly everywhere that isn't black."""
    if image.getcolors(1):
        return "blank"
    if image.getcolors(8):
        return "flat"
    gray = np.asarray(image.convert("L"))
    # JPEG and smoothing make a mask nonuniform along its edges, but never throughout a large window.
    rows, columns = (side // _BLOCK_SIZE for side in gray.shape)
    blocks = gray[: rows * _BLOCK_SIZE, : columns * _BLOCK_SIZE].reshape(rows, _BLOCK_SIZE, columns, _BLOCK_SIZE)
    is_nonuniform = blocks.max(axis=1).max(axis=2) != blocks.min(axis=1).min(axis=2)
    window_size = min(rows, columns, max(9, min(rows, columns) // 5))
    window_means = (
        sliding_window_view(sliding_window_view(is_nonuniform, window_size, 0).mean(-1), window_size, 1).mean(-1)
        if window_size
        else 1
    )
    if np.max(window_means) > 0.9 or is_nonuniform.sum() > 5 * (rows + columns):
        return "speckled"
    foreground_histogram = np.array(image.convert("L").histogram())[int(gray.max()) // 8 + 1 :]
    has_dominant_levels = np.sort(foreground_histogram)[-8:].sum() > 0.3 * foreground_histogram.sum()
    return "soft" if has_dominant_levels or 0 < is_nonuniform.mean() < 0.03 else "speckled"


def read_mask(path: Path, *, orientation: MaskOrientation | None = None) -> ParsedMask:
    with translate_decode_errors(path):
        if is_mask_array(path):
            return parse_mask_layers(*read_mask_array(path, orientation))
        return parse_mask_layers([(_load_image(path, require_single_frame=True), {})])


def parse_mask_layers(layers: Sequence[MaskLayer], offset: tuple[int, int] = (0, 0)) -> ParsedMask:
    """Find the 8-connected components of each color in each layer, and shift their boxes by `offset` (x, y)."""
    from scipy import ndimage

    candidates = []
    component_count = 0
    for image, segment_names in layers:
        foreground = _remove_background(image)
        if _classify_image_texture(foreground) == "speckled":
            return ParsedMask(image.size, [], is_speckled=True)
        extent = foreground.getbbox()
        if not extent:
            continue
        for color, binary_mask in _split_by_color(foreground.crop(extent)):
            label_map, label_count = ndimage.label(binary_mask, structure=np.ones((3, 3)))
            component_count += label_count
            if component_count > MAX_COMPONENTS:
                return ParsedMask(image.size, [], component_count)
            areas = np.bincount(label_map[binary_mask])[1:]
            for label, (area, (y, x)) in enumerate(zip(areas, ndimage.find_objects(label_map), strict=True), start=1):
                if area < _MIN_AREA_RANGE[0]:
                    continue
                x1, y1, x2, y2 = np.add((x.start, y.start, x.stop, y.stop), extent[:2] * 2) + offset * 2
                box = float(x1), float(y1), float(x2), float(y2)
                outline = _trace_outline(label_map[y, x] == label, box[:2])
                candidates.append((area, MaskComponent(box, color, segment_names.get(color[0], ""), outline)))
    min_area = np.clip(max((area for area, _ in candidates), default=0) / 100, *_MIN_AREA_RANGE)
    components = [component for area, component in candidates if area >= min_area]
    return ParsedMask(None if any(offset) else image.size, components, component_count)


def _trace_outline(component: NDArray[np.bool_], origin: tuple[float, float]) -> tuple[tuple[float, float], ...]:
    """Return the outer boundary of a cropped component, shifted by `origin`, in about MAX_OUTLINE_VERTICES at most."""
    from contourpy import contour_generator

    # A level just below 0.5 joins diagonal neighbors, as the components do.
    contours = contour_generator(z=np.pad(component, 1), line_type="Separate").lines(0.499)
    outer = max(map(np.asarray, contours), key=lambda contour: np.ptp(contour, axis=0).sum())[:-1].round(1)
    steps = outer - np.roll(outer, 1, axis=0)
    corners = outer[(steps != np.roll(steps, -1, axis=0)).any(1)]
    # Subsample the pixel staircase of a large component, but keep the vertices that define its box.
    indices = np.linspace(0, len(corners), MAX_OUTLINE_VERTICES, endpoint=False, dtype=int)
    indices = np.unique([*indices, *corners.argmin(0), *corners.argmax(0)])
    # After padding by 1, pixel (0, 0) has index 1 and its center has the coordinate 0.5.
    return tuple((x, y) for x, y in (corners[indices] - 0.5 + origin).tolist())


def _load_image(path: Path, *, require_single_frame: bool = False) -> Image.Image:
    if path.suffix.lower() not in RASTER_SUFFIXES:
        frame = read_picture(path)
        image = Image.fromarray(frame.pixels)
        frame_count = frame.frame_count
    else:
        with open_raster(path) as (image, frame_count):
            ImageOps.exif_transpose(image, in_place=True)
    if require_single_frame and frame_count > 1:
        raise InputError(f"{path}: it has {frame_count} frames, and a mask must have one.")
    return image


def _remove_background(image: Image.Image) -> Image.Image:
    """Return the mask in mode L or RGB with a black background, which is inferred from alpha or the border."""
    if image.mode[0] in "IF":
        values = np.nan_to_num(np.asarray(image)).clip(min=0)
        max_value = values.max()
        is_label_map = max_value <= 255 and (max_value > 1 or image.mode != "F")
        image = Image.fromarray((values if is_label_map else np.ceil(values / (max_value or 1) * 255)).astype(np.uint8))
    elif image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
        if len(set(alpha.getextrema())) > 1:
            visible = Image.composite(
                image.convert("RGB"), Image.new("RGB", image.size), alpha.point(lambda level: 255 * (level > 0))
            )
            return visible if visible.getbbox() else alpha
    image = image.convert("L" if image.mode in ("1", "L") else "RGB")
    width, height = image.size
    sides = ((0, 0, width, 1), (0, height - 1, width, height), (0, 0, 1, height), (width - 1, 0, width, height))
    border = np.concatenate([np.asarray(image.crop(side)).reshape(-1, len(image.mode)) for side in sides]).astype(int)
    background = np.median(border, axis=0).astype(int)
    if not background.any() or (np.abs(border - background).max(axis=1) <= background.max() // 8).mean() < 0.9:
        return image
    # A low value is a label index: zero it, and keep the other indices.
    if background.max() < 32:
        return image.point([level * (level != value) for value in background for level in range(256)])
    # Otherwise the background is white, or a colormap's first color.
    return ImageChops.difference(image, Image.new(image.mode, image.size, tuple(background.tolist())))


def _split_by_color(image: Image.Image) -> Iterator[tuple[Color, NDArray[np.bool_]]]:
    """Yield a binary mask per label color, so that touching lesions of different colors stay separate."""
    from scipy import ndimage

    image = image.convert("RGB")
    channel_maxima = np.array(image.getextrema())[:, 1]
    colors_by_frequency = [color for _, color in sorted(image.getcolors(2**17) or [], reverse=True)]
    tolerance = 0 if 0 < len(colors_by_frequency) <= _MAX_EXACT_COLORS else int(channel_maxima.max()) // 16

    def compute_distance(color: Color) -> NDArray[np.uint8]:
        """Return each pixel's Chebyshev distance to `color`."""
        red, green, blue = ImageChops.difference(image, Image.new("RGB", image.size, color)).split()
        return np.asarray(ImageChops.lighter(red, ImageChops.lighter(green, blue)))

    def survives_erosion(color: Color) -> bool:
        is_match = compute_distance(color) <= tolerance // 2
        return bool(ndimage.minimum_filter(is_match, 5 if tolerance else 3, mode="constant").any())

    # A label color fills an area, whereas the colors of an antialiased edge form thin lines.
    palette: list[Color] = [(0, 0, 0)]
    for color in cast(list[Color], colors_by_frequency[: 2 * _MAX_EXACT_COLORS]):
        is_new = np.abs(np.subtract(palette, color)).max(axis=1).min() > 3 * tolerance
        if is_new and (len(colors_by_frequency) <= 2 or survives_erosion(color)):
            palette.append(color)
    if len(palette) == 1:  # an outline, or a small lesion
        palette.append((int(channel_maxima[0]), int(channel_maxima[1]), int(channel_maxima[2])))
    min_distance = compute_distance(palette[0])
    nearest_index = np.zeros_like(min_distance)
    for index, color in enumerate(palette[1:], start=1):
        distance = compute_distance(color)
        nearest_index[distance < min_distance] = index
        min_distance = np.minimum(min_distance, distance)
    for index, (red, green, blue) in enumerate(palette[1:], start=1):
        binary_mask = nearest_index == index
        if len(colors_by_frequency) > len(palette) > 2:  # one color's antialiased edge may be nearest to another
            binary_mask = ndimage.binary_opening(binary_mask, np.ones((3, 3)))
        if tolerance:
            red, green, blue = (255 if value > 255 - tolerance else value for value in (red, green, blue))
        if (red, green, blue) != _VOC_VOID_COLOR:
            yield (red, green, blue), binary_mask
