"""A work directory never loses checkpoints by accident, and contains no personal identifiers."""

import shutil
import subprocess
import sys

import pytest
from msgspec.structs import replace

from mmdet_wsal.data.records import Answer, Box, Query
from mmdet_wsal.data.store import load_dataset, save_dataset
from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.importers.prepare import prepare
from mmdet_wsal.plugin.export import export_model
from mmdet_wsal.plugin.training import train_model
from mmdet_wsal.utils.errors import InputError

pytestmark = pytest.mark.slow

TWO_STEPS = {"train_cfg.max_iters": 2, "val_cfg": None}


def make_interrupter(step):
    def raise_at_step(completed, total):
        if completed == step:
            raise KeyboardInterrupt

    return raise_at_step


def test_overwrite_interrupted_fine_tuning_keeps_start_checkpoint(run, dataset_file, tmp_path):
    work_dir = shutil.copytree(run, tmp_path / "run")
    arguments = {"start_from": work_dir, "options": TWO_STEPS}
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train_model(dataset_file, work_dir, overwrite=True, progress=make_interrupter(1), **arguments)
        assert [path.read_bytes() for path in work_dir.glob("*.pth")] == [(run / "iter_20.pth").read_bytes()]
    with pytest.raises(InputError, match=r"start\.pth"):
        train_model(dataset_file, work_dir, resume=True, options=TWO_STEPS)
    assert train_model(dataset_file, work_dir, resume=True, **arguments) == work_dir / "iter_2.pth"


def test_train_existing_run_is_replaced_only_with_overwrite_and_valid_input(
    run, dataset_file, write_mapped_dataset, tiny, tmp_path
):
    work_dir = shutil.copytree(run, tmp_path / "run")
    arguments = {"preset": "fast", "options": {**tiny, "train_cfg.max_iters": 2}}
    broken_file = write_mapped_dataset(tmp_path / "broken.json", lambda scan: replace(scan, path="missing.png"))
    with pytest.raises(InputError, match="already contains a run"):
        train_model(dataset_file, work_dir, **arguments)
    with pytest.raises(InputError, match=r"missing\.png"):
        train_model(broken_file, work_dir, overwrite=True, **arguments)
    for name in ("config.py", "iter_20.pth", "dataset_snapshot.json"):
        assert (work_dir / name).read_bytes() == (run / name).read_bytes()
    train_model(dataset_file, work_dir, overwrite=True, **arguments)
    assert [path.name for path in work_dir.glob("*.pth")] == ["iter_2.pth"]


def test_train_user_config_in_work_dir_raises_and_keeps_it(dataset_file, tiny, tmp_path):
    (tmp_path / "config.py").write_text("# user file")
    with pytest.raises(InputError, match="Rename it"):
        train_model(dataset_file, tmp_path, preset="fast", options=tiny)
    assert (tmp_path / "config.py").read_text() == "# user file"


def test_train_locked_work_dir_fails_without_writing(dataset_file, tiny, tmp_path):
    def start_second_process(completed, total):
        if completed == 1:
            files_before = sorted(tmp_path.rglob("*"))
            arguments = ["train", dataset_file, "--work-dir", tmp_path, "--overwrite"]
            process = subprocess.run([sys.executable, "-m", "wsal_cli", *arguments], capture_output=True, text=True)
            assert process.returncode == 1
            assert "locked by another training process" in process.stderr
            assert sorted(tmp_path.rglob("*")) == files_before

    options = tiny | TWO_STEPS
    checkpoint_path = train_model(dataset_file, tmp_path, preset="fast", options=options, progress=start_second_process)
    assert checkpoint_path.name == "iter_2.pth"


def test_train_unwritable_work_dir_raises(dataset_file):
    with pytest.raises(InputError, match="--work-dir"):
        train_model(dataset_file, dataset_file / "run")


def test_work_dir_identifiable_dataset_is_pseudonymized(dataset_file, tiny, tmp_path):
    dataset = load_dataset(dataset_file)
    scans = [replace(scan, patient=f"SECRET-{scan.id // 2}", columns={"born": "SECRET"}) for scan in dataset.scans]
    weak_scan = next(scan for scan in scans if scan.split == "train" and scan.label == "benign" and not scan.boxes)
    reader = "Dr SECRET"
    box = Box((10, 10, 50, 50), "benign", "reader", reader)
    query = Query(id="q", batch="round-1", scan=weak_scan.id, asked_at="2027-01-01", reader=reader)
    answer = Answer(
        query="q", answered_at="2027-01-01", verdict="lesion", boxes=(box,), account="SECRET@x", reader=reader
    )
    save_dataset(replace(dataset, scans=tuple(scans), queries=(query,), answers=(answer,)), tmp_path / "d.json")
    train_model(tmp_path / "d.json", tmp_path / "run", preset="fast", options=tiny | TWO_STEPS)
    assert not [path for path in tmp_path.glob("run/**/*.*") if b"SECRET" in path.read_bytes()]
    snapshot = load_dataset(tmp_path / "run/dataset_snapshot.json")
    assert supervise(snapshot)[weak_scan.id].state == "strong"
    assert len({scan.patient for scan in snapshot.scans}) == len({scan.patient for scan in scans})


def test_resume_and_export_moved_images_are_relocated(dataset_file, tiny, tmp_path):
    shutil.copytree(dataset_file.parent, tmp_path, dirs_exist_ok=True)
    copied_file = tmp_path / "d.json"
    work_dir = tmp_path / "run"
    options = tiny | {"train_cfg.max_iters": 12}
    with pytest.raises(KeyboardInterrupt):
        train_model(copied_file, work_dir, preset="fast", options=options, progress=make_interrupter(11))
    (tmp_path / "images").rename(tmp_path / "moved")
    with pytest.raises(InputError, match="wsal-cli prepare"):
        train_model(copied_file, work_dir, resume=True)
    prepare(tmp_path / "moved", copied_file)
    assert train_model(copied_file, work_dir, resume=True).name == "iter_12.pth"
    prepare((tmp_path / "moved").rename(tmp_path / "moved_again"), copied_file)
    export_model(work_dir, tmp_path / "m.onnx", fp32_only=True)
    assert (tmp_path / "m.onnx").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
def test_checkpoint_write_failure_names_path_and_leaves_run_resumable(dataset_file, tiny, tmp_path):
    import resource

    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_file_size(completed, total):
        if completed == 2:
            size_limit = (tmp_path / "iter_1.pth").stat().st_size // 2
            resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, original_limits[1]))

    options = tiny | TWO_STEPS | {"default_hooks.checkpoint.interval": 1}
    try:
        with pytest.raises(InputError, match=r"iter_2\.pth could not be written: File too large.*--resume"):
            train_model(dataset_file, tmp_path, preset="fast", options=options, progress=limit_file_size)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert [path.name for path in tmp_path.iterdir() if ".pth" in path.name] == ["iter_1.pth"]
    assert train_model(dataset_file, tmp_path, resume=True).name == "iter_2.pth"
