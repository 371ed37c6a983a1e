"""Reader pace, acceptance, scores and the recommendation to continue or stop."""

import json
from collections import Counter
from dataclasses import replace

import pytest
from PIL import Image

from mmdet_wsal.apis import get_status
from mmdet_wsal.evaluation.bootstrap import Estimate
from mmdet_wsal.labeling.answer_import import add_answers
from mmdet_wsal.labeling.learning_curve import RoundScores, recommend_next_step
from mmdet_wsal.labeling.reader_pace import PRIOR_PACE, estimate_reader_pace
from mmdet_wsal.labeling.status import Acceptance, summarize_rounds
from mmdet_wsal.utils.errors import InputError

SUGGESTED_BOX = (40, 30, 100, 60)
ACCEPTED = {"verdict": "lesion", "boxes": [{"box": SUGGESTED_BOX, "label": None}], "verify_seconds": 4}
REJECTED = {"verdict": "rejected", "rejected": [SUGGESTED_BOX], "verify_seconds": 4}
ALTERNATIVE = REJECTED | {
    "verdict": "lesion",
    "boxes": [{"box": (120, 10, 160, 40), "label": None}],
    "draw_seconds": 36,
}


@pytest.fixture
def study(make_study):
    study = make_study().export_batch(verify=True)
    entries = [ACCEPTED, REJECTED, ALTERNATIVE, {"verdict": "unknown", "verify_seconds": 4}, ACCEPTED, ACCEPTED]
    add_answers(study.dataset_path, study.write_entries(dict(enumerate(entries))))
    return study


def write_report(study, name, created, corloc, dataset_id="study"):
    (study.directory / name / "report").mkdir(parents=True)
    metrics = {
        "top1_corloc": {"value": corloc, "low": corloc - 0.1, "high": corloc + 0.1},
        "image_auc": {"value": None},
    }
    report = {"created": created, "dataset_id": dataset_id, "metrics": metrics}
    study.write_text(f"{name}/report/report.json", json.dumps(report))


def test_estimate_reader_pace_shrinks_own_means_towards_prior(study):
    expected = ((6 * 4 + 3 * 2) / 9, (36 + 3 * 15) / 4, (3 + 3 * 0.5) / 8)
    assert estimate_reader_pace(study.dataset, "first") == pytest.approx(expected)
    assert estimate_reader_pace(study.dataset, "second") == PRIOR_PACE


def test_summarize_rounds_counts_acceptance_on_random_part(study):
    (summary,) = summarize_rounds(study.dataset)
    assert (summary.minutes, summary.verify_seconds, summary.draw_seconds) == (1, 4, 36)
    assert summary.acceptance == Acceptance(1, 3, is_random=True)
    assert summary.outcome_counts == {"boxed": 4, "rejected": 1, "don't know": 1}


def test_acceptance_interval_matches_wilson_reference():
    # Newcombe 1998, table II.
    assert Acceptance(81, 263, True).interval == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert Acceptance(0, 20, True).interval == pytest.approx((0, 0.1611), abs=1e-4)


def test_get_status_orders_own_reports_and_sums_earlier_minutes(study):
    write_report(study, "round-2", "2020-01-01T00:00:00+00:00", 0.4)
    write_report(study, "round-10", "2999-01-01T00:00:00+00:00", 0.5)
    write_report(study, "round-3", "2020-01-01T00:00:00+00:00", 0.9, dataset_id="other")
    assert get_status(study.dataset_path).round_tables[1].rows == [
        ("round-2", "0.0", "40.0% (30% to 50%)", "-"),
        ("round-10", "1.0", "50.0% (40% to 60%)", "-"),
    ]


@pytest.mark.parametrize(
    ("corlocs", "expected"),
    [([0.5, 0.4], "Continue"), ([0.5, 0.48, 0.55], "Continue"), ([0.4, 0.5, 0.5, 0.47], "Stop")],
)
def test_recommend_next_step_stops_on_plateau(study, corlocs, expected):
    scores = [RoundScores("", 0, index, {"top1_corloc": Estimate(value)}) for index, value in enumerate(corlocs)]
    assert recommend_next_step(study.dataset, summarize_rounds(study.dataset), scores).startswith(expected)


@pytest.mark.parametrize(("is_random", "expected"), [(True, "Stop"), (False, "Continue")])
def test_recommend_next_step_trusts_only_random_acceptance(study, is_random, expected):
    rounds = [replace(summarize_rounds(study.dataset)[0], acceptance=Acceptance(48, 50, is_random))]
    assert recommend_next_step(study.dataset, rounds, []).startswith(expected)


def test_recommend_next_step_stops_only_once_pool_is_answered(make_study):
    study = make_study(["benign"]).export_batch()
    assert get_status(study.dataset_path).recommendation.startswith("Continue: 1 train queries are still open")
    add_answers(study.dataset_path, study.write_entries({0: ACCEPTED}))
    assert get_status(study.dataset_path).recommendation.startswith("Stop")


@pytest.mark.slow
def test_status_plot_is_written_once_and_validated(study, make_study, cli):
    write_report(study, "round-1", "2020-01-01T00:00:00+00:00", 0.4)
    plot_path = study.directory / "plots/status.png"
    assert "33.3% (6% to 79%) of 3 random" in cli("status", study.dataset_path, "--plot", plot_path).stdout
    assert Image.open(plot_path).width > 1000
    with pytest.raises(InputError, match="--overwrite"):
        get_status(study.dataset_path, plot=plot_path)
    with pytest.raises(InputError, match="must end in"):
        get_status(study.dataset_path, plot=study.dataset_path, overwrite=True)
    with pytest.raises(InputError, match="no data"):
        get_status(make_study(name="new").dataset_path, plot=plot_path)


@pytest.mark.slow
def test_status_without_test_boxes_prints_command(make_study, cli):
    study = make_study(split="test")
    assert "--split test --out test-batch" in cli("status", study.dataset_path).stdout
    add_answers(study.dataset_path, study.export_batch().write_answers({0: [(SUGGESTED_BOX, "benign")]}))
    assert not get_status(study.dataset_path).needs_test_boxes


def test_recommend_next_step_with_open_batch_still_detects_plateau(study):
    (answered,) = summarize_rounds(study.dataset)
    rounds = [answered, replace(answered, batch="round-2", outcome_counts=Counter(open=1))]
    scores = [RoundScores("", 0, index, {"top1_corloc": Estimate(0.5)}) for index in range(3)]
    assert recommend_next_step(study.dataset, rounds, scores).startswith("Stop")
