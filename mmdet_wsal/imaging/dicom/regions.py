"""The ultrasound regions of a DICOM image, with their pixel spacing and pixel aspect ratio."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pydicom
from numpy.typing import NDArray

from mmdet_wsal.imaging.field_of_view import find_field_of_view
from mmdet_wsal.imaging.frame import Frame, PixelSpacing, make_frame_from_array, sanitize_pixel_aspect
from mmdet_wsal.utils.box_ops import Region

RegionItem = tuple[Region, pydicom.Dataset]  # a rectangle and its item of SequenceOfUltrasoundRegions

_MISMATCH = "its ultrasound region doesn't fit the image (probably resized or cropped), so the pixel spacing is unknown"
_REGIONS_IGNORED_WARNING = f"{_MISMATCH}. The whole image is read: check that it shows no patient name"
_REGIONS_UNVERIFIED_WARNING = f"{_MISMATCH}. Only the region is read: check that no tissue is cut off"

_FUNCTIONAL_GROUP_SPACINGS = (
    ("PixelMeasuresSequence", "PixelSpacing"),
    ("FramePixelDataPropertiesSequence", "ImagerPixelSpacing"),
)
_SPATIAL_FORMAT_2D = 1
_UNIT_CENTIMETERS = 3
_BAR_DATA_TYPES = (0x0D, 0x0E)  # gray bar, color bar
_MIN_BAR_ASPECT = 6  # long side / short side, for a bar that is declared as tissue
_BOUNDS_TOLERANCE = 0.03  # fraction of the image's width or height
_MIN_REGION_EXTENT = 0.7  # regions that end before this fraction of both sides may predate an upscaling
_PADDING = 12  # pixels


@dataclass(frozen=True)
class RegionLayout:
    regions: Sequence[Region] = ()
    pixel_spacings: tuple[PixelSpacing, ...] = ()
    pixel_aspect: float | None = None
    warning: str = ""

    @property
    def bounding_region(self) -> Region | None:
        return _get_bounding_region(self.regions) if self.regions else None


def read_layout(header: pydicom.Dataset, read_first_frame: Callable[[], Frame]) -> RegionLayout:
    """Read the regions. Resizing tools don't update them, so implausible ones are checked against the first frame."""
    full_region = (0, 0, header.Columns, header.Rows)
    items = _drop_bars(_read_region_items(header))
    if not items:
        spacing = _read_pixel_spacing(header)
        return RegionLayout(
            (), (PixelSpacing(full_region, spacing),) if spacing else (), _get_pixel_aspect(header, spacing)
        )
    regions = [clipped for region, _ in items if (clipped := _clip_region(region, header))]
    *_, right, bottom = _get_bounding_region(
        [region for region, _ in items if _clip_region(region, header) or not regions]
    )
    extent = max(right / header.Columns, bottom / header.Rows)
    exceeds_image = extent > 1 + _BOUNDS_TOLERANCE
    has_tissue_outside: bool | None = False
    if regions and (exceeds_image or extent < _MIN_REGION_EXTENT):
        has_tissue_outside = _detect_tissue_outside(_get_bounding_region(regions), read_first_frame())
    if has_tissue_outside or not regions:
        return RegionLayout(pixel_aspect=_get_pixel_aspect(header, None), warning=_REGIONS_IGNORED_WARNING)
    spacing_by_region = {
        clipped: deltas
        for region, item in items
        if (clipped := _clip_region(region, header)) and (deltas := _read_physical_deltas(item))
    }
    if not spacing_by_region and (spacing := _read_pixel_spacing(header)):
        spacing_by_region = {full_region: spacing}
    # If the regions exceed the image, it was either cropped or resized, so the pixel spacing is unknown.
    spacings = () if exceeds_image else tuple(PixelSpacing(*entry) for entry in spacing_by_region.items())
    main_spacing = spacing_by_region[max(spacing_by_region, key=_get_region_area)] if spacing_by_region else None
    warning = _REGIONS_UNVERIFIED_WARNING if exceeds_image and has_tissue_outside is None else ""
    return RegionLayout(regions, spacings, _get_pixel_aspect(header, main_spacing), warning)


def get_declared_regions(header: pydicom.Dataset) -> list[Region]:
    """Return every 2D region, including bars, clipped to the image. `Frame.pixel_hash` depends on this result."""
    return [clipped for region, _ in _read_region_items(header) if (clipped := _clip_region(region, header))]


def mask_between_regions(pixels: NDArray[np.uint8], regions: Sequence[Region]) -> NDArray[np.uint8]:
    """Return `pixels` with zeros wherever the bounding rectangle of `regions` isn't covered by a region."""
    if not regions or (bounds := _get_bounding_region(regions)) in regions:
        return pixels
    masked = pixels.copy()
    masked[bounds[1] : bounds[3], bounds[0] : bounds[2]] = 0
    for x1, y1, x2, y2 in regions:
        masked[y1:y2, x1:x2] = pixels[y1:y2, x1:x2]
    return masked


def get_numeric_tag(item: pydicom.Dataset, keyword: str, index: int = 0) -> float:
    """Return value `index` of the tag `keyword`, or 0 if it is missing or not a finite number."""
    try:
        value = float(np.ravel(item.get(keyword) or 0)[index])
    except (IndexError, ValueError):
        return 0.0
    return value if math.isfinite(value) else 0.0


def _read_region_items(header: pydicom.Dataset) -> list[RegionItem]:
    items = []
    for item in header.get("SequenceOfUltrasoundRegions") or ():
        corners = [item.get(f"RegionLocation{corner}") for corner in ("MinX0", "MinY0", "MaxX1", "MaxY1")]
        if item.get("RegionSpatialFormat", _SPATIAL_FORMAT_2D) == _SPATIAL_FORMAT_2D and None not in corners:
            # The tags are unsigned, but some scanners write a negative coordinate.
            x1, y1 = (max(0, value) if value < 2**31 else 0 for value in corners[:2])
            if corners[2] > x1 and corners[3] > y1:
                items.append(((x1, y1, corners[2] + 1, corners[3] + 1), item))
    return items


def _drop_bars(items: list[RegionItem]) -> list[RegionItem]:
    """Remove gray bars and color bars, identified by data type or by shape."""
    max_area = max((_get_region_area(region) for region, _ in items), default=0)

    def is_bar(region: Region, item: pydicom.Dataset) -> bool:
        short_side, long_side = sorted((region[2] - region[0], region[3] - region[1]))
        has_bar_shape = long_side >= _MIN_BAR_ASPECT * short_side and (
            _get_region_area(region) < max_area / 4 or not _read_physical_deltas(item)
        )
        return has_bar_shape or item.get("RegionDataType") in _BAR_DATA_TYPES

    return [(region, item) for region, item in items if not is_bar(region, item)]


def _detect_tissue_outside(region: Region, frame: Frame) -> bool | None:
    """Return whether the field of view extends beyond `region`, or None if no field of view is detected."""
    height, width = frame.pixels.shape
    # Black padding distinguishes an image that is all tissue from one with none.
    padded = make_frame_from_array(np.pad(frame.pixels, _PADDING))
    if (field_of_view := find_field_of_view(padded)) == padded.region:
        return None
    excess = (np.subtract(field_of_view, region) - _PADDING) * (-1, -1, 1, 1) / (width, height, width, height)
    return bool(excess.max() > _BOUNDS_TOLERANCE)


def _read_physical_deltas(item: pydicom.Dataset) -> tuple[float, float] | None:
    """Return a region's (x, y) mm per pixel."""
    if not item.get("PhysicalUnitsXDirection") == item.get("PhysicalUnitsYDirection") == _UNIT_CENTIMETERS:
        return None
    spacing = 10 * abs(get_numeric_tag(item, "PhysicalDeltaX")), 10 * abs(get_numeric_tag(item, "PhysicalDeltaY"))
    return spacing if min(spacing) > 0 else None


def _read_pixel_spacing(header: pydicom.Dataset) -> tuple[float, float] | None:
    """Return the image's (x, y) mm per pixel. A spacing in the patient takes precedence over one at the detector."""
    candidates = [(header, "PixelSpacing")]
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for sequence, keyword in _FUNCTIONAL_GROUP_SPACINGS:
            items = [item for group in header.get(groups) or () for item in group.get(sequence) or ()]
            if len({str(item.get(keyword)) for item in items}) == 1:  # a spacing that varies by frame isn't used
                candidates.append((items[0], keyword))
    candidates += [(header, "ImagerPixelSpacing"), (header, "NominalScannedPixelSpacing")]
    for item, keyword in candidates:
        magnification = get_numeric_tag(header, "EstimatedRadiographicMagnificationFactor")
        divisor = magnification if keyword == "ImagerPixelSpacing" and magnification > 0 else 1
        spacing = get_numeric_tag(item, keyword, 1), get_numeric_tag(item, keyword, 0)
        if min(spacing) > 0 and spacing != (1, 1):  # converters write 1\1 for "unknown"
            return spacing[0] / divisor, spacing[1] / divisor
    return None


def _get_pixel_aspect(header: pydicom.Dataset, spacing: tuple[float, float] | None) -> float | None:
    width, height = spacing or (get_numeric_tag(header, "PixelAspectRatio", index) for index in (1, 0))
    return sanitize_pixel_aspect(width / height) if min(width, height) > 0 else None


def _clip_region(region: Region, header: pydicom.Dataset) -> Region | None:
    x1, y1, x2, y2 = region
    x2 = min(x2, header.Columns)
    y2 = min(y2, header.Rows)
    return (x1, y1, x2, y2) if x2 - x1 > 1 and y2 - y1 > 1 else None


def _get_bounding_region(regions: Sequence[Region]) -> Region:
    lefts, tops, rights, bottoms = zip(*regions, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def _get_region_area(region: Region) -> int:
    return (region[2] - region[0]) * (region[3] - region[1])
