"""The outputs of `infer` for videos and DICOM cines."""

import errno

import numpy as np
import pytest
from model_fixtures import (
    BANNER_HEIGHT,
    EMPTY_BOX,
    add_speckle,
    make_clip_frames,
    make_screenshot,
    read_csv_rows,
    read_prediction_lines,
    save_dicom,
)
from PIL import Image
from toy_model import make_blob_image

from mmdet_wsal import InputError
from mmdet_wsal.imaging.reading import read_frames
from mmdet_wsal.imaging.video import write_video
from mmdet_wsal.imaging.video_encoding import write_webm
from mmdet_wsal.inference.frame_cache import FrameCache
from mmdet_wsal.inference.job import infer


@pytest.mark.slow
def test_infer_command_video_writes_one_row_one_lesion_and_overlay_video(cli, model_file, tmp_path):
    write_video(tmp_path / "a.webm", (np.dstack([gray] * 3) for gray in make_clip_frames(60, range(20, 50))), 30)
    output_directory = tmp_path / "out"
    stdout = cli(
        "infer", model_file, tmp_path / "a.webm", "--out", output_directory, "--overlays", "--pixel-size", "0.1"
    ).stdout
    assert "Files: 1 (clips: 1, with 60 frames). Flagged: 1." in stdout
    (file,), (lesion,) = read_csv_rows(output_directory / "files.csv"), read_csv_rows(output_directory / "lesions.csv")
    assert (file["frames"], file["flagged"], file["lesions"]) == ("60", "True", "1")
    assert (lesion["first_frame"], lesion["last_frame"], lesion["best_frame"]) == ("20", "49", file["best_frame"])
    assert float(lesion["height_mm"]) == pytest.approx(13, abs=0.5)
    assert [row["frame"] for row in read_csv_rows(output_directory / "images.csv")] == list(map(str, range(60)))
    assert sorted(path.name for path in output_directory.glob("overlays/a*")) == ["a.webm.jpg", "a.webm.webm"]
    overlay_frames = list(read_frames(output_directory / "overlays/a.webm.webm", colour=True))
    frames_with_boxes = [
        prediction.frame_index
        for prediction in overlay_frames
        if prediction.rgb is not None and np.ptp(prediction.rgb, axis=2).max() > 100
    ]
    assert (len(overlay_frames), overlay_frames[0].frame_rate, frames_with_boxes) == (60, 30, list(range(20, 50)))


def test_infer_truncated_clip_is_one_failure_without_rows(model, scans, tmp_path):
    path = save_dicom(scans / "3-cine.dcm", make_clip_frames(20, range(20)))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    output_directory = tmp_path / "out"
    result = infer(model, [scans], output_directory, gallery=True, coco=True)
    assert [file.name for file in result.skipped] == ["3-cine.dcm"] and result.frame_count == len(
        read_prediction_lines(output_directory)
    ) == 7
    assert not list(output_directory.rglob("*cine*"))
    mentioning_files = {path.name for path in output_directory.glob("*.*") if b"3-cine" in path.read_bytes()}
    assert mentioning_files == {"skipped.csv", "gallery.html"}
    with pytest.raises(InputError, match="3-cine"):
        model.predict_files(scans)


def test_infer_clip_overlay_with_blank_frame_keeps_region_and_redacts_banner(model, tmp_path):
    scans = [add_speckle(make_blob_image(EMPTY_BOX), frame) for frame in range(12)]
    scans[0][:] = 0
    scans[5][120:] = 0
    infer(model, [save_dicom(tmp_path / "cine", list(map(make_screenshot, scans)))], tmp_path / "out", overlays=True)
    overlay_frames = np.stack([frame.pixels for frame in read_frames(tmp_path / "out/overlays/cine.webm")])
    assert overlay_frames[:, :BANNER_HEIGHT].max() < 20 and overlay_frames[6:, 240:255, 60:280].mean() > 100


def test_infer_untimed_tiff_is_flagged_like_its_worst_page(model, tmp_path):
    pages = [Image.fromarray(pixels) for pixels in make_clip_frames(5, [3])]
    pages[0].save(tmp_path / "stack.tif", save_all=True, append_images=pages[1:])
    (file,) = infer(model, [tmp_path / "stack.tif"], tmp_path / "out", overlays=True).files
    assert (file.flagged, file.best_frame, file.scores) == (True, 3, model.predict(np.asarray(pages[3]))[0].scores)


def test_infer_variable_frame_rate_weights_frames_and_overlay_by_duration(model, tmp_path):
    durations = [0.5 if index in (30, 31) else 1 / 30 for index in range(64)]
    images = (np.dstack([pixels] * 3) for pixels in make_clip_frames(64, [30, 31]))
    write_webm(tmp_path / "a.webm", zip(images, durations, strict=True))
    (file,) = infer(model, [tmp_path / "a.webm"], tmp_path / "out", overlays=True).files
    assert file.flagged and list(file.lesions[0].boxes) == [30, 31]
    overlay_durations = [frame.duration for frame in read_frames(tmp_path / "out/overlays/a.webm.webm")]
    assert overlay_durations == pytest.approx(durations, abs=0.003)


def test_infer_full_disk_during_clip_overlay_finishes_other_files(model, scans, tmp_path, monkeypatch):
    def fail_to_write(path, frames):
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    save_dicom(scans / "3-cine.dcm", make_clip_frames(4, []), frame_rate=10)
    with monkeypatch.context() as patch:
        patch.setattr("mmdet_wsal.visualization.overlays.write_webm", fail_to_write)
        result = infer(model, [scans], tmp_path / "out", gallery=True)
    assert len(result.files) == 8 and [file.name for file in result.export_failures] == ["3-cine.dcm"]
    assert "Play the clip" not in (tmp_path / "out/gallery.html").read_text(encoding="utf-8")
    result = infer(model, [scans], tmp_path / "out")
    assert (result.resumed_file_count, result.export_failures) == (7, [])
    assert (tmp_path / "out/overlays/3-cine.dcm.webm").exists()


@pytest.mark.parametrize("capacity_bytes", [0, 100_000])
def test_infer_files_evicted_from_frame_cache_get_same_overlays(model, tmp_path, save, monkeypatch, capacity_bytes):
    save(tmp_path / "in/still.png")
    save_dicom(tmp_path / "in/cine", make_clip_frames(6, range(2, 6)), frame_rate=10)
    infer(model, [tmp_path / "in"], tmp_path / "cached", overlays=True)
    monkeypatch.setattr("mmdet_wsal.inference.job.FrameCache", lambda: FrameCache(capacity_bytes))
    infer(model, [tmp_path / "in"], tmp_path / "evicted", overlays=True)
    for name in ("still.png.jpg", "cine.jpg", "cine.webm"):
        cached, evicted = (
            [frame.pixels for frame in read_frames(tmp_path / run / "overlays" / name)] for run in ("cached", "evicted")
        )
        assert np.array_equal(cached, evicted)
