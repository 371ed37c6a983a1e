"""Derive patient ids from file paths. DICOM patient identifiers are never used, so they cannot leak into outputs."""

from collections.abc import Sequence

from mmdet_wsal.utils.errors import InputError


def extract_patient_ids(names: Sequence[str], pattern: str) -> dict[str, str]:
    """Map each name that the regular expression `pattern` matches to its patient id, as `prepare` does."""
    from mmdet_wsal.importers import path_metadata  # deferred to keep `Model` fast to import

    patient_ids = path_metadata.extract_patient_ids(names, pattern)
    if names and not patient_ids:
        raise InputError(
            f'--patient-pattern "{pattern}" matches none of the paths, such as {names[0]}. '
            "Pass a regular expression that matches the patient id."
        )
    return patient_ids
