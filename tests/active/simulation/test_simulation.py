import csv
import json

import numpy as np
import pytest
from PIL import Image
from scipy.stats import ttest_rel
from toy_model import write_toy_model

from mmdet_wsal.active.simulation.classifier import simulate_classifier
from mmdet_wsal.active.simulation.curves import LearningCurve, summarize_curves
from mmdet_wsal.active.simulation.detector import SimulationProtocol, simulate_detector
from mmdet_wsal.active.simulation.patches import iter_cropped_patches, load_patches
from mmdet_wsal.active.simulation.reader import compute_abstention_mask
from mmdet_wsal.active.simulation.report import draw_figure, write_report
from mmdet_wsal.active.simulation.timed_reader import get_answer_seconds
from mmdet_wsal.active.strategies import STRATEGIES
from mmdet_wsal.data.scans import read_scan
from mmdet_wsal.data.splits import subsample_boxes
from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.utils.errors import InputError

PROTOCOL = SimulationProtocol(initial_boxed_images=4, queries_per_round=6, batch_size=4)


class StubTrainer:
    """A trainer that records its datasets and returns the toy model. Call number `fail_at` raises."""

    def __init__(self, fail_at=None):
        self.datasets = []
        self.fail_at = fail_at

    def __call__(self, dataset_file, work_dir, seed):
        if len(self.datasets) == self.fail_at:
            raise KeyboardInterrupt
        self.datasets.append(load_dataset(dataset_file))
        return write_toy_model(work_dir / "toy.onnx")


def run_simulation(full_dataset, output_directory, trainer, protocol=PROTOCOL, seeds=(0,), round_count=2):
    strategies = ["coverage", "random"]
    return simulate_detector(
        full_dataset, output_directory, trainer, protocol, strategies=strategies, seeds=seeds, round_count=round_count
    )


def test_compute_abstention_mask_each_rule_selects_expected_instances():
    contrasts = [5, 1, 9, 2, 8, 7, 0, 6, 4, 3]
    assert np.flatnonzero(compute_abstention_mask(contrasts, "contrast", 0)).tolist() == [1, 3, 6]
    assert not compute_abstention_mask(contrasts, "none", 0).any()
    draws = np.array([compute_abstention_mask(contrasts, "random", seed) for seed in range(300)])
    assert (draws.sum(1) == 3).all()
    assert draws.mean(0) == pytest.approx(0.3, abs=0.1)


def test_summarize_curves_shuffled_seeds_pairs_by_seed():
    strategy_runs = [[50, 70, 80], [60, 76, 91], [40, 60, 75]]
    baseline_runs = [[50, 60, 70], [60, 70, 80], [40, 50, 54]]
    curves = [LearningCurve("ours", seed, "val", [0, 10, 20], [0, 9, 18], strategy_runs[seed]) for seed in (2, 0, 1)]
    curves += [LearningCurve("random", seed, "val", [0, 10, 20], [0, 7, 14], baseline_runs[seed]) for seed in range(3)]
    summary, baseline = summarize_curves(curves)
    low, high = ttest_rel([80, 91, 75], [70, 80, 54]).confidence_interval()
    assert (summary.final_gain.mean, summary.final_gain.margin) == pytest.approx((14, (high - low) / 2))
    assert summary.area.mean == pytest.approx((67.5 + 75.75 + 58.75) / 3)
    assert (summary.refusals.mean, summary.cost_to_match, baseline.final_gain) == (2, 10, None)


@pytest.mark.slow
def test_simulate_classifier_same_seed_shares_start_and_counts_abstentions_as_queries(study_directory):
    train, test = load_patches(study_directory / "full.json", "test")
    assert train.features.shape[1] == 900
    assert train.labels.mean() == 0.5
    strategies = {name: STRATEGIES[name] for name in ("variance", "random")}
    variance_curve, random_curve = simulate_classifier(
        train, test, strategies, split="test", seeds=[0], initial_query_count=20, query_count=40
    )
    assert variance_curve.scores[0] == random_curve.scores[0]
    assert (
        random_curve.answered_counts[-1] < variance_curve.answered_counts[-1] <= variance_curve.query_counts[-1] == 40
    )
    assert not np.diff(random_curve.scores)[np.diff(random_curve.answered_counts) == 0].any()


@pytest.mark.slow
def test_load_patches_with_model_embeds_unless_trained_on_held_out_split(
    study_directory, full_dataset, toy_model, tmp_path
):
    assert load_patches(study_directory / "full.json", "test", model=toy_model)[0].features.shape[1] == 8
    leaky_model = Model.load(
        write_toy_model(tmp_path / "m.onnx", trained_on=[full_dataset.split("test")[0].pixel_hash])
    )
    with pytest.raises(InputError, match="trained on images of the test split"):
        load_patches(study_directory / "full.json", "test", model=leaky_model)


@pytest.mark.slow
def test_simulate_patches_cli_patch_directory_writes_report_and_requires_overwrite(cli, full_dataset, tmp_path):
    for index, (patch, is_mass) in enumerate(
        iter_cropped_patches(full_dataset, "train", lambda scan: read_scan(full_dataset, scan))
    ):
        (directory := tmp_path / "patches" / ("mass" if is_mass else "normal")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(patch).save(directory / f"{index}.png")
    output_directory = tmp_path / "out"
    command = (
        "simulate",
        "patches",
        tmp_path / "patches",
        "--out",
        output_directory,
        "--start",
        10,
        "--queries",
        5,
        "--seeds",
        2,
    )
    assert "--labels" in cli(*command).stdout
    with (output_directory / "curves.csv").open(encoding="utf-8-sig") as file:
        assert len(list(csv.DictReader(file))) == 11 * 2 * 6
    assert Image.open(output_directory / "figure.png").width > 1000
    assert "--overwrite" in cli(*command, ok=False).stderr


@pytest.mark.slow
def test_simulate_detector_trainer_receives_only_initial_and_answered_boxes(full_dataset, tmp_path):
    trainer = StubTrainer()
    curves = run_simulation(full_dataset, tmp_path, trainer)
    assert len(trainer.datasets) == 1 + 2 * 2
    gt_boxes = {scan.id: [box.xyxy for box in scan.boxes] for scan in full_dataset.scans}
    for dataset, query_count in zip(trainer.datasets, [0, 6, 12, 6, 12], strict=True):
        supervision = supervise(dataset)
        boxed_ids = [scan.id for scan in dataset.split("train") if supervision[scan.id].boxes]
        assert len(dataset.answers) == len({query.scan for query in dataset.queries}) == query_count
        assert len(boxed_ids) == 4 + sum(answer.verdict == "lesion" for answer in dataset.answers)
        assert all([box.xyxy for box in supervision[scan].boxes] == gt_boxes[scan] for scan in boxed_ids)
    assert [(c.strategy, c.split) for c in curves] == [(n, s) for n in ("coverage", "random") for s in ("val", "test")]
    assert curves[-1].query_counts == [0, 6, 12]
    assert curves[-1].answered_counts[-1] == len(boxed_ids) - 4 < 12
    assert len(draw_figure(curves, "Top-1 CorLoc").axes) == 4


@pytest.mark.slow
def test_simulate_detector_after_interrupt_resumes_with_more_rounds(full_dataset, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_simulation(full_dataset, tmp_path / "cut", StubTrainer(fail_at=2), round_count=1)
    trainer = StubTrainer()
    assert run_simulation(full_dataset, tmp_path / "cut", trainer) == run_simulation(
        full_dataset, tmp_path / "whole", StubTrainer()
    )
    assert len(trainer.datasets) == 3
    with pytest.raises(InputError, match="reader = contrast, not random"):
        run_simulation(
            full_dataset,
            tmp_path / "cut",
            trainer,
            SimulationProtocol(initial_boxed_images=4, queries_per_round=6, batch_size=4, abstention_rule="random"),
        )


@pytest.mark.slow
def test_simulate_detector_no_finished_run_accepts_new_protocol(full_dataset, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_simulation(
            full_dataset,
            tmp_path,
            StubTrainer(fail_at=0),
            SimulationProtocol(initial_boxed_images=8, queries_per_round=2, trainer_id="fsat"),
        )
    trainer = StubTrainer()
    run_simulation(full_dataset, tmp_path, trainer, round_count=1)
    assert sum(bool(scan.boxes) for scan in trainer.datasets[0].split("train")) == 4


@pytest.mark.slow
def test_simulate_detector_invalid_input_raises_before_training(full_dataset, tmp_path):
    with pytest.raises(InputError, match="without --keep-boxes"):
        run_simulation(subsample_boxes(full_dataset, 10, seed=0), tmp_path, StubTrainer(fail_at=0))
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match=r"has no protocol\.json"):
        run_simulation(full_dataset, tmp_path, StubTrainer(fail_at=0))


@pytest.mark.slow
@pytest.mark.parametrize("initial_boxed_images", [0, 4])
def test_simulate_detector_time_budget_gives_each_strategy_the_same_time(full_dataset, tmp_path, initial_boxed_images):
    trainer = StubTrainer()
    protocol = SimulationProtocol(initial_boxed_images=initial_boxed_images, minutes=1)
    curves = simulate_detector(
        full_dataset, tmp_path, trainer, protocol, strategies=["verify", "random"], seeds=[0], round_count=1
    )
    initial, verified, drawn = trainer.datasets
    assert sum(bool(scan.boxes) for scan in initial.split("train")) == initial_boxed_images
    assert sum(map(get_answer_seconds, verified.answers)) <= 60
    assert 45 < sum(map(get_answer_seconds, drawn.answers)) <= 60
    assert {box.source for answer in drawn.answers for box in answer.boxes} == {"reader"}
    assert curves[0].answered_counts[-1] > 2 * curves[-1].answered_counts[-1]
    write_report(curves, tmp_path, metric="Top-1 CorLoc")
    with (tmp_path / "curves.csv").open(encoding="utf-8-sig") as file:
        assert [float(row["minutes"]) for row in csv.DictReader(file)] == [0, 1] * 4
    assert draw_figure(curves, "Top-1 CorLoc").axes[0].get_xlabel() == "Reader minutes"


def test_simulate_detector_verify_strategy_without_minutes_raises(full_dataset, tmp_path):
    with pytest.raises(InputError, match="Pass --minutes"):
        simulate_detector(full_dataset, tmp_path, StubTrainer(), PROTOCOL, strategies=["verify"], seeds=[0])


@pytest.mark.slow
def test_simulate_detector_protocol_file_without_time_fields_resumes(full_dataset, tmp_path):
    run_simulation(full_dataset, tmp_path, StubTrainer(), round_count=1)
    stored = json.loads((tmp_path / "protocol.json").read_text())
    release_keys = ("start", "per_round", "batch", "reader", "training", "truth")
    (tmp_path / "protocol.json").write_text(json.dumps({key: stored[key] for key in release_keys}))
    run_simulation(full_dataset, tmp_path, StubTrainer(fail_at=0), round_count=1)
