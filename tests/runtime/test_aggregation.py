"""Clip-level aggregation and tracking, on synthetic predictions."""

import numpy as np
import pytest
from msgspec.structs import replace
from toy_model import make_toy_metadata

from mmdet_wsal import Detection, Prediction
from mmdet_wsal.runtime.aggregation import aggregate_predictions
from mmdet_wsal.runtime.metadata import Calibration

METADATA = make_toy_metadata(calibration=Calibration(threshold=0.3, image_threshold=0.1))


def make_prediction(frame, malignant=0.01, benign=0.01, box_x1s=()):
    label = "malignant" if malignant > benign else "benign"
    boxes = tuple(
        Detection((x, 10, x + 50, 60), label, malignant + benign, True, max(malignant, benign)) for x in box_x1s
    )
    scores = {"normal": 1 - benign - malignant, "benign": benign, "malignant": malignant}
    return Prediction("clip", frame, 640, 480, boxes, scores, malignant >= 0.1)


def aggregate_sweep(length, lesion_frames, **lesion):
    frames = [
        make_prediction(i, box_x1s=[100], **lesion) if i in lesion_frames else make_prediction(i) for i in range(length)
    ]
    return aggregate_predictions(frames, METADATA, frame_rate=30)


def test_aggregate_single_frame_detection_is_not_reported():
    file = aggregate_sweep(100, [40], malignant=0.98)
    assert (file.flagged, file.lesions, file.flagged_frames, file.best_frame) == (False, (), 1, 40)


@pytest.mark.parametrize("seconds", [1, 10, 300])
def test_aggregate_confident_one_second_track_is_flagged(seconds):
    file = aggregate_sweep(30 * seconds, range(30), malignant=0.85)
    assert file.flagged and [(lesion.label, len(lesion.boxes)) for lesion in file.lesions] == [("malignant", 30)]
    assert sum(file.scores.values()) == pytest.approx(1)


@pytest.mark.parametrize("length", [30, 900])
def test_aggregate_low_probability_track_is_flagged_at_any_clip_length(length):
    file = aggregate_sweep(length, range(30), malignant=0.15)
    assert (file.flagged, file.scores["malignant"], file.lesions[0].probability) == (True, 0.15, 0.15)


def test_aggregate_clip_threshold_applies_only_to_clips():
    metadata = make_toy_metadata(calibration=Calibration(threshold=0.3, image_threshold=0.1, clip_threshold=0.4))
    frames = [make_prediction(i, malignant=0.2, benign=0.7, box_x1s=[100]) for i in range(30)]
    assert not aggregate_predictions(frames, metadata, frame_rate=30).flagged
    assert aggregate_predictions(frames[:1], metadata, frame_rate=30).flagged


def test_aggregate_frozen_lesion_counts_by_duration():
    frames = [replace(make_prediction(i), duration=1 / 30) for i in range(64)]
    frames[30:34] = [replace(make_prediction(i, 0.9, box_x1s=[100]), duration=0.5) for i in range(30, 34)]
    assert aggregate_predictions(frames, METADATA, frame_rate=16).flagged
    frames[30:34] = [replace(frame, duration=0.002) for frame in frames[30:34]]
    assert not aggregate_predictions(frames, METADATA, frame_rate=5).flagged


def test_aggregate_frames_without_timing_are_still_images():
    pages = [make_prediction(i) for i in range(5)]
    pages[1] = make_prediction(1, benign=0.9, box_x1s=[100])
    pages[3] = make_prediction(3, malignant=0.8, box_x1s=[100])
    file = aggregate_predictions(pages, METADATA)
    assert (file.flagged, file.best_frame, file.scores) == (True, 3, pages[3].scores)
    assert [(lesion.label, list(lesion.boxes)) for lesion in file.lesions] == [("malignant", [3]), ("benign", [1])]


def test_aggregate_track_omits_frames_that_do_not_support_its_probability():
    frames = [make_prediction(i, *((0.96, 0.02) if i < 20 else (0.07, 0.9)), box_x1s=[100]) for i in range(90)]
    (lesion,) = aggregate_predictions(frames, METADATA, frame_rate=30).lesions
    assert (lesion.label, lesion.probability, list(lesion.boxes)) == ("malignant", 0.96, list(range(20)))


def test_aggregate_flagged_frames_without_proposals_report_whole_frame():
    for frames in ([make_prediction(0, 0.8)], [make_prediction(i, 0.8) for i in range(9)]):
        (lesion,) = aggregate_predictions(frames, METADATA, frame_rate=30).lesions
        assert (lesion.box, lesion.rough_location) == ((0, 0, 640, 480), True)


def test_aggregate_random_clips_agree_with_their_frames():
    rng = np.random.default_rng(0)
    flags = []
    for _ in range(200):
        frames = []
        for _ in range(rng.integers(1, 6)):
            malignant, benign, _ = rng.dirichlet([0.15, 0.5, 0.5]).round(4).tolist()
            x1, speed = rng.choice([100, 300]), rng.choice([0, 0, 40])
            for step in range(rng.integers(2, 14)):
                box_x1s = [x1 + speed * step] if malignant >= 0.1 or benign >= 0.3 else []
                frames.append(make_prediction(len(frames), malignant, benign, box_x1s))
        file = aggregate_predictions(frames, METADATA, frame_rate=30)
        flags.append(file.flagged)
        assert sum(file.scores.values()) == pytest.approx(1)
        if file.flagged:
            assert frames[file.best_frame].flagged and file.lesions[0].best_frame == file.best_frame
        for lesion in file.lesions:
            assert lesion.label != "malignant" or (file.flagged and lesion.probability <= file.scores["malignant"])
            assert all(frames[index].scores[lesion.label] >= lesion.probability / 2 for index in lesion.boxes)
    assert 40 < sum(flags) < 160


@pytest.mark.parametrize(("frame_count", "expected"), [(10, False), (20, True)])
def test_aggregate_out_of_distribution_follows_majority_of_duration(frame_count, expected):
    frames = [replace(make_prediction(i), out_of_distribution=i < frame_count) for i in range(30)]
    assert aggregate_predictions(frames, METADATA, frame_rate=30).out_of_distribution is expected


def test_aggregate_moving_box_with_gaps_forms_one_track():
    frames = [make_prediction(i, benign=0.9, box_x1s=[3 * i, 400] if i % 10 > 2 else [400]) for i in range(60)]
    frames[25] = make_prediction(25, malignant=0.9, box_x1s=[75, 400])
    file = aggregate_predictions(frames, METADATA, frame_rate=30)
    assert sorted((lesion.label, len(lesion.boxes)) for lesion in file.lesions) == [("benign", 41), ("benign", 59)]
    assert not file.flagged and file.scores["benign"] == 0.9


def test_aggregate_subsampled_frames_match_full_clip():
    frames = [make_prediction(i, 0.8, box_x1s=[100]) if 90 <= i < 120 else make_prediction(i) for i in range(300)]
    full, sampled = (aggregate_predictions(frames[::step], METADATA, frame_rate=30) for step in (1, 10))
    assert (sampled.scores, sampled.flagged) == (full.scores, True)
