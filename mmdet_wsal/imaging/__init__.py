"""Decoding of raster, DICOM and video files into frames; field-of-view detection, redaction and letterboxing."""

from mmdet_wsal.imaging.frame import Frame, make_frame_from_array
from mmdet_wsal.imaging.reading import read_frames, read_picture

__all__ = ["Frame", "make_frame_from_array", "read_frames", "read_picture"]
