"""The regions of a DICOM structured report (SR) and the masks of a Segmentation (SEG), as a viewer saves them."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import Dataset

from mmdet_wsal.imaging.reading import translate_decode_errors

MANUFACTURER = "mmdet-wsal"  # marks the objects that this package writes
SEGMENTATION_SOP_CLASSES = ("1.2.840.10008.5.1.4.1.1.66.4", "1.2.840.10008.5.1.4.1.1.66.7")
REPORT_SOP_CLASS_PREFIX = "1.2.840.10008.5.1.4.1.1.88."
FINDING_CODE = "121071"
OBSERVER_TYPE_CODE = "121005"
DEVICE_CODE = "121007"
ELLIPSE_VERTEX_COUNT = 64

Polygon = tuple[tuple[float, float], ...]


@dataclass(frozen=True)
class DicomRegion:
    sop_instance_uid: str  # of the annotated image
    frame_index: int | None  # None if the reference names no frame
    label: str  # as the file spells it; empty if it has none
    polygon: Polygon = ()  # from an SR, in image pixels
    mask: NDArray[np.bool_] | None = None  # from a SEG, (rows, columns)


@dataclass
class DicomAnnotations:
    format_name: str
    regions: list[DicomRegion] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # why content was not used, once per occurrence


def read_dicom_annotations(path: Path) -> DicomAnnotations | None:
    """Return a person's regions in an SR or SEG file, or None for any other file. A model's regions are skipped."""
    with path.open("rb") as file:
        if file.read(132)[128:] != b"DICM":
            return None
    with translate_decode_errors(path):
        dataset = pydicom.dcmread(path, stop_before_pixels=True)
        sop_class = str(dataset.get("SOPClassUID", ""))
        is_segmentation = sop_class in SEGMENTATION_SOP_CLASSES
        if not is_segmentation and not sop_class.startswith(REPORT_SOP_CLASS_PREFIX):
            return None
        annotations = DicomAnnotations("DICOM SEG" if is_segmentation else "DICOM SR")
        if dataset.get("Manufacturer") == MANUFACTURER:
            annotations.skipped.append("predictions written by wsal-cli")
        elif is_segmentation:
            _read_segments(path, dataset, annotations)
        elif _has_only_device_observers(dataset):
            annotations.skipped.append("a report with a device as its only observer")
        else:
            _read_container(dataset, "", annotations)
        return annotations


def _has_only_device_observers(report: Dataset) -> bool:
    observer_types = {
        item.ConceptCodeSequence[0].CodeValue
        for item in report.get("ContentSequence", ())
        if _get_concept_code(item) == OBSERVER_TYPE_CODE
    }
    return observer_types == {DEVICE_CODE}


def _get_concept_code(item: Dataset) -> str:
    names = item.get("ConceptNameCodeSequence")
    return str(names[0].get("CodeValue", "")) if names else ""


def _read_container(container: Dataset, label: str, annotations: DicomAnnotations) -> None:
    """Collect the SCOORD items below `container`. Each takes its label from the nearest enclosing Finding."""
    children = container.get("ContentSequence", ())
    for child in children:
        if _get_concept_code(child) == FINDING_CODE:
            label = str(child.ConceptCodeSequence[0].CodeMeaning if child.ValueType == "CODE" else child.TextValue)
    for child in children:
        if child.get("ValueType") == "SCOORD":
            _read_spatial_coordinates(child, label, annotations)
        elif child.get("ValueType") == "SCOORD3D":
            annotations.skipped.append("a region in 3D patient coordinates")
        else:
            _read_container(child, label, annotations)


def _read_spatial_coordinates(item: Dataset, label: str, annotations: DicomAnnotations) -> None:
    polygon = _convert_to_polygon(item.GraphicType, np.reshape(item.GraphicData, (-1, 2)))
    images = [child for child in item.get("ContentSequence", ()) if child.get("ValueType") == "IMAGE"]
    if not polygon:
        annotations.skipped.append("a point or an open line")
    elif not images:
        annotations.skipped.append("a region that references no image")
    else:
        for uid, frame_index in _list_referenced_frames(images[0].ReferencedSOPSequence[0]):
            region = DicomRegion(uid, frame_index, label, polygon)
            if region not in annotations.regions:  # each measurement of a region may repeat its coordinates
                annotations.regions.append(region)


def _convert_to_polygon(graphic_type: str, points: NDArray[np.float64]) -> Polygon:
    """Return the vertices of a closed graphic, or () if it encloses no area."""
    if graphic_type in ("POLYLINE", "POLYGON"):
        is_closed = len(points) > 3 and np.allclose(points[0], points[-1])
        # OHIF saves a rectangle as its four corners, unclosed and not always in order.
        is_rectangle = len(points) == 4 and all(len(set(values)) == 2 for values in points.round(1).T)
        if is_rectangle:
            (x1, y1), (x2, y2) = points.min(0).tolist(), points.max(0).tolist()
            return (x1, y1), (x2, y1), (x2, y2), (x1, y2)
        vertices = points[:-1] if is_closed else points[:0]
    elif graphic_type == "CIRCLE":
        vertices = _sample_ellipse(points[0], np.eye(2) * math.dist(*points))
    elif graphic_type == "ELLIPSE":
        vertices = _sample_ellipse(points.mean(0), (points[1::2] - points[::2]) / 2)
    else:
        return ()
    return tuple(map(tuple, vertices.tolist()))


def _sample_ellipse(center: NDArray[np.float64], semi_axes: NDArray[np.float64]) -> NDArray[np.float64]:
    angles = np.linspace(0, 2 * np.pi, ELLIPSE_VERTEX_COUNT, endpoint=False)
    return center + np.stack([np.cos(angles), np.sin(angles)], 1) @ semi_axes


def _list_referenced_frames(reference: Dataset) -> Iterator[tuple[str, int | None]]:
    numbers = reference.get("ReferencedFrameNumber")
    for number in [None] if numbers is None else np.atleast_1d(numbers).tolist():
        yield str(reference.ReferencedSOPInstanceUID), None if number is None else int(number) - 1


def _read_segments(path: Path, dataset: Dataset, annotations: DicomAnnotations) -> None:
    segments = {segment.SegmentNumber: segment for segment in dataset.SegmentSequence}
    shared = (dataset.get("SharedFunctionalGroupsSequence") or [Dataset()])[0]
    masks: dict[tuple[str, int | None, int], list[NDArray[np.bool_]]] = defaultdict(list)
    frames = pydicom.dcmread(path).pixel_array.reshape(-1, dataset.Rows, dataset.Columns)
    threshold = dataset.get("MaximumFractionalValue", 1) / 2
    for groups, pixels in zip(dataset.PerFrameFunctionalGroupsSequence, frames, strict=True):
        derivations = groups.get("DerivationImageSequence") or shared.get("DerivationImageSequence")
        if not derivations or not derivations[0].get("SourceImageSequence"):
            annotations.skipped.append("a mask that references no image")
            continue
        if dataset.SegmentationType == "LABELMAP":
            frame_masks = {number: pixels == number for number in segments if number}
        else:
            identification = groups.get("SegmentIdentificationSequence") or shared.SegmentIdentificationSequence
            frame_masks = {identification[0].ReferencedSegmentNumber: pixels > threshold}
        for uid, frame_index in _list_referenced_frames(derivations[0].SourceImageSequence[0]):
            for number, mask in frame_masks.items():
                if mask.any():
                    masks[uid, frame_index, number].append(mask)
    for (uid, frame_index, number), parts in masks.items():
        if segments[number].get("SegmentAlgorithmType") == "AUTOMATIC":
            annotations.skipped.append("a segment that an algorithm made without a person")
        else:
            label = str(segments[number].get("SegmentLabel", ""))
            annotations.regions.append(DicomRegion(uid, frame_index, label, mask=np.logical_or.reduce(parts)))
