"""Patient grouping, near-duplicate grouping and the stratified split."""

import io
import shutil
from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mmdet_wsal.data.records import Scan
from mmdet_wsal.data.synthetic import make_phantom
from mmdet_wsal.imaging.near_duplicates import group_near_duplicates, make_thumbnail
from mmdet_wsal.importers.dataset_merge import ScanCandidate
from mmdet_wsal.importers.import_log import ImportLog
from mmdet_wsal.importers.inventory import FrameSummary
from mmdet_wsal.importers.split_assignment import assign_scan_splits
from mmdet_wsal.utils.errors import InputError


def group_splits_by(scans, key):
    splits = defaultdict(set)
    for scan in scans:
        if scan.split != "aside":
            splits[key(scan)].add(scan.split)
    return splits


def make_candidate(index, patient, image_seed, label):
    thumbnail = np.random.default_rng(image_seed).integers(256, size=(16, 16), dtype=np.uint8)
    scan = Scan(
        id=index,
        path=f"{index}",
        width=9,
        height=9,
        pixel_hash=f"{image_seed}",
        patient=f"P{patient}",
        split="aside",
        label=label,
    )
    return ScanCandidate(scan, scan.path, FrameSummary((9, 9), (0, 0, 9, 9), scan.pixel_hash, thumbnail, False, ""))


scan_specs = st.lists(
    st.tuples(st.integers(0, 15), st.integers(0, 40), st.sampled_from(["benign", "normal", None])),
    min_size=1,
    max_size=30,
)


@given(scan_specs, scan_specs, st.integers(0, 9))
@pytest.mark.slow
def test_assign_scan_splits_incremental_import_never_leaks(first, added, seed):
    old = assign_scan_splits(
        [make_candidate(n, *spec) for n, spec in enumerate(first)], (1, 1, 1), ImportLog(), seed=seed
    )
    candidates = [make_candidate(n, *spec) for n, spec in enumerate(first + added)]
    for candidate, scan in zip(candidates, old, strict=False):
        candidate.stored_split = None if scan.split == "aside" else scan.split
    extended = assign_scan_splits(candidates, (1, 1, 1), ImportLog(), seed=seed + 1)
    assert all(before.split in ("aside", after.split) for before, after in zip(old, extended, strict=False))
    for key in (lambda scan: scan.patient, lambda scan: scan.pixel_hash):
        assert all(len(splits) == 1 for splits in group_splits_by(extended, key).values())


def test_assign_scan_splits_is_stratified_and_seeded():
    def assign_splits(seed):
        candidates = [
            make_candidate(n, n, n, "malignant" if n < 20 else "benign" if n < 120 else None) for n in range(150)
        ]
        return assign_scan_splits(candidates, (70, 15, 15), ImportLog(), seed=seed)

    counts = Counter((scan.label, scan.split) for scan in assign_splits(0))
    assert [counts["malignant", name] for name in ("train", "val", "test")] == [14, 3, 3]
    assert [counts["benign", name] for name in ("train", "val", "test")] == [70, 15, 15]
    assert counts[None, "train"] == 30
    assert assign_splits(0) == assign_splits(0) != assign_splits(1)


def test_group_near_duplicates_groups_only_altered_copies():
    scans = [make_phantom("benign", np.random.default_rng(seed)).pixels for seed in range(30)]
    jpeg = io.BytesIO()
    Image.fromarray(scans[0]).save(jpeg, "JPEG", quality=40)
    annotated = scans[2].copy()
    annotated[230:240, 10:90] = 255
    copies = [
        np.asarray(Image.open(jpeg)),
        scans[1][::2, ::2],
        annotated,
        scans[3][:, ::-1],
        scans[4][3:, 4:],
        scans[5] // 2,
    ]
    groups = group_near_duplicates([make_thumbnail(np.ascontiguousarray(pixels)) for pixels in scans + copies])
    assert list(groups[30:]) == list(groups[:6])
    assert len(set(groups)) >= 28


def test_group_near_duplicates_shared_screen_layout_is_not_grouped():
    rng = np.random.default_rng(0)
    thumbnails = rng.integers(200, size=(16, 16)) + rng.integers(25, size=(40, 16, 16))
    thumbnails[1] = thumbnails[0]
    assert len(set(group_near_duplicates(thumbnails.astype(np.uint8)))) == 39


def test_group_near_duplicates_approximate_search_finds_copies():
    rng = np.random.default_rng(0)
    thumbnails = rng.integers(60, 160, size=(2500, 16, 16))
    copies = thumbnails[:200] + rng.integers(-12, 12, size=(200, 16, 16))
    groups = group_near_duplicates(np.concatenate([thumbnails, copies]).astype(np.uint8))
    assert list(groups[2500:]) == list(groups[:200])
    assert len(set(groups)) == 2500


@pytest.mark.parametrize(
    "pattern", ["benign/{p}/{n}.png", "{p}/visit{n}/benign/a.png", "benign/{p}_00{n}.png", "benign/us_{p}_{n}.png"]
)
def test_prepare_infers_patients_from_paths(study, pattern):
    patients = {pattern.format(p=f"P{p}", n=n): p for p in range(8) for n in range(3)}
    study.write_images(*patients)
    scans = study.prepare()
    assert len({(patients[name], scan.patient, scan.split) for name, scan in scans.items()}) == 8
    assert len({scan.patient for scan in scans.values()}) == 8


def test_prepare_patient_pattern_extracts_ids_or_raises(study):
    study.write_images("a1x.png", "b1y.png", "c2x.png")
    assert [scan.patient for scan in study.prepare(patient_pattern=r"(\d)").values()] == ["1", "1", "2"]
    with pytest.raises(InputError, match="matches no image path"):
        study.prepare(patient_pattern="zzz")


def test_prepare_predefined_splits_are_kept_and_leakage_is_logged(study):
    study.write_images("a.png", "b.png", "c.png", "d.png")
    study.write_images("copy.png", like="c.png")
    sheet = "image,patient,label,set\na,1,benign,Training\nb,01,benign,test\nc,2,benign,valid\n"
    sheet += "copy,3,benign,test\nd,1,benign,\n"
    splits = {name[:-4]: scan.split for name, scan in study.prepare(sheet).items()}
    assert splits == {"a": "train", "b": "test", "c": "val", "copy": "test", "d": "aside"}
    assert (
        "Patients in two splits (data leakage inflates the metrics): 1: a.png (train), b.png (test)" in study.log_text
    )
    assert (
        "Near-duplicates in two splits (data leakage inflates the metrics): c.png (val), copy.png (test)"
        in study.log_text
    )


def test_prepare_identical_images_with_different_labels_stay_aside_until_corrected(study):
    study.write_images("a.png", "b.png", like="a")
    assert {scan.split for scan in study.prepare("image,label\na,benign\nb,malignant\n").values()} == {"aside"}
    assert "a.png (benign), b.png (malignant)" in study.log_text
    assert {scan.split for scan in study.prepare("image,label\na,benign\nb,benign\n").values()} == {"train"}


def test_prepare_dicom_patient_ids_group_scans_and_are_not_stored(study):
    def add_dicom(name, patient):
        study.write_dicom(
            f"benign/{name}", study.make_pixels(name), PatientID=f"MRN77{patient}", PatientName="Doe^Jane"
        )

    for index in range(14):
        add_dicom(f"IM{index}", index // 2)
    old = study.prepare()
    assert len({(scan.patient, scan.split) for scan in old.values()}) == 7
    test_index = next(index for index in range(14) if old[f"benign/IM{index}"].split == "test")
    add_dicom("NEW", test_index // 2)
    add_dicom("LISTED", test_index // 2)
    assert study.prepare("image,patient\nLISTED,A\n")["benign/LISTED"].split == "test"
    new = study.prepare([])["benign/NEW"]
    assert (new.patient, new.split) == (old[f"benign/IM{test_index}"].patient, "test")
    assert not any(secret in study.out.read_text() + study.log_text for secret in ("MRN77", "Doe"))


def test_prepare_cine_frames_share_one_split(study):
    study.write_dicom("malignant/cine", np.stack([study.make_pixels(f"{n}") for n in range(12)]))
    study.prepare()
    assert [(scan.frame, scan.frames) for scan in study.dataset.scans] == [(n, 12) for n in range(12)]
    assert len({(scan.patient, scan.split) for scan in study.dataset.scans}) == 1


def test_prepare_test_only_dataset_stays_test_only(study):
    study.write_images("train/benign/a.png", "val/malignant/b.png", "c.png")
    for _ in range(2):
        assert {scan.split for scan in study.prepare(shares=(0, 0, 100)).values()} == {"test"}
    assert "empty" not in study.log_text
    study.write_images("benign/d.png")
    assert study.prepare()["benign/d.png"].split == "test"


def test_prepare_shares_contradicting_fixed_splits_raises(study):
    study.write_images(*(f"benign/{index}.png" for index in range(20)))
    first = study.prepare(shares=(2, 1, 1))
    assert study.prepare(shares=(2, 1, 1)) == first
    assert "applies only to new patients" in study.log_text
    for shares in ((0, 0, 100), (90, 5, 5)):
        with pytest.raises(InputError, match=r"10 in train, 5 in val.*--overwrite"):
            study.prepare(shares=shares)
    sheet = "image,split\n" + "".join(f"{index},train\n" for index in range(20))
    with pytest.raises(InputError, match="--ignore-splits"):
        study.prepare(sheet, shares=(2, 1, 1), overwrite=True)
    assert study.prepare(sheet, shares=(2, 1, 1), overwrite=True, ignore_splits=True) == first


def test_prepare_splits_are_independent_of_root_directory(study):
    study.write_images(*(f"x/y/z/benign/P{index // 2}/{index}.png" for index in range(24)))
    splits = []
    for root in (study.images, study.images / "x/y/z", shutil.copytree(study.images / "x", study.folder / "copy")):
        study.images = root
        splits.append([scan.split for scan in study.prepare(overwrite=True).values()])
    assert splits[0] == splits[1] == splits[2]


def test_group_near_duplicates_shared_sector_outline_is_not_grouped():
    y, x = np.indices((256, 320))
    scans = [make_phantom("benign", np.random.default_rng(seed), size=(320, 256)).pixels for seed in range(24)]
    sectors = [(pixels // 2 + 50) * (abs(x - 160) < y * (0.6, 0.9)[index % 2]) for index, pixels in enumerate(scans)]
    groups = group_near_duplicates([make_thumbnail(pixels) for pixels in (*sectors, sectors[0][::2, ::2])])
    assert groups[-1] == groups[0]
    assert len(set(groups)) >= 20


def test_prepare_per_class_numbering_is_not_patient_id(study):
    study.write_images(*(f"{index} {label} Image.png" for index in range(8) for label in ("Benign", "Malignant")))
    assert len({scan.patient for scan in study.prepare().values()}) == 16


def test_prepare_shares_subdivide_train_directory(study):
    study.write_images("test/benign/a.png", *(f"train/benign/{index}.png" for index in range(10)))
    for _ in range(2):
        assert Counter(s.split for s in study.prepare(shares=(60, 40, 0)).values()) == {"train": 6, "val": 4, "test": 1}


def test_prepare_logs_similarity_of_near_duplicates(study):
    study.write_images("benign/a.png", "benign/b.png", like="a")
    study.prepare()
    assert "benign/a.png, benign/b.png (1.00)" in study.log_text
