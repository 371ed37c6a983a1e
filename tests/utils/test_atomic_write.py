import csv
import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mmdet_wsal import InputError
from mmdet_wsal.utils.atomic_write import check_output_paths, open_atomic_path, write_atomic, write_csv


def test_open_atomic_path_on_failure_keeps_old_file_and_removes_temp_file(tmp_path):
    path = tmp_path / "new" / "a"
    write_atomic(path, b"old")
    with pytest.raises(KeyboardInterrupt), open_atomic_path(path) as temp_path:
        temp_path.write_bytes(b"half")
        raise KeyboardInterrupt
    assert [(file.name, file.read_bytes()) for file in path.parent.iterdir()] == [("a", b"old")]


def test_write_atomic_through_symlink_preserves_link_and_mode(tmp_path):
    target, link = tmp_path / "real", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    write_atomic(link, b"new")
    assert link.is_symlink()
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (b"new", 0o600)


def test_write_csv_formula_like_text_is_escaped(tmp_path):
    write_csv(tmp_path / "a.csv", ["name", "value"], [["=1+1", -1.5], ['유방, "a"', "@x"]])
    rows = list(csv.reader((tmp_path / "a.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert rows == [["name", "value"], ["'=1+1", "-1.5"], ['유방, "a"', "'@x"]]


def test_open_atomic_path_on_full_disk_names_target_path(tmp_path):
    with pytest.raises(OSError, match=r"No space.*a\.json'$"), open_atomic_path(tmp_path / "a.json"):
        raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.slow
def test_check_output_paths_removes_only_stale_temp_files(tmp_path):
    code = (
        "import os, sys, pathlib; from mmdet_wsal.utils.atomic_write import open_atomic_path\n"
        "with open_atomic_path(pathlib.Path(sys.argv[1])): os._exit(9)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "killed.onnx"])
    assert {path.suffix for path in tmp_path.iterdir()} == {".tmp", ".lock"}
    (tmp_path / ".notes.0123abcd.tmp").touch()
    with open_atomic_path(tmp_path / "running") as temp_path:
        temp_path.write_bytes(b"whole")
        check_output_paths([tmp_path / "next.onnx"], overwrite=False)
    assert {path.name for path in tmp_path.iterdir()} == {".notes.0123abcd.tmp", "running"}
    assert (tmp_path / "running").read_bytes() == b"whole"


@pytest.mark.parametrize(
    ("name", "message"),
    [("file", "exists"), ("directory", "is a directory"), ("file/a/b", "is a file"), ("n" * 300, "can't be written")],
)
def test_check_output_paths_unwritable_path_raises(tmp_path, name, message):
    (tmp_path / "file").touch()
    (tmp_path / "directory").mkdir()
    with pytest.raises(InputError, match=f"{name[:4]}.* {message}"):
        check_output_paths([tmp_path / name], overwrite=name != "file")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_check_output_paths_read_only_directory_names_given_path(tmp_path, monkeypatch):
    (tmp_path / "locked").mkdir(0o555)
    monkeypatch.chdir(tmp_path)
    user_id = os.geteuid()
    os.seteuid(user_id or 65534)  # root may write anywhere
    try:
        with pytest.raises(InputError, match=r"^locked/new/a\.onnx can't be written: Permission denied"):
            check_output_paths([Path("locked/new/a.onnx")], overwrite=False)
    finally:
        os.seteuid(user_id)


def test_check_output_paths_longest_name_passes_and_creates_nothing(tmp_path):
    path = tmp_path / "new" / ("é" * 127)
    check_output_paths([path], overwrite=False)
    assert list(tmp_path.iterdir()) == []
    write_atomic(path, b"a")
    assert path.read_bytes() == b"a"


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
def test_open_atomic_path_does_not_lock_data_file(tmp_path):
    """On SMB, a lock would block I/O through the caller's descriptor."""
    import fcntl

    with open_atomic_path(tmp_path / "a") as temp_path, temp_path.open("wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
