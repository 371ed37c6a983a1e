"""A file's results as DICOM objects in the source's study. They carry the patient's identity."""

from pathlib import Path

from pydicom import Dataset

from mmdet_wsal.inference.dicom_results.context import ResultContext
from mmdet_wsal.inference.dicom_results.secondary_capture import build_secondary_capture
from mmdet_wsal.inference.dicom_results.segmentation import build_segmentations
from mmdet_wsal.inference.dicom_results.structured_report import build_structured_report
from mmdet_wsal.runtime.aggregation import FileResult
from mmdet_wsal.runtime.metadata import ModelMetadata
from mmdet_wsal.utils.atomic_write import open_atomic_path
from mmdet_wsal.utils.errors import InputError


def build_dicom_results(
    source: Path, file: FileResult, metadata: ModelMetadata, *, pixel_size: float | None = None
) -> list[Dataset]:
    """Return a structured report, the segmentations and a secondary capture for the DICOM file `source`.

    An out-of-distribution file gets only a report, which says that it was not assessed.
    """
    context = ResultContext.read(source, file, metadata, pixel_size)
    try:
        objects = [build_structured_report(context)]
        if not file.out_of_distribution:
            objects += [*build_segmentations(context), build_secondary_capture(context)]
    except (ValueError, TypeError) as error:  # highdicom's validation of the source's attributes
        raise InputError(f"{source}: no valid DICOM result can reference it ({error}).") from error
    return [context.add_identity(dataset) for dataset in objects]


def write_dicom_results(
    source: Path, file: FileResult, metadata: ModelMetadata, directory: Path, *, pixel_size: float | None = None
) -> list[Path]:
    """Write `build_dicom_results` into `directory`, named by SOP instance UID, and return the paths."""
    paths = []
    for dataset in build_dicom_results(source, file, metadata, pixel_size=pixel_size):
        paths.append(directory / f"{dataset.SOPInstanceUID}.dcm")
        with open_atomic_path(paths[-1]) as temp_path:
            dataset.save_as(temp_path, enforce_file_format=True)
    return paths
