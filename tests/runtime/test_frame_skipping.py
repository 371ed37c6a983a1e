"""Skipping duplicate frames."""

import pytest
from model_fixtures import make_clip_frames, save_dicom


def test_predict_duplicate_frames_are_skipped_with_same_result(model, tmp_path):
    frames = make_clip_frames(90, range(30, 60))
    path = save_dicom(tmp_path / "cine", frames, frame_rate=30)
    with_skipping = model.predict(path)
    without_skipping = model.predict(path, every_frame=True)
    assert [prediction.frame for prediction in with_skipping] == list(range(90)) and all(
        prediction.repeats is None for prediction in without_skipping
    )
    assert 15 <= sum(prediction.repeats is None for prediction in with_skipping) <= 30
    assert all(
        with_skipping[prediction.repeats].scores == prediction.scores
        for prediction in with_skipping
        if prediction.repeats is not None
    )
    assert [prediction.flagged for prediction in with_skipping] == [
        prediction.flagged for prediction in without_skipping
    ]
    (file,) = model.predict_files(path)
    from_arrays = model.predict_clip(iter(frames), frame_rate=30)
    assert file.flagged and (from_arrays.frames, from_arrays.scores) == (90, pytest.approx(file.scores, abs=0.01))


def test_predict_without_frame_rate_skips_only_identical_frames(model, tmp_path):
    frames = make_clip_frames(3, [2])
    path = save_dicom(tmp_path / "cine", [frames[0], *frames])
    assert [prediction.repeats for prediction in model.predict(path)] == [None, 0, None, None]
    assert model.predict_files(path)[0].flagged
