"""Environment checks for `wsal-cli doctor`: installed packages, devices, and the fix for each problem.

Libraries that may be broken are imported in a subprocess, so that a crash is reported as a failed check.
"""

import json
import platform
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import distributions
from typing import Literal

from mmdet_wsal import __version__
from mmdet_wsal.runtime.gpus import GpuInfo
from mmdet_wsal.utils.parallel import get_core_count

RUNTIME_PACKAGES = ("onnxruntime-gpu", "onnxruntime", "onnxruntime-openvino", "onnxruntime-directml")
UPSTREAM_PACKAGES_BY_FORK = {
    "onedl-mmdetection": ("mmdet",),
    "onedl-mmcv": ("mmcv", "mmcv-full", "mmcv-lite"),
    "onedl-mmengine": ("mmengine", "mmengine-lite"),
    "onedl-mim": ("openmim",),
}
CUDNN_PACKAGES = ("nvidia-cudnn-cu12", "nvidia-cudnn-cu13")
INSTALL_TRAIN_EXTRA = "pip install 'mmdet-wsal[train]'"
INSTALL_CUDA_EXTRA = "pip install 'mmdet-wsal[cuda]'"
PROBE_TIMEOUT_SECONDS = 300

# Requirements of the torch and ONNX Runtime wheels on PyPI.
MIN_CUDA_VERSION = 13
MIN_DRIVER_VERSION = 580
MIN_COMPUTE_CAPABILITY = 75  # sm_75

# `torch.cuda.is_available()` is True even if the wheel has no kernels for the GPU, so run cuDNN and cuBLAS kernels
# forward and backward.
TORCH_PROBE_CODE = """
import mmdet_wsal.plugin, torch
x = torch.ones(1, 1, 8, 8, device="cuda" if torch.cuda.is_available() else "cpu", requires_grad=True)
torch.conv2d(x @ x, x).sum().backward()
assert x.grad.sum().item() == 1536, "a test kernel returned an incorrect gradient"
print("CUDA" if x.is_cuda else "the CPU")
"""


@dataclass(frozen=True)
class CheckResult:
    subject: str
    state: Literal["ok", "note", "problem"]
    detail: str
    fix: str = ""


@dataclass(frozen=True)
class ProbeResult:
    """The outcome of running Python code in a subprocess."""

    succeeded: bool
    output: str  # the last line of stdout, or the error message on failure


def diagnose_environment() -> Iterator[CheckResult]:
    """Yield each check's result as it completes. A check is skipped if one that it depends on has failed."""
    versions = {
        re.sub(r"[-_.]+", "-", distribution.name).lower(): distribution.version
        for distribution in distributions()
        if distribution.name
    }
    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}, {get_core_count()} cores"
    yield CheckResult("mmdet-wsal", "ok", f"{__version__} on {system}")
    runtime_check = check_runtime(versions)
    yield runtime_check
    gpu = _probe_gpu()
    yield from check_cudnn(versions)
    if runtime_check.state == "ok":
        yield from _check_inference(versions, gpu)
    yield from _check_training(versions, gpu)


def check_runtime(versions: Mapping[str, str]) -> CheckResult:
    """Require exactly one ONNX Runtime package. `versions` maps normalized package names to installed versions."""
    subject = "ONNX Runtime"
    packages = [name for name in RUNTIME_PACKAGES if name in versions]
    if not packages:
        return CheckResult(subject, "problem", "not installed", "pip install mmdet-wsal")
    if len(packages) > 1:
        detail = f"{' and '.join(packages)} are both installed, and overwrite each other's files"
        fix = f"pip uninstall -y {' '.join(packages)} && pip install {packages[0]}"
        return CheckResult(subject, "problem", detail, fix)
    return CheckResult(subject, "ok", f"{packages[0]} {versions[packages[0]]}")


def check_cudnn(versions: Mapping[str, str]) -> Iterator[CheckResult]:
    """Yield a problem if cuDNN is installed for two CUDA versions."""
    if all(name in versions for name in CUDNN_PACKAGES):
        newest_package = CUDNN_PACKAGES[-1]
        detail = f"{' and '.join(CUDNN_PACKAGES)} are both installed, and overwrite each other's files"
        requirement = f"{newest_package}=={versions[newest_package]}"
        fix = f"pip uninstall -y {' '.join(CUDNN_PACKAGES)} && pip install {requirement}"
        yield CheckResult("cuDNN", "problem", detail, fix)


def check_gpu_support(subject: str, gpu: GpuInfo) -> CheckResult | None:
    """Return a problem if the GPU or its driver is too old for the PyPI wheels.

    Call it only after a kernel has failed, because other builds may support an older GPU.
    """
    if gpu.compute_capability < MIN_COMPUTE_CAPABILITY:
        detail = f"{gpu.name} is sm_{gpu.compute_capability}, and the wheels need sm_{MIN_COMPUTE_CAPABILITY} or later"
        return CheckResult(subject, "problem", detail, "pass --device cpu, or install a build for CUDA 12")
    if gpu.cuda_version < MIN_CUDA_VERSION:
        detail = f"the driver of {gpu.name} supports CUDA {gpu.cuda_version}; the wheels need CUDA {MIN_CUDA_VERSION}"
        return CheckResult(subject, "problem", detail, f"update the NVIDIA driver to {MIN_DRIVER_VERSION} or later")
    return None


def check_cuda(versions: Mapping[str, str], gpu: GpuInfo | None, probe: ProbeResult | None) -> CheckResult:
    subject = "inference on CUDA"
    if gpu is None or probe is None:
        return CheckResult(subject, "note", "no NVIDIA GPU is visible, so the CPU is used")
    if probe.succeeded:
        return CheckResult(subject, "ok", f"a test graph ran on {gpu.name}")
    if hardware_problem := check_gpu_support(subject, gpu):
        return hardware_problem
    if "onnxruntime-gpu" not in versions:
        packages = " ".join(name for name in RUNTIME_PACKAGES if name in versions)
        fix = f"pip uninstall -y {packages} && {INSTALL_CUDA_EXTRA}"
        return CheckResult(subject, "problem", f"a GPU is visible, but {packages} has no CUDA provider", fix)
    return CheckResult(subject, "problem", f"the CUDA libraries failed to load: {probe.output}", INSTALL_CUDA_EXTRA)


def check_forks(versions: Mapping[str, str]) -> CheckResult:
    """Require the maintained OpenMMLab forks, and none of the upstream packages that share their import names."""
    subject = "MMDetection"
    upstream = [name for names in UPSTREAM_PACKAGES_BY_FORK.values() for name in names if name in versions]
    forks = [name for name in UPSTREAM_PACKAGES_BY_FORK if name in versions]
    if upstream:
        if forks:
            detail = f"upstream {', '.join(upstream)} and the fork {', '.join(forks)} overwrite each other's files"
        else:
            detail = f"upstream {', '.join(upstream)} is installed, and training needs the maintained fork"
        fix = f"pip uninstall -y {' '.join(upstream + forks)} && {INSTALL_TRAIN_EXTRA}"
        return CheckResult(subject, "problem", detail, fix)
    if not forks:
        detail = "not installed; only config, train, export and demo need it"
        return CheckResult(subject, "note", detail, INSTALL_TRAIN_EXTRA)
    if missing := [name for name in (*UPSTREAM_PACKAGES_BY_FORK, "torch") if name not in versions]:
        return CheckResult(subject, "problem", f"{', '.join(missing)} is missing", INSTALL_TRAIN_EXTRA)
    return CheckResult(subject, "ok", ", ".join(f"{name} {versions[name]}" for name in forks))


def check_opencv(probe: ProbeResult) -> CheckResult:
    if probe.succeeded:
        return CheckResult("OpenCV", "ok", probe.output)
    fix = "pip install --force-reinstall --no-deps opencv-python-headless"
    if re.search(r"lib(GL|glib|gthread|xcb)", probe.output):
        fix = f"apt-get install libgl1 libglib2.0-0, or without root: pip uninstall -y opencv-python && {fix}"
    return CheckResult("OpenCV", "problem", probe.output, fix)


def check_torch(versions: Mapping[str, str], gpu: GpuInfo | None, probe: ProbeResult) -> CheckResult:
    subject = "training"
    package = f"torch {versions['torch']}"
    if probe.succeeded and (probe.output == "CUDA" or not gpu):
        return CheckResult(subject, "ok", f"{package} ran a test kernel on {probe.output}")
    if hardware_problem := gpu and check_gpu_support(subject, gpu):
        return hardware_problem
    if not probe.succeeded:
        return CheckResult(subject, "problem", probe.output, f"{INSTALL_TRAIN_EXTRA} --upgrade")
    fix = "install a build of torch with CUDA: https://pytorch.org/get-started/locally/"
    return CheckResult(subject, "problem", f"a GPU is visible, but {package} cannot use it", fix)


def _check_inference(versions: Mapping[str, str], gpu: GpuInfo | None) -> Iterator[CheckResult]:
    subject = "inference on the CPU"
    cpu_probe = _probe_session("cpu")
    if cpu_probe.succeeded:
        yield CheckResult(subject, "ok", "a test graph ran")
        yield check_cuda(versions, gpu, _probe_session("cuda") if gpu else None)
    else:
        package = next(name for name in RUNTIME_PACKAGES if name in versions)
        yield CheckResult(subject, "problem", cpu_probe.output, f"pip install --force-reinstall {package}")


def _check_training(versions: Mapping[str, str], gpu: GpuInfo | None) -> Iterator[CheckResult]:
    forks_check = check_forks(versions)
    yield forks_check
    if forks_check.state != "ok":
        return
    opencv_check = check_opencv(_run_probe("import cv2; print(cv2.__version__)"))
    yield opencv_check
    if opencv_check.state == "ok":
        yield check_torch(versions, gpu, _run_probe(TORCH_PROBE_CODE))


def _probe_gpu() -> GpuInfo | None:
    probe = _run_probe("import json, mmdet_wsal.runtime.gpus as gpus; print(json.dumps(gpus.get_first_gpu() or []))")
    return GpuInfo(*json.loads(probe.output)) if probe.succeeded and probe.output != "[]" else None


def _probe_session(device: str) -> ProbeResult:
    return _run_probe(f"from mmdet_wsal.runtime.session import run_self_test; print(run_self_test({device!r}))")


def _run_probe(code: str) -> ProbeResult:
    command = [sys.executable, "-c", code]
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=PROBE_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return ProbeResult(False, f"timed out after {PROBE_TIMEOUT_SECONDS} s")
    succeeded = process.returncode == 0
    lines = (process.stdout if succeeded else process.stderr).strip().splitlines()
    if not succeeded:
        # CUDA errors end with debugging advice, so the last line is not the exception.
        lines = [line for line in lines if re.match(r"[\w.]*Error: ", line)] or lines
    return ProbeResult(succeeded, lines[-1] if lines else f"Python exited with code {process.returncode}")
