"""Binary Segmentation objects from the lesions' outlines."""

from collections import defaultdict

import numpy as np
from highdicom import AlgorithmIdentificationSequence, seg
from pydicom import Dataset
from pydicom.sr.codedict import codes
from skimage.draw import polygon2mask

from mmdet_wsal import __version__
from mmdet_wsal.formats.dicom_annotations import MANUFACTURER
from mmdet_wsal.inference.dicom_results.context import RESEARCH_NOTICE, ResultContext, truncate_text
from mmdet_wsal.runtime.aggregation import Lesion


def build_segmentations(context: ResultContext) -> list[Dataset]:
    """Return one Segmentation for each frame that is the best frame of a lesion with an outline."""
    lesions_by_frame: dict[int, dict[int, Lesion]] = defaultdict(dict)
    for number, lesion in enumerate(context.file.lesions, start=1):
        if lesion.outline:
            lesions_by_frame[lesion.best_frame][number] = lesion
    return [_build_frame_segmentation(context, index, lesions) for index, lesions in lesions_by_frame.items()]


def _build_frame_segmentation(context: ResultContext, frame_index: int, lesions: dict[int, Lesion]) -> Dataset:
    """`lesions` is keyed by the lesion's number in the structured report."""
    shape = (context.header.Rows, context.header.Columns)
    # An outline's origin is the corner of the first pixel, and scikit-image's is its center.
    masks = [polygon2mask(shape, np.array(lesion.outline)[:, ::-1] - 0.5) for lesion in lesions.values()]
    algorithm = AlgorithmIdentificationSequence(
        MANUFACTURER, codes.DCM.ArtificialIntelligence, __version__, parameters={"model": context.metadata.id}
    )
    segments = [
        seg.SegmentDescription(
            segment_number=segment_number,
            segment_label=truncate_text(lesion.label),
            segmented_property_category=codes.SCT.MorphologicallyAbnormalStructure,
            segmented_property_type=codes.SCT.Mass,
            algorithm_type=seg.SegmentAlgorithmTypeValues.AUTOMATIC,
            algorithm_identification=algorithm,
            tracking_uid=context.make_uid(f"lesion-{lesion_number}"),
            tracking_id=f"Lesion {lesion_number}",
        )
        for segment_number, (lesion_number, lesion) in enumerate(lesions.items(), start=1)
    ]
    segmentation = seg.Segmentation(
        [context.make_source_stub()],
        np.stack(masks, axis=-1)[None],
        seg.SegmentationTypeValues.BINARY,
        segments,
        content_label="AI_RESEARCH",
        content_description=RESEARCH_NOTICE,
        **context.get_instance_arguments("segmentation", frame_index),
    )
    if context.is_multi_frame:
        for groups in segmentation.PerFrameFunctionalGroupsSequence:
            groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedFrameNumber = frame_index + 1
    return segmentation
