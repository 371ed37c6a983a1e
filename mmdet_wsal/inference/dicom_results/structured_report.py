"""A TID 1500 measurement report with one planar region per lesion, as IHE's AI Results profile specifies."""

import numpy as np
from highdicom import sr
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.uid import UltrasoundMultiFrameImageStorage

from mmdet_wsal import __version__
from mmdet_wsal.formats.dicom_annotations import MANUFACTURER
from mmdet_wsal.inference.dicom_results.context import RESEARCH_NOTICE, ResultContext, derive_uid, make_private_code
from mmdet_wsal.runtime.aggregation import Lesion

# highdicom rejects retired SOP classes. `ResultContext.add_identity` restores the source's.
PLACEHOLDER_SOP_CLASS = UltrasoundMultiFrameImageStorage
NO_UNITS = Code("1", "UCUM", "no units")
MILLIMETER = Code("mm", "UCUM", "mm")
SQUARE_MILLIMETER = Code("mm2", "UCUM", "mm2")
IMAGING_PROCEDURE = Code("363679005", "SCT", "Imaging procedure")
NOT_ASSESSED = "Not assessed: unlike the model's training images"
ROUGH_LOCATION = "Rough location: the model was trained without boxes"


def build_structured_report(context: ResultContext) -> Dataset:
    model_id = context.metadata.id
    algorithm = sr.AlgorithmIdentification(name=MANUFACTURER, version=__version__, parameters=[f"model {model_id}"])
    device = sr.DeviceObserverIdentifyingAttributes(
        uid=derive_uid(model_id), name=MANUFACTURER, model_name=MANUFACTURER, serial_number=model_id
    )
    lesions = () if context.file.out_of_distribution else context.file.lesions
    groups = [_build_lesion_group(context, lesion, number, algorithm) for number, lesion in enumerate(lesions, start=1)]
    report = sr.MeasurementReport(
        observation_context=sr.ObservationContext(observer_device_context=sr.ObserverContext(codes.DCM.Device, device)),
        procedure_reported=IMAGING_PROCEDURE,
        imaging_measurements=[_build_image_group(context, algorithm), *groups],
        title=codes.DCM.ImagingMeasurementReport,
    )
    return sr.ComprehensiveSR(
        evidence=[context.make_source_stub()],
        content=report[0],
        is_complete=True,
        is_final=False,
        is_verified=False,
        **context.get_instance_arguments("report"),
    )


def _build_image_group(
    context: ResultContext, algorithm: sr.AlgorithmIdentification
) -> sr.MeasurementsAndQualitativeEvaluations:
    """Report the flag and the class probabilities of the whole image or clip."""
    file = context.file
    probabilities = []
    assessment = NOT_ASSESSED
    if not file.out_of_distribution:
        assessment = "Flagged" if file.flagged else "Not flagged"
        probabilities = [
            sr.Measurement(make_private_code(f"Probability of {name}"), probability, NO_UNITS)
            for name, probability in file.scores.items()
        ]
    return sr.MeasurementsAndQualitativeEvaluations(
        tracking_identifier=sr.TrackingIdentifier(uid=context.make_uid("image"), identifier="Whole image"),
        algorithm_id=algorithm,
        measurements=probabilities,
        qualitative_evaluations=[
            _make_evaluation("Assessment", assessment),
            _make_evaluation("Intended use", RESEARCH_NOTICE),
        ],
        source_images=[sr.SourceImageForMeasurementGroup(PLACEHOLDER_SOP_CLASS, context.header.SOPInstanceUID)],
    )


def _build_lesion_group(
    context: ResultContext, lesion: Lesion, number: int, algorithm: sr.AlgorithmIdentification
) -> sr.PlanarROIMeasurementsAndQualitativeEvaluations:
    x1, y1, x2, y2 = lesion.box
    vertices = list(lesion.outline or ((x1, y1), (x2, y1), (x2, y2), (x1, y2)))
    frame_numbers = [lesion.best_frame + 1] if context.is_multi_frame else None
    source = sr.SourceImageForRegion(PLACEHOLDER_SOP_CLASS, context.header.SOPInstanceUID, frame_numbers)
    is_rough = not context.metadata.has_box_supervision
    return sr.PlanarROIMeasurementsAndQualitativeEvaluations(
        tracking_identifier=sr.TrackingIdentifier(
            uid=context.make_uid(f"lesion-{number}"), identifier=f"Lesion {number}"
        ),
        referenced_region=sr.ImageRegion(sr.GraphicTypeValues.POLYLINE, np.array([*vertices, vertices[0]]), source),
        finding_type=make_private_code(lesion.label),
        algorithm_id=algorithm,
        measurements=_list_measurements(lesion),
        qualitative_evaluations=[_make_evaluation("Localization", ROUGH_LOCATION)] if is_rough else None,
    )


def _list_measurements(lesion: Lesion) -> list[sr.Measurement]:
    values: list[tuple[Code, float | None, Code]] = [
        (make_private_code(f"Probability of {lesion.label}"), lesion.probability, NO_UNITS),
        (codes.SCT.LongAxis, lesion.longest_diameter_mm, MILLIMETER),
        (codes.SCT.PerpendicularAxis, lesion.perpendicular_diameter_mm, MILLIMETER),
        (codes.SCT.Area, lesion.area_mm2, SQUARE_MILLIMETER),
    ]
    if lesion.size_mm and not lesion.outline:
        values.append((make_private_code("Box width"), lesion.size_mm[0], MILLIMETER))
        values.append((make_private_code("Box height"), lesion.size_mm[1], MILLIMETER))
    return [sr.Measurement(name, value, unit) for name, value, unit in values if value is not None]


def _make_evaluation(name: str, value: str) -> sr.QualitativeEvaluation:
    return sr.QualitativeEvaluation(make_private_code(name), make_private_code(value))
