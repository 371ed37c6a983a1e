import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pydicom
import pytest
from model_fixtures import make_clip_frames, make_screenshot, save_dicom
from msgspec.structs import replace
from PIL import Image
from toy_model import make_blob_image, make_toy_graph, make_toy_metadata, write_toy_model

from mmdet_wsal import InputError, Model
from mmdet_wsal.data.records import Dataset, Scan
from mmdet_wsal.imaging.frame import make_frame_from_array
from mmdet_wsal.imaging.reading import read_picture
from mmdet_wsal.runtime import session
from mmdet_wsal.runtime.metadata import Calibration
from mmdet_wsal.runtime.model_file import write_model_file
from mmdet_wsal.utils.parallel import get_core_count


def make_dataset(directory, classes):
    hashes = {path.name: read_picture(path).pixel_hash for path in sorted(directory.iterdir())}
    scans = tuple(
        Scan(id=i, path=name, width=240, height=180, pixel_hash=hashes[name], patient=name, split="test")
        for i, name in enumerate(hashes)
    )
    return Dataset(id="d", root=directory, classes=classes, scans=scans)


def test_predict_paths_directories_and_arrays_give_same_detections(model, scans):
    from_directory = model.predict(scans)
    assert [prediction.image for prediction in from_directory] == [str(scans / f"{i}.png") for i in range(7)]
    gray = np.asarray(Image.open(scans / "4.png"))
    for prediction in model.predict([scans / "4.png", str(scans / "4.png"), gray, np.dstack([gray] * 3)]):
        assert prediction.detections == from_directory[4].detections
    assert from_directory[4].findings[0].box == pytest.approx((60, 20, 100, 150), abs=3)
    assert model.predict([]) == []


def test_load_low_latency_uses_intra_op_threads_with_same_predictions(tmp_path, scans):
    write_toy_model(tmp_path / "m.onnx")
    default_model, low_latency_model = (
        Model.load(tmp_path / "m.onnx", device="cpu", low_latency=low_latency) for low_latency in (False, True)
    )
    assert (default_model.session.thread_count, default_model.create_worker_pool().worker_count) == (
        1,
        get_core_count(),
    )
    assert (low_latency_model.session.thread_count, low_latency_model.create_worker_pool().worker_count) == (
        get_core_count(),
        1,
    )
    assert low_latency_model.predict(scans) == default_model.predict(scans)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_predict_panes_framing_detects_lesions_in_each_pane(model, batch_size):
    wide, tall, empty = (make_blob_image(box) for box in ((60, 40, 140, 90), (60, 20, 100, 150), (0,) * 4))
    panes_model = Model(replace(model.card, framing="panes"), session.Session(make_toy_graph()))
    panes_model.session.batch_size = batch_size
    bordered, dual, second_only = panes_model.predict(
        [make_screenshot(wide), make_screenshot(wide, tall), make_screenshot(empty, tall)]
    )
    left = pytest.approx((110, 120, 190, 170), abs=4)
    right = pytest.approx((370, 100, 410, 230), abs=4)
    assert [(detection.label, detection.box) for detection in bordered.findings] == [("benign", left)]
    assert bordered.scores == pytest.approx(model.predict(wide)[0].scores, abs=0.02)
    assert {detection.label: detection.box for detection in dual.findings} == {"benign": left, "malignant": right}
    assert [detection.box for detection in second_only.findings] == [right]
    assert [prediction.flagged for prediction in (bordered, dual, second_only)] == [False, True, True]
    assert model.predict(make_screenshot(wide))[0].detections[0].box != left


def test_predict_session_failure_raises_with_model_name(model):
    broken = Model(replace(model.card, canvas=(64, 64)), model.session, name="toy.onnx")
    with pytest.raises(InputError, match=r"toy\.onnx failed on cpu"):
        broken.predict(make_blob_image())


def test_predict_reused_buffer_gives_each_frame_its_own_prediction(model):
    frames = [make_blob_image((10 * i, 40, 10 * i + 60, 90)) for i in range(12)]
    buffer = make_blob_image()

    def generate_frames():
        for frame in frames:
            buffer[:] = frame
            yield buffer

    assert model.predict(generate_frames()) == model.predict(frames)


@pytest.mark.parametrize("image", [3, [[1, 2]], Image.new("L", (9, 9)), np.zeros((5, 40, 40)), "missing.png"])
def test_predict_invalid_image_raises(model, image):
    with pytest.raises(InputError):
        model.predict(image)


def test_predict_with_calibration_changes_scores_but_not_boxes(tmp_path, model):
    calibration = Calibration(temperature=4, bias=(0, 1, 2), threshold=1.0)
    (calibrated,) = Model.load(write_toy_model(tmp_path / "m.onnx", calibration=calibration)).predict(make_blob_image())
    (raw,) = model.propose_frames([make_frame_from_array(make_blob_image())])
    odds = np.exp(raw.image_logits / 4 + (0, 1, 2))
    expected = dict(zip(("benign", "malignant", "normal"), odds / odds.sum(), strict=True))
    assert calibrated.scores == pytest.approx(expected, abs=1e-5)
    assert calibrated.findings == []
    assert calibrated.detections[0].box == model.predict(make_blob_image())[0].findings[0].box


def test_propose_scans_reordered_classes_permutes_class_axes(model, scans):
    same = make_dataset(scans, ("benign", "malignant"))
    swapped = make_dataset(scans, ("malignant", "benign"))
    steps = []
    first = list(model.propose_scans(same, same.scans, lambda *step: steps.append(step)))
    for actual, expected in zip(first, model.propose_scans(swapped, swapped.scans), strict=True):
        assert (actual.probabilities[:, [1, 0, 2]] == expected.probabilities).all()
        assert (actual.image_logits[[1, 0, 2]] == expected.image_logits).all()
    assert steps == [(completed_count, 7) for completed_count in range(1, 8)]


def test_propose_scans_different_classes_raises(model, scans):
    with pytest.raises(InputError, match="benign, malignant, but the dataset's are cyst, solid"):
        model.propose_scans(make_dataset(scans, ("cyst", "solid")), [])


def test_cuda_session_batched_inference_matches_cpu_session(monkeypatch, model):
    """Exercise padding, I/O binding and batching on the CPU provider."""
    monkeypatch.setattr(session, "_create_cuda_session", session._create_cpu_session)
    monkeypatch.setattr(session.CudaSession, "device", "cpu")
    batched = Model(model.card, session.CudaSession(make_toy_graph()))
    images = [make_blob_image((i, 40, 100 + i, 60 + i)) for i in range(70)]
    assert batched.session.batch_size == 32
    for actual, expected in zip(batched.predict(images), model.predict(images), strict=True):
        assert actual.detections[0].box == pytest.approx(expected.detections[0].box, abs=0.11)
        assert actual.scores == pytest.approx(expected.scores, abs=1e-5)


@pytest.mark.skipif(session.get_gpu_count() > 0, reason="needs a machine without a GPU")
class TestWithoutCuda:
    def test_load_cuda_device_raises(self, model_file):
        with pytest.raises(InputError, match="no NVIDIA GPU"):
            Model.load(model_file, device="cuda")

    def test_load_unusable_gpu_falls_back_to_cpu(self, monkeypatch, tmp_path):
        monkeypatch.setattr(session, "get_gpu_count", lambda: 1)
        monkeypatch.setattr("mmdet_wsal.runtime.model.get_gpu_count", lambda: 1)
        monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
        write_model_file(
            tmp_path / "m.onnx",
            make_toy_graph(),
            make_toy_metadata(),
            {"fp16": make_toy_graph(), "int8": make_toy_graph()},
        )
        model = Model.load(tmp_path / "m.onnx")
        assert (model.device, model.session.provider, model.precision) == ("cpu", session.CPU_PROVIDER, "int8")
        assert "doctor" in model.cuda_error
        with pytest.raises(InputError, match="--device cuda was requested"):
            Model.load(tmp_path / "m.onnx", device="cuda")


@pytest.mark.slow
def test_package_import_and_predict_load_no_heavy_modules(model_file, scans):
    code = f"""
import os, sys
import mmdet_wsal
assert not {{"numpy", "onnxruntime"}} & set(sys.modules) and os.environ["ORT_DISABLE_TELEMETRY"] == "1"
mmdet_wsal.Model.load({str(model_file)!r}).predict({str(scans)!r})
print(*{{"torch", "onnx", "scipy", "pydicom", "cv2"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


@pytest.mark.parametrize(("frames", "frame_rate"), [([], 30), ([make_blob_image()], 0), (["a.png"], 30)])
def test_predict_clip_invalid_input_raises(model, frames, frame_rate):
    with pytest.raises(InputError):
        model.predict_clip(frames, frame_rate=frame_rate)


def test_predict_bytes_and_dicom_datasets_match_paths_across_threads(model, scans):
    dicom_path = save_dicom(scans / "a.dcm", make_clip_frames(3, [1]), frame_rate=5)
    dataset = pydicom.dcmread(dicom_path)
    without_file_meta = pydicom.Dataset(dataset)
    sources = [(scans / "4.png").read_bytes(), dicom_path.read_bytes(), dataset, without_file_meta]
    expected = [replace(file, image="") for file in model.predict_files([scans / "4.png", *[dicom_path] * 3])]
    with ThreadPoolExecutor(4) as executor:
        assert [file for (file,) in executor.map(model.predict_files, sources)] == expected
    assert not hasattr(without_file_meta, "file_meta")


def test_predict_invalid_bytes_raises_without_temporary_path(model):
    with pytest.raises(InputError, match=r"^The input data: "):
        model.predict(b"not an image")


def test_predict_several_flag_classes_sums_their_probabilities(tmp_path):
    classes = ("cyst", "dcis", "invasive")
    image = make_blob_image((60, 40, 130, 110))
    flags = []
    for flag_classes in ((), classes[1:]):
        path = write_toy_model(
            tmp_path / "m.onnx", classes, calibration=Calibration(threshold=1.1), flag_classes=flag_classes
        )
        flags.append(Model.load(path).predict_files(image)[0].flagged)
    assert flags == [False, True]


def test_predict_file_shared_pool_matches_predict_and_stays_open(model, scans):
    path = scans / "4.png"
    with model.create_worker_pool() as workers:
        for _ in range(2):
            assert model.predict_file(path, workers=workers) == (model.predict(path), *model.predict_files(path))
