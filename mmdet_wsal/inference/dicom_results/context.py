"""What the DICOM objects of one result share: the source's identity, deterministic UIDs and the model's identity."""

import hashlib
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec
import pydicom
from pydicom import Dataset, config
from pydicom.dataelem import DataElement
from pydicom.errors import InvalidDicomError
from pydicom.sr.coding import Code
from pydicom.uid import UID, ExplicitVRLittleEndian, UltrasoundImageStorage
from pydicom.valuerep import validate_value

from mmdet_wsal import __version__
from mmdet_wsal.formats.dicom_annotations import MANUFACTURER
from mmdet_wsal.imaging.reading import read_picture
from mmdet_wsal.runtime.aggregation import FileResult
from mmdet_wsal.runtime.metadata import ModelMetadata
from mmdet_wsal.utils.errors import InputError

RESEARCH_NOTICE = "Research result, unverified. Not for diagnosis."
CODING_SCHEME = "99WSAL"
FIRST_SERIES_NUMBER = 9001
SERIES_ROLES = ("report", "segmentation", "overlay")
MAX_LONG_STRING_BYTES = 64
REQUIRED_UIDS = ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID")
# A PACS files an object by these, so they are copied even if the source violates the standard.
IDENTITY_KEYWORDS = ("PatientName", "PatientID", "AccessionNumber", "StudyID", "ReferringPhysicianName")
# These must be present but may be empty, so an invalid value is dropped.
VALIDATED_KEYWORDS = ("PatientBirthDate", "StudyDate", "StudyTime")
OPTIONAL_KEYWORDS = ("IssuerOfPatientID", "StudyDescription")


@dataclass(frozen=True)
class ResultContext:
    path: Path
    header: Dataset
    file: FileResult
    metadata: ModelMetadata
    model_key: str  # a hash of the weights, the calibration and the settings
    pixel_hash: str  # distinguishes sources to which an anonymizer gave one UID

    @classmethod
    def read(cls, path: Path, file: FileResult, metadata: ModelMetadata, pixel_size: float | None) -> Self:
        try:
            header = pydicom.dcmread(path, stop_before_pixels=True, force=path.suffix.lower() in ("", ".dcm"))
        except InvalidDicomError as error:
            raise InputError(f"{path}: it is not a DICOM file, so there is no study to add results to.") from error
        for keyword in REQUIRED_UIDS:
            if not header.get(keyword):
                raise InputError(
                    f"{path}: it has no {keyword}, which a result must reference. Export it from the PACS."
                )
        model_key = hashlib.sha256(msgspec.json.encode((metadata, pixel_size))).hexdigest()
        return cls(path, header, file, metadata, model_key, read_picture(path).pixel_hash)

    @property
    def is_multi_frame(self) -> bool:
        return "NumberOfFrames" in self.header

    def make_uid(self, purpose: str) -> UID:
        """Derive a UID from the source instance and the model, so that a rerun creates no duplicate."""
        return derive_uid(self.model_key, self.header.SOPInstanceUID, self.pixel_hash, purpose)

    def get_instance_arguments(self, role: str, index: int = 0) -> dict[str, Any]:
        """Return highdicom's arguments for instance `index` of a role. Each role has one series per source series."""
        instance_number = str(self.header.get("InstanceNumber") or "")
        return {
            "series_instance_uid": derive_uid(self.model_key, self.header.SeriesInstanceUID, role),
            "series_number": FIRST_SERIES_NUMBER + SERIES_ROLES.index(role),
            "series_description": f"AI {role} (research, unverified)",
            "sop_instance_uid": self.make_uid(f"{role}-{index}"),
            "instance_number": max(1, int(instance_number)) if instance_number.isdigit() else 1,
            "manufacturer": MANUFACTURER,
            "manufacturer_model_name": MANUFACTURER,
            "software_versions": __version__,
            "device_serial_number": truncate_text(self.metadata.id),
            "transfer_syntax_uid": ExplicitVRLittleEndian,
            "specific_character_set": "ISO_IR 192",
        }

    def make_source_stub(self) -> Dataset:
        """Return a header with the source's UIDs and no identity.

        highdicom rejects a source with invalid attributes, a retired SOP class or several frames, and logs patient
        names that it finds unusual. `add_identity` restores what the stub omits.
        """
        stub = Dataset()
        for keyword in (*REQUIRED_UIDS, "Rows", "Columns"):
            setattr(stub, keyword, self.header.get(keyword))
        for keyword in (*IDENTITY_KEYWORDS, *VALIDATED_KEYWORDS, "PatientSex"):
            setattr(stub, keyword, None)
        stub.SOPClassUID = UltrasoundImageStorage
        return stub

    def add_identity(self, dataset: Dataset) -> Dataset:
        """Copy into `dataset` the patient and study attributes, as UTF-8, and the source's SOP class."""
        for element in dataset.iterall():
            if element.keyword == "ReferencedSOPClassUID":
                element.value = self.header.SOPClassUID
        for keyword in (*IDENTITY_KEYWORDS, *OPTIONAL_KEYWORDS):
            if self.header.get(keyword):
                element = self.header[keyword]
                text = "\\".join(map(str, element.value)) if element.VM > 1 else str(element.value)
                dataset.add(DataElement(element.tag, element.VR, text, validation_mode=config.IGNORE))
        for keyword in VALIDATED_KEYWORDS:
            if self.header.get(keyword):
                element = self.header[keyword]
                text = str(element.value).replace(":", "")
                text = text.replace(".", "").replace("-", "") if element.VR == "DA" else text
                with suppress(ValueError):
                    validate_value(element.VR, text, config.RAISE)
                    setattr(dataset, keyword, text)
        sex = str(self.header.get("PatientSex") or "").upper()[:1]
        dataset.PatientSex = sex if sex in ("M", "F", "O") else None
        if dataset.Modality != "SR":
            dataset.PatientOrientation = None  # unknown for ultrasound
        if dataset.Modality == "OT":
            laterality = self.header.get("Laterality")
            dataset.Laterality = laterality if laterality in ("L", "R") else None
        return dataset


def derive_uid(*parts: str) -> UID:
    return UID(f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, '/'.join([MANUFACTURER, *parts])).int}")


def make_private_code(meaning: str) -> Code:
    """Return a code of our own scheme, for a concept such as a user's class name that no standard scheme has."""
    return Code(hashlib.sha256(meaning.encode()).hexdigest()[:12].upper(), CODING_SCHEME, truncate_text(meaning))


def truncate_text(text: str) -> str:
    """Fit `text` to a DICOM long string, in which a backslash would separate values."""
    return text.replace("\\", "/").encode()[:MAX_LONG_STRING_BYTES].decode(errors="ignore")
