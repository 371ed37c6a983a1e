"""Opening a DICOM file as a source of rendered frames, which are decoded one at a time."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO

import pydicom
from pydicom import uid

from mmdet_wsal.imaging.dicom.display import render_frame
from mmdet_wsal.imaging.dicom.pixel_data import PixelData
from mmdet_wsal.imaging.dicom.regions import (
    RegionLayout,
    get_declared_regions,
    mask_between_regions,
    read_layout,
)
from mmdet_wsal.imaging.dicom.timing import read_frame_durations
from mmdet_wsal.imaging.frame import DEFAULT_FRAME_RATE, Frame, FrameSource
from mmdet_wsal.imaging.hashing import hash_pixels
from mmdet_wsal.imaging.video import open_video
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.limits import check_image_shape

# pydicom's warnings about nonconforming tags quote their values, which may identify a patient.
warnings.filterwarnings("ignore", module=r"pydicom\b")

_PLACEHOLDER_IDS = {"", "anon", "anonymous", "anonymized", "anonymised", "deidentified", "removed", "redacted"}
_PLACEHOLDER_IDS |= {"unknown", "none", "null", "na", "noid", "id", "patient", "patientid", "test"}


@contextmanager
def open_dicom(path: Path) -> Iterator[FrameSource]:
    with path.open("rb") as file, ExitStack() as stack:
        header = _read_header(path, file)
        pixel_data = PixelData(path, file, header)
        if pixel_data.syntax in uid.MPEGTransferSyntaxes:
            source = stack.enter_context(open_video(path, pixel_data.open_video_stream()))
            # Encoders often derive NumberOfFrames from the duration, so allow a small difference.
            if source.frame_count < 0.9 * pixel_data.frame_count - 1:
                raise pixel_data.make_truncation_error(source.frame_count)
        else:
            source = FrameSource(pixel_data.frame_count, partial(_decode_frame, pixel_data, header))
        yield FrameSource(source.frame_count, _DicomFrameReader(source, header).read_frame)


def _read_header(path: Path, file: BinaryIO) -> pydicom.Dataset:
    # pydicom would inflate the whole file, without a size limit, to read its header.
    if uid.DeflatedExplicitVRLittleEndian.encode() in file.read(512):
        raise InputError(f"{path}: deflated DICOM isn't supported. Convert it with `dcmconv +te`.")
    file.seek(0)
    header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
    if not header.get("Rows") or not header.get("Columns"):
        raise InputError(f"{path}: the DICOM file has no Rows or Columns tag. It is not an image, or is truncated.")
    check_image_shape(path, header.Columns, header.Rows, int(header.get("NumberOfFrames") or 1))
    return header


def _decode_frame(pixel_data: PixelData, header: pydicom.Dataset, frame_index: int, color: bool) -> Frame:
    gray, hash_input, rgb = render_frame(*pixel_data.decode_frame(frame_index), header, color=color)

    def compute_hash() -> str:
        return hash_pixels(mask_between_regions(hash_input, get_declared_regions(header)))

    region = (0, 0, header.Columns, header.Rows)
    return Frame(gray, region, frame_index, pixel_data.frame_count, rgb=rgb, compute_hash=compute_hash)


class _DicomFrameReader:
    """Adds the header's regions, pixel spacing, patient ID and timing to the frames of `source`."""

    def __init__(self, source: FrameSource, header: pydicom.Dataset) -> None:
        self.source = source
        self.header = header
        self.durations = read_frame_durations(header, source.frame_count) if source.frame_count > 1 else None
        self.frame_rate = round(len(self.durations) / sum(self.durations), 6) if self.durations else None

    @cached_property
    def layout(self) -> RegionLayout:
        return read_layout(self.header, lambda: self.source.read_frame(0, False))

    def read_frame(self, frame_index: int, color: bool) -> Frame:
        layout = self.layout
        frame = self.source.read_frame(frame_index, color)
        duration = self.durations[frame_index] if self.durations else frame.duration or 1 / DEFAULT_FRAME_RATE
        return replace(
            frame,
            pixels=mask_between_regions(frame.pixels, layout.regions),
            rgb=None if frame.rgb is None else mask_between_regions(frame.rgb, layout.regions),
            region=layout.bounding_region or frame.region,
            patient_id=_get_patient_id(self.header),
            pixel_aspect=layout.pixel_aspect or frame.pixel_aspect,
            pixel_spacings=layout.pixel_spacings,
            frame_rate=(self.frame_rate or frame.frame_rate) if frame.frame_count > 1 else None,
            duration=duration if frame.frame_count > 1 else None,
            warning=layout.warning,
        )


def _get_patient_id(header: pydicom.Dataset) -> str:
    """Return PatientID, or StudyInstanceUID if PatientID is a placeholder from a scanner or an anonymizer."""
    patient_id = str(header.get("PatientID") or "").strip()
    normalized_id = "".join(filter(str.isalnum, patient_id.lower())).strip("0")
    is_digit_sequence = len(patient_id) > 4 and "1234567890".startswith(patient_id)
    if normalized_id in _PLACEHOLDER_IDS or is_digit_sequence:
        return str(header.get("StudyInstanceUID") or "")
    return patient_id
