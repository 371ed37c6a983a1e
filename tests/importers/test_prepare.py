"""End-to-end tests of the `prepare` and `export-coco` commands."""

import resource
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.data.synthetic import make_phantom, write_phantoms


@pytest.mark.slow
def test_prepare_then_export_coco_round_trips_boxes(study, cli):
    write_phantoms(study.images, 20, seed=0)
    study.make_path("benign/cut.png").write_bytes(b"")
    stdout = cli("prepare", study.images, "--out", study.out, "--keep-boxes", 4, "--shares", 2, 1, 1).stdout
    assert "Files that can't be read (1):" in stdout
    assert "20 images" in stdout
    assert stdout.endswith(f"wsal-cli inspect {study.out} --out inspection --overwrite\n")

    cli("export-coco", study.out, "--out", study.folder / "coco")
    dataset = load_dataset(study.out)
    train = COCO(study.folder / "coco" / "train.json")
    assert set(train.imgs) == {scan.id for scan in dataset.split("train") if scan.boxes or scan.label == "normal"}
    assert len(train.anns) == 4
    for box in train.anns.values():
        image = train.imgs[box["image_id"]]
        mask = Image.open(study.folder / "coco" / image["file_name"].replace(".png", "_mask.png"))
        x, y, width, height = box["bbox"]
        assert (x, y, x + width, y + height) == pytest.approx(mask.getbbox(), abs=3)
        assert f"/{train.cats[box['category_id']]['name']}/" in image["file_name"]
    assert "--overwrite" in cli("export-coco", study.out, "--out", study.folder / "coco", ok=False).stderr


@pytest.mark.slow
def test_prepare_cli_flags_from_error_messages_resolve_errors(study, cli):
    study.write_images("valid/benign/a.png", "valid/benign/b.png", "drafts/c.png")
    for name in "ab":
        study.write_mask(f"masks/{name}.png", (2, 2, 98, 78))
    arguments = ["prepare", study.images, "--out", study.out, "--ignore", "drafts", "--labels", "none"]
    assert "--allow odd-boxes" in cli(*arguments, ok=False).stderr
    assert "--ignore-splits" in cli(*arguments, "--boxes", "none", ok=False).stderr
    cli(*arguments, "--allow", "odd-boxes", "--ignore-splits")
    assert [(scan.split, len(scan.boxes)) for scan in load_dataset(study.out).scans] == [("train", 1)] * 2


@pytest.mark.slow
def test_export_coco_dicom_input_is_converted(study, cli):
    study.write_dicom("normal/IM1", np.full((80, 100), 200, dtype=np.uint8), regions=[(0, 20, 99, 79)])
    study.prepare()
    cli("export-coco", study.out, "--out", study.folder / "coco")
    [image] = COCO(study.folder / "coco" / "train.json").imgs.values()
    assert Image.open(study.folder / "coco" / image["file_name"]).getbbox() == (0, 20, 100, 80)


@pytest.mark.parametrize("extra_arguments", [["--labels", "missing.csv"], ["--map", "oops"], ["--shares", 0, 0, 0]])
@pytest.mark.slow
def test_prepare_cli_invalid_arguments_print_error(study, cli, extra_arguments):
    study.write_images("a.png")
    assert cli("prepare", study.images, "--out", study.out, *extra_arguments, ok=False).stderr.startswith("Error: ")
    assert not study.out.exists()


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.slow
def test_prepare_interrupted_write_preserves_old_file(study, killed):
    """RLIMIT_FSIZE simulates a full disk. Unless SIGXFSZ is ignored, it kills the process mid-write."""
    study.write_images("benign/a.png")
    study.prepare()
    before = study.out.read_bytes()
    study.write_images("benign/b.png")
    action = "SIG_DFL" if killed else "SIG_IGN"
    code = f"import signal; signal.signal(signal.SIGXFSZ, signal.{action}); import wsal_cli.__main__"

    def set_resource_limits():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    command = [sys.executable, "-B", "-c", code, "prepare", study.images, "--out", study.out]
    process = subprocess.run(command, preexec_fn=set_resource_limits, capture_output=True, text=True)
    assert process.returncode == (-signal.SIGXFSZ if killed else 1)
    assert killed or process.stderr.endswith("File too large.\n")
    assert bool(list(study.folder.glob(".*.tmp"))) == killed
    assert study.out.read_bytes() == before
    assert len(study.prepare()) == 2


def test_make_phantom_is_seeded_and_classes_differ_in_shape():
    def compute_box_fill_fractions(label):
        phantoms = [make_phantom(label, np.random.default_rng(seed)) for seed in range(5)]
        assert all(
            phantom.pixels[phantom.mask].mean() < 0.6 * phantom.pixels[~phantom.mask].mean() for phantom in phantoms
        )
        return [phantom.mask.sum() / phantom.mask.any(0).sum() / phantom.mask.any(1).sum() for phantom in phantoms]

    assert max(compute_box_fill_fractions("malignant")) < min(compute_box_fill_fractions("benign"))
    first, second = (make_phantom("normal", np.random.default_rng(0)) for _ in range(2))
    assert np.array_equal(first.pixels, second.pixels)
    assert not first.mask.any()


@pytest.mark.slow
def test_prepare_bus_uclm_subset_imports_patients_and_boxes(study, real_data):
    patients = ("ALWI", "CAWI", "FLKA", "HESN", "PLBA", "TOCI", "VITR", "ANAT")
    for file in (real_data / "bus-uclm").glob("*/*_00[0-3].*"):
        if file.name.startswith(patients):
            study.make_path(f"{file.parent.name}/{file.name}").symlink_to(file)
    scans = study.prepare(real_data / "bus-uclm" / "INFO.csv")
    assert {scan.patient for scan in scans.values()} == set(patients)
    assert all(bool(scan.boxes) == (scan.label != "normal") for scan in scans.values() if scan.patient != "HESN")
    assert "HESN_002.jpg: the image is 790×468" in study.log_text
