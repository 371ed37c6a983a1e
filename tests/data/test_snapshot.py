from pathlib import Path

from msgspec.structs import replace

from mmdet_wsal.data.snapshot import SNAPSHOT_FILE_NAME, load_snapshot, pseudonymize_dataset
from mmdet_wsal.data.store import load_dataset, save_dataset

FORMAT_3 = Path(__file__).parents[1] / "formats" / "dataset-3.json"


def test_load_snapshot_after_images_moved_relocates_without_writing(tmp_path):
    dataset = replace(load_dataset(FORMAT_3), root=tmp_path.resolve(), excluded_files=("secret.png",))
    snapshot_path = tmp_path / SNAPSHOT_FILE_NAME
    save_dataset(pseudonymize_dataset(dataset), snapshot_path)
    content = snapshot_path.read_bytes()
    assert not any(text in content for text in (b"secret", b"labels.csv", b"masks/", b"Dr. Roe"))
    assert load_dataset(snapshot_path).flag_classes == dataset.flag_classes
    (tmp_path / "moved.png").touch()
    scans = (replace(dataset.scans[0], path="moved.png"), replace(dataset.scans[1], path="no.png"), *dataset.scans[2:])
    save_dataset(replace(dataset, scans=scans), tmp_path / "dataset.json")
    snapshot = load_snapshot(snapshot_path, str(tmp_path / "dataset.json"))
    assert [scan.path for scan in snapshot.scans[:2]] == ["moved.png", dataset.scans[1].path]
    assert snapshot_path.read_bytes() == content
