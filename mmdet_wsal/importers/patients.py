"""Assigning patient ids: from the spreadsheet, else DICOM PatientID, else the path, else the near-duplicate group."""

import hmac
import secrets
from collections import defaultdict
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from mmdet_wsal.data.splits import normalize_patient_id
from mmdet_wsal.importers.dataset_merge import ScanCandidate
from mmdet_wsal.importers.import_log import ImportLog, format_truncated_list
from mmdet_wsal.importers.path_metadata import infer_patient_ids

_PLACEHOLDER_PREFIX = "look-alike-"  # stored in dataset files, as the patient id of images that have none


def assign_patient_ids(
    candidates: Sequence[ScanCandidate], duplicate_groups: list[list[ScanCandidate]], import_log: ImportLog
) -> None:
    """Give every candidate's scan a patient id, in place."""
    _assign_dicom_ids(candidates, import_log)
    _assign_path_ids(candidates, import_log)
    _unify_id_spellings(candidates)
    _assign_placeholder_ids(duplicate_groups, import_log)


def get_patient_key(candidate: ScanCandidate) -> str:
    return normalize_patient_id(candidate.scan.patient)


def has_patient_id(candidate: ScanCandidate) -> bool:
    """Return True if the scan has a patient id other than a placeholder."""
    return bool(candidate.scan.patient) and not candidate.scan.patient.startswith(_PLACEHOLDER_PREFIX)


def make_dicom_link_key(candidates: Sequence[ScanCandidate]) -> Callable[[ScanCandidate], str | None]:
    """Return a key function that links two patient ids which have the same DICOM PatientID.

    A PatientID shared by more than two is treated as an anonymizer's placeholder, and links nothing.
    """
    patient_keys = defaultdict(set)
    for candidate in candidates:
        if dicom_id := _get_dicom_id(candidate):
            patient_keys[dicom_id].add(get_patient_key(candidate))

    def get_link_key(candidate: ScanCandidate) -> str | None:
        dicom_id = _get_dicom_id(candidate)
        return dicom_id if dicom_id and len(patient_keys[dicom_id]) == 2 else None

    return get_link_key


def _get_dicom_id(candidate: ScanCandidate) -> str | None:
    return candidate.summary.patient_id if candidate.summary else None


def _assign_dicom_ids(candidates: Sequence[ScanCandidate], import_log: ImportLog) -> None:
    """Pseudonymize each PatientID with an HMAC whose key is discarded, so that ids can't be recovered by brute force.

    A later import reuses a pseudonym by reading the PatientID of the files that already have it.
    """
    hmac_key = secrets.token_bytes(32)
    tagged = [(candidate, dicom_id) for candidate in candidates if (dicom_id := _get_dicom_id(candidate))]
    known_ids = {dicom_id: candidate.scan.patient for candidate, dicom_id in reversed(tagged) if candidate.scan.patient}
    unassigned = [(candidate, dicom_id) for candidate, dicom_id in tagged if not candidate.scan.patient]
    for candidate, dicom_id in unassigned:
        pseudonym = "dicom-" + hmac.digest(hmac_key, dicom_id.encode(errors="replace"), "sha256").hex()[:16]
        candidate.scan = replace(candidate.scan, patient=known_ids.get(dicom_id, pseudonym))
    if unassigned:
        import_log.messages.append(f"Patients from DICOM PatientID: {len({dicom_id for _, dicom_id in unassigned}):,}")


def _assign_path_ids(candidates: Sequence[ScanCandidate], import_log: ImportLog) -> None:
    unassigned = [candidate for candidate in candidates if not has_patient_id(candidate)]
    known_ids = {candidate.scan.patient for candidate in candidates if has_patient_id(candidate)}
    inferred_ids = infer_patient_ids({candidate.name: candidate.scan.label for candidate in unassigned}, known_ids)
    for candidate in unassigned:
        candidate.scan = replace(candidate.scan, patient=inferred_ids.get(candidate.name, candidate.scan.patient))
    if inferred_ids:
        examples = format_truncated_list(sorted(set(inferred_ids.values())), 3)
        import_log.messages.append(
            f"Patients inferred from paths: {examples}. If that is wrong, pass --patient-pattern"
        )


def _unify_id_spellings(candidates: Sequence[ScanCandidate]) -> None:
    """Use one spelling per patient, because confidence intervals, counts and query caps compare stored ids exactly."""
    spellings: dict[str, str] = {}
    for candidate in candidates:
        spelling = spellings.setdefault(get_patient_key(candidate), candidate.scan.patient)
        candidate.scan = replace(candidate.scan, patient=spelling)


def _assign_placeholder_ids(duplicate_groups: list[list[ScanCandidate]], import_log: ImportLog) -> None:
    """Give each remaining scan the id of a near-duplicate that has one, or else its group's placeholder."""
    assigned_count = 0
    for group in duplicate_groups:
        representative = min(group, key=lambda candidate: (not candidate.scan.patient, candidate.scan.id)).scan
        patient_id = representative.patient or f"{_PLACEHOLDER_PREFIX}{representative.id}"
        for candidate in group:
            if not candidate.scan.patient:
                assigned_count += 1
                candidate.scan = replace(candidate.scan, patient=patient_id)
    if assigned_count:
        import_log.messages.append(
            f"{assigned_count:,} images have no patient id, so only near-duplicates are kept in the same split. "
            "If a patient has several images, add a patient column or pass --patient-pattern"
        )
    if groups := [group for group in duplicate_groups if len({candidate.scan.path for candidate in group}) > 1]:
        import_log.messages.append(f"Near-duplicates: {sum(map(len, groups)):,} images in {len(groups):,} groups")
