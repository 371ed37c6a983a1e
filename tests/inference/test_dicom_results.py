import shutil
import subprocess

import numpy as np
import pydicom
import pytest
from dicom_fixtures import add_study
from highdicom import sr
from model_fixtures import TALL_BOX, make_clip_frames, make_out_of_distribution_image, save_dicom
from pydicom.sr.codedict import codes
from toy_model import make_blob_image

from mmdet_wsal import InputError
from mmdet_wsal.formats.dicom_annotations import read_dicom_annotations
from mmdet_wsal.inference.dicom_results import write_dicom_results

pytestmark = pytest.mark.slow


def write_results(model, source):
    _, file = model.predict_file(source)
    paths = write_dicom_results(source, file, model.card, source.with_name("results"))
    return {pydicom.dcmread(path).Modality: path for path in paths}


def save_still(directory, **attributes):
    path = save_dicom(directory / "still.dcm", make_blob_image(TALL_BOX), region=(0, 0, 239, 179), mm_per_pixel=0.1)
    return add_study(path, **attributes)


def assert_valid(paths):
    if not (shutil.which("dciodvfy") and shutil.which("dsrdump")):
        pytest.skip("needs dicom3tools and dcmtk")
    for path in paths.values():
        output = subprocess.run(["dciodvfy", path], capture_output=True, errors="replace").stderr
        assert [line for line in output.splitlines() if line.startswith("Error")] == [], output
    dump = subprocess.run(["dsrdump", "+Pl", paths["SR"]], capture_output=True, errors="replace")
    assert dump.returncode == 0 and "E: " not in dump.stderr, dump.stderr
    return dump.stdout


def test_write_dicom_results_still_gives_valid_objects_in_source_study(full_model, tmp_path):
    source = save_still(tmp_path)
    paths = write_results(full_model, source)
    assert set(paths) == {"SR", "SEG", "OT"}
    header = pydicom.dcmread(source)
    for result in map(pydicom.dcmread, paths.values()):
        assert (result.StudyInstanceUID, result.PatientID) == (header.StudyInstanceUID, header.PatientID)
        assert result.SeriesInstanceUID != header.SeriesInstanceUID
        assert "research, unverified" in result.SeriesDescription

    report = sr.srread(paths["SR"])
    (group,) = report.content.get_planar_roi_measurement_groups()
    assert report.VerificationFlag == "UNVERIFIED"
    assert group.finding_type.meaning == "malignant"
    assert (*group.roi.value.min(0), *group.roi.value.max(0)) == pytest.approx(TALL_BOX, abs=6)
    assert group.get_measurements(codes.SCT.LongAxis)[0].value == pytest.approx(13.3, abs=1)
    mask = pydicom.dcmread(paths["SEG"]).pixel_array > 0
    lesion = make_blob_image(TALL_BOX) < 80
    assert (mask & lesion).sum() / (mask | lesion).sum() > 0.8
    assert full_model.card.id in assert_valid(paths)


def test_write_dicom_results_cine_references_best_frame(full_model, tmp_path):
    source = add_study(save_dicom(tmp_path / "cine.dcm", make_clip_frames(12, range(6, 12)), frame_rate=10))
    paths = write_results(full_model, source)
    (group,) = sr.srread(paths["SR"]).content.get_planar_roi_measurement_groups()
    (groups,) = pydicom.dcmread(paths["SEG"]).PerFrameFunctionalGroupsSequence
    reference = groups.DerivationImageSequence[0].SourceImageSequence[0]
    assert reference.ReferencedSOPClassUID == pydicom.dcmread(source).SOPClassUID
    assert reference.ReferencedFrameNumber == group.roi.ContentSequence[0].referenced_frame_numbers[0] > 6
    assert_valid(paths)


def test_write_dicom_results_rerun_keeps_uids_and_other_model_changes_them(model, full_model, tmp_path):
    source = save_still(tmp_path)
    first = write_results(full_model, source)
    assert write_results(full_model, source) == first
    without_masks = write_results(model, source)
    assert set(without_masks) == {"SR", "OT"}
    assert not set(without_masks.values()) & set(first.values())
    assert_valid(without_masks)


@pytest.mark.parametrize(
    ("character_set", "name"),
    [
        ("ISO_IR 100", "Müller^Zoë"),
        ("ISO_IR 144", "Иванова^Анна"),
        (["", "ISO 2022 IR 87"], "Yamada^Hanako=山田^花子"),
        ("GB18030", "王小云"),
    ],
)
def test_write_dicom_results_any_character_set_keeps_patient_name(full_model, tmp_path, caplog, character_set, name):
    paths = write_results(full_model, save_still(tmp_path, SpecificCharacterSet=character_set, PatientName=name))
    assert {str(pydicom.dcmread(path).PatientName) for path in paths.values()} == {name}
    assert name not in caplog.text


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_write_dicom_results_missing_and_invalid_attributes_gives_valid_objects(full_model, tmp_path):
    source = save_still(tmp_path, PatientSex="U", StudyDate="2024.01.31", PatientBirthDate="unknown")
    header = pydicom.dcmread(source)
    del header.PatientName, header.AccessionNumber, header.StudyTime, header.StudyID
    header.save_as(source)
    paths = write_results(full_model, source)
    assert pydicom.dcmread(paths["SR"]).StudyDate == "20240131"
    assert_valid(paths)


def test_write_dicom_results_without_study_raises_with_reason(full_model, tmp_path, save):
    with pytest.raises(InputError, match="no SeriesInstanceUID"):
        write_results(full_model, save_dicom(tmp_path / "bare.dcm", make_blob_image()))
    with pytest.raises(InputError, match="not a DICOM file"):
        write_results(full_model, save(tmp_path / "image.png"))


def test_write_dicom_results_out_of_distribution_gives_only_note(full_model, tmp_path):
    paths = write_results(full_model, add_study(save_dicom(tmp_path / "other.dcm", make_out_of_distribution_image())))
    assert set(paths) == {"SR"}
    text = assert_valid(paths)
    assert "Not assessed" in text and "Not flagged" not in text and "Probability" not in text


def test_read_dicom_annotations_own_results_returns_no_regions(full_model, tmp_path):
    paths = write_results(full_model, save_still(tmp_path))
    assert [read_dicom_annotations(paths[modality]).regions for modality in ("SR", "SEG")] == [[], []]
    assert np.any(pydicom.dcmread(paths["OT"]).pixel_array)


def test_write_dicom_results_retired_sop_class_is_referenced_unchanged(full_model, tmp_path):
    retired_ultrasound_class = "1.2.840.10008.5.1.4.1.1.6"
    for path in write_results(full_model, save_still(tmp_path, SOPClassUID=retired_ultrasound_class)).values():
        elements = pydicom.dcmread(path).iterall()
        referenced = {element.value for element in elements if element.keyword == "ReferencedSOPClassUID"}
        assert referenced == {retired_ultrasound_class}
