import ctypes
import os
import shutil
import subprocess
import sys

import pytest

from mmdet_wsal.runtime import doctor, gpus
from mmdet_wsal.runtime.doctor import (
    UPSTREAM_PACKAGES_BY_FORK,
    ProbeResult,
    check_cuda,
    check_forks,
    check_runtime,
    check_torch,
)
from mmdet_wsal.runtime.gpus import GpuInfo

VERSIONS = dict.fromkeys([*UPSTREAM_PACKAGES_BY_FORK, "torch", "onnxruntime-gpu"], "1")
T4 = GpuInfo("Tesla T4", 75, 13)
V100 = GpuInfo("Tesla V100", 70, 13)
OLD_DRIVER = GpuInfo("A100", 80, 12)


def write_dist_info(directory, name):
    (directory / f"{name}-1.0.dist-info").mkdir()
    (directory / f"{name}-1.0.dist-info/METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")


@pytest.mark.slow
def test_doctor_command_conflicting_packages_prints_fixes(cli, tmp_path):
    for name in (
        "onnxruntime",
        "onnxruntime_gpu",
        "mmdet",
        "onedl_mmdetection",
        "nvidia_cudnn_cu12",
        "nvidia_cudnn_cu13",
    ):
        write_dist_info(tmp_path, name)
    stdout = cli(
        "doctor", ok=False, env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    ).stdout
    assert "pip uninstall -y onnxruntime-gpu onnxruntime && pip install onnxruntime-gpu" in stdout
    assert "pip uninstall -y mmdet onedl-mmdetection" in stdout
    assert "pip uninstall -y nvidia-cudnn-cu12 nvidia-cudnn-cu13" in stdout
    assert "Problems: 3." in stdout


@pytest.mark.slow
def test_diagnose_environment_missing_libgl_is_detected_in_subprocess(monkeypatch, tmp_path):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(doctor, "check_forks", lambda _: check_forks(VERSIONS))
    modules_before = set(sys.modules)
    results = {result.subject: result for result in doctor.diagnose_environment()}
    assert results["inference on the CPU"].state == "ok"
    assert results["OpenCV"].state == "problem" and "libgl1" in results["OpenCV"].fix
    assert not {"torch", "cv2"} & (set(sys.modules) - modules_before)


STUB_DRIVER_SOURCE = """
#include <string.h>
int cuInit(int flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int index) { *device = 0; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "Tesla V100"); return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) { *value = which == 75 ? 7 : 0; return 0; }
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_get_first_gpu_stub_driver_returns_gpu_info(tmp_path, monkeypatch):
    subprocess.run(
        ["cc", "-shared", "-xc", "-", "-o", tmp_path / "driver.so"], input=STUB_DRIVER_SOURCE.encode(), check=True
    )
    monkeypatch.setattr(gpus, "_load_driver", lambda: ctypes.CDLL(str(tmp_path / "driver.so")))
    assert gpus.get_first_gpu() == GpuInfo("Tesla V100", 70, 12)


@pytest.mark.parametrize(
    ("result", "state", "fix"),
    [
        (check_runtime(VERSIONS), "ok", ""),
        (check_runtime({}), "problem", "pip install"),
        (check_cuda(VERSIONS, None, None), "note", ""),
        (check_cuda(VERSIONS, T4, ProbeResult(True, "CUDAExecutionProvider")), "ok", ""),
        (check_cuda(VERSIONS, T4, ProbeResult(False, "libcublasLt.so.13")), "problem", "mmdet-wsal[cuda]"),
        (check_cuda({"onnxruntime": "1"}, T4, ProbeResult(False, "")), "problem", "pip uninstall -y onnxruntime &&"),
        (check_cuda(VERSIONS, OLD_DRIVER, ProbeResult(False, "")), "problem", "driver to 580"),
        (check_torch(VERSIONS, V100, ProbeResult(False, "no kernel image is available")), "problem", "CUDA 12"),
        (check_torch(VERSIONS, V100, ProbeResult(True, "CUDA")), "ok", ""),
        (check_torch(VERSIONS, OLD_DRIVER, ProbeResult(True, "the CPU")), "problem", "driver to 580"),
        (check_torch(VERSIONS, T4, ProbeResult(True, "the CPU")), "problem", "pytorch.org"),
        (check_forks(VERSIONS), "ok", ""),
        (check_forks({}), "note", "mmdet-wsal[train]"),
        (check_forks({"mmcv-lite": "2"}), "problem", "pip uninstall -y mmcv-lite &&"),
        (check_forks({"onedl-mmcv": "2"}), "problem", "mmdet-wsal[train]"),
    ],
)
def test_check_functions_each_environment_returns_state_and_fix(result, state, fix):
    assert result.state == state and fix in result.fix
