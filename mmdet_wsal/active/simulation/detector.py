"""End-to-end simulation: select queries, answer them, retrain the detector, and evaluate its top-1 CorLoc.

Each training run has a directory, OUT/seed-S/start or OUT/seed-S/STRATEGY/round-R. Its dataset.json, model.onnx and
scores.json are written atomically in that order, and reused if they exist.
"""

import hashlib
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from mmdet_wsal.active.selection import DEFAULT_STRATEGY, select_scans
from mmdet_wsal.active.simulation.curves import LearningCurve
from mmdet_wsal.active.simulation.reader import AbstentionRule
from mmdet_wsal.active.simulation.timed_reader import (
    DRAW_SECONDS,
    SIMULATED_READER,
    VERIFY_SECONDS,
    answer_open_queries,
    get_answer_seconds,
)
from mmdet_wsal.active.strategies import get_strategy
from mmdet_wsal.active.time_budget import TimeBudget
from mmdet_wsal.data.records import Dataset
from mmdet_wsal.data.splits import subsample_boxes
from mmdet_wsal.data.store import load_dataset, save_dataset
from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.evaluation.metrics import compute_metrics
from mmdet_wsal.labeling.query_log import cancel_batch, create_batch
from mmdet_wsal.labeling.reader_pace import estimate_reader_pace
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.utils.atomic_write import open_atomic_path, write_atomic
from mmdet_wsal.utils.errors import InputError

Trainer = Callable[[Path, Path, int], Path]
"""Maps (dataset file, work directory, seed) to an ONNX model's path. The directory may hold an interrupted run."""

VERIFY_PREFIX = "verify"
EVALUATION_SPLITS = ("val", "test")


class SimulationProtocol(Struct, frozen=True, kw_only=True):
    """Settings common to all runs in an output directory (protocol.json). Seeds, strategies and rounds may be added."""

    initial_boxed_images: int = msgspec.field(default=10, name="start")
    queries_per_round: int = msgspec.field(default=20, name="per_round")
    batch_size: int = msgspec.field(default=10, name="batch")  # queries selected before the reader answers
    abstention_rule: AbstentionRule = msgspec.field(default="contrast", name="reader")
    trainer_id: str = msgspec.field(default="", name="training")  # identifies the preset and its overrides
    dataset_digest: str = msgspec.field(default="", name="truth")  # covers the images, splits and boxes
    minutes: float | None = None  # the reader's time per round; replaces `queries_per_round` and `batch_size`
    verify_seconds: float = VERIFY_SECONDS
    draw_seconds: float = DRAW_SECONDS


def simulate_detector(
    gt_dataset: Dataset,
    output_directory: Path,
    trainer: Trainer,
    protocol: SimulationProtocol,
    *,
    strategies: Sequence[str],
    seeds: Sequence[int],
    round_count: int = 2,
    log: Callable[[str], None] = lambda line: None,
) -> list[LearningCurve]:
    """Return a learning curve per seed, strategy and evaluation split.

    `gt_dataset` has all ground-truth boxes. Training and selection see only the initial boxes and the reader's answers.
    A strategy named "verify-NAME" verifies and then draws, in the order of strategy NAME; any other only draws.
    """
    for name in strategies:
        base_name, is_verifying = _parse_strategy_name(name)
        get_strategy(base_name)
        if is_verifying and protocol.minutes is None:
            raise InputError(f'The strategy "{name}" needs a time budget. Pass --minutes.')
    gt_dataset = _keep_annotated_scans(gt_dataset)
    # With a time budget, the pool may run out: verifying all of it is a valid outcome.
    query_count = 1 if protocol.minutes else round_count * protocol.queries_per_round
    _check_split_sizes(gt_dataset, protocol.initial_boxed_images + query_count)
    _check_and_save_protocol(output_directory, replace(protocol, dataset_digest=_compute_dataset_digest(gt_dataset)))
    curves = []
    for seed in seeds:
        experiment = _Experiment(gt_dataset, trainer, protocol, seed, log)
        for name in strategies:
            curves += experiment.run_strategy(output_directory / f"seed-{seed}", name, round_count)
    return curves


@dataclass(frozen=True)
class _Experiment:
    gt_dataset: Dataset
    trainer: Trainer
    protocol: SimulationProtocol
    seed: int
    log: Callable[[str], None]

    def run_strategy(self, directory: Path, strategy: str, round_count: int) -> list[LearningCurve]:
        round_directories = [
            directory / "start",
            *(directory / strategy / f"round-{round_index + 1}" for round_index in range(round_count)),
        ]
        query_counts = []
        answered_counts = []
        scores = []
        for round_index, round_directory in enumerate(round_directories):
            if not (round_directory / "dataset.json").exists():
                if round_index and self.protocol.minutes:
                    dataset = self._run_timed_round(round_directories[round_index - 1], strategy, self.protocol.minutes)
                elif round_index:
                    dataset = self._run_query_round(round_directories[round_index - 1], strategy)
                else:
                    dataset = subsample_boxes(self.gt_dataset, self.protocol.initial_boxed_images, seed=self.seed)
                save_dataset(dataset, round_directory / "dataset.json")
            scores.append(self._train_and_evaluate(round_directory))
            answers = load_dataset(round_directory / "dataset.json").answers
            query_counts.append(len(answers))
            answered_counts.append(sum(answer.verdict != "unknown" for answer in answers))
        minutes = [index * self.protocol.minutes for index in range(round_count + 1)] if self.protocol.minutes else None
        return [
            LearningCurve(
                strategy,
                self.seed,
                split,
                query_counts,
                answered_counts,
                [round_scores[split] for round_scores in scores],
                minutes,
            )
            for split in EVALUATION_SPLITS
        ]

    def _run_query_round(self, previous_directory: Path, strategy: str) -> Dataset:
        dataset = load_dataset(previous_directory / "dataset.json")
        model = Model.load(previous_directory / "model.onnx")
        target_count = len(dataset.queries) + self.protocol.queries_per_round
        while (query_count := len(dataset.queries)) < target_count:
            batch_size = min(self.protocol.batch_size, target_count - query_count)
            seed = self.seed * 100_000 + query_count
            selected = select_scans(
                model,
                dataset,
                batch_size,
                reader=SIMULATED_READER,
                strategy=strategy,
                seed=seed,
                cache_directory=previous_directory / "cache",
            )
            if not selected:
                raise InputError(
                    f"Only near-duplicates remain after {query_count} queries. Lower --rounds or --per-round."
                )
            dataset, _ = create_batch(dataset, selected, reader=SIMULATED_READER)
            dataset = self._answer_queries(dataset)
        return dataset

    def _run_timed_round(self, previous_directory: Path, strategy: str, minutes: float) -> Dataset:
        """Spend `minutes` on one batch, and any time that it leaves on further ones. Unseen queries are cancelled."""
        dataset = load_dataset(previous_directory / "dataset.json")
        model = Model.load(previous_directory / "model.onnx")
        base_name, is_verifying = _parse_strategy_name(strategy)
        end_seconds = 60 * minutes + sum(map(get_answer_seconds, dataset.answers))
        while (seconds := end_seconds - sum(map(get_answer_seconds, dataset.answers))) >= self.protocol.draw_seconds:
            pace = estimate_reader_pace(dataset, SIMULATED_READER)._replace(
                verify_seconds=self.protocol.verify_seconds,
                draw_seconds=self.protocol.draw_seconds,
            )
            selected = select_scans(
                model,
                dataset,
                TimeBudget(seconds / 60, pace, is_verifying),
                reader=SIMULATED_READER,
                strategy=base_name,
                seed=self.seed * 100_000 + len(dataset.queries),
                cache_directory=previous_directory / "cache",
            )
            if not selected:
                break
            answer_count = len(dataset.answers)
            dataset, batch = create_batch(dataset, selected, reader=SIMULATED_READER)
            dataset = cancel_batch(self._answer_queries(dataset, seconds / 60), batch)
            if len(dataset.answers) == answer_count:
                break
        return dataset

    def _answer_queries(self, dataset: Dataset, minutes: float | None = None) -> Dataset:
        return answer_open_queries(
            dataset,
            self.gt_dataset,
            minutes=minutes,
            abstention_rule=self.protocol.abstention_rule,
            verify_seconds=self.protocol.verify_seconds,
            draw_seconds=self.protocol.draw_seconds,
            seed=self.seed,
        )

    def _train_and_evaluate(self, round_directory: Path) -> dict[str, float]:
        if not (round_directory / "model.onnx").exists():
            self.log(f"Training {round_directory}")
            trained_model_file = self.trainer(round_directory / "dataset.json", round_directory / "run", self.seed)
            with open_atomic_path(round_directory / "model.onnx") as temp_path:
                shutil.copyfile(trained_model_file, temp_path)
        if not (round_directory / "scores.json").exists():
            model = Model.load(round_directory / "model.onnx")
            scores = {split: _compute_corloc(model, self.gt_dataset, split) for split in EVALUATION_SPLITS}
            write_atomic(round_directory / "scores.json", msgspec.json.encode(scores))
            self.log(f"{round_directory}: top-1 CorLoc {scores['val']:.1f} on val, {scores['test']:.1f} on test")
        return msgspec.json.decode((round_directory / "scores.json").read_bytes(), type=dict[str, float])


def _parse_strategy_name(name: str) -> tuple[str, bool]:
    """Return the name of the ranking strategy, and whether the reader verifies first."""
    if name == VERIFY_PREFIX:
        return DEFAULT_STRATEGY, True
    return name.removeprefix(f"{VERIFY_PREFIX}-"), name.startswith(f"{VERIFY_PREFIX}-")


def _compute_corloc(model: Model, gt_dataset: Dataset, split: str) -> float:
    scans = [scan for scan in gt_dataset.split(split) if scan.boxes]
    supervision = supervise(gt_dataset)
    metrics = compute_metrics(
        [supervision[scan.id] for scan in scans], list(model.propose_scans(gt_dataset, scans)), gt_dataset.classes
    )
    return 100 * (metrics["top1_corloc"] or 0.0)


def _keep_annotated_scans(dataset: Dataset) -> Dataset:
    """Keep the normal and the human-annotated scans, and drop the query history."""
    supervision = supervise(dataset)
    scans = (
        replace(scan, label=target.label, boxes=tuple(replace(box, source="given") for box in target.boxes))
        for scan in dataset.scans
        if (target := supervision[scan.id]).state in ("strong", "normal")
        and target.label
        and not (target.is_pseudo or target.is_verified)
    )
    return replace(dataset, scans=tuple(scans), queries=(), answers=(), corrections=())


def _check_split_sizes(gt_dataset: Dataset, train_count: int) -> None:
    for split, required_count in (("train", train_count), *((split, 1) for split in EVALUATION_SPLITS)):
        if (count := sum(bool(scan.boxes) for scan in gt_dataset.split(split))) < required_count:
            raise InputError(
                f"The {split} split has {count} boxed images, but the simulation needs {required_count}. "
                "Pass a dataset file prepared without --keep-boxes, or lower --rounds or --per-round."
            )


def _compute_dataset_digest(gt_dataset: Dataset) -> str:
    fields = [(scan.id, scan.pixel_hash, scan.patient, scan.split, scan.label, scan.boxes) for scan in gt_dataset.scans]
    return hashlib.sha256(msgspec.json.encode(fields)).hexdigest()[:16]


def _check_and_save_protocol(output_directory: Path, protocol: SimulationProtocol) -> None:
    """Write protocol.json, or raise InputError if `output_directory` holds runs with a different protocol."""
    protocol_file = output_directory / "protocol.json"
    if protocol_file.exists():
        stored = msgspec.to_builtins(msgspec.json.decode(protocol_file.read_bytes(), type=SimulationProtocol))
        requested = msgspec.to_builtins(protocol)
        differences = [
            f"{key} = {stored[key]}, not {value}" for key, value in requested.items() if stored[key] != value
        ]
        if not differences:
            return
        if any(output_directory.glob("seed-*/start/model.onnx")):
            raise InputError(
                f"The runs in {output_directory} were made with {'; '.join(differences)}. "
                "Pass the same options, or a different --out."
            )
        # No training run has finished, so the protocol may still change, for example to fix a typo.
        for stale_directory in output_directory.glob("seed-*/start"):
            shutil.rmtree(stale_directory)
    elif output_directory.exists() and any(output_directory.iterdir()):
        raise InputError(
            f"{output_directory} is not empty and has no protocol.json. Pass a new or empty directory as --out."
        )
    write_atomic(protocol_file, msgspec.json.encode(protocol))
