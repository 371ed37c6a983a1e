"""DICOM studies, and annotations as a person's viewer saves them."""

import numpy as np
import pydicom
from highdicom import AlgorithmIdentificationSequence, seg, sr
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.uid import UltrasoundImageStorage, UltrasoundMultiFrameImageStorage, generate_uid

EMPTY_KEYWORDS = ("PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "ReferringPhysicianName")


def add_study(path, **attributes):
    """Complete the patient and study modules of the DICOM file at `path`."""
    dataset = pydicom.dcmread(path)
    if dataset.get("NumberOfFrames", 1) > 1:
        dataset.SOPClassUID = UltrasoundMultiFrameImageStorage
    defaults = {"StudyInstanceUID": generate_uid(), "SeriesInstanceUID": generate_uid()}
    defaults |= {"StudyDate": "20240131", "StudyTime": "101500", **dict.fromkeys(EMPTY_KEYWORDS, "")}
    dataset.update(defaults | attributes)
    dataset.save_as(path, enforce_file_format=True)
    return path


def make_instance_arguments():
    return {
        "series_instance_uid": generate_uid(),
        "series_number": 2,
        "sop_instance_uid": generate_uid(),
        "instance_number": 1,
        "manufacturer": "Viewer",
    }


def write_report(path, source_path, points, *, label="benign", graphic_type="POLYLINE", frame=None, by_device=False):
    source = pydicom.dcmread(source_path)
    if by_device:
        observer = sr.ObserverContext(codes.DCM.Device, sr.DeviceObserverIdentifyingAttributes(generate_uid()))
        context = sr.ObservationContext(observer_device_context=observer)
    else:
        observer = sr.ObserverContext(codes.DCM.Person, sr.PersonObserverIdentifyingAttributes("Simulated^Reader"))
        context = sr.ObservationContext(observer_person_context=observer)
    image = sr.SourceImageForRegion(source.SOPClassUID, source.SOPInstanceUID, None if frame is None else [frame + 1])
    group = sr.PlanarROIMeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(generate_uid(), "1"),
        referenced_region=sr.ImageRegion(graphic_type, np.array(points, float), image),
        finding_type=Code("1", "99TEST", label),
    )
    report = sr.MeasurementReport(context, Code("363679005", "SCT", "Imaging procedure"), [group])
    sr.ComprehensiveSR([source], report[0], **make_instance_arguments()).save_as(path)
    return path


def write_segmentation(path, source_path, mask, *, label="benign", algorithm_type="MANUAL", kind="BINARY", frame=None):
    algorithm = AlgorithmIdentificationSequence("Other", codes.DCM.ArtificialIntelligence, "1")
    segment = seg.SegmentDescription(
        1, label, codes.SCT.MorphologicallyAbnormalStructure, codes.SCT.Mass, algorithm_type, algorithm
    )
    equipment = {"manufacturer_model_name": "Viewer", "software_versions": "1", "device_serial_number": "1"}
    source = pydicom.dcmread(source_path)
    if frame is not None:  # highdicom takes no cine without a frame of reference
        source.SOPClassUID = UltrasoundImageStorage
        del source.NumberOfFrames
    segmentation = seg.Segmentation([source], mask, kind, [segment], **make_instance_arguments(), **equipment)
    if frame is not None:
        (groups,) = segmentation.PerFrameFunctionalGroupsSequence
        groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedFrameNumber = frame + 1
    segmentation.save_as(path)
    return path
