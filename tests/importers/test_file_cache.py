"""A repeated `prepare` decodes only new and modified files."""

import os

import pytest

from mmdet_wsal.imaging import hashing
from mmdet_wsal.importers import inventory
from mmdet_wsal.utils.errors import InputError


@pytest.fixture
def decoded_names(monkeypatch):
    names = []
    for function_name in ("summarize_frames", "read_mask", "classify_texture"):

        def record_call(path, read_file=getattr(inventory, function_name), **options):  # noqa: B008
            names.append(path.name)
            return read_file(path, **options)

        monkeypatch.setattr(inventory, function_name, record_call)
    return names


def test_prepare_grown_study_decodes_only_new_files(study, decoded_names):
    study.write_images("benign/a.png")
    study.write_mask("benign/a_mask.png", (10, 10, 40, 40))
    first = study.prepare()["benign/a.png"]
    study.write_images("benign/b.png")
    decoded_names.clear()
    assert study.prepare()["benign/a.png"] == first
    assert set(decoded_names) == {"b.png"}


def test_prepare_modified_file_with_same_size_and_mtime_is_detected(study):
    study.write_images("benign/a.bmp")
    study.prepare()
    status = study.make_path("benign/a.bmp").stat()
    study.write_images("benign/a.bmp", like="other")
    os.utime(study.make_path("benign/a.bmp"), ns=(status.st_atime_ns, status.st_mtime_ns))
    hashing._hash_file_cached.cache_clear()  # as in a new process
    with pytest.raises(InputError, match="modified"):
        study.prepare()


def test_prepare_cache_has_no_patient_id_and_may_be_damaged(study):
    study.write_dicom("benign/IM1", study.make_pixels("1"), PatientID="MRN771")
    study.prepare()
    [cache_file] = (study.folder / ".dataset.json.cache").iterdir()
    assert b"MRN771" not in cache_file.read_bytes()
    study.write_dicom("benign/IM2", study.make_pixels("2"), PatientID="MRN771")
    scans = study.prepare()
    assert len({scan.patient for scan in scans.values()}) == 1
    cache_file.write_bytes(cache_file.read_bytes()[:50])
    assert study.prepare() == scans
