import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.locking import lock_file, reserve_output_path


def enter_in_other_thread(context_manager):
    def enter_context():
        with context_manager:
            pass

    with ThreadPoolExecutor(1) as executor:
        executor.submit(enter_context).result()


def test_lock_file_is_reentrant_and_excludes_other_threads(tmp_path):
    path = tmp_path / "new" / ".lock"
    with lock_file(path), lock_file(path, "busy"), pytest.raises(InputError, match=r"^busy$"):
        enter_in_other_thread(lock_file(path, "busy"))
    enter_in_other_thread(lock_file(path, "busy"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_lock_file_with_private_umask_is_writable_by_other_users(tmp_path):
    umask = os.umask(0o077)
    try:
        with lock_file(tmp_path / ".lock"):
            assert (tmp_path / ".lock").stat().st_mode & 0o777 == 0o666
    finally:
        os.umask(umask)


def test_reserve_output_path_second_writer_raises(tmp_path):
    path = tmp_path / "model.onnx"
    with reserve_output_path(path, overwrite=False):
        with pytest.raises(InputError, match=r"Another process is writing .*model\.onnx"):
            enter_in_other_thread(reserve_output_path(path, overwrite=True))
        path.touch()
    with pytest.raises(InputError, match="exists"):
        enter_in_other_thread(reserve_output_path(path, overwrite=False))
