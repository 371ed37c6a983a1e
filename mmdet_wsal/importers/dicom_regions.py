"""Conversion of the regions in DICOM SR and SEG files to annotation records, matched to images by SOPInstanceUID."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from mmdet_wsal.formats.annotation_files import ParsedAnnotations
from mmdet_wsal.formats.shapes import ImageRecord, Shape, make_polygon_shape
from mmdet_wsal.imaging.file_search import DiscoveredFile
from mmdet_wsal.imaging.masks import parse_mask_layers
from mmdet_wsal.imaging.reading import RASTER_SUFFIXES
from mmdet_wsal.importers.import_log import ImportLog
from mmdet_wsal.importers.inventory import read_dicom_tag, read_files_parallel

if TYPE_CHECKING:
    from mmdet_wsal.formats.dicom_annotations import DicomRegion

_TEXT_SUFFIXES = (".txt", ".json", ".xml", ".csv")


class DicomRegionReader:
    def __init__(self, images: Sequence[DiscoveredFile], log: ImportLog) -> None:
        self._images = images
        self._log = log

    @cached_property
    def _names_by_uid(self) -> dict[str, list[str]]:
        names = {file.path: file.name for file in self._images if file.path.suffix.lower() not in RASTER_SUFFIXES}
        names_by_uid = defaultdict(list)
        for path, uid in read_files_parallel(lambda path: read_dicom_tag(path, "SOPInstanceUID"), list(names)).items():
            if isinstance(uid, str):
                names_by_uid[uid].append(names[path])
        return dict(names_by_uid)

    def read_records(self, path: Path) -> ParsedAnnotations | None:
        """Return a record per annotated image, or None if `path` is neither an SR nor a SEG file."""
        if path.suffix.lower() in _TEXT_SUFFIXES:
            return None
        from mmdet_wsal.formats.dicom_annotations import read_dicom_annotations  # pydicom is slow to import

        if (annotations := read_dicom_annotations(path)) is None:
            return None
        for reason, count in Counter(annotations.skipped).items():
            self._log.add_warning("Skipped content of DICOM SR and SEG files", f"{path}: {reason} ({count:,})")
        regions_by_uid = defaultdict(list)
        for region in annotations.regions:
            regions_by_uid[region.sop_instance_uid].append(region)
        records = []
        for uid, regions in regions_by_uid.items():
            shapes = tuple(shape for region in regions for shape in _convert_region(region))
            size = next(
                ((region.mask.shape[1], region.mask.shape[0]) for region in regions if region.mask is not None), None
            )
            records += [ImageRecord((name,), shapes, size) for name in self._names_by_uid.get(uid, [f"UID {uid}"])]
        return annotations.format_name, records


def _convert_region(region: "DicomRegion") -> list[Shape]:
    if region.mask is None:
        return [replace(make_polygon_shape([value for point in region.polygon for value in point]), label=region.label)]
    components = parse_mask_layers([(Image.fromarray(region.mask), {})]).components
    return [Shape(component.xyxy, region.label, outline=component.outline) for component in components]
