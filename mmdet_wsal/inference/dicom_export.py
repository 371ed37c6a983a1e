"""`infer --dicom`: write every file's DICOM results into the output directory."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from mmdet_wsal.imaging.file_search import SkippedFile, mark_generated_directory
from mmdet_wsal.inference.dicom_results import write_dicom_results
from mmdet_wsal.inference.output_layout import DICOM
from mmdet_wsal.inference.output_manifest import OutputManifest
from mmdet_wsal.runtime.aggregation import FileResult
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.utils.errors import InputError


def export_dicom_results(
    manifest: OutputManifest,
    model: Model,
    files: Sequence[FileResult],
    paths_by_name: Mapping[str, Path],
    pixel_size: float | None,
) -> list[SkippedFile]:
    """Replace the previous run's DICOM results, and return the files that got none, with the reason."""
    directory = manifest.directory / DICOM
    manifest.delete_files([name for name in manifest.names if name.startswith(f"{DICOM}/")])
    mark_generated_directory(directory)
    written_paths = []
    failures = []
    try:
        for file in files:
            source = paths_by_name[file.image]
            try:
                written_paths += write_dicom_results(source, file, model.card, directory, pixel_size=pixel_size)
            except (InputError, OSError) as error:
                reason = str(error).removeprefix(f"{source}: ")
                failures.append(SkippedFile(source, file.image, f"no DICOM results were written: {reason}"))
    finally:
        manifest.add_written_files(f"{DICOM}/{path.name}" for path in written_paths)
    return failures
